"""The extension's settings, as rows for the host's Settings page."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..runtime.overrides import FOLDER_SETTING, PRODUCT_CHOICES, PRODUCT_SETTING
from ..swap.step_caching import LONGEST_INTERVAL

ENABLED = "trt_ext_enabled"
VAE = "trt_ext_vae"
UPSCALERS = "trt_ext_upscalers"
PREPARATION = "trt_ext_preparation"
BUDGET = "trt_ext_disk_budget"
CACHE = "trt_ext_cache"
FP8 = "trt_ext_fp8"
STEP_CACHING = ("trt_ext_step_caching", "trt_ext_step_caching_from", "trt_ext_step_caching_to")
FP8_KEY = "FP8"  # in the infotext

BACKGROUND, WAIT, MANUAL = "In the background", "Jobs wait for them", "Only when I ask"


class Setting(NamedTuple):
    key: str
    default: Any
    label: str
    note: str = ""
    choices: tuple[str, ...] = ()
    slider: tuple[float, float, float] | None = None  # its minimum, maximum and step
    infotext: str | None = None  # the key under which a picture records it, and from which it is restored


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
    Setting(FP8, False, "Use FP8", "changes the picture; needs an RTX 40 card or a later one", infotext=FP8_KEY),
    Setting(
        STEP_CACHING[0],
        1,
        "Step caching: interval",
        "1 is off; above that it changes the picture",
        slider=(1, LONGEST_INTERVAL, 1),
        infotext="Step caching",
    ),
    Setting(
        STEP_CACHING[1], 0.0, "Step caching: from", "0 is pure noise", slider=(0, 1, 0.05), infotext="Step caching from"
    ),
    Setting(
        STEP_CACHING[2],
        1.0,
        "Step caching: to",
        "1 is the finished picture",
        slider=(0, 1, 0.05),
        infotext="Step caching to",
    ),
    Setting(BUDGET, 20.0, "Disk budget for engines, in GB", "0 means no limit"),
    Setting(CACHE, "", "Folder for engines", "empty means models/TensorRT; needs a restart"),
    Setting(PRODUCT_SETTING, PRODUCT_CHOICES[0], "Kind of TensorRT", "needs a restart", PRODUCT_CHOICES),
    Setting(FOLDER_SETTING, "", "Folder of a TensorRT unpacked by hand", "usually empty; needs a restart"),
)
STEP_CACHING_KEYS = [setting.infotext for setting in SETTINGS if setting.infotext and setting.key in STEP_CACHING]
