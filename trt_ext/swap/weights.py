"""The host's weights in the form that engines need, and what is derived from their values."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Generic

import torch
from torch import Tensor

from ..engines import memory
from ..engines.binding import Binding, Overlay, is_plain
from ..engines.fingerprint import fingerprint
from ..models.architecture import AnyDesign
from . import fp8
from .call import Call
from .check import AnyCall
from .faults import reason_for
from .reasons import Reason, Refused, Why

_PAUSE_SECONDS = 1.0
_SPARE_BYTES = 2 * 2**30  # for the picture itself: on Windows a full card crawls instead of failing
# What TensorRT itself takes can make a Forge offload as much. Copies of up to this size need less room beside them.
_FEW_BYTES = 256 * 2**20
_SPARE_BESIDE_FEW = 768 * 2**20

Derivation = Callable[[], Tensor]


class Network(Binding, Generic[AnyDesign]):
    """A host's network for the length of one call: its stored weights, by LDM key."""

    def __init__(
        self,
        architecture: AnyDesign,
        stored: Mapping[str, Tensor],
        derivations: Mapping[str, Derivation],
        blocks: Mapping[str, Any],
        inspection: object,
    ) -> None:
        """`derivations` are for weights with an unmerged LoRA or a scale. `blocks` are the modules of the transformer
        blocks. `inspection` is another object whenever a module has changed.
        """
        super().__init__(stored)
        self.architecture, self.derivations, self.inspection = architecture, derivations, inspection
        self.blocks = blocks

    def confirm(self) -> None:
        """Raises `Outdated` if the network was only presumed to be so, and is not."""

    def value(self, key: str) -> Tensor:
        """What PyTorch would compute with."""
        with torch.no_grad():
            return self.derivations[key]() if key in self.derivations else self[key].detach()


def is_tight(device: torch.device) -> bool:
    """Whether memory that we hold between calls could make the host split its batches, or run out."""
    return not room_for(_SPARE_BYTES, device)


def room_for(size: int, device: torch.device) -> bool:
    return device.type != "cuda" or size + _SPARE_BYTES <= memory.free_bytes(device)


def _half_bytes(host: Network, keys: list[str]) -> int:
    return sum(2 * host[key].numel() for key in keys)


def _are_few(size: int, call: AnyCall) -> bool:
    """Never for a VAE, which needs all the memory that it can get."""
    return isinstance(call, Call) and size <= _FEW_BYTES


class HostWeights:
    """Weights change in place with no sign, so copies and the fingerprint last for one sampling pass only."""

    def __init__(self, dtype: str, on_gpu: bool, guess_passes: bool) -> None:
        """Without `guess_passes`, the host calls `doubt` at the start of each."""
        self._dtype, self._on_gpu, self._guess_passes = dtype, on_gpu, guess_passes
        self._layout: object = None
        self._device = torch.device("cpu")  # of the latest call
        self._problem: Reason | None = None
        self._awkward: list[str] = []  # those that an engine cannot read where they lie
        self._copies = Binding({})
        self._copies_current = False
        self._fingerprint: str | None = None
        self._timestep, self._last_call = 0.0, 0.0
        self._unread: Tensor | None = None  # the timesteps of this call
        self._calibrations = fp8.Calibrations()
        self._fp8_block: Tensor | None = None
        self._fp8: Binding | Reason | None = None

    def begin(self, host: Network, call: AnyCall) -> Reason | None:
        """Starts a call. Returns why no engine can use these weights, if so."""
        self._device = device = call.sample.device
        self._unread = call.timesteps if self._guess_passes and isinstance(call, Call) else None
        if (layout := (host.layout, host.inspection)) != self._layout:
            self.release()
            self._problem, self._awkward = None, list(host.derivations)
            allowed = {device} if self._on_gpu else {device, torch.device("cpu")}
            away = [key for key, weight in host.items() if weight.device not in allowed]
            in_ram = all(host[key].device.type == "cpu" for key in away)
            if away and not (in_ram and _are_few(_half_bytes(host, away), call)):
                self._problem = Reason(Why.NO_GPU, f"{away[0]} is on {host[away[0]].device}.")
            elif self._on_gpu:
                known = {*host.derivations, *away}
                self._awkward = [key for key in host if key in known or not is_plain(host[key], torch.float16)]
        self._layout = layout  # the same objects compare at once
        return self._problem

    def fingerprint(self, host: Network) -> str:
        self._follow_passes()
        self._fingerprint = self._fingerprint or fingerprint(
            host, lambda key: host.value(key).to(self._device), self._dtype
        )
        return self._fingerprint

    def for_shared_engine(self, host: Network, call: AnyCall) -> Binding | Reason:
        if not self._awkward:
            return host
        self._follow_passes()
        if not self._copies:
            size = _half_bytes(host, self._awkward)
            allowance = _SPARE_BYTES - _SPARE_BESIDE_FEW if _are_few(size, call) else 0
            if not room_for(size - allowance, call.sample.device):
                return Reason(Why.NO_MEMORY, f"It needs fp16 copies of weights that take {size / 2**30:.2f} GiB.")
            with torch.inference_mode(False):
                empty = partial(torch.empty, dtype=getattr(torch, self._dtype), device=call.sample.device)
                self._copies = Binding({key: empty(host[key].shape) for key in self._awkward})
        if not self._copies_current:
            for key, copy in self._copies.items():
                copy.copy_(host.value(key))
            self._copies_current = True
        return Overlay(host, self._copies)

    def for_fp8_engine(self, host: Network, call: Call) -> Binding | Reason:
        self._follow_passes()
        if self._fp8 is None:
            try:
                self._fp8 = self._rounded(host, call)
            except (Refused, torch.cuda.OutOfMemoryError) as fault:
                self._fp8, self._fp8_block = reason_for(fault, call.sample.device), None
        return self._fp8 if isinstance(self._fp8, Reason) else Overlay(Overlay(host, self._copies), self._fp8)

    def _rounded(self, host: Network, call: Call) -> Binding | Reason:
        if isinstance(plain := self.for_shared_engine(host, call), Reason):
            return plain
        size, device = fp8.bytes_for(host.architecture, self._dtype), call.sample.device
        if self._fp8_block is None and not room_for(size, device):
            return Reason(Why.NO_MEMORY, f"Its FP8 weights take {size / 2**30:.1f} GiB.")
        inputs = self._calibrations.of(host.blocks, plain, call)
        with torch.inference_mode(False):
            if self._fp8_block is None:
                self._fp8_block = torch.empty(size, dtype=torch.uint8, device=device)
            return Binding(fp8.rounded(host.architecture, plain, inputs, self._dtype, self._fp8_block))

    def release(self) -> None:
        self._copies, self._fp8_block = Binding({}), None
        self.doubt()

    def doubt(self) -> None:
        """The values may have changed."""
        self._copies_current, self._fingerprint, self._fp8 = False, None, None

    def _follow_passes(self) -> None:
        """Timesteps fall within a pass. Reading one waits for the GPU, so it is done only where values matter."""
        if self._unread is None:
            return
        timestep, now = float(self._unread[0]), time.monotonic()
        if timestep >= self._timestep or now - self._last_call > _PAUSE_SECONDS:
            self.doubt()
        self._timestep, self._last_call, self._unread = timestep, now, None
