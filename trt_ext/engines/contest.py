"""Finds the fastest of the kernels that can run one step, on that step's real operands."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .capture import BrokenCapture
from .choices import Ranking

_TIMINGS = 3
_SMALL_BYTES, _SMALL_REPEATS = 4 * 2**20, 3  # A graph's launch would outweigh one run of a small kernel.
_SAMPLED = 2**16
_WRONG = 0.1  # This only catches a kernel that does not work. Accuracy is judged on the whole network.
_SPREAD, _JITTER_MS = 1.25, 0.01
_log = logging.getLogger("trt_ext")

Work = Callable[[], Tensor]  # runs a kernel, and returns its result


class Stopwatch(Protocol):
    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        """Returns a function that repeats the work as a real step would, from a CUDA graph."""

    def milliseconds(self, replay: Callable[[], object], count: int) -> list[float]: ...

    def is_reliable(self) -> bool:
        """Whether times that are taken now can say anything about another day."""


class Standings(NamedTuple):
    ranking: Ranking
    was_disturbed: bool


def compete(works: Mapping[str, Work], stopwatch: Stopwatch) -> Standings:
    """Ranks the kernels whose result, replayed from a graph, is what the first that works gives when it is called."""
    expected: Tensor | None = None
    times: dict[str, list[float]] = {}
    was_disturbed = not stopwatch.is_reliable()
    for name, work in works.items():
        try:
            if (direct := attempt(name, work)) is None:  # It may compile kernels, which cannot be recorded.
                continue
            expected = _sample(direct) if expected is None else expected
            repeats = _SMALL_REPEATS if direct.nbytes <= _SMALL_BYTES else 1
            del direct
            measured, result = _time(work, repeats, stopwatch)
        except (torch.cuda.OutOfMemoryError, BrokenCapture):
            was_disturbed = True
            continue
        if not expected.isfinite().all():  # The operands are not finite, so no kernel can be judged.
            return Standings([name], True)
        if (result - expected).norm() <= _WRONG * expected.norm():
            times[name] = measured
        else:
            _log.debug("The kernel %s gives another result in a CUDA graph, and is not used.", name)
    was_disturbed |= any(statistics.median(each) > _SPREAD * min(each) + _JITTER_MS for each in times.values())
    return Standings(sorted(times, key=lambda name: min(times[name])), was_disturbed or not times)


def attempt(name: str, work: Work) -> Tensor | None:
    """Returns None where this torch lacks the kernel, or the kernel refuses this card or these sizes."""
    try:
        return work()
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception as error:  # A host's attention raises whatever its library likes.
        _log.debug("The kernel %s cannot run this step: %s", name, error)
        return None


def _time(work: Work, repeats: int, stopwatch: Stopwatch) -> tuple[list[float], Tensor]:
    results: list[Tensor] = []

    def repeated() -> None:
        for _ in range(repeats):
            results[:] = [work()]

    replay = stopwatch.record(repeated)
    # A kernel that launches on another stream, as some of SageAttention's do, has run now and is not in the graph.
    results[0].fill_(math.nan)
    return stopwatch.milliseconds(replay, _TIMINGS), _sample(results[0])


def _sample(result: Tensor) -> Tensor:
    return result.flatten()[:: result.numel() // _SAMPLED | 1].to(torch.float32, copy=True)
