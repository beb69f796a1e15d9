"""Finds the fastest of the kernels that can run one step, on that step's real operands."""

from __future__ import annotations

import logging
import math
import statistics
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .capture import BrokenCapture
from .choices import Ranking

_TIMINGS = 3
_SMALL_BYTES, _SMALL_REPEATS = 4 * 2**20, 3  # A graph's launch would outweigh one run of a small kernel.
_LARGE_BYTES = 32 * 2**20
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


def compete(works: Mapping[str, Work], stopwatch: Stopwatch, always_recorded: bool = False) -> Standings:
    """Ranks the kernels that give the first finite result again when they are replayed.

    One with a large result needs no graph to be timed, and could leave as much in the graphs' pool. So it gets one
    only with `always_recorded`.
    """
    expected: Tensor | None = None
    times: dict[str, list[float]] = {}
    was_disturbed = not stopwatch.is_reliable()
    for name, work in works.items():
        try:
            if (direct := attempt(name, work)) is None:  # It may compile kernels, which cannot be recorded.
                continue
            sample, size = _sampled(direct).to(torch.float32, copy=True), direct.nbytes
            del direct
            if not sample.isfinite().all():  # The kernel is at fault, or else its operands are.
                continue
            expected = sample.clone() if expected is None else expected
            replay = partial(_repeat, work, _SMALL_REPEATS if size <= _SMALL_BYTES else 1, sample)
            is_recorded = always_recorded or size <= _LARGE_BYTES
            measured = stopwatch.milliseconds(stopwatch.record(replay) if is_recorded else replay, _TIMINGS)
        except (torch.cuda.OutOfMemoryError, BrokenCapture):
            was_disturbed = True
            continue
        if (sample - expected).norm() <= _WRONG * expected.norm():
            times[name] = measured
        else:
            _log.debug("The kernel %s gives another result, and is not used.", name)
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


def _repeat(work: Work, repeats: int, sample: Tensor) -> None:
    """Leaves nothing but `sample`, since memory that a graph allocates may exist only while that graph runs."""
    for _ in range(repeats - 1):
        work()
    sampled = _sampled(work())
    sample.copy_(sampled)
    # A kernel that launches on another stream, as some of SageAttention's do, runs once and is not in the graph.
    sampled.fill_(math.nan)


def _sampled(result: Tensor) -> Tensor:
    return result.view(-1)[:: result.numel() // _SAMPLED | 1]
