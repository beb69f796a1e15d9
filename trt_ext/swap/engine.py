"""A loaded engine that runs a batch past its range in parts."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from ..engines.binding import Binding
from ..engines.loaded import LoadedEngine
from ..engines.program import Program


class SwapEngine(LoadedEngine):
    def outputs_of(self, program: Program, inputs: Mapping[str, Tensor], weights: Binding) -> list[Tensor]:
        rows, most = len(inputs["sample"]), program.inputs["sample"].max[0]
        inputs = {name: value for name, value in inputs.items() if name in program.inputs}
        count = -(-rows // most)  # equal parts share one set of buffers
        parts = zip(*(value.tensor_split(count) for value in inputs.values()), strict=True)
        outputs = [self.run(dict(zip(inputs, part, strict=True)), weights, part=program).values() for part in parts]
        return list(map(torch.cat, zip(*outputs, strict=True)))
