"""A real WebUI, through its `modules` package."""

from __future__ import annotations

import importlib.util
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from modules import devices, paths_internal, sd_models, shared

from ..runtime.overrides import unquote
from . import settings

if TYPE_CHECKING:
    from ..hosts.ldm import Adapter

_DEFAULTS = {setting.key: setting.default for setting in settings.SETTINGS}


class ModulesHost:
    def option(self, key: str) -> Any:
        return shared.opts.data.get(key, _DEFAULTS[key])

    def adapter(self) -> Adapter:
        extensions = Path(paths_internal.extensions_dir)
        if importlib.util.find_spec("modules_forge"):
            from ..hosts.forge import Forge

            return Forge(extensions)
        from ..hosts.a1111 import A1111

        return A1111(extensions)

    def cache_folder(self) -> Path:
        named = unquote(self.option(settings.CACHE) or "") or unquote(os.environ.get("TRT_EXT_CACHE", ""))
        return Path(named or Path(paths_internal.models_path) / "TensorRT")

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
