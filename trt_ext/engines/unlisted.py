"""Finds the networks' engines whose metadata cannot be read, so that they can be shown and removed."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from ..files import MALFORMED, read_json
from .archive import FORMAT, ID, is_our_archive
from .store import NETWORK, Store


class Lack(Enum):
    """Whole sentences without values, so that they can be translated."""

    NO_METADATA = "Its .json file is missing. Copy that in too, or delete the engine."
    DAMAGED_METADATA = "Its .json file is damaged. Delete the engine, and build it again."
    NEWER = "It is from a newer release. Update this extension, or delete the engine."


class Unlisted(NamedTuple):
    id: str
    bytes: int
    lack: Lack


def unlisted(store: Store, listed: Iterable[str]) -> list[Unlisted]:
    """`listed` are the ids of the store's entries. Other tools' engines are left out, whatever their names."""
    found, known = [], set(listed)
    for path in store.files():
        if path.suffix == NETWORK and ID.fullmatch(path.stem) and path.stem not in known:
            with suppress(OSError), path.open("rb") as file:  # It may have been deleted just now.
                if is_our_archive(file.read(64)):
                    found.append(Unlisted(path.stem, path.stat().st_size, _lack(path.with_suffix(".json"))))
    return found


def _lack(metadata: Path) -> Lack:
    if not metadata.exists():
        return Lack.NO_METADATA
    with suppress(OSError, *MALFORMED):
        if read_json(metadata)["format"] > FORMAT:
            return Lack.NEWER
    return Lack.DAMAGED_METADATA
