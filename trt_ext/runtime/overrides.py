"""The user's overrides. They are environment variables, so that child processes inherit them."""

from __future__ import annotations

import argparse
import json
import os
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .problems import LoadError
from .wheels import PRODUCTS, Product

PRODUCT_VARIABLE, FOLDER_VARIABLE = "TRT_EXT_TENSORRT", "TRT_EXT_TENSORRT_DIR"
PRODUCT_SETTING, FOLDER_SETTING = "trt_ext_tensorrt", "trt_ext_tensorrt_dir"
PRODUCT_CHOICES = ("Automatic", *(product.title for product in PRODUCTS.values()))
_applied: tuple[Mapping[str, Any], dict[str, str]] = {}, {}  # The host's settings, and the variables made of them.


def chosen_product() -> Product | None:
    name = os.environ.get(PRODUCT_VARIABLE, "").strip().lower()
    if name and name not in PRODUCTS:
        raise LoadError("bad_choice", f"{PRODUCT_VARIABLE}={os.environ[PRODUCT_VARIABLE]}")
    return PRODUCTS.get(name)


def chosen_folder() -> Path | None:
    text = unquote(os.environ.get(FOLDER_VARIABLE, ""))
    return Path(os.path.expanduser(text)).absolute() if text else None  # noqa: PTH111 (Path's raises on "~typo")


def unquote(path: str) -> str:
    """Explorer's "Copy as path" adds quotes, and cmd's `set` keeps them."""
    return path.strip().strip('"')


def apply_settings(settings: Mapping[str, Any]) -> None:
    """Copies the WebUI's settings into the variables. A setting left at its default leaves its variable alone."""
    global _applied
    _applied = settings, _variables(settings)
    os.environ.update(_variables(settings))


def changed_settings() -> list[str]:
    """Describes each setting that the user has changed since it was applied. The host edits its mapping in place."""
    settings, before = _applied
    now = _variables(settings)
    return [
        f"{setting}: {before.get(name, '(default)')} -> {now.get(name, '(default)')}"
        for setting, name in ((PRODUCT_SETTING, PRODUCT_VARIABLE), (FOLDER_SETTING, FOLDER_VARIABLE))
        if before.get(name) != now.get(name)
    ]


def _variables(settings: Mapping[str, Any]) -> dict[str, str]:
    product = next((each.name for each in PRODUCTS.values() if each.title == settings.get(PRODUCT_SETTING)), "")
    values = {PRODUCT_VARIABLE: product, FOLDER_VARIABLE: unquote(str(settings.get(FOLDER_SETTING) or ""))}
    return {name: value for name, value in values.items() if value}


def launcher_flags() -> list[str]:
    """The host's flags as far as its installers can see them, split as the host splits them."""
    return shlex.split(os.environ.get("COMMANDLINE_ARGS", ""))


def data_folder(extension: Path) -> Path:
    """The one with the host's config.json and extensions/, which --data-dir moves together."""
    return extension.parent.parent if extension.parent.name == "extensions" else Path.cwd()


def saved_settings(extension: Path) -> dict[str, Any]:
    """The host's settings file, read without the host."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--ui-settings-file", type=Path, default=data_folder(extension) / "config.json")
    try:
        return dict(json.loads(parser.parse_known_args(launcher_flags())[0].ui_settings_file.read_bytes()))
    except (OSError, ValueError, TypeError):  # the first start, or a damaged file, which the host reports
        return {}
