"""The host's weights in the form that engines need, and what is derived from their values."""

from __future__ import annotations

import time

import torch
from torch import Tensor

from ..engines import memory
from ..engines.binding import Binding, is_plain
from ..engines.fingerprint import fingerprint
from .call import Call
from .reasons import Reason, Why

_PAUSE_SECONDS = 1.0
_SPARE_BYTES = 2 * 2**30  # for the picture itself: on Windows a full card crawls instead of failing


def is_tight(device: torch.device) -> bool:
    """Whether memory that we hold between calls could make the host split its batches, or run out."""
    return not room_for(_SPARE_BYTES, device)


def room_for(size: int, device: torch.device) -> bool:
    return device.type != "cuda" or size + _SPARE_BYTES <= memory.free_bytes(device)


class HostWeights:
    """Weights change in place with no sign, so copies and the fingerprint last for one sampling pass only."""

    def __init__(self, dtype: str, on_gpu: bool) -> None:
        self._dtype, self._on_gpu = dtype, on_gpu
        self._layout: object = None
        self._problem: Reason | None = None
        self._awkward: list[str] = []  # those that TensorRT cannot read where they lie
        self._copies: dict[str, Tensor] = {}
        self._copies_current = False
        self._fingerprint: str | None = None
        self._timestep, self._last_call = 0.0, 0.0
        self._followed = False

    def begin(self, host: Binding, device: torch.device) -> Reason | None:
        """Starts a call. Returns why no engine can use these weights, if so."""
        self._followed = False
        if host.layout != self._layout:
            self.release()
            self._layout, self._problem, self._awkward = host.layout, None, []
            allowed = {device} if self._on_gpu else {device, torch.device("cpu")}
            if away := next((key for key, weight in host.items() if weight.device not in allowed), None):
                self._problem = Reason(Why.NO_GPU, f"{away} is on {host[away].device}.")
            elif self._on_gpu:
                self._awkward = [key for key, weight in host.items() if not is_plain(weight, torch.float16)]
        return self._problem

    def fingerprint(self, host: Binding, call: Call) -> str:
        self._follow_passes(call)
        self._fingerprint = self._fingerprint or fingerprint(host, host.__getitem__, self._dtype)
        return self._fingerprint

    def for_shared_engine(self, host: Binding, call: Call) -> Binding | Reason:
        if not self._awkward:
            return host
        self._follow_passes(call)
        if not self._copies:
            size = sum(2 * host[key].numel() for key in self._awkward)
            if not room_for(size, call.sample.device):
                return Reason(Why.NO_MEMORY, f"It needs fp16 copies of weights that take {size / 2**30:.1f} GiB.")
            with torch.inference_mode(False):
                self._copies = {
                    key: torch.empty(host[key].shape, dtype=torch.float16, device=host[key].device)
                    for key in self._awkward
                }
        if not self._copies_current:
            for key, copy in self._copies.items():
                copy.copy_(host[key].detach())
            self._copies_current = True
        return Binding({**host, **self._copies})

    def release(self) -> None:
        self._copies = {}
        self.doubt()

    def doubt(self) -> None:
        """The values may have changed."""
        self._copies_current, self._fingerprint = False, None

    def _follow_passes(self, call: Call) -> None:
        """Timesteps fall within a pass. Reading one waits for the GPU, so it is done only where values matter."""
        if self._followed:
            return
        timestep, now = float(call.timesteps[0]), time.monotonic()
        if timestep >= self._timestep or now - self._last_call > _PAUSE_SECONDS:
            self.doubt()
        self._timestep, self._last_call, self._followed = timestep, now, True
