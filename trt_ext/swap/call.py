"""One call of a network, as a host's translator hands it over."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from operator import is_
from typing import Any

import torch
from torch import Tensor

from ..engines.profile import Shape
from ..models.architecture import Design
from ..models.table import Model, interface_of
from .network import Network
from .reasons import unusable

# The graphs' names for the inputs that the swap itself reads. Every network has a sample.
SAMPLE, TIMESTEPS, PROMPT = "sample", "timesteps", "encoder_hidden_states"
_AUTOCAST_TAKES_A_DEVICE = torch.__version__ >= "2.4"
_COMPARED_AT_ONCE = 2**20  # elements

Inputs = Mapping[str, Tensor]
Result = Tensor | list[Tensor]  # a network with several outputs gives them in the order of its graph


@dataclass(frozen=True)
class Call:
    network: Network
    design: Design  # the network's, with the features that this call uses
    inputs: Inputs  # by the graph's names
    forward: Callable[[Inputs], Any]  # the host's own, for these inputs or for another sample and other timesteps
    # These run the host's layers ahead of the graph, on the sample, and those behind it, on the result.
    before: Callable[[Tensor], Tensor] | None = None
    after: Callable[[Tensor], Tensor] | None = None

    @property
    def model(self) -> Model:
        return self.network.inspection.model

    @cached_property
    def device(self) -> torch.device:
        return self.inputs[SAMPLE].device

    @cached_property
    def dtype(self) -> torch.dtype:
        """The type in which PyTorch would compute, and so that of its result."""
        return _computing_type(self.inputs[SAMPLE])

    def computes_like(self, tensor: Tensor) -> bool:
        """Whether PyTorch would now work on this tensor in the call's type, and on its device."""
        return (tensor.device, _computing_type(tensor)) == (self.device, self.dtype)

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @cached_property
    def shape(self) -> Shape:
        sizes = {name: self.inputs[axis.input].shape[axis.dim] // axis.unit for name, axis in self.model.axes.items()}
        return Shape(*(sizes.get(name, 1) for name in Shape._fields))

    def on_pytorch(self) -> Result:
        return self.forward(self.inputs)

    def feed(self) -> dict[str, Tensor]:
        """The graph's inputs. A ControlNet without attention is given a prompt too, which it does not read."""
        taken = interface_of(self.design).inputs
        feed = {name: value for name, value in self.inputs.items() if name != PROMPT or name in taken}
        if self.before:
            with torch.no_grad():
                feed[SAMPLE] = self.before(feed[SAMPLE])
        return feed

    def answer(self, outputs: list[Tensor]) -> Result:
        """The host's result, from the graph's outputs."""
        device, dtype = self.device, self.dtype
        outputs = [output.to(device, dtype) for output in outputs]
        if self.after:
            with torch.no_grad():
                return self.after(outputs[0])
        return outputs[0] if len(outputs) == 1 else outputs

    def fitted(self) -> Call:
        """The call with its inputs broadcast as PyTorch would. Raises `Refused` unless the graph takes just these."""
        for name, dim, unit in self.model.axes.values():
            if self.inputs[name].ndim <= dim or not self.inputs[name].shape[dim]:
                raise unusable("tensors of unusual shapes")
            if self.inputs[name].shape[dim] % unit:
                raise unusable(f"a side that is no multiple of {unit} pixels")
        if self.before:  # the engine itself checks what these layers give
            return self
        inputs, expected = dict(self.inputs), _input_sizes(self.design, self.shape)
        if odd := (inputs.keys() ^ expected.keys()) - {PROMPT}:
            raise unusable(
                f"{min(odd)}, which the network has no place for" if min(odd) in inputs else f"no {min(odd)}"
            )
        for name, sizes in expected.items():
            if inputs[name].shape == sizes:
                continue
            if name not in (SAMPLE, TIMESTEPS, PROMPT, "y") and inputs[name].ndim == len(sizes):
                pairs = zip(inputs[name].shape, sizes, strict=True)
                inputs[name] = inputs[name].expand([size if own == 1 else own for own, size in pairs])
            if inputs[name].shape != sizes:
                raise unusable(f"{name} of shape {tuple(self.inputs[name].shape)}, where {sizes} is usual")
        return self if all(map(is_, inputs.values(), self.inputs.values())) else replace(self, inputs=inputs)


def _computing_type(tensor: Tensor) -> torch.dtype:
    if not (tensor.is_cuda and torch.is_autocast_enabled()):
        return tensor.dtype
    return torch.get_autocast_dtype("cuda") if _AUTOCAST_TAKES_A_DEVICE else torch.get_autocast_gpu_dtype()


def leaves(value: Any) -> Iterator[Any]:
    """What lies within any lists, tuples and dictionaries."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from leaves(each)
    else:
        yield value


def tensors_in(value: Any) -> Iterator[Tensor]:
    return (leaf for leaf in leaves(value) if isinstance(leaf, Tensor))


def needs_gradients(value: Any) -> bool:
    return any(tensor.requires_grad for tensor in tensors_in(value))


def denoiser_inputs(sample: Any, timesteps: Any, prompt: Any, y: Tensor | None) -> dict[str, Tensor]:
    """Raises `Refused`."""
    if not all(isinstance(each, Tensor) for each in (sample, timesteps, prompt)):
        raise unusable("a prompt that is not one tensor")
    return {SAMPLE: sample, TIMESTEPS: timesteps, PROMPT: prompt, **({} if y is None else {"y": y})}


@lru_cache(maxsize=64)  # each call asks, while the GPU waits
def _input_sizes(design: Design, shape: Shape) -> dict[str, tuple[int, ...]]:
    return {name: kind.sizes(shape._asdict()) for name, kind in interface_of(design).inputs.items()}


def relative_error(result: Tensor, expected: Tensor) -> float:
    """In L2. A result that is not finite gets a huge error, so that it fails every comparison and fits into JSON.

    It goes piece by piece: in fp64, the maps of one block would take more VRAM than the host's whole step.
    """
    pair = torch.broadcast_tensors(*torch.atleast_1d(result, expected))
    count, longest = pair[0].numel() // _COMPARED_AT_ONCE + 1, pair[0].shape.index(max(pair[0].shape))
    norms = []
    for ours, theirs in zip(*(each.chunk(count, longest) for each in pair), strict=True):
        exact = theirs.double()
        norms.append(torch.stack([(ours.to(exact) - exact).norm(), exact.norm()]))
    difference, size = torch.stack(norms).norm(dim=0).tolist()
    error = difference / max(size, 1e-30)
    return error if math.isfinite(error) else 1e9


def tensors_of(result: Result) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def is_finite(result: Result) -> bool:
    """Waits for the GPU once."""
    sums = torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors_of(result)])
    return all(map(math.isfinite, sums.tolist()))
