"""What an engine takes and gives, and the order in which its pieces run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ..errors import ProfileError

Sizes = tuple[int, ...]
Role = Literal["input", "weight", "output"]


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


@dataclass(frozen=True)
class Program:
    runner: str
    tensors: tuple[TensorSpec, ...]
    steps: tuple[Step, ...]

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Program:
        tensors = [[tuple(item) if isinstance(item, list) else item for item in spec] for spec in data["tensors"]]
        return cls(data["runner"], tuple(map(TensorSpec._make, tensors)), tuple(map(Step._make, data["steps"])))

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
    def last_use(self) -> dict[str, int]:
        """The index of the last step that touches each tensor."""
        return {name: index for index, step in enumerate(self.steps) for name in step.names.values()}

    def check_shapes(self, shapes: Mapping[str, Sizes]) -> None:
        seen: dict[str, tuple[str, int]] = {}
        for name, spec in self.inputs.items():
            shape = shapes[name]
            if len(shape) != len(spec.min) or not all(map(lambda a, b, c: a <= b <= c, spec.min, shape, spec.max)):
                covered = f"only {spec.min}" if spec.min == spec.max else f"{spec.min} to {spec.max}"
                raise ProfileError(f"{name} has shape {shape}; this engine covers {covered}. Build one that covers it.")
            for axis, size in zip(spec.axes, shape, strict=False):
                other, expected = seen.setdefault(axis, (name, size))
                if axis and size != expected:
                    raise ProfileError(f"{name} has {axis} {size}, but {other} has {expected}. Make them agree.")

    def _with_role(self, role: Role) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in self.tensors if spec.role == role}
