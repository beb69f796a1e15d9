"""What the plan of somebody's model has beyond ours: several profiles, shapes as inputs, limits and plugins."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..engines.plans import build_plan
from ..engines.program import Corners, Program, Role, Step, TensorSpec, torch_type
from ..engines.toolchain import TENSORRT
from ..errors import BuildError, ParseError, ProfileError
from ..runtime.flavours import flavour
from ..runtime.gpu import gpu
from ..runtime.messages import NO_KERNEL
from ..runtime.plugins import load_plugins

if TYPE_CHECKING:
    from onnx import ModelProto

    from .ranges import InputProfile

# The name of a plan that may wait for the GPU as it runs, which a CUDA graph cannot record.
UNCAPTURABLE = "trt_ext: no CUDA graph"
_WAITING_LAYERS = {"CONDITION", "NMS", "NON_ZERO", "PLUGIN", "PLUGIN_V2", "PLUGIN_V3", "TRIP_LIMIT"}


def build_foreign_plan(
    model: ModelProto,
    origin: Path,
    profiles: Sequence[InputProfile],
    workspace: int | None,
    plugins: Path | None,
    timings: Path | None,
) -> tuple[bytes, list[TensorSpec]]:
    """The plan, and its tensors in TensorRT's types. `origin` is a file beside the model's external weights."""
    from .source import nodes  # These import onnx, which running an engine does not need.
    from .support import explain, lacking_operators, refuse_types

    trt, every = flavour().trt, nodes(model)
    tensors: list[TensorSpec] = []
    load_plugins(plugins)
    refuse_types(model, origin)

    def adjust(builder: Any, network: Any, config: Any) -> None:
        inputs = list(map(network.get_input, range(network.num_inputs)))
        outputs = list(map(network.get_output, range(network.num_outputs)))
        tensors.extend(_spec(each.name, "input", each.dtype, [each.shape] * 3) for each in inputs)
        tensors.extend(_spec(each.name, "output", each.dtype, [each.shape] * 3) for each in outputs)
        for profile in profiles:
            _add_profile(builder, config, inputs, profile)
        if workspace is not None:
            config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, workspace)
        if any(node.op_type in ("IsNaN", "IsInf") for node in every):
            config.set_flag(trt.BuilderFlag.STRICT_NANS)  # or x - x and 0 * x become 0, whatever x is
        if any(network.get_layer(index).type.name in _WAITING_LAYERS for index in range(network.num_layers)):
            network.name = UNCAPTURABLE

    try:
        return build_plan(model.SerializeToString(), [], gpu(), timings, origin, adjust), tensors
    except BuildError as error:
        may_lack = isinstance(error, ParseError) or NO_KERNEL in str(error)
        if not (may_lack and (lacking := lacking_operators(model))):
            raise
        # A plugin may provide what seems to be lacking, and the fault then lies elsewhere.
        raise ParseError(f"{explain(lacking)} {error}" if flavour().has_plugins else explain(lacking)) from error


def describe(plan: Any) -> Program:
    """The program of a bare plan, once it is loaded."""
    names = list(map(plan.get_tensor_name, range(plan.num_io_tensors)))
    inputs = [name for name in names if plan.get_tensor_mode(name).name == "INPUT"]

    def corners(name: str, profile: int) -> Corners:
        declared = tuple(plan.get_tensor_shape(name))
        varies = name in inputs and -1 in declared
        low, best, high = map(tuple, plan.get_tensor_profile_shape(name, profile) if varies else [declared] * 3)
        return low, best, high

    tensors = tuple(
        _spec(name, "input" if name in inputs else "output", plan.get_tensor_dtype(name), corners(name, 0))
        for name in names
    )
    count = max(plan.num_optimization_profiles, 1)
    profiles = tuple({name: corners(name, index) for name in inputs} for index in range(count))
    return Program(TENSORRT, tensors, (Step(0, {name: name for name in names}),), profiles)


def _spec(name: str, role: Role, dtype: Any, shapes: Sequence[Any]) -> TensorSpec:
    low, best, high = map(tuple, shapes)
    return TensorSpec(name, role, torch_type(dtype), low, best, high)


def _add_profile(builder: Any, config: Any, inputs: Sequence[Any], given: InputProfile) -> None:
    from .example import example_of_values

    profile = builder.create_optimization_profile()
    for tensor in inputs:
        name, values = tensor.name, given.values.get(tensor.name)
        try:
            if tensor.is_shape_tensor:
                if values is None:
                    raise ProfileError(f"The input {name} holds a shape. {example_of_values(name, tensor.shape)}")
                profile.set_shape_input(name, *values)
            elif values:
                raise ProfileError(f"The input {name} has the fixed shape {tuple(tensor.shape)}. Give it no range.")
            elif -1 in tuple(tensor.shape):
                profile.set_shape(name, *given.shapes[name])
        except ValueError as error:
            raise ProfileError(
                f"TensorRT refused the ranges of {name}{flavour().logger.said()}. Check them."
            ) from error
    if config.add_optimization_profile(profile) < 0:
        raise ProfileError(f"TensorRT refused the ranges {given.shapes}{flavour().logger.said()}. Check them.")
