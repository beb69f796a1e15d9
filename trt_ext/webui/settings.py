"""The extension's settings, as rows for the host's Settings page."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..runtime.overrides import FOLDER_SETTING, PRODUCT_CHOICES, PRODUCT_SETTING

ENABLED = "trt_ext_enabled"
VAE = "trt_ext_vae"
UPSCALERS = "trt_ext_upscalers"
PREPARATION = "trt_ext_preparation"
BUDGET = "trt_ext_disk_budget"
CACHE = "trt_ext_cache"

BACKGROUND, WAIT, MANUAL = "In the background", "Jobs wait for them", "Only when I ask"


class Setting(NamedTuple):
    key: str
    default: Any
    label: str
    note: str = ""
    choices: tuple[str, ...] = ()


SETTINGS = (
    Setting(ENABLED, True, "Use TensorRT"),
    Setting(VAE, True, "Use it for the VAE too"),
    Setting(UPSCALERS, True, "Use it for ESRGAN upscalers too"),
    Setting(
        PREPARATION,
        BACKGROUND,
        "Prepare engines",
        "if jobs wait, a seed always gives the same pixels",
        (BACKGROUND, WAIT, MANUAL),
    ),
    Setting(BUDGET, 20.0, "Disk budget for engines, in GB", "0 means no limit"),
    Setting(CACHE, "", "Folder for engines", "empty means models/TensorRT; needs a restart"),
    Setting(PRODUCT_SETTING, PRODUCT_CHOICES[0], "Kind of TensorRT", "needs a restart", PRODUCT_CHOICES),
    Setting(FOLDER_SETTING, "", "Folder of a TensorRT unpacked by hand", "usually empty; needs a restart"),
)
