"""The way of a call: to the engine that serves it, or else to the host's own forward."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from ..engines import memory
from ..engines.cache import EngineCache, Entry
from ..engines.cuda import nvrtc
from ..engines.loaded import LoadedEngine
from ..engines.profile import Shape
from ..engines.toolchain import REFERENCE, Toolchain
from ..engines.torch_kernels import HostAttention, KernelOptions
from ..errors import TrtExtError
from ..models.architecture import Design, in_fp8, with_features
from ..models.features import Features, purpose
from ..runtime.gpu import gpu
from . import fp8, verdicts
from .call import Call, Result, is_finite
from .check import Check, Comparisons
from .comparison import Run
from .execution import Execution
from .faults import FAULTS, reason_for
from .network import Outdated
from .outcome import MENDED_BY_A_BUILD, Need, Outcome
from .part_runner import PartRunner
from .reasons import Reason, Refused, Why, wrong_precision
from .router import Route, choose, not_covered
from .setbacks import Setbacks
from .stamp import digest
from .state import Options, PassState

_TEMPORARY = (Why.FAILED, Why.NO_MEMORY, Why.UNCHECKED, Why.SLOWER)  # such trouble may be over by the next job


class Answer(NamedTuple):
    result: Result | None  # None where the host must make the call
    outcome: Outcome


class Loan(NamedTuple):
    """An engine for one call that runs block by block."""

    entry: Entry
    engine: LoadedEngine
    done: Comparisons
    insists: bool  # The engine runs even where it is slower.


class _Case(NamedTuple):
    """All that a route depends on."""

    need: tuple[str, Shape]  # the design's id, and the shape
    checkpoint: str
    fingerprint: str | None  # only where a baked engine holds these weights
    revision: int
    dtype: torch.dtype
    options: Options


class _Plan(NamedTuple):
    call: Call
    route: Route
    need: Need | None = None  # None where no engine at all could take the call
    case: _Case | None = None
    waits: bool = False  # for the need to be built
    result: Result | None = None  # where the check has computed it already


class Swap:
    """The engines of one network, and what is known about them. It keeps nothing of a call, and serves one at a time.

    An engine that is added to the cache comes into use at `refresh`, never in between.
    """

    def __init__(self, cache: EngineCache, runner: str, attention: Callable[[], HostAttention]) -> None:
        self.cache, self.runner = cache, runner
        self.device: torch.device | None = None
        self._attention_now, self._execution = attention, Execution(cache)
        self._attention = HostAttention("")  # as of the last `refresh`
        self._entries: list[Entry] | None = None
        self._routed_over: object = None
        self._routes: dict[_Case, Route] = {}
        self._by_parts: set[Entry] = set()  # the engines that have run block by block
        self._setbacks, self._comparisons = Setbacks(), Comparisons()

    @property
    def holds_weights(self) -> bool:
        return any(entry.fingerprint for entry in self._execution.engines)

    def has_engines_for(self, design: Design) -> bool:
        """With any features, weights or ranges, as of the last call."""
        plain = with_features(design, Features()).id
        return any(entry.plain == plain for entry in self._entries or ())

    def run(self, call: Call, state: PassState) -> Answer | Need:
        """The result of a fitted call with what ran it or, where the pass waits for engines, the one to build first."""
        plans, checks_before = [], self._comparisons.count
        if state.options.fp8 and call.model.has_fp8:  # where FP8 cannot be had, the plain engine comes before PyTorch
            plans.append(self._plan(replace(call, design=in_fp8(call.design)), state))
        if not (plans and (plans[0].waits or isinstance(plans[0].route.target, Entry))):
            plans.append(self._plan(call, state))
        plan = plans[-1]
        if plan.waits and plan.need:
            call.network.confirm()
            return plan.need
        caches = state.deep.is_on and call.model.deep_features_join is not None
        if caches:
            state.deep.advance(call)
        try:
            result, outcome = self._execute(plan, state, caches)
        except Outdated:
            if caches:
                state.deep.take_back()
            raise
        needs = tuple((each.need, each.route.target) for each in plans if each.need)
        without_fp8 = plans[0].route.target if len(plans) > 1 and isinstance(plans[0].route.target, Reason) else None
        checks = self._comparisons.count - checks_before
        return Answer(result, outcome._replace(needs=needs, without_fp8=without_fp8, checks=checks))

    def part_runner(self, outline: Call, state: PassState) -> tuple[PartRunner | Reason | None, Need | None]:
        """What runs a UNet's parts. The rest is as for `lend`."""
        division = state.division
        assert division and division.parts
        loan, need = self.lend(outline, state)
        if not isinstance(loan, Loan):
            return loan, need
        try:
            if division.checkpoint is None:
                division.checkpoint = digest(division.parts.weights())
                division.is_precise = division.checkpoint in verdicts.needing_precision(loan.entry)
        except FAULTS as fault:
            division.failure = reason_for(fault, outline.device)
            return division.failure, need
        kernels, known = self._kernels(state, division.is_precise), (loan.done, division.checkpoint, division.memory)
        place = outline.device, outline.dtype, state.is_tight_for(outline, by_parts=True)
        return PartRunner(loan.entry, loan.engine, kernels, *known, *place, loan.insists), need

    def lend(self, outline: Call, state: PassState) -> tuple[Loan | Reason | None, Need | None]:
        """The engine for running a call block by block, or why there is none, with the engine that is needed.

        The first is None where the pass waits for that engine.
        """
        division = state.division
        assert division
        if reason := self._obstacle(outline):
            return reason, None
        need, device = Need(outline.design, self._toolchain, outline.shape), outline.device
        try:
            entry = self._for_parts(need)
            if isinstance(entry, Reason):
                waits = state.options.waits and need not in state.builds
                return (None if waits else state.builds.get(need) or entry), need
            if reason := division.failure or self._setbacks.standing(entry, device):
                return reason, need
            self._by_parts.add(entry)
            engine = self._execution.engine(entry, device)
        except FAULTS as fault:
            division.failure = reason_for(fault, device)
            return division.failure, need
        return Loan(entry, engine, self._comparisons, state.options.insist or self.runner == REFERENCE), need

    def note_failure(self, entry: Entry, reason: Reason, device: torch.device) -> None:
        """After one of its parts has failed. The memory that was taken for the engine goes to PyTorch."""
        self._by_parts.discard(entry)
        self.release_memory()
        self._unload_unused()
        self._setbacks.note(entry, reason, device)

    def refresh(self) -> None:
        """Reads the cache again at the next call, and gives engines that failed another chance."""
        self._entries = None
        self._routes = {case: route for case, route in self._routes.items() if not _is_temporary(route.target)}

    def unload_baked(self) -> None:
        self._execution.unload(lambda entry: entry.kind == "baked")

    def release_memory(self, host_offloads: bool = False) -> None:
        """Frees the workspace, so that the host can decode or offload. The engines stay ready."""
        self._execution.release_memory()
        if self.device:
            memory.vacate_if_short(self.device, host_offloads)

    def close(self) -> None:
        """Unloads everything. The next call starts afresh."""
        self.release_memory()
        self._execution.unload(lambda entry: True)
        self._entries, self._routes, self._setbacks = None, {}, Setbacks()
        self._comparisons = Comparisons(count=self._comparisons.count)

    def _for_parts(self, need: Need) -> Entry | Reason:
        """Only the shared engines of today's graph have slices. A patch may add rows, so the widest comes first."""
        usable = (e for e in self._listed() if e.is_current and not e.fingerprint and e not in self.cache.damaged)
        entries = [entry for entry in usable if entry.architecture == need.architecture.id]
        covering = [entry for entry in entries if not entry.profile.gaps(need.shape)]
        return max(covering, key=lambda e: e.profile.corners[2]) if covering else not_covered(entries, need.shape)

    def _execute(self, plan: _Plan, state: PassState, caches: bool) -> Answer:
        call, route = plan.call, plan.route
        if isinstance(entry := route.target, Entry) and plan.case:
            kernels, is_cached = self._kernels(state, route.precise), False
            try:
                if caches:  # it is not timed: the verdict is for whole steps
                    result, is_cached = self._execution.with_step_caching(entry, state, call, kernels)
                elif plan.result is not None:
                    result = plan.result
                else:
                    with route.timing(call.device):
                        result = self._execution.whole(entry, state, call, kernels)
                call.network.confirm()
                state.weights.allow_presuming(call)
                if is_finite(result):
                    return Answer(result, Outcome(entry, is_cached=is_cached))
                state.deep.clear()
                route, failure = Route(Reason(Why.NOT_FINITE)), None
            except FAULTS as fault:
                failure = reason_for(fault, call.device)
            if failure:  # only now has the traceback let go of the engine's memory
                call.network.confirm()
                route = self._settle(plan.case, Route(failure), state, call.device, frees=True)
        call.network.confirm()
        if plan.result is not None and route is plan.route:
            return Answer(plan.result, Outcome(route.target))
        return Answer(None, Outcome(route.target))

    def _plan(self, call: Call, state: PassState) -> _Plan:
        try:
            if reason := self._obstacle(call) or state.weights.obstacle(call):
                return _Plan(call, Route(reason))
            return self._plan_on_engine(call, state)
        except (Refused, torch.cuda.OutOfMemoryError) as fault:  # the latter comes from a checksum or a copy
            return _Plan(call, Route(reason_for(fault, call.device)))

    def _plan_on_engine(self, call: Call, state: PassState) -> _Plan:
        need, options = Need(call.design, self._toolchain, call.shape), state.options
        entries, fingerprint = self._fitting(need, call, state)
        wanted = [e for e in entries if (e.fingerprint if options.baked else e.is_current)]
        is_there = any(not e.profile.gaps(need.shape) for e in wanted if e not in self.cache.damaged)
        if options.waits and not is_there and need not in state.builds:
            return _Plan(call, Route(Reason(Why.NO_ENGINE)), need, waits=True)
        covering = [entry for entry in entries if not entry.profile.gaps(need.shape)]
        case = _Case(
            (call.design.id, need.shape),
            state.weights.checkpoint(call.network) if covering else "",
            fingerprint,
            call.network.inspection.revision,
            call.dtype,
            Options(baked=options.baked, insist=options.insist or self.runner == REFERENCE),
        )
        known = self._routes.get(case)
        if covering and call.design.features.fp8 and (known is None or isinstance(known.target, Entry)):
            self._execution.weights_for(covering[0], state, call)  # it calibrates on the real call, even a blank one
        route, result = self._route(case, entries, call, state)
        if isinstance(route.target, Reason) and route.target.why in MENDED_BY_A_BUILD:
            route = Route(state.builds.get(need) or route.target)
        return _Plan(call, route, need, case, result=result)

    def _obstacle(self, call: Call) -> Reason | None:
        """Why no engine at all could take this call, if so."""
        device, precisions = call.device, call.model.precisions
        if self.runner != REFERENCE and device.type != "cuda":
            return Reason(Why.NO_GPU, f"It runs on {device}.")
        if self.runner != REFERENCE and precisions and call.precision not in precisions:
            card = gpu(device.index or 0)
            return wrong_precision(call.precision, card.name if card else "")
        if call.design.features.fp8 and (reason := fp8.refusal(self.runner, device.index or 0)):
            return reason
        if self.device != device:
            try:
                self._toolchain = Toolchain.current(self.runner, device.index or 0)
            except TrtExtError as error:
                return Reason(Why.UNAVAILABLE, str(error))
            self.close()
            self.device = device
            if self.runner != REFERENCE:
                nvrtc.compiling(device)
        return None

    def _listed(self) -> list[Entry]:
        """This toolchain's engines, as of the last `refresh`. Raises `Refused`."""
        if self._entries is None:
            try:
                self._entries = entries = [each for each in self.cache.entries() if each.toolchain == self._toolchain]
            except TrtExtError as error:
                raise Refused(Reason(Why.FAILED, str(error))) from None
            self._attention = self._attention_now()
            if self._routed_over != (now := (entries, self._attention)):
                self._routes, self._setbacks, self._routed_over = {}, Setbacks(), now
                self._execution.unload(lambda entry: entry not in entries)
        return self._entries

    def _fitting(self, need: Need, call: Call, state: PassState) -> tuple[list[Entry], str | None]:
        """The engines for these weights, and their checksum if a baked one is among them. Other baked ones unload."""
        design = call.design.id
        entries = [entry for entry in self._listed() if entry.architecture == design]
        shared = [entry for entry in entries if not entry.fingerprint]
        if not any(entry.fingerprint and not entry.profile.gaps(need.shape) for entry in entries):
            return shared, None
        fingerprint = state.weights.fingerprint(call)
        if fingerprint is None:
            return shared, None
        self._execution.unload(lambda entry: not entry.fits(fingerprint))
        fitting = [entry for entry in entries if entry.fits(fingerprint)]
        return fitting, fingerprint if fitting != shared else None

    def _route(self, case: _Case, entries: list[Entry], call: Call, state: PassState) -> tuple[Route, Result | None]:
        """Checks engines where the case is new, or where real steps no longer take the time that was measured.

        A check gives the call's result on the way.
        """
        route = self._routes.get(case)
        if route is None and (reason := self._setbacks.standing(case.need, call.device)):
            route = self._routes[case] = Route(reason)
        if route is not None and not (route.pace and route.pace.has_changed()):
            return route, None
        call.network.confirm()

        def runner_of(entry: Entry) -> Run:
            self._execution.weights_for(entry, state, call)  # a refusal must come before the check has cost anything
            return lambda call, precise: self._execution.whole(entry, state, call, self._kernels(state, precise))

        check = Check(self._comparisons, call, case.fingerprint or case.checkpoint, self._conditions(call), runner_of)
        route = choose(entries, call, check, measure_again=route is not None, options=case.options)
        uses = purpose(call.design.network, call.design.features)
        if route.target == Reason(Why.NO_ENGINE) and uses and call.model.is_sampled:
            route = Route(Reason(Why.NO_FEATURE_ENGINE, f"{', '.join(uses)}."))
        frees = bool(entries) and isinstance(route.target, Reason)
        return self._settle(case, route, state, call.device, frees), check.result_of(route.target)

    def _kernels(self, state: PassState, precise: bool) -> KernelOptions:
        return KernelOptions(precise, state.options.tensorrt_only, self._attention)

    def _settle(self, case: _Case, route: Route, state: PassState, device: torch.device, frees: bool) -> Route:
        """The route holds until `refresh`. With `frees`, the memory that was taken for an engine goes to PyTorch."""
        self._routes[case] = route
        if frees:
            state.release()
            self.release_memory()
        self._unload_unused()
        self._setbacks.note(case.need, route.target, device)
        return route

    def _unload_unused(self) -> None:
        used = {each.target for each in self._routes.values()} | self._by_parts
        self._execution.unload(lambda entry: entry not in used)

    def _conditions(self, call: Call) -> str:
        precision = "" if call.model.precisions else f", {call.dtype}"
        return verdicts.conditions(call.device, self._attention.name) + precision


def _is_temporary(target: Entry | Reason) -> bool:
    return isinstance(target, Reason) and target.why in _TEMPORARY
