"""`Engine`, with what only the swap needs of it."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ..engines.binding import Binding
from ..engines.program import Program
from ..utilities import Engine


class SwapEngine(Engine):
    @property
    def is_loaded(self) -> bool:
        """It is not, where loading it anew has failed."""
        return self._runner is not None

    @property
    def program(self) -> Program:
        return self._loaded().program

    def outputs_of(self, program: Program, inputs: Mapping[str, Tensor], weights: Binding) -> list[Tensor]:
        """`program` is its own, or a part of that. A batch past its range is run in parts."""
        rows, most = len(inputs["sample"]), program.inputs["sample"].max[0]
        if rows <= most:
            return list(self._run(program, inputs, weights).values())
        count = -(-rows // most)  # equal parts share one set of buffers
        parts = zip(*(value.tensor_split(count) for value in inputs.values()), strict=True)
        outputs = [self._run(program, dict(zip(inputs, part, strict=True)), weights).values() for part in parts]
        return list(map(torch.cat, zip(*outputs, strict=True)))

    def _make_room(self) -> None:
        """The cache names a file by what it holds, so this engine, unlike any `Engine`, is safe to read again."""
        if self._loaded().is_worn:
            self.load(self._loaded().device)
        super()._make_room()
