"""The extension's settings, which the host stores."""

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
WITHOUT_STEP_CACHING, WITHOUT_FP8 = "trt_ext_without_step_caching", "trt_ext_without_fp8"
# These are keys of the infotext.
FP8_KEY, WITHOUT_STEP_CACHING_KEY, WITHOUT_FP8_KEY = "FP8", "Without step caching", "Without FP8"

# Apply settings writes back every value that the Settings page holds, however long ago that page was loaded. So the
# settings that the tab or its routes change have no control there.
CHOSEN_IN_TAB = (FP8, WITHOUT_FP8, *STEP_CACHING, WITHOUT_STEP_CACHING)
SEE_TAB = "FP8 and step caching are chosen in the TensorRT tab."
SECTION = "trt_ext"

BACKGROUND, WAIT, MANUAL = "In the background", "Jobs wait for them", "Only when I ask"


class Setting(NamedTuple):
    key: str
    default: Any
    label: str
    note: str = ""
    choices: tuple[str, ...] = ()
    slider: tuple[float, float, float] | None = None  # These are its minimum, maximum and step.
    infotext: str | None = None  # A picture records the value under this key, and pasting restores it.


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
    Setting(WITHOUT_STEP_CACHING, "", "Passes without step caching", infotext=WITHOUT_STEP_CACHING_KEY),
    Setting(WITHOUT_FP8, "", "Passes without FP8", infotext=WITHOUT_FP8_KEY),
    Setting(BUDGET, 20.0, "Disk budget for engines, in GB", "only limits baking; 0 means no limit"),
    Setting(CACHE, "", "Folder for engines", "empty means models/TensorRT; needs a restart"),
    Setting(PRODUCT_SETTING, PRODUCT_CHOICES[0], "Kind of TensorRT", "needs a restart", PRODUCT_CHOICES),
    Setting(FOLDER_SETTING, "", "Folder of a TensorRT unpacked by hand", "usually empty; needs a restart"),
)
STEP_CACHING_KEYS = [setting.infotext for setting in SETTINGS if setting.infotext and setting.key in STEP_CACHING]
