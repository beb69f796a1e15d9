"""The way of a call from the host's adapter to an engine or back to PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch

from ..engines import memory
from ..engines.cache import EngineCache, Entry
from ..engines.profile import Shape
from ..engines.toolchain import REFERENCE, Toolchain
from ..errors import TrtExtError
from ..models.architecture import Design, in_fp8
from ..models.features import purpose
from ..runtime.gpu import gpu
from . import fp8
from .call import Call, Result, computing_dtype
from .check import AnyCall, is_finite
from .deep_features import DeepFeatures
from .execution import Execution
from .faults import FAULTS, reason_for
from .ledger import Ledger
from .loaded import LoadedEngines
from .presumption import Outdated, Presumed, Presumption
from .reasons import Reason, Refused, Why
from .router import Route, choose, misses
from .setbacks import Setbacks
from .watch import Watch
from .weights import HostWeights, Network

# For each network but the UNet: its name in the log, and the reason for one that we do not know or that is patched.
_OTHERS = {
    "controlnet": ("a ControlNet model ", Why.CONTROLNET),
    "vae-decoder": ("the VAE's decoder ", Why.VAE),
    "vae-encoder": ("the VAE's encoder ", Why.VAE),
    "upscaler": ("an upscaler ", Why.UPSCALER),
}

Prepare = Callable[[AnyCall, Network], Reason | None]
_Answer = TypeVar("_Answer")
_Key = tuple[str, Shape, str | None]  # the architecture, the shape, and the weights where they matter


class Swap:
    """For one network at a time. Engines that are added to the cache come into use at `refresh`, never in between."""

    def __init__(
        self,
        cache: EngineCache,
        runner: str,
        attention: Callable[[], str],
        guess_passes: bool,
        network: str = "unet",
    ) -> None:
        """`attention` names the host's attention backend. For `guess_passes`, see `HostWeights`."""
        self.cache, self.runner = cache, runner
        name, self._unknown = _OTHERS.get(network, ("", Why.MODIFIED))
        self.ledger = Ledger(name)
        self.deep = DeepFeatures()
        self.wants_fp8 = False
        self.without_fp8: Reason | None = None  # why the latest call did without it, where it was wanted
        self._attention, self._insist = attention, runner == REFERENCE
        self._weights = HostWeights("float32" if runner == REFERENCE else "float16", runner != REFERENCE, guess_passes)
        self._entries: list[Entry] | None = None
        self._routed_over: object = None
        self._routes: dict[_Key, Route] = {}
        self._setbacks = Setbacks()
        self._engines = LoadedEngines(cache)
        self._execution = Execution(self._engines, self._weights)
        self._presumption: Presumption | None = None
        self.device: torch.device | None = None

    @property
    def holds_weights(self) -> bool:
        return any(entry.fingerprint for entry in self._engines)

    def insist(self, insist: bool) -> None:
        """Whether an engine that passed is used even where it is slower, as the reference runner's always are."""
        if self._insist != (insist := insist or self.runner == REFERENCE):
            self._insist, self._routes = insist, {}

    def look(self, watch: Watch) -> Network:
        """Raises `Refused` where no engine may stand in for the watched network."""
        network = watch.look()
        if isinstance(network, Reason):
            raise Refused(Reason(self._unknown, network.detail))
        return network

    def with_network(self, watch: Watch, work: Callable[[Network], _Answer]) -> _Answer:
        """`work` reads one call and gives it to `run`. It is done twice if the network has changed in mid-pass."""
        if self._presumption and self._presumption.holds and isinstance(self.ledger.last, Entry):
            with suppress(Outdated):
                return work(Presumed(self._presumption, watch.look))
        self._presumption = None
        return work(self.look(watch))

    def run(self, call: AnyCall, host: Network, architecture: Design, prepare: Prepare | None = None) -> Result:
        """The call's result, from an engine or from PyTorch. `architecture` is the host's, with the call's features.

        `prepare` sees each call that an engine could take, and may build one, or give a reason for PyTorch.
        """
        self.deep.begin(call)
        try:
            return self._run(call, host, architecture, prepare)
        except Outdated:
            self.deep.take_back()
            raise

    def _run(self, call: AnyCall, host: Network, architecture: Design, prepare: Prepare | None) -> Result:
        route, call = self._best_route(call, host, architecture, prepare)
        if isinstance(outcome := route.target, Entry):
            try:
                if self.deep.is_on:  # not timed: the verdict is for whole steps
                    result = self._execution.with_step_caching(host, outcome, call, self.deep)
                else:
                    with route.timing(call.sample.device):
                        result = self._execution.whole(host, outcome, call)
                host.confirm()
                if isinstance(call, Call):
                    self._presumption = self._presumption or Presumption(host, call.sample.device)
                if is_finite(result):
                    self.ledger.note(outcome)
                    return result
                self.deep.clear()
                route, failure = Route(Reason(Why.NOT_FINITE)), None
            except FAULTS as fault:
                failure = reason_for(fault, call.sample.device)
            if failure:  # only now has the traceback let go of the engine's memory
                route = self._give_up(self._key(call, host), failure, call.sample.device)
        host.confirm()
        self.ledger.note(route.target)
        with route.timing(call.sample.device):
            return call.on_pytorch()

    def _best_route(
        self, call: AnyCall, host: Network, architecture: Design, prepare: Prepare | None
    ) -> tuple[Route, AnyCall]:
        """Where FP8 is wanted and cannot be had, the plain engine comes before PyTorch."""
        self.without_fp8 = None
        if self.wants_fp8 and isinstance(call, Call):
            narrow = in_fp8(architecture)
            route, fitted = self._find_route(call._replace(tolerance=fp8.TOLERANCE), host, narrow, prepare)
            if isinstance(route.target, Entry):
                return route, fitted
            self.without_fp8 = route.target
            self.ledger.tell("Running without FP8.", route.target)
        return self._find_route(call, host, architecture, prepare)

    def _find_route(
        self, call: AnyCall, host: Network, architecture: Design, prepare: Prepare | None
    ) -> tuple[Route, AnyCall]:
        """With the call as the graph takes it."""
        self.architecture = architecture
        try:
            call = call.fitted(architecture)
        except Refused as refusal:
            return Route(refusal.reason), call
        try:
            obstacle = self._admit(call, host) or (prepare(call, host) if prepare else None)
            route = Route(obstacle) if obstacle else self.route(call, host)
            if isinstance(route.target, Entry) and (obstacle := self._fp8_obstacle(call, host)):
                route = Route(obstacle)
            return route, call
        except torch.cuda.OutOfMemoryError as fault:  # for a checksum or a copy
            return Route(reason_for(fault, call.sample.device)), call

    def _fp8_obstacle(self, call: AnyCall, host: Network) -> Reason | None:
        """Makes the rounded weights, if the architecture takes them."""
        if not (self.architecture.features.fp8 and isinstance(call, Call)):
            return None
        weights = self._weights.for_fp8_engine(host, call)
        return weights if isinstance(weights, Reason) else None

    def _admit(self, call: AnyCall, host: Network) -> Reason | None:
        """Why no engine at all could take this call, if so."""
        device = call.sample.device
        if self.runner != REFERENCE and device.type != "cuda":
            return Reason(Why.NO_GPU, f"It runs on {device}.")
        dtype = computing_dtype(call.sample)
        if self.runner != REFERENCE and isinstance(call, Call) and dtype != torch.float16:
            return Reason(Why.PRECISION, f"It uses {dtype}.")
        if self.architecture.features.fp8 and (reason := fp8.refusal(self.runner, device.index or 0)):
            return reason
        if self.device != device:
            try:
                self.toolchain = Toolchain.current(self.runner, device.index or 0)
            except TrtExtError as error:
                return Reason(Why.UNAVAILABLE, str(error))
            self.close()
            self.device = device
        try:
            self.listed()
        except TrtExtError as error:
            return Reason(Why.FAILED, str(error))
        return self._weights.begin(host, call)

    def route(self, call: AnyCall, host: Network) -> Route:
        """Checks the engines that have no verdict for this shape yet."""
        key = self._key(call, host)
        route, device = self._routes.get(key), call.sample.device
        if route is None and (reason := self._setbacks.standing(key, device)):
            route = self._routes[key] = Route(reason)
        outdated = bool(route and route.pace and route.pace.has_changed())
        if route is None or outdated:
            host.confirm()
            entries = self.fitting(call, host)
            conditions = self._conditions(call)
            if key[2] and not isinstance(call, Call):
                conditions += f", {key[2]}"
            # Calibrates on the real call, not on the check's noise.
            if not all(misses(entry, call.shape) for entry in entries) and (reason := self._fp8_obstacle(call, host)):
                return Route(reason)
            route = choose(entries, call, partial(self._runner_of, host, call), conditions, outdated, self._insist)
            uses = purpose(self.architecture.network, self.architecture.features)
            if route.target == Reason(Why.NO_ENGINE) and uses and isinstance(call, Call):
                route = Route(Reason(Why.NO_FEATURE_ENGINE, f"{', '.join(uses)}."))
            self._routes[key] = route
            if entries and isinstance(route.target, Reason):
                self.release_memory()  # what the check took, which PyTorch may need
            self._unload_unrouted()
            self._setbacks.note(key, route.target, device)
        return route

    def listed(self) -> list[Entry]:
        """The engines for the latest call's architecture, as of the last `refresh`."""
        if self._entries is None:
            self._entries = [entry for entry in self.cache.entries() if entry.toolchain == self.toolchain]
            if self._routed_over != (state := (self._entries, self._attention())):
                self._routes, self._setbacks, self._routed_over = {}, Setbacks(), state
                self._engines.unload(lambda entry: entry not in state[0])
        architecture = self.architecture.id
        return [entry for entry in self._entries if entry.architecture == architecture]

    def fitting(self, call: AnyCall, host: Network) -> list[Entry]:
        """The engines that fit these weights, less baked ones that miss the shape."""
        fingerprint = self._key(call, host)[2]
        return [entry for entry in self.listed() if entry.fingerprint in (None, fingerprint)]

    def refresh(self) -> None:
        """Reads the cache again at the next call, and gives engines that failed another chance."""
        self._entries = None
        self.ledger.begin_job()
        self._routes = {key: route for key, route in self._routes.items() if not _may_pass(route.target)}
        self._weights.doubt()

    def doubt_weights(self) -> None:
        """For a host that knows it has rewritten them within a pass."""
        self._presumption = None
        self._weights.doubt()
        self.deep.clear()

    def unload_baked(self) -> None:
        self._engines.unload(lambda entry: entry.kind == "baked")

    def release_memory(self) -> None:
        """Between sampling passes, so that the host can decode or offload. Shared engines stay ready."""
        self._presumption = None
        self.deep.clear()
        self._execution.release_memory()
        if self.device:
            memory.vacate_if_nearly_full(self.device)

    def close(self) -> None:
        """Unloads everything. The next call starts afresh."""
        self.release_memory()
        self._engines.unload(lambda entry: True)
        self._entries, self._routes, self._setbacks = None, {}, Setbacks()

    def _key(self, call: AnyCall, host: Network) -> _Key:
        """The weights' values matter where a baked engine could take the call, and where the host may compute in more
        than fp16: whether fp16 is enough then depends on the file.
        """
        shape = call.shape
        covering = [entry for entry in self.listed() if not misses(entry, shape)]
        if covering and not isinstance(call, Call):
            return self.architecture.id, shape, f"{call.sample.dtype} {self._weights.fingerprint(host)[:12]}"
        baked = [entry.fingerprint for entry in covering if entry.fingerprint]
        if not baked:
            return self.architecture.id, shape, None
        fingerprint = self._weights.fingerprint(host)
        self._engines.unload(lambda entry: entry.fingerprint not in (None, fingerprint))
        return self.architecture.id, shape, fingerprint if fingerprint in baked else None

    def _conditions(self, call: AnyCall) -> str:
        card = gpu(call.sample.device.index or 0) if call.sample.is_cuda else None
        machine = f"{card.name}, driver {card.driver}" if card else "CPU"
        return f"{machine}, torch {torch.__version__}, {self._attention()}"

    def _runner_of(self, host: Network, call: AnyCall, entry: Entry) -> Callable[[AnyCall], Result]:
        self._execution.weights_for(host, entry, call)  # a refusal must come before the check has cost anything
        return partial(self._execution.whole, host, entry)

    def _give_up(self, key: _Key, reason: Reason, device: torch.device) -> Route:
        """Not tried again on every step, only after `refresh`."""
        self._routes[key] = Route(reason)
        self._unload_unrouted()
        self.release_memory()
        self._setbacks.note(key, reason, device)
        return self._routes[key]

    def _unload_unrouted(self) -> None:
        routed = {route.target for route in self._routes.values()}
        self._engines.unload(lambda entry: entry not in routed)


def _may_pass(target: Entry | Reason) -> bool:
    """Whether it is trouble that may be over by the next job."""
    return isinstance(target, Reason) and target.why in (Why.FAILED, Why.NO_MEMORY, Why.UNCHECKED)
