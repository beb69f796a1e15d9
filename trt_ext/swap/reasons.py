"""Why a call ran on PyTorch."""

from __future__ import annotations

from enum import Enum
from typing import NamedTuple

GTX_16_ADVICE = (
    "It uses float32. On a GTX 16 card, start Forge or reForge with --all-in-fp16, Forge Neo with --force-fp16, or"
    " A1111 without --no-half. If pictures then turn black, go back."
)


class Why(Enum):
    """Whole sentences without values, so that they can be translated. The values go into `Reason.detail`."""

    UNSUPPORTED = "TensorRT has no engine for this kind of model."
    UNAVAILABLE = "TensorRT cannot be used on this machine."
    MODIFIED = "Something has changed the model in a way that the engine would ignore."
    FEATURE = "This call uses a feature that the engine would ignore."
    CHANGING = "The model's weights keep changing between calls, as with a LoRA for each region."
    NO_GPU = "The model's weights are not all on the GPU."
    PRECISION = "The model computes in a precision that its engines lack."
    NO_MEMORY = "There is not enough free VRAM for the engine."
    NO_ENGINE = "There is no engine for this model yet."
    NO_FEATURE_ENGINE = "There is no engine for these features yet."
    NOT_COVERED = "No engine covers this size."
    UNCHECKED = "PyTorch's own result is not finite, so the engine cannot be checked against it."
    WRONG = "The engine's result differs from PyTorch's."
    SLOWER = "PyTorch is faster than the engines for this size."
    TIMING = "Two steps ran on PyTorch, to see whether it is faster."
    FAILED = "The engine failed."
    NOT_FINITE = "The engine's result was not finite, so PyTorch did that step again."
    BYPASSED = "The calls no longer reach the engine."
    NO_FP8 = "FP8 needs an RTX 40 card or a later one."
    NO_FP8_WEIGHTS = "FP8 cannot be used with weights that are stored like these, or with this kind of LoRA."
    FP8_SLOWER = "The engine is faster without FP8 for this size."
    UNCALIBRATED = "FP8 could not be calibrated on this model."
    CONTROLNET = "The ControlNet model is not one that the engine can run as it is."
    VAE = "The VAE is not one that the engine can run as it is."
    UPSCALER = "The upscaler is not one that the engine can run as it is."


class Reason(NamedTuple):
    why: Why
    detail: str = ""
    culprit: str = ""  # the feature or extension behind it, as the user knows it

    def __str__(self) -> str:
        return f"{self.why.value} {self.detail}".strip()


class Refused(Exception):
    """An engine cannot take this call."""

    def __init__(self, reason: Reason) -> None:
        self.reason = reason


def wrong_precision(precision: str, gpu_name: str) -> Reason:
    """The three Forges choose fp32 for a GTX 16 by themselves, so there the user has no flag to drop."""
    needs_a_flag = precision == "float32" and "GTX 16" in gpu_name
    return Reason(Why.PRECISION, GTX_16_ADVICE if needs_a_flag else f"It uses {precision}.")


def unusable(what: str) -> Refused:
    """For a call that has `what`."""
    return Refused(Reason(Why.FEATURE, f"It has {what}."))


def using(feature: str) -> Reason:
    """For a feature that the user has switched on, by the name that the page gives it."""
    return Reason(Why.FEATURE, f"It has {feature}.", feature)
