"""Runs a piece by itself, on the caller's own tensors. That is how a diffusion transformer uses its engine.

Such a piece takes one row of a batch at a time. A slice of any tensor's tokens is then contiguous, and needs no copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from . import memory
from .binding import ALIGNMENT
from .program import Program, Step
from .schedule import Pieces

_MOST_LANES = 8


class Launch(NamedTuple):
    length: int
    tensors: Mapping[str, Tensor]  # the operands and the result, by the program's names; each has one row


def launches(program: Program, name: str, operands: Sequence[Tensor], out: Tensor) -> list[Launch]:
    """Each is [rows, tokens, channels], with one token for a vector, and may have one row for all of `out`'s."""
    rows, length, _ = out.shape
    if length > (most := program.outputs[name].max[0]):
        spans = (slice(start, start + most) for start in range(0, length, most))
        parts = (([each[:, span] if each.shape[1] > 1 else each for each in operands], out[:, span]) for span in spans)
        return [launch for part in parts for launch in launches(program, name, *part)]
    if rows == 1 and length:
        return [_launch(name, length, operands, out)]
    by_row = (([each[row] if each.shape[0] > 1 else each for each in operands], out[row]) for row in range(rows))
    return [_launch(name, length, *each) for each in by_row if length]


def _launch(name: str, length: int, operands: Sequence[Tensor], out: Tensor) -> Launch:
    tensors = {name: out}
    for own, operand in zip(_operand_names(name, len(operands)), operands, strict=True):
        is_readable = operand.is_contiguous() and not operand.data_ptr() % ALIGNMENT
        tensors[own] = operand if is_readable else operand.clone(memory_format=torch.contiguous_format)
    return Launch(length, tensors)


@cache
def _operand_names(name: str, count: int) -> list[str]:
    return [f"{name}.{index}" for index in range(count)]


class Lanes:
    """Gives a piece a context for each length that it has in a pass, so that none changes shape from block to block.

    The next pass takes them over for its own lengths, since TensorRT never gives a context's RAM back.
    """

    def __init__(self, new_lane: Callable[[], Pieces], scratch: Callable[[int], Tensor]) -> None:
        """`scratch` gives memory of at least that many bytes, and keeps it alive."""
        self._new_lane, self._scratch = new_lane, scratch
        self._lanes: list[Pieces] = []
        self._by_length: defaultdict[int, dict[int, Pieces]] = defaultdict(dict)  # by piece; the longest unused first
        self._in_use: set[tuple[int, int]] = set()
        self._scratch_bytes: dict[tuple[int, int], int] = {}  # of each piece and length that a context is set to

    def run(self, step: Step, launch: Launch) -> None:
        lane, tensors = self._lane(step.piece, launch.length), launch.tensors
        if (size := self._scratch_bytes.get(key := (step.piece, launch.length))) is None:
            inputs = {own: tuple(tensors[name].shape[-2:]) for own, name in step.names.items() if "input" in own}
            size = self._scratch_bytes[key] = lane.reshape(step, inputs).scratch_bytes
        lane.use_scratch(step.piece, self._scratch(size).data_ptr(), size)
        lane.run(step, lambda name: tensors[name].data_ptr())

    def end_pass(self) -> None:
        self._in_use.clear()

    def _lane(self, piece: int, length: int) -> Pieces:
        own = self._by_length[piece]
        lane = own[length] = own.pop(length) if length in own else self._for_a_new_length(piece)
        self._in_use.add((piece, length))
        return lane

    def _for_a_new_length(self, piece: int) -> Pieces:
        own = self._by_length[piece]
        if own and (len(own) == _MOST_LANES or (piece, next(iter(own))) not in self._in_use):
            lane = own.pop(former := next(iter(own)))
            self._scratch_bytes.pop((piece, former), None)
        else:
            self._lanes += [self._new_lane()] if len(own) == len(self._lanes) else []
            lane = self._lanes[len(own)]
        if lane.device.type == "cuda":  # A context, or kernels for this length, are about to be made.
            memory.leave_room_for_driver(lane.device)
        return lane
