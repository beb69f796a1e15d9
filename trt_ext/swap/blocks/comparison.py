"""Judges our result for a block against the host's. Most of either is the block's input, which would hide a fault."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor

from ..call import is_finite
from ..reasons import Reason, Refused, Why

TOLERANCE = 0.02  # of what the block adds to its input
FP8_TOLERANCE = 0.25  # A lost scale is off by 1 or more.
_MOST_FORGIVEN = 0.15
_NOISE_FACTOR = 2


class Expectation:
    """What the host's block makes of these inputs. Raises `Refused` where that is not finite."""

    def __init__(self, on_host: Callable[[Sequence[Tensor]], Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        """`on_host` gets copies, since Neo's blocks overwrite their inputs."""
        self._on_host, self._inputs = on_host, inputs
        self._expected = on_host([x.clone() for x in inputs])
        if not is_finite(list(self._expected)):
            raise Refused(Reason(Why.UNCHECKED))

    def excess(self, results: Sequence[Tensor], tolerance: float) -> float | None:
        """The error of results that are further off than both the tolerance and the host's own noise allow."""
        error = max(map(_error, results, self._expected, self._inputs))
        return None if error <= tolerance or error <= self._noise else error

    @cached_property
    def _noise(self) -> float:
        """How far one rounding of its input moves the host's result.

        That is far where its layers or its attention round to 8 bits, and ours then differs from it by as much.
        """
        nudged = list(map(_nudged, self._inputs))
        results = self._on_host([x.clone() for x in nudged])
        moved = (
            result.float() - (y.float() - x.float()) for result, x, y in zip(results, self._inputs, nudged, strict=True)
        )
        noise = max(
            _error(each.to(e.dtype), e, x) for each, e, x in zip(moved, self._expected, self._inputs, strict=True)
        )
        return min(_NOISE_FACTOR * noise, _MOST_FORGIVEN)


def _nudged(x: Tensor) -> Tensor:
    signs = torch.randint(
        2, x.shape, generator=torch.Generator(x.device).manual_seed(0), device=x.device, dtype=x.dtype
    )
    return x * (1 + (2 * signs - 1) * max(torch.finfo(x.dtype).eps, torch.finfo(torch.float16).eps))


def _error(result: Tensor, expected: Tensor, x: Tensor) -> float:
    """In L2, relative to what the block adds. What the rounding of the sum itself can explain is left out.

    Trained blocks add huge values to a few tokens, which would hide the others. So the median token counts too.
    """
    if (result.shape, result.dtype) != (expected.shape, expected.dtype):
        return math.inf
    wrong, added = [], []  # by token
    for row, exact, start in zip(result, map(Tensor.float, expected), x, strict=True):
        beyond = (row - exact).abs_().sub_(exact.abs(), alpha=torch.finfo(result.dtype).eps).clamp_min_(0)
        wrong.append(beyond.norm(dim=-1).flatten())
        added.append((exact - start).norm(dim=-1).flatten())
    off, size = torch.cat(wrong), torch.cat(added).clamp_min(1e-15)
    return float(torch.maximum(off.norm() / size.norm(), (off / size).median()).nan_to_num(math.inf))
