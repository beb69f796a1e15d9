"""Finds NVIDIA's extension where it is enabled beside this one."""

from __future__ import annotations

from pathlib import Path

from .overrides import data_folder, saved_settings

_NAME = "Stable-Diffusion-WebUI-TensorRT"


def enabled_copies(extension: Path) -> list[Path]:
    """`extension` is our own folder."""
    settings = saved_settings(extension)
    if settings.get("disable_all_extensions") in ("all", "extra"):
        return []
    disabled = settings.get("disabled_extensions") or ()
    try:
        folders = sorted((data_folder(extension) / "extensions").iterdir())
        return [folder for folder in folders if folder.name not in disabled and _is_a_copy(folder)]
    except OSError:  # outside a WebUI
        return []


def _is_a_copy(folder: Path) -> bool:
    """Under its own name, or renamed. Uninstalling on Windows can leave the folder with nothing but .git."""
    if folder.name.startswith(_NAME):
        return any(folder.glob("*.py")) and not (folder / "trt_ext").is_dir()
    return (folder / "ui_trt.py").is_file() and (folder / "model_manager.py").is_file()
