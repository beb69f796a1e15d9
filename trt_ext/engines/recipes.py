"""The build of a network whose graph we write ourselves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from ..networks import pieces
from ..networks.architecture import Design
from ..networks.graph import Dim, Graph
from ..networks.graphs import graph_of
from ..networks.onnx_file import to_model
from ..runtime.gpu import gpu
from . import archive
from .jobs import Progress
from .plans import build_plan
from .profile import Profile
from .program import Program, Role, Step, TensorSpec
from .toolchain import REFERENCE, Toolchain


@dataclass(frozen=True)
class GraphRecipe:
    architecture: Design
    profile: Profile
    toolchain: Toolchain
    baked: bool = False  # the weights then lie beside the engine being written, as KEY.npy

    def bakes(self, shape: Sequence[object]) -> bool:
        """Biases and gains stay inputs, out of reach of fusions: one in TensorRT for RTX 1.6 loses a constant bias."""
        return self.baked and len(shape) > 1

    def write(self, path: Path, progress: Progress) -> None:
        progress("graph", 0)
        graph = graph_of(self.architecture, self.toolchain.dtype)
        if self.profile.has_one_size and not self.profile.is_fixed:
            graph.open_seams()  # one dynamic input gets a whole piece slower kernels
        parts = list(pieces.cut(graph))

        def weight(key: str) -> np.ndarray:
            return np.load(path.with_name(f"{key}.npy"))

        forms = [None if self.baked else to_model(piece).SerializeToString() for piece, _ in parts]
        total = len(parts) if self.baked else len(set(forms))
        built: dict[bytes | None, int] = {}
        steps = []
        with archive.writing(path) as file:
            progress("build", 0)
            for (piece, names), form in zip(parts, forms, strict=True):
                baked = [name for name in piece.weights if self.bakes(piece.types[name].shape)]
                if form is None or form not in built:
                    stored = [numpy_helper.from_array(weight(names[name]), name) for name in baked]
                    built[form] = file.add_piece(self._compile(piece, to_model(piece, stored).SerializeToString()))
                    progress("build", (built[form] + 1) / total)
                steps.append(Step(built[form], {name: names[name] for name in names if name not in baked}))
            unbaked = [key for key in graph.weights if not self.bakes(graph.types[key].shape)]
            tensors = (
                *(self._spec(graph, name, "input") for name in graph.inputs),
                *(self._spec(graph, name, "output") for name in graph.outputs),
                *(self._spec(graph, key, "weight") for key in ([] if self.baked else unbaked)),
            )
            held = {key: weight(key) for key in unbaked} if self.baked else {}
            file.finish(Program(self.toolchain.runner, tensors, tuple(steps)), held)

    def _compile(self, piece: Graph, model: bytes) -> bytes:
        if self.toolchain.runner == REFERENCE:
            return model
        return build_plan(model, [{name: self._sizes(piece, name) for name in piece.inputs}], gpu())

    def _sizes(self, graph: Graph, name: str) -> list[tuple[int, ...]]:
        return [graph.types[name].sizes(corner._asdict()) for corner in self.profile.corners]

    def _spec(self, graph: Graph, name: str, role: Role) -> TensorSpec:
        dtype, shape = graph.types[name]
        low, best, high = self._sizes(graph, name)
        return TensorSpec(
            name, role, dtype, low, best, high, tuple(str(d) if isinstance(d, Dim) else "" for d in shape)
        )
