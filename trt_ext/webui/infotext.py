"""What a picture's infotext says about the engines, step caching and FP8."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ..swap.reasons import Reason, Why
from ..swap.step_caching import StepCaching
from . import settings

if TYPE_CHECKING:
    from ..swap.outcome import Outcomes, Record

# The stages of a picture in which the UNet runs. The last is a job that another extension runs within the picture's.
FIRST, HIRES, ADETAILER, INNER = STAGES = ("First", "Hires", "ADetailer", "Inner")
UNET_KEY = "UNet runner"
CACHED_KEY = "Cached calls"
_CONTROL_KEY = "Control runner"  # The ControlNet extensions take a key that starts with their name for a unit.
NETWORK_KEYS = {"vae-decoder": "VAE decoder runner", "vae-encoder": "VAE encoder runner", "upscaler": "Upscaler runner"}


def _key(stage: str, name: str) -> str:
    return name if stage == FIRST else f"{stage} {name}"


KEYS = (
    *(_key(stage, name) for stage in STAGES for name in (UNET_KEY, _CONTROL_KEY, CACHED_KEY)),
    *NETWORK_KEYS.values(),
    *(setting.infotext for setting in settings.SETTINGS if setting.infotext),
)


class _Pass(NamedTuple):
    part: str  # It is a stage, or the name of a network other than the UNet.
    ran: Record | None  # It is None where TensorRT was switched off or unavailable.
    caching: StepCaching
    unavailable: bool


@dataclass
class Infotext:
    """Keeps the passes that have shaped the picture in the making.

    The host has one dictionary for all pictures of a job, and the cells of a grid share theirs. So every key of ours
    is written anew from these passes, and none is carried over from the dictionary.
    """

    _passes: list[_Pass] = field(default_factory=list)
    _shared_by_job: int | None = None  # So many passes came before the first batch, such as img2img's encoding.
    _shared_by_batch: int | None = None  # So many came before the host turned to the batch's single pictures.
    _iteration: int | None = None

    def begin_batch(self, iteration: int) -> None:
        """Drops the passes of the previous batch. A second sampling of the same batch drops nothing."""
        if self._shared_by_job is None:
            self._shared_by_job = len(self._passes)
        elif iteration != self._iteration or self._shared_by_batch is not None:
            del self._passes[self._shared_by_job :]
        self._iteration, self._shared_by_batch = iteration, None

    def begin_picture(self) -> None:
        """Drops the passes that retouched the batch's previous picture."""
        if self._shared_by_batch is None:
            self._shared_by_batch = len(self._passes)
        del self._passes[self._shared_by_batch :]

    def add(self, part: str, ran: Record | None, caching: StepCaching | None = None, unavailable: bool = False) -> None:
        """A sampler within a sampler shares the outer one's record, which counts once."""
        if ran is None or all(ran is not known.ran for known in self._passes):
            self._passes.append(_Pass(part, ran, caching or StepCaching(), unavailable))

    def write(self, parameters: dict[str, Any]) -> None:
        for key in KEYS:
            parameters.pop(key, None)
        values = self._runners() | self._step_caching() | self._fp8()
        parameters.update({key: value for key, value in values.items() if value != ""})

    def _runners(self) -> dict[str, Any]:
        values = {}
        for part in dict.fromkeys(each.part for each in self._passes):
            records = self._records(part)
            runner = _summary([ran.outcomes for ran in records], any(ran.used_fp8 for ran in records))
            if part in NETWORK_KEYS:
                values[NETWORK_KEYS[part]] = runner
            elif any(each.unavailable for each in self._passes if each.part == part):
                values[_key(part, UNET_KEY)] = "PyTorch (unavailable)"
            elif any(set(ran.outcomes) != {Reason(Why.UNSUPPORTED)} for ran in records):
                values[_key(part, UNET_KEY)] = runner
                values[_key(part, _CONTROL_KEY)] = _summary([ran.control_outcomes for ran in records])
        return values

    def _step_caching(self) -> dict[str, Any]:
        caching = next((each.caching for each in self._passes if each.ran and each.ran.cached_calls), None)
        if caching is None:
            return {}
        # The hosts paste the interval with int(), which does not take "3.0".
        chosen = (int(caching.interval), caching.start, caching.end)
        values: dict[str, Any] = dict(zip(settings.STEP_CACHING_KEYS, chosen, strict=True))
        calls = {stage: sum(ran.cached_calls for ran in self._records(stage)) for stage in self._stages()}
        values |= {_key(stage, CACHED_KEY): count for stage, count in calls.items()}
        without = [stage for stage, count in calls.items() if not count and not self._would_repeat(stage, caching)]
        return values | {settings.WITHOUT_STEP_CACHING_KEY: " + ".join(without)}

    def _fp8(self) -> dict[str, Any]:
        without = [stage for stage in self._stages() if not any(ran.used_fp8 for ran in self._records(stage))]
        if without == self._stages():
            return {}
        return {settings.FP8_KEY: True, settings.WITHOUT_FP8_KEY: " + ".join(without)}

    def _would_repeat(self, stage: str, caching: StepCaching) -> bool:
        """Whether the stage ran wholly on engines with these values, so that only its steps kept it from caching."""
        return all(
            each.ran and each.caching == caching and each.ran.was_wholly_on_engines
            for each in self._passes
            if each.part == stage
        )

    def _stages(self) -> list[str]:
        return [stage for stage in STAGES if any(each.part == stage for each in self._passes)]

    def _records(self, part: str) -> list[Record]:
        return [each.ran for each in self._passes if each.part == part and each.ran]


def _summary(outcomes: list[Outcomes], used_fp8: bool = False) -> str:
    if not outcomes:  # TensorRT may be switched off because onnx, which the next line imports, is broken.
        return ""
    from .summary import summary

    return summary(sum(outcomes, Counter()), used_fp8)
