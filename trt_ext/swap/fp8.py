"""The weights of an FP8 engine: calibrating their balances, and rounding them. `models/unet/fp8.py` has the graph."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engines import memory
from ..engines.toolchain import REFERENCE
from ..models.architecture import Architecture
from ..models.table import interface_of
from ..models.unet import fp8
from ..runtime.gpu import gpu
from .call import TIMESTEPS, Call
from .reasons import Reason, Refused, Why

_HEADROOM = 8  # for inputs larger than those of the calibration
_ADA = (8, 9)
_TIMESTEPS = (999.0, 500.0, 50.0)
_SMALLEST = 2.0**-14  # of fp16's normal numbers


def refusal(runner: str, device: int) -> Reason | None:
    card = gpu(device) if runner != REFERENCE else None
    return Reason(Why.NO_FP8, f"This one is {card.name}.") if card and card.capability < _ADA else None


def layers_of(architecture: Architecture) -> dict[str, list[str]]:
    """The keys of the rounded weights, by the key of their balance."""
    return {
        fp8.balance_key(block, group): [f"{block}.{name}.weight" for name in group]
        for block in architecture.transformer_blocks
        for group in fp8.GROUPS
    }


class Calibrations:
    """The largest input that each rounded layer has had, for each set of stored weights."""

    def __init__(self) -> None:
        self._by_checkpoint: dict[str, dict[str, float]] = {}

    def of(self, checkpoint: str, call: Call) -> dict[str, float]:
        """The first time, it runs PyTorch on the call's own sample and prompt at three timesteps."""
        if checkpoint not in self._by_checkpoint:
            self._by_checkpoint[checkpoint] = _largest_inputs(call.network.inspection.blocks, call)
        return self._by_checkpoint[checkpoint]


def _largest_inputs(blocks: Mapping[str, Any], call: Call) -> dict[str, float]:
    seen: dict[str, list[Tensor]] = {}

    def note(values: list[Tensor], layer: object, arguments: tuple[Tensor, ...]) -> None:
        values.append(_largest(arguments[0]))

    with ExitStack() as hooks, torch.no_grad():
        for key, block in blocks.items():
            for group in fp8.GROUPS:
                values = seen[fp8.balance_key(key, group)] = []
                hooks.enter_context(block.get_submodule(group[0]).register_forward_pre_hook(partial(note, values)))
        for timestep in _TIMESTEPS:
            call.forward({**call.inputs, TIMESTEPS: torch.full_like(call.inputs[TIMESTEPS], timestep)})
    if not all(seen.values()):
        raise Refused(Reason(Why.UNCALIBRATED, "The host does not call its layers one by one."))
    largest = torch.stack([torch.stack(values).max() for values in seen.values()])
    if not largest.isfinite().all():
        raise Refused(Reason(Why.UNCALIBRATED, "PyTorch's own values are not finite."))
    return dict(zip(seen, largest.tolist(), strict=True))


def bytes_for(architecture: Architecture, dtype: str) -> int:
    return sum(
        memory.aligned(getattr(torch, kind).itemsize * math.prod(shape))
        for kind, shape in _made(architecture, dtype).values()
    )


def _made(architecture: Architecture, dtype: str) -> dict[str, tuple[str, tuple[int, ...]]]:
    """The type and shape of each balance and rounded weight."""
    plain, made = interface_of(architecture).weights, dict[str, tuple[str, tuple[int, ...]]]()
    for balance, keys in layers_of(architecture).items():
        shape = plain[keys[0]].sizes({})
        made |= {balance: (dtype, shape[1:]), **dict.fromkeys(keys, (fp8.stored_as(dtype), shape))}
    return made


@torch.no_grad()
def rounded(
    architecture: Architecture, weights: Mapping[str, Tensor], inputs: Mapping[str, float], dtype: str, block: Tensor
) -> dict[str, Tensor]:
    """The balances and the rounded weights, all within `block`: torch mostly gives one block back where it was, and
    the CUDA graph then stays valid. Raises `Refused`.
    """
    layers, offset, made = layers_of(architecture), 0, {}
    for key, (kind, shape) in _made(architecture, dtype).items():
        made[key] = memory.typed_view(block, getattr(torch, kind), shape, offset)
        offset += memory.aligned(made[key].nbytes)
    sizes = iter(torch.stack([_largest(weights[key]) for keys in layers.values() for key in keys]).tolist())
    for name, keys in layers.items():
        balance = _balance(inputs[name], max(next(sizes) for _ in keys))
        if inputs[name] * balance > fp8.LARGEST:
            raise Refused(Reason(Why.UNCALIBRATED, f"The values in {keys[0].removesuffix('.weight')} are too large."))
        made[name].fill_(balance)
        for key in keys:
            weight = weights[key] * (1 / (balance * fp8.SCALE))
            made[key].copy_(weight if fp8.stored_as(dtype) == fp8.DTYPE else weight.to(getattr(torch, fp8.DTYPE)))
    return made


def _balance(largest_input: float, largest_weight: float) -> float:
    """Makes the two equally large, or leaves the input its headroom. The weight must fit: only inputs saturate.

    It is a power of two, so it loses no digit.
    """
    x, w = (min(size, 1 / _SMALLEST) if size > _SMALLEST else _SMALLEST for size in (largest_input, largest_weight))
    wanted = min(math.sqrt(w / x), fp8.LARGEST / (_HEADROOM * x))
    return 2.0 ** max(round(math.log2(wanted)), math.ceil(math.log2(w / fp8.LARGEST)))


def _largest(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor, math.inf)
