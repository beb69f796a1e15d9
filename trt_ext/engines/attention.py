"""Runs an attention that is no step of a program, on the fastest of SDPA's back ends and the host's own."""

from __future__ import annotations

from functools import lru_cache, partial

import torch
from torch import Tensor

from ..errors import RunError
from ..graph.nodes import ATTENTION
from .choices import Choices, case_of
from .contest import Stopwatch, attempt, compete
from .program import Sizes
from .torch_kernels import Attend, HostAttention, attentions


def attend_fastest(
    choices: Choices, stopwatch: Stopwatch, host: HostAttention | None, heads: int, *qkv: Tensor
) -> Tensor:
    """The candidates are timed once for each class of shapes."""
    works = {name: partial(_result, attend, heads, *qkv) for name, attend in attentions(host).items()}
    case = _case(heads, tuple(each.shape for each in qkv), qkv[0].dtype, tuple(works))
    if (ranking := choices.get(case)) is None:
        ranking, was_disturbed = compete(works, stopwatch)
        if ranking:
            choices.put(case, ranking, for_good=not was_disturbed)
            choices.save()
    for name in ranking or works:  # Operands that are not finite leave no ranking.
        if (result := attempt(name, works[name])) is not None:
            return result
    raise RunError("No attention kernel takes these sizes. Use a smaller size.")


@lru_cache(maxsize=16)
def _case(heads: int, shapes: tuple[Sizes, ...], dtype: torch.dtype, names: tuple[str, ...]) -> str:
    return case_of(f"{ATTENTION} {heads}", shapes, (), (str(dtype), f"torch {torch.__version__}", *names))


def _result(attend: Attend, heads: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return attend(q, k, v, heads).to(q.dtype).contiguous().view(q.shape)
