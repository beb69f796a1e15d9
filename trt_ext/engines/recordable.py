"""Finds out, without a capture, whether a host's attention can be recorded in a CUDA graph.

Some of SageAttention's kernels launch on the default stream, whichever is the current one. During a capture such a
kernel runs at once. Under cudaMallocAsync its memory does not exist yet, and the GPU is lost until a restart.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ..errors import RunError
from . import memory
from .choices import size_class

_DELAYS = (2 * 10**7, 2 * 10**8, 2 * 10**9)  # in the GPU's cycles. The last, about a second, outlasts any stall.
_WRONG = 0.1
_known: dict[object, bool] = {}  # It is never saved, since the library may be another after a restart.


def if_recordable(attend: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """Raises `RunError` where it is not. The first call for a class of shapes must come outside a capture."""
    case = attend, heads, q.device, q.shape[2], size_class(q.shape[1]), size_class(k.shape[1])
    if case not in _known:
        _known[case] = not q.is_cuda or _keeps_to_the_stream(lambda *qkv: attend(*qkv, heads), (q, k, v))
    if not _known[case]:
        raise RunError("It waits for the GPU or launches on the default stream, so it cannot be in a CUDA graph.")
    return attend(q, k, v, heads)


def _keeps_to_the_stream(attend: Callable[..., Tensor], like: Sequence[Tensor]) -> bool:
    """It is called on a stream that fills the operands late, so a kernel on the default stream comes too early."""
    device = like[0].device
    caller, default = torch.cuda.current_stream(device), torch.cuda.default_stream(device)
    operands = [torch.empty_like(each[:1]) for each in like]
    fill = partial(_fill, operands, torch.Generator(device).manual_seed(0))
    for delay in _DELAYS:
        fill()
        attend(*operands)  # It may compile kernels. What it leaves in memory is from other operands than the next.
        caller.synchronize()
        with torch.cuda.stream(late := memory.workspace(device).beside()):
            try:
                torch.cuda._sleep(delay)
                awake = late.record_event()
                fill()
                result = attend(*operands)
                default.synchronize()
                was_in_time = not awake.query()
            finally:
                late.synchronize()
        if was_in_time:
            expected = attend(*operands).float()
            return bool((result - expected).norm() <= _WRONG * expected.norm())
    return False


def _fill(operands: Sequence[Tensor], generator: torch.Generator) -> None:
    for each in operands:
        each.normal_(generator=generator)
