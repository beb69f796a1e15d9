"""Two more ways to run a UNet's engine, for step caching. They use its own plans, so nothing is built."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from ..graph.nodes import GROUP_NORM
from .program import Program, TensorSpec


class Parts(NamedTuple):
    giving: Program  # all steps, with the deep features as outputs after the usual one
    taking: Program  # only the steps that are still needed with those as inputs
    deep: tuple[str, ...]


def parts_of(program: Program, weight: str) -> Parts:
    """The deep features are what the step that joins them with a skip gets from the step before it.

    `weight` belongs to the norm behind that join. In release 0.1.0's engines the two are one step.
    """
    norm = next(index for index, step in enumerate(program.steps) if weight in step.names.values())
    join = norm - program.steps[norm].kernel.startswith(GROUP_NORM)
    deep = tuple(name for name in program.steps[join].names.values() if program.made_at.get(name) == join - 1)
    steps = program.steps_between(deep, program.outputs)
    needed = {name for step in steps for name in step.names.values()}
    (result,) = program.outputs.values()
    outputs = [TensorSpec(name, "output", result.dtype, (), (), ()) for name in deep]
    kept = [spec for spec in program.tensors if spec.role != "input" or spec.name in needed]
    return Parts(
        replace(program, tensors=(*program.tensors, *outputs)),
        replace(program, tensors=(*kept, *(spec._replace(role="input") for spec in outputs)), steps=steps),
        deep,
    )
