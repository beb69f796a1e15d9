"""PyTorch's kernels for the pieces that are one attention or one matrix product, and the choice between the two.

Which is faster depends on the card, the shape and PyTorch's settings. So both are timed once, and the choice is kept:
a seed must give the same pixels after a restart.
"""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.nodes import ATTENTION, FP8_PRODUCT, PRODUCT
from ..models.unet import fp8
from . import archive
from .capture import BrokenCapture, Pool

_REPEATS = 3  # in one CUDA graph, whose launch would otherwise outweigh a small kernel
_TIMINGS = 3
_LARGEST_RESULT = 32 * 2**20  # attention's stays in the graphs' pool between passes, so a larger one is made by rows
_log = logging.getLogger("trt_ext")

Work = Callable[[], object]


def run(kernel: str, out: Tensor, *operands: Tensor) -> Tensor:
    """`operands` are the piece's inputs, then its weight. The result is `out`, or a new tensor of its shape."""
    kind, *sizes = kernel.split()
    return _KERNELS[kind](out, *operands, *map(int, sizes))


def _attention(out: Tensor, q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    if out.nbytes > _LARGEST_RESULT and len(out) > 1:
        for row in (slice(index, index + 1) for index in range(len(out))):
            out[row] = _attention(out[row], q[row], k[row], v[row], heads)
        return out
    by_head = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return functional.scaled_dot_product_attention(*by_head).transpose(1, 2).contiguous().view(out.shape)


def _product(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    torch.mm(x.flatten(0, 1), weight.flatten(1).t(), out=out.flatten(0, 1))
    return out


def _fp8_product(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    scale, rows = _fp8_scale(x.device), out.flatten(0, 1)
    torch._scaled_mm(x.flatten(0, 1), weight.t(), scale, scale, out_dtype=out.dtype, use_fast_accum=True, out=rows)
    return out


@functools.cache
def _fp8_scale(device: torch.device) -> Tensor:
    return torch.full((), fp8.SCALE, dtype=torch.float32, device=device)


_KERNELS: dict[str, Callable[..., Tensor]] = {ATTENTION: _attention, PRODUCT: _product, FP8_PRODUCT: _fp8_product}


class Choices:
    """Those of one engine on one model of GPU."""

    def __init__(self, engine_path: Path, gpu_name: str) -> None:
        self._path = archive.kernels_path(engine_path, gpu_name).with_suffix(".twins")
        self._known: dict[str, bool] = {}
        self._has_news = False

    def prefers_torch(self, case: str, plan: Work, on_torch: Work, pool: Pool) -> bool:
        """`case` names the kernel and its shapes."""
        if torch.cuda.get_allocator_backend() != "native":  # a graph could then outlive the memory that cuBLAS took
            return False
        accumulates_in_fp16 = getattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False)
        case += f", torch {torch.__version__}{', fp16 accumulation' * accumulates_in_fp16}"
        if case not in self._known:
            self._known |= self._saved()  # by an earlier start, another ControlNet or another WebUI
        if case not in self._known:
            try:
                self._known[case] = _works(on_torch) and _milliseconds(on_torch, pool) < _milliseconds(plan, pool)
            except (torch.cuda.OutOfMemoryError, BrokenCapture):  # says nothing of a later day, so it is not kept
                return False
            self._has_news = True
        return self._known[case]

    def save(self) -> None:
        if self._has_news:
            self._has_news = False
            archive.write_kernels(self._path, json.dumps(self._saved() | self._known).encode())

    def _saved(self) -> dict[str, bool]:
        return json.loads(archive.read_kernels(self._path) or b"{}")


def _works(on_torch: Work) -> bool:
    try:
        on_torch()
    except torch.cuda.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:  # an older torch, or a size that it refuses
        _log.debug("PyTorch's kernel cannot stand in for a piece: %s", error)
        return False
    return True


def _milliseconds(work: Work, pool: Pool) -> float:
    def repeated() -> None:
        for _ in range(_REPEATS):
            work()

    work()  # may compile kernels, which cannot be captured
    graph, stream = pool.capture(repeated), torch.cuda.current_stream()
    marks = [stream.record_event(torch.cuda.Event(enable_timing=True))]
    for _ in range(_TIMINGS):
        graph.replay()
        marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
    stream.synchronize()
    return min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
