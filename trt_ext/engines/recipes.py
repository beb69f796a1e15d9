"""The build of a network whose graph we write ourselves."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from ..errors import LoadError
from ..graph import pieces
from ..graph.nodes import ATTENTION, GROUP_NORM, RUN, RUN_SIZES, Dim, Graph
from ..graph.onnx_file import to_model
from ..models.architecture import Design
from ..models.features import Features
from ..models.table import graph_of
from ..runtime.flavours import flavour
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
    relatives: tuple[Path, ...] = ()  # engines of the same toolchain, whose pieces are not built again

    def bakes(self, shape: Sequence[object]) -> bool:
        """Biases and gains stay inputs, out of reach of fusions: one in TensorRT for RTX 1.6 loses a constant bias."""
        return self.baked and len(shape) > 1

    def write(self, path: Path, progress: Progress) -> None:
        progress("graph", 0)
        graph = graph_of(self.architecture, self.toolchain.dtype)
        # With its weight baked in, each product would be a plan of its own.
        parts = list(pieces.cut(graph, [ATTENTION, GROUP_NORM]) if self.baked else pieces.cut(graph))

        def weight(key: str) -> np.ndarray:
            return np.load(path.with_name(f"{key}.npy"))

        def baked_of(part: pieces.Piece) -> list[str]:
            return [name for name in part.graph.weights if self.bakes(part.graph.types[name].shape)]

        def compiled(form: str, part: pieces.Piece) -> bytes:
            if form in borrowed:
                return borrowed[form]
            stored = [numpy_helper.from_array(weight(part.names[name]), name) for name in baked_of(part)]
            return self._compile(part.graph, to_model(part.graph, stored).SerializeToString())

        forms = [f"baked {index}" if baked_of(part) else self._id_of(part.graph) for index, part in enumerate(parts)]
        distinct = dict(zip(forms, parts, strict=True))
        borrowed = self._borrow(distinct)
        builders = 1 if self.toolchain.runner == REFERENCE else flavour().builds_at_once
        with archive.writing(path) as file, ThreadPoolExecutor(builders) as pool:
            progress("build", 0)
            built: dict[str, int] = {}
            for form, plan in zip(distinct, pool.map(compiled, distinct, distinct.values()), strict=True):
                built[form] = file.add_piece(plan)
                progress("build", len(built) / len(distinct))
            steps = []
            for part, form in zip(parts, forms, strict=True):
                baked = baked_of(part)
                names = {name: part.names[name] for name in part.names if name not in baked}
                steps.append(Step(built[form], names, part.kernel))
            unbaked = [key for key in graph.weights if not self.bakes(graph.types[key].shape)]
            tensors = (
                *(self._spec(graph, name, "input") for name in graph.inputs),
                *(self._spec(graph, name, "output") for name in graph.outputs),
                *(self._spec(graph, key, "weight") for key in ([] if self.baked else unbaked)),
            )
            held = {key: weight(key) for key in unbaked} if self.baked else {}
            ids = () if self.baked else tuple(distinct)
            program = Program(self.toolchain.runner, tensors, tuple(steps), piece_ids=ids, slices=self._slices(graph))
            file.finish(program, held)

    def _slices(self, graph: Graph) -> dict[str, tuple[TensorSpec, ...]]:
        """Baked weights and features change the pieces, so that a part no longer begins and ends between two."""
        if self.baked or replace(self.architecture.features, circular=False) != Features():
            return {}
        return {
            key: (*(self._spec(graph, name, "input") for name in part.inputs), self._spec(graph, part.output, "output"))
            for key, part in graph.parts.items()
        }

    def _id_of(self, piece: Graph) -> str:
        """Covers all that the piece's plan depends on, but for the toolchain."""
        ranges = [self._sizes(piece, name) for name in piece.inputs]
        return hashlib.sha256(to_model(piece).SerializeToString() + repr(ranges).encode()).hexdigest()[:24]

    def _borrow(self, wanted: Collection[str]) -> dict[str, bytes]:
        found: dict[str, bytes] = {}
        for path in self.relatives:
            with suppress(LoadError):  # What is damaged or has just been removed is built anew.
                file = archive.EngineFile(path)
                ids = file.program.piece_ids if file.program else ()
                if any(each in wanted and each not in found for each in ids):
                    found |= {each: plan for each, plan in zip(ids, file.pieces(), strict=True) if each in wanted}
        return found

    def _compile(self, piece: Graph, model: bytes) -> bytes:
        if self.toolchain.runner == REFERENCE:
            return model
        return build_plan(model, [{name: self._sizes(piece, name) for name in piece.inputs}], gpu())

    def _sizes(self, graph: Graph, name: str) -> list[tuple[int, ...]]:
        corners = zip(self.profile.corners, RUN_SIZES, strict=True)
        return [graph.types[name].sizes({**corner._asdict(), RUN: run}) for corner, run in corners]

    def _spec(self, graph: Graph, name: str, role: Role) -> TensorSpec:
        dtype, shape = graph.types[name]
        low, best, high = self._sizes(graph, name)
        return TensorSpec(
            name, role, dtype, low, best, high, tuple(str(d) if isinstance(d, Dim) else "" for d in shape)
        )
