"""A real WebUI, through its `modules` package."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modules import call_queue, devices, initialize_util, paths_internal, processing, scripts, sd_models, shared

from ..errors import SettingError
from ..runtime.overrides import unquote
from . import settings

if TYPE_CHECKING:
    from PIL.Image import Image

    from ..hosts.ldm import Adapter

_DEFAULTS = {setting.key: setting.default for setting in settings.SETTINGS}


class ModulesHost:
    def option(self, key: str) -> Any:
        return shared.opts.data.get(key, _DEFAULTS[key])

    def store(self, options: Mapping[str, Any]) -> None:
        # The host cannot tell that settings which are not on its page belong to our section.
        if settings.SECTION in map(str.strip, (shared.cmd_opts.freeze_settings_in_sections or "").split(",")):
            raise SettingError("The settings are frozen by --freeze-settings-in-sections. Start the WebUI without it.")
        try:
            for key, value in options.items():
                setattr(shared.opts, key, value)
            shared.opts.save(shared.config_filename)
        except (AssertionError, RuntimeError, OSError) as error:  # the first two are how the hosts freeze settings
            raise SettingError(f"The WebUI did not save its settings ({error}). Check how it is started.") from error

    def adapter(self) -> Adapter:
        root, extensions = Path(paths_internal.script_path), Path(paths_internal.extensions_dir)
        if importlib.util.find_spec("modules_forge"):
            from ..hosts.forge import Forge

            return Forge(root, extensions)
        from ..hosts.a1111 import A1111

        return A1111(root, extensions)

    def cache_folder(self) -> Path:
        named = unquote(self.option(settings.CACHE) or "") or unquote(os.environ.get("TRT_EXT_CACHE", ""))
        return Path(named or self.models_folder() / "TensorRT")

    def models_folder(self) -> Path:
        return Path(paths_internal.models_path)

    def checkpoints(self) -> dict[str, Path]:
        return {info.name: Path(info.filename) for info in list(sd_models.checkpoints_list.values())}

    def selected_checkpoint(self) -> str | None:
        info = sd_models.get_closet_checkpoint_match(shared.opts.sd_model_checkpoint)
        return info.name if info else next(iter(self.checkpoints()), None)

    def device_index(self) -> int:
        return devices.device.index or 0

    def job(self) -> object:
        return shared.state.time_start

    def busy(self) -> bool:
        return bool(shared.state.job or shared.state.job_count)

    def interrupted(self) -> bool:
        return bool(shared.state.interrupted or shared.state.skipped)

    def interrupt(self) -> None:
        shared.state.interrupt()

    def queue_lock(self) -> AbstractContextManager[object]:
        return call_queue.queue_lock

    def generate(self, job: Mapping[str, Any], attributes: Mapping[str, Any]) -> tuple[Image, dict[str, Any]] | None:
        if not importlib.util.find_spec("modules_forge"):
            return _generate(job, attributes)
        from modules_forge import main_thread

        # A name for the future would tie it into a cycle with its error, and so keep a failed job's tensors.
        pending: list[Future[tuple[Image, dict[str, Any]] | None]] = [Future()]

        def work() -> None:
            try:
                pending[0].set_result(_generate(job, attributes))
            except Exception as error:  # the main thread would swallow it
                pending[0].set_exception(error)

        main_thread.run_and_wait_result(work)
        return pending.pop().result()

    def logins(self) -> list[tuple[str, str]]:
        api = [login.split(":", 1) for login in (shared.cmd_opts.api_auth or "").split(",") if login]
        return [(login[0], login[-1]) for login in (*api, *initialize_util.get_gradio_auth_creds())]

    def allows_installing(self) -> bool:
        return not shared.cmd_opts.disable_extension_access


def _generate(job: Mapping[str, Any], attributes: Mapping[str, Any]) -> tuple[Image, dict[str, Any]] | None:
    shared.state.begin(job="TensorRT")
    try:
        # Reading sd_model waits for the load that A1111 begins at its start; a job beside that load breaks both.
        p = processing.StableDiffusionProcessingTxt2Img(
            sd_model=shared.sd_model, do_not_save_samples=True, do_not_save_grid=True, **job
        )
        p.scripts, p.script_args = scripts.ScriptRunner(), []  # No script runs, but reForge needs a runner.
        with closing(p):
            vars(p).update(attributes)
            pictures = processing.process_images(p).images
        stopped = shared.state.interrupted or shared.state.skipped
        return None if stopped else (pictures[0], p.extra_generation_params)
    finally:
        shared.state.end()
        shared.total_tqdm.clear()
