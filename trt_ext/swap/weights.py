"""The host's weights during one pass, in the form that engines need, with all that is derived from their values."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext
from functools import partial
from types import NoneType

import torch
from torch import Tensor

from ..engines import memory
from ..engines.binding import Binding, Overlay, is_plain
from ..engines.fingerprint import fingerprint
from . import fp8
from .call import Call
from .faults import reason_for
from .network import Inspection, Network, Outdated, Presumed
from .reasons import Reason, Refused, Why
from .residence import Residence
from .stamp import Stamp, digest, versions
from .watch import Watch

_SPARE_BYTES = 2 * 2**30  # for the picture itself: on Windows a full card crawls instead of failing
# What TensorRT itself takes can make a Forge offload as much. Copies of up to this size need less room beside them.
_FEW_BYTES = 256 * 2**20
_SPARE_BESIDE_FEW = 768 * 2**20
# Making the copies costs several steps. After so many changes in a pass, they wait for so many calls without one.
FOLLOWED_CHANGES, _STEADY_CALLS = 2, 4


def room_for(size: int, device: torch.device) -> bool:
    return device.type != "cuda" or size + _SPARE_BYTES <= memory.free_bytes(device)


class Weights:
    """Each `look` finds out whether the weights have changed, and then drops what was derived from them."""

    def __init__(self, watch: Watch, on_gpu: bool) -> None:
        self.changes = 0  # that were noticed; what was made at another count is stale
        self._watch, self._on_gpu, self._dtype = watch, on_gpu, "float16" if on_gpu else "float32"
        self._last: tuple[Inspection, object, list[int]] | None = None  # with the weights' layout and versions
        self._stamp: Stamp | None = None
        self._stamped: list[str] = []  # the weights from which something is derived
        self._follows_all = False
        self._changes_before_pass = self._steady_calls = 0
        self._last_run: torch.device | None = None  # of the last call, if that ran on an engine
        self._residence: Residence | None = None
        self._placement: tuple[torch.device, Reason | list[str]] | None = None
        self._copies = Binding({})
        self._fp8_block: Tensor | None = None
        self._checkpoint: str | None = None
        self._fingerprint: str | None = None
        self._fp8: Binding | Reason | None = None
        self._are_copies_current = self._is_checkpoint_current = False

    def presume(self) -> Network | None:
        """The network as it was, if the last call ran on an engine and the weights' addresses are safe to read.

        Where that is not known at once, the addresses are compared first, which is the smaller part of a look.
        """
        device, self._last_run = self._last_run, None
        if not (device and self._last and self._residence):
            return None
        inspection, layout, _ = self._last
        if not self._residence.holds():
            weights = self._watch.weights()
            if NoneType in map(type, weights.values()) or Binding(weights).layout != layout:
                return None
        beside = memory.workspace(device).beside() if self._stamp and device.type == "cuda" else None
        return Presumed(inspection, layout, partial(self._look_unchanged, beside))

    def allow_presuming(self, call: Call) -> None:
        self._last_run = call.device
        self._residence = self._residence or Residence(call.network.tensors(), call.device)
        self._residence.mark()

    def look(self, stream: torch.cuda.Stream | None = None) -> Network:
        """Raises `Refused` where no engine may stand in for the network. Values are compared on `stream`."""
        network, last = self._watch.look(), self._last
        self._last = now = network.inspection, network.layout, versions(network.tensors())
        self._steady_calls += 1
        if last and now[:2] != last[:2]:
            self._copies, self._fp8_block, self._placement = Binding({}), None, None
            self._stamp, self._stamped, self._residence = None, [], None
        if last and (now != last or not self._stamp_holds(network, stream)):
            self.note_change()
            self._take_stamp(network)
        return network

    def note_change(self) -> None:
        self.changes, self._steady_calls = self.changes + 1, 0
        self._stamp = self._last_run = None
        self._invalidate()

    def start_pass(self) -> None:
        """Between passes everything is derived anew, so that even an edit which no stamp shows is followed."""
        self._changes_before_pass, self._last_run = self.changes, None
        self._invalidate()

    def release(self) -> None:
        """Frees the copies."""
        self._copies, self._fp8_block, self._stamp, self._stamped = Binding({}), None, None, []
        self.start_pass()

    def obstacle(self, call: Call) -> Reason | None:
        """Why no engine for this call can use these weights, if so."""
        awkward = self._awkward(call)
        if isinstance(awkward, Reason):
            return awkward
        return Reason(Why.CHANGING) if self._keep_changing and (awkward or call.design.features.fp8) else None

    def checkpoint(self, network: Network) -> str:
        """Tells sets of stored weights apart by a sample of every tensor. A merged LoRA makes another set."""
        if self._checkpoint is None or not (self._is_checkpoint_current or self._keep_changing):
            self._checkpoint, self._is_checkpoint_current = digest(network.tensors()), True
        return self._checkpoint

    def fingerprint(self, call: Call) -> str | None:
        """The checksum of every value, by which a baked engine is matched. None while they keep changing."""
        network = call.network
        if self._fingerprint is None and not self._keep_changing:
            self.follow_all(network)
            self._fingerprint = fingerprint(network, lambda key: network.value(key).to(call.device), self._dtype)
        return self._fingerprint

    def follow_all(self, network: Network) -> None:
        """From now on, each look also compares the values of all weights."""
        if not (self._stamp and self._follows_all):
            self._follow(network, network)

    def for_shared_engine(self, call: Call) -> Binding:
        """Raises `Refused`."""
        network, awkward = call.network, self._awkward(call)
        if isinstance(awkward, Reason):
            raise Refused(awkward)
        if not awkward:
            return network
        if not self._copies:
            size = _half_bytes(network, awkward)
            allowance = _SPARE_BYTES - _SPARE_BESIDE_FEW if _are_few(size, call) else 0
            if not room_for(size - allowance, call.device):
                detail = f"It needs fp16 copies of weights that take {size / 2**30:.2f} GiB."
                raise Refused(Reason(Why.NO_MEMORY, detail))
            with torch.inference_mode(False):
                empty = partial(torch.empty, dtype=getattr(torch, self._dtype), device=call.device)
                self._copies = Binding({key: empty(network.shape(key)) for key in awkward})
        if not self._are_copies_current:
            self._follow(network, awkward)
            for key, copy in self._copies.items():
                copy.copy_(network.value(key))
            self._are_copies_current = True
        return Overlay(network, self._copies)

    def for_fp8_engine(self, call: Call, calibrations: fp8.Calibrations) -> Binding:
        """Raises `Refused`, and does not try again until the weights change or another pass begins."""
        if self._fp8 is None:
            try:
                self._fp8 = self._rounded(call, calibrations)
            except (Refused, torch.cuda.OutOfMemoryError) as fault:
                self._fp8, self._fp8_block = reason_for(fault, call.device), None
        if isinstance(self._fp8, Reason):
            raise Refused(self._fp8)
        return Overlay(Overlay(call.network, self._copies), self._fp8)

    @property
    def _keep_changing(self) -> bool:
        return self.changes - self._changes_before_pass > FOLLOWED_CHANGES and self._steady_calls < _STEADY_CALLS

    def _look_unchanged(self, stream: torch.cuda.Stream | None) -> Network:
        changes = self.changes
        try:
            network = self.look(stream)
        except Refused:
            raise Outdated from None
        if self.changes != changes:
            raise Outdated
        return network

    def _invalidate(self) -> None:
        self._are_copies_current = self._is_checkpoint_current = False
        self._fingerprint = self._fp8 = None

    def _follow(self, network: Network, keys: Collection[str]) -> None:
        if self._stamp is None or not set(self._stamped).issuperset(keys):
            self._stamped = list(dict.fromkeys((*self._stamped, *keys)))
            self._take_stamp(network)

    def _take_stamp(self, network: Network) -> None:
        derivations = network.inspection.derivations
        sources = [derivations[key].sources for key in self._stamped if key in derivations]
        self._follows_all = len(self._stamped) == len(network)
        self._stamp = Stamp(sources, [network[key] for key in self._stamped]) if self._stamped else None

    def _stamp_holds(self, network: Network, stream: torch.cuda.Stream | None) -> bool:
        if self._stamp is None:
            return True
        with torch.cuda.stream(stream) if stream else nullcontext():
            return self._stamp.holds(list(map(network.__getitem__, self._stamped)))

    def _awkward(self, call: Call) -> list[str] | Reason:
        """The weights that an engine cannot read where they lie, or why it cannot use them at all."""
        if self._placement is None or self._placement[0] != call.device:
            self._copies, self._fp8_block = Binding({}), None
            self._invalidate()
            self._placement = call.device, _awkward(call, self._on_gpu)
        return self._placement[1]

    def _rounded(self, call: Call, calibrations: fp8.Calibrations) -> Binding:
        network, plain = call.network, self.for_shared_engine(call)
        self.follow_all(network)
        size = fp8.bytes_for(network.architecture, self._dtype)
        if self._fp8_block is None and not room_for(size, call.device):
            raise Refused(Reason(Why.NO_MEMORY, f"Its FP8 weights take {size / 2**30:.1f} GiB."))
        inputs = calibrations.of(self.checkpoint(network), call)
        with torch.inference_mode(False):
            if self._fp8_block is None:
                self._fp8_block = torch.empty(size, dtype=torch.uint8, device=call.device)
            return Binding(fp8.rounded(network.architecture, plain, inputs, self._dtype, self._fp8_block))


def _awkward(call: Call, on_gpu: bool) -> list[str] | Reason:
    network, allowed = call.network, {call.device} if on_gpu else {call.device, torch.device("cpu")}
    away = [key for key, weight in network.items() if weight.device not in allowed]
    in_ram = all(network[key].device.type == "cpu" for key in away)
    if away and not (in_ram and _are_few(_half_bytes(network, away), call)):
        return Reason(Why.NO_GPU, f"{away[0]} is on {network[away[0]].device}.")
    reshaped = (key for key in network if network.shape(key) != network[key].shape)
    known = {*network.inspection.derivations, *away, *reshaped}
    return [key for key in network if key in known or (on_gpu and not is_plain(network[key], torch.float16))]


def _half_bytes(network: Network, keys: list[str]) -> int:
    return sum(2 * network.shape(key).numel() for key in keys)


def _are_few(size: int, call: Call) -> bool:
    """A VAE needs all the memory that it can get, so for it no copies count as few."""
    return call.model.is_sampled and size <= _FEW_BYTES
