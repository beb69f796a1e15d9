"""What the extension needs of a WebUI. `modules_host` answers for the real ones."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from PIL.Image import Image

    from ..hosts.ldm import Adapter


class Host(Protocol):
    def option(self, key: str) -> Any:
        """Returns the value of one of our settings."""

    def store(self, options: Mapping[str, Any]) -> None:
        """Changes and saves settings. They must be in `settings.CHOSEN_IN_TAB`, or Apply settings would undo it."""

    def adapter(self) -> Adapter:
        """Makes the adapter for this host's networks, which imports torch and onnx."""

    def cache_folder(self) -> Path: ...

    def models_folder(self) -> Path: ...

    def checkpoints(self) -> dict[str, Path]:
        """Returns the checkpoints' files by the names that the host shows."""

    def selected_checkpoint(self) -> str | None:
        """Returns the selected checkpoint's name. The Forges load it only when a job needs it."""

    def device_index(self) -> int:
        """Returns the index of the GPU that the host samples on, or 0 without one."""

    def job(self) -> object:
        """Returns a value that stays equal throughout one press of Generate or API call, even for a whole grid."""

    def busy(self) -> bool:
        """Whether a job is running."""

    def interrupted(self) -> bool: ...

    def interrupt(self) -> None: ...

    def queue_lock(self) -> AbstractContextManager[object]:
        """Whoever holds it has the model and the GPU to themselves."""

    def generate(self, job: Mapping[str, Any], attributes: Mapping[str, Any]) -> tuple[Image, dict[str, Any]] | None:
        """One unsaved txt2img picture and its infotext's extra values; None if interrupted. Hold the queue lock.

        `job` has arguments for the processing object, and `attributes` are set on it.
        """

    def logins(self) -> list[tuple[str, str]]:
        """The user names and passwords that guard the API or the page."""

    def allows_installing(self) -> bool:
        """Whether extensions may be installed from the page."""
