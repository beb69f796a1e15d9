"""What an engine takes and gives, and the order in which its pieces run."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..errors import ProfileError, RunError
from ..graph.nodes import ATTENTION

Sizes = tuple[int, ...]
Corners = tuple[Sizes, Sizes, Sizes]  # an input's minimum, optimum and maximum shape
Ranges = Mapping[str, Sequence[Sequence[int]]]  # the same, by name, as callers give it
Role = Literal["input", "weight", "output"]

SHARDS = 4  # So many processes can compile an engine's kernels. Threads would gain nothing.
ITEM_BYTES = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8_e4m3fn"), 1),
    **dict.fromkeys(("int16", "float16", "bfloat16"), 2),
    **dict.fromkeys(("int32", "float32"), 4),
    **dict.fromkeys(("int64", "float64"), 8),
}
_TORCH_TYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16", "FP8": "float8_e4m3fn"}


def torch_type(dtype: Any) -> str:
    """Torch's name for one of TensorRT's types."""
    return _TORCH_TYPES.get(dtype.name, dtype.name.lower())


class TensorInfo(NamedTuple):
    """An input or output, as users see it."""

    name: str
    dtype: str
    shape: Sizes  # -1 where it varies
    bytes: int | None  # for the largest inputs; None where that is not known before a run

    @classmethod
    def of(cls, name: str, dtype: str, shapes: Sequence[Sizes], largest: Sizes | None = None) -> TensorInfo:
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True))
        largest = largest or max(shapes, key=math.prod)
        known = -1 not in largest and dtype in ITEM_BYTES
        return cls(name, dtype, shape, math.prod(largest) * ITEM_BYTES[dtype] if known else None)


class TensorSpec(NamedTuple):
    name: str
    role: Role  # an input is copied in at each call; a weight is read where it lies
    dtype: str
    min: Sizes  # -1 where an output's size is known only from the inputs
    opt: Sizes
    max: Sizes
    axes: tuple[str, ...] = ()  # axes of the same name must be of the same size

    def __str__(self) -> str:
        sizes = f"{self.opt}" if self.min == self.max else f"min={self.min} opt={self.opt} max={self.max}"
        return f"{self.role:6} {self.name}: {self.dtype} {sizes}"


class Step(NamedTuple):
    piece: int
    names: dict[str, str]  # the program's name for each tensor of the piece
    kernel: str = ""  # where the piece is one that other kernels can run too; see `torch_kernels.py`


def _specs(data: Sequence[Sequence[Any]]) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec._make(tuple(item) if isinstance(item, list) else item for item in spec) for spec in data)


@dataclass(frozen=True)
class Program:
    runner: str
    tensors: tuple[TensorSpec, ...]
    steps: tuple[Step, ...]
    profiles: tuple[dict[str, Corners], ...] = ()  # only of somebody's model; `tensors` shows the first
    bounds: dict[str, Sizes] = field(default_factory=dict)  # outputs' shapes for the largest inputs, where known
    piece_ids: tuple[str, ...] = ()  # equal where another engine can use the same plan; empty where none can
    slices: dict[str, tuple[TensorSpec, ...]] = field(default_factory=dict)  # each part's inputs, then its output

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Program:
        profiles = [
            {name: (tuple(low), tuple(best), tuple(high)) for name, (low, best, high) in profile.items()}
            for profile in data["profiles"]
        ]
        bounds = {name: tuple(shape) for name, shape in data["bounds"].items()}
        steps = tuple(Step(*step) for step in data["steps"])
        piece_ids = tuple(data.get("piece_ids", ()))  # Release 0.1.0 recorded none, and no slices.
        slices = {key: _specs(ends) for key, ends in data.get("slices", {}).items()}
        return cls(data["runner"], _specs(data["tensors"]), steps, tuple(profiles), bounds, piece_ids, slices)

    def slice(self, key: str) -> Program:
        """The steps that lead from a part's inputs to its output, as a program of their own."""
        if key not in self.slices:
            raise RunError(f"This engine cannot run {key} alone. Build it again.")
        *inputs, output = ends = self.slices[key]
        steps = self.steps_between([spec.name for spec in inputs], [output.name])
        weights = {name: self.weights[name] for step in steps for name in step.names.values() if name in self.weights}
        return Program(self.runner, (*ends, *weights.values()), steps)

    def steps_between(self, given: Collection[str], wanted: Collection[str]) -> tuple[Step, ...]:
        """Those that make the tensors `wanted` from those `given`, the program's inputs and its weights."""
        needed, pending = set[int](), list(wanted)
        while pending:
            name = pending.pop()
            if name not in given and name in self.made_at and (index := self.made_at[name]) not in needed:
                needed.add(index)
                pending += self.steps[index].names.values()
        return tuple(self.steps[index] for index in sorted(needed))

    @cached_property
    def made_at(self) -> dict[str, int]:
        """The index of the step that gives each tensor. A piece calls its results value_0 and so on."""
        steps = enumerate(self.steps)
        return {name: index for index, step in steps for own, name in step.names.items() if own.startswith("value")}

    @cached_property
    def inputs(self) -> dict[str, TensorSpec]:
        return self._with_role("input")

    @cached_property
    def weights(self) -> dict[str, TensorSpec]:
        return self._with_role("weight")

    @cached_property
    def outputs(self) -> dict[str, TensorSpec]:
        return self._with_role("output")

    @property
    def pieces(self) -> int:
        return 1 + max(step.piece for step in self.steps)

    @cached_property
    def form(self) -> int:
        """Equal for slices that run the same pieces in the same order."""
        return hash(tuple(step.piece for step in self.steps))

    @cached_property
    def last_use(self) -> dict[str, int]:
        """The index of the last step that touches each tensor."""
        return {name: index for index, step in enumerate(self.steps) for name in step.names.values()}

    @cached_property
    def last_used_by(self) -> list[list[str]]:
        """For each step, the tensors that no later one touches."""
        names: list[list[str]] = [[] for _ in self.steps]
        for name, index in self.last_use.items():
            names[index].append(name)
        return names

    @cached_property
    def operands(self) -> list[list[str]]:
        """For each step, its results, its inputs and its weights, each in their order."""
        ordered = ((step, sorted(step.names, key=lambda own: (own[0] != "v", own))) for step in self.steps)
        return [[step.names[own] for own in names] for step, names in ordered]

    @cached_property
    def shards(self) -> list[int]:
        """For each piece, the file that holds its compiled kernels. Engines with the same attentions agree on it.

        The few attentions take half of all the time to compile, so they are dealt out evenly.
        """
        if not self.piece_ids:
            return [0] * self.pieces
        attentions = sorted({step.piece for step in self.steps if step.kernel.startswith(ATTENTION)})
        ids = enumerate(self.piece_ids)
        return [(attentions.index(piece) if piece in attentions else int(each, 16)) % SHARDS for piece, each in ids]

    def listed(self, role: Role) -> list[TensorInfo]:
        infos = []
        for name, spec in self._with_role(role).items():
            shapes = [shape for profile in self.profiles if role == "input" for shape in profile[name]]
            infos.append(TensorInfo.of(name, spec.dtype, shapes or [spec.min, spec.max], self.bounds.get(name)))
        return infos

    def check_shapes(self, shapes: Mapping[str, Sizes]) -> int:
        """Returns the index of the profile that covers them; of several, the one whose optimum is nearest."""
        profiles = self.profiles or [{name: (spec.min, spec.opt, spec.max) for name, spec in self.inputs.items()}]
        misses = [[name for name in profile if not _covers(profile[name], shapes[name])] for profile in profiles]
        if all(misses):
            name = min(misses, key=len)[0]
            ends = (profile[name][::2] for profile in profiles)
            covered = " or ".join(dict.fromkeys(f"only {a}" if a == b else f"{a} to {b}" for a, b in ends))
            if any(_covers(profile[name], shapes[name]) for profile in profiles):
                covered += ", but not with these other inputs"
            raise ProfileError(
                f"{name} has shape {shapes[name]}; this engine covers {covered}. Build one that covers it."
            )
        self.check_axes(shapes)
        return min(
            (index for index, missed in enumerate(misses) if not missed),
            key=lambda index: sum(math.dist(corners[1], shapes[name]) for name, corners in profiles[index].items()),
        )

    def check_axes(self, shapes: Mapping[str, Sizes]) -> None:
        seen: dict[str, tuple[str, int]] = {}
        for name, spec in self.inputs.items():
            for axis, size in zip(spec.axes, shapes.get(name, ()), strict=False):
                other, expected = seen.setdefault(axis, (name, size))
                if axis and size != expected:
                    raise ProfileError(f"{name} has {axis} {size}, but {other} has {expected}. Make them agree.")

    def _with_role(self, role: Role) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.tensors if spec.role == role}


def _covers(corners: Corners, shape: Sizes) -> bool:
    low, _, high = corners
    return len(shape) == len(low) and all(map(lambda a, b, c: a <= b <= c, low, shape, high))
