"""One call of a UNet or ControlNet, as a host's adapter hands it over."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engines.profile import Shape
from ..models.architecture import Design
from ..models.table import interface_of
from .reasons import unusable

# In fp16, sound engines differ from PyTorch by about 0.01, and the wrong ones seen by 0.04 or more.
TOLERANCE = 0.02

Result = Tensor | list[Tensor]  # a UNet's prediction, or a ControlNet's residuals in the order of its graph


class Call(NamedTuple):
    sample: Tensor
    timesteps: Tensor  # one for each row
    context: Tensor
    y: Tensor | None
    pytorch: Callable[[Tensor, Tensor], Any]  # the host's own forward, for this or another sample and timesteps
    more: Mapping[str, Tensor] = MappingProxyType({})  # the graph's other inputs
    tolerance: float = TOLERANCE

    @property
    def shape(self) -> Shape:
        return Shape(len(self.sample), self.sample.shape[2], self.sample.shape[3], self.context.shape[1])

    @property
    def inputs(self) -> dict[str, Tensor]:
        inputs = {"sample": self.sample, "timesteps": self.timesteps, "encoder_hidden_states": self.context}
        return {**inputs, **({} if self.y is None else {"y": self.y}), **self.more}

    def on_pytorch(self) -> Result:
        return self.pytorch(self.sample, self.timesteps)

    def answer(self, outputs: list[Tensor]) -> Result:
        """The result, from an engine's outputs. A ControlNet has several."""
        return outputs[0] if len(outputs) == 1 else outputs

    def probe(self) -> Call:
        """The call to check an engine with.

        Its sample is noise: a real one may be blank, or the same in every row. Its timesteps are lower: at the
        highest, a trained UNet returns little but its input.
        """
        sample = self.sample
        noise = torch.randn(sample.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(sample)
        timesteps = torch.linspace(400, 200, len(sample), device="cpu").round().to(sample.device)
        return self._replace(sample=noise, timesteps=timesteps)

    def error(self, result: Tensor, expected: Tensor) -> float:
        return relative_error(result, expected)

    def fitted(self, architecture: Design) -> Call:
        """With `more` broadcast as PyTorch would. Raises `Refused` unless the graph takes exactly these tensors."""
        if self.sample.ndim != 4 or self.context.ndim != 3 or 0 in self.shape:
            raise unusable("tensors of unusual shapes")
        given, expected, more = self.inputs, _input_sizes(architecture, self.shape), dict(self.more)
        if odd := (given.keys() ^ expected.keys()) - {"encoder_hidden_states"}:
            raise unusable(
                f"{min(odd)}, which the network has no place for" if odd & given.keys() else f"no {min(odd)}"
            )
        for name, sizes in expected.items():
            tensor = given[name]
            if tensor.shape == sizes:
                continue
            if name in self.more and tensor.ndim == len(sizes):
                pairs = zip(tensor.shape, sizes, strict=True)
                more[name] = tensor = tensor.expand([size if own == 1 else own for own, size in pairs])
            if tensor.shape != sizes:
                raise unusable(f"{name} of shape {tuple(given[name].shape)}, where {sizes} is usual")
        return self._replace(more=more)


@lru_cache(maxsize=64)  # each call asks, while the GPU waits
def _input_sizes(architecture: Design, shape: Shape) -> dict[str, tuple[int, ...]]:
    return {name: kind.sizes(shape._asdict()) for name, kind in interface_of(architecture).inputs.items()}


def relative_error(result: Tensor, expected: Tensor) -> float:
    """In L2. A result that is not finite gets a huge error, so that it fails every comparison and fits into JSON."""
    expected = expected.double()
    error = float((result.to(expected) - expected).norm() / expected.norm().clamp_min(1e-30))
    return error if math.isfinite(error) else 1e9


def tensors_of(result: Result) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else result


def computing_dtype(sample: Tensor) -> torch.dtype:
    """The type in which PyTorch would compute, and so that of its result."""
    if not (sample.is_cuda and torch.is_autocast_enabled()):
        return sample.dtype
    return torch.get_autocast_dtype("cuda") if torch.__version__ >= "2.4" else torch.get_autocast_gpu_dtype()
