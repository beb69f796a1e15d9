"""Runs a piece by itself, on the caller's own tensors. That is how a diffusion transformer uses its engine.

Such a piece takes one row of a batch at a time. A slice of any tensor's tokens is then contiguous, and needs no copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ..graph.nodes import RUN
from . import memory
from .binding import ALIGNMENT
from .program import Program, Step
from .schedule import Pieces

Launch = Mapping[str, Tensor]  # the operands and the result of one run, by the program's names
_MOST_LANES = 8


def launches(program: Program, name: str, operands: Sequence[Tensor], out: Tensor) -> Iterator[Launch]:
    """Each is [rows, tokens, channels], with one token for a vector, and may have one row for all of `out`'s."""
    most = program.outputs[name].max[0]
    named = {f"{name}.{index}": operand for index, operand in enumerate(operands)}
    for row in range(len(out)):
        for start in range(0, out.shape[1], most):
            span = slice(start, start + most)
            launch = {name: out[row, span]}
            for key, operand in named.items():
                own = operand[row % len(operand), span if program.inputs[key].axes[0] == RUN else slice(None)]
                launch[key] = own if _is_readable(own) else own.clone(memory_format=torch.contiguous_format)
            yield launch


def _is_readable(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0


class Lanes:
    """Gives a piece a context for each length that it has in a pass, so that none changes shape from block to block.

    The next pass takes them over for its own lengths, since TensorRT never gives a context's RAM back.
    """

    def __init__(self, new_lane: Callable[[], Pieces]) -> None:
        self._new_lane = new_lane
        self._lanes: list[Pieces] = []
        self._by_length: defaultdict[int, dict[int, Pieces]] = defaultdict(dict)  # by piece; the longest unused first
        self._in_use: set[tuple[int, int]] = set()

    def run(self, step: Step, launch: Launch) -> None:
        inputs = {own: tuple(launch[name].shape) for own, name in step.names.items() if own.startswith("input")}
        lane = self._lane(step.piece, max(map(len, launch.values())))
        scratch = torch.empty(lane.reshape(step, inputs).scratch_bytes, dtype=torch.uint8, device=lane.device)
        lane.use_scratch(step.piece, scratch.data_ptr(), len(scratch))
        lane.run(step, lambda name: launch[name].data_ptr())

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
            lane = own.pop(next(iter(own)))
        else:
            self._lanes += [self._new_lane()] if len(own) == len(self._lanes) else []
            lane = self._lanes[len(own)]
        if lane.device.type == "cuda":  # A context, or kernels for this length, are about to be made.
            memory.leave_room_for_driver(lane.device)
        return lane
