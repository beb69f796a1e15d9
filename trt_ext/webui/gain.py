"""What a pass's steps have gained, by the times that the checks took. Nothing is estimated. Imports onnx."""

from __future__ import annotations

from typing import NamedTuple

import torch

from ..engines.cache import Entry
from ..engines.toolchain import REFERENCE
from ..swap import verdicts
from ..swap.outcome import Record


class Gain(NamedTuple):
    """The times are sums over the denoiser's calls whose engine and shape were timed, and leave out the others."""

    pytorch_ms: float = 0
    engine_ms: float = 0
    is_whole: bool = False  # There were no others.


def gain_of(ran: Record, device: int, attention: str) -> Gain:
    """A record counts its calls by engine and by shape, but not by both, so one engine must have made them all."""
    entry = next(iter(ran.outcomes), None)
    if len(ran.outcomes) != 1 or not isinstance(entry, Entry):
        return Gain()
    # Neither step caching's programs nor the precise kernels have times of their own.
    if ran.cached_calls or verdicts.needing_precision(entry):
        return Gain()
    place = torch.device("cpu") if entry.toolchain.runner == REFERENCE else torch.device("cuda", device)
    stored = verdicts.load(entry).get(verdicts.conditions(place, attention), {})
    calls = {need.shape: count for need, count in ran.needs.items() if need.architecture.id == entry.architecture}
    timed = [(stored[shape], count) for shape, count in calls.items() if shape in stored and stored[shape].passed]
    return Gain(
        sum(verdict.pytorch_ms * count for verdict, count in timed),
        sum(verdict.engine_ms * count for verdict, count in timed),
        sum(count for _, count in timed) == ran.outcomes[entry],
    )
