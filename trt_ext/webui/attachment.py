"""The hooks on one UNet and its ControlNets, for the length of a sampling pass."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch.nn import Module

from ..hosts.ldm import Adapter, Forward, Run, controlnet_arguments, extras_of, unet_arguments
from ..models.architecture import Architecture, in_fp8
from ..swap.call import Call, Result
from ..swap.check import AnyCall
from ..swap.hook import Hook
from ..swap.reasons import Reason, Refused, Why
from ..swap.swap import Swap
from ..swap.watch import Rules, Watch, is_original
from ..swap.weights import Network
from .passes import MENDED_BY_A_BUILD, Outcomes, Pass
from .preparer import Need

_WATCH = "_trt_ext_watch"  # kept on the network between passes, so that it goes when the host drops its model


class Attachment:
    def __init__(
        self,
        adapter: Adapter,
        record: Pass,
        prepare: Callable[[Need], Reason | None],
        unet: Module,
        swaps: Mapping[Module, Swap],
    ) -> None:
        """`swaps` has one for the UNet and for each ControlNet. `prepare` sees each call that an engine could take."""
        self.was_called = False
        self._adapter, self._record, self._prepare, self._unet, self._swaps = adapter, record, prepare, unet, swaps
        self._pass_obstacle = adapter.begin_pass()
        self._weights_mark: object = None
        self._hooks = []
        for module, swap in swaps.items():
            self._hooks.append(Hook(module, partial(self._forward, module, module.forward)))
            _watch(module, adapter.rules if module is unet else adapter.controlnet_rules(module))
            swap.doubt_weights()

    def remove(self) -> None:
        for module, hook in zip(self._swaps, self._hooks, strict=True):
            # A Control-LoRA is made for one pass, and its VRAM must go with it.
            if module is not self._unet and isinstance(vars(module)[_WATCH].look(), Reason):
                unwatch(module)
            hook.remove()
        self._adapter.end_pass()

    def _forward(self, module: Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        try:
            return (self._call_unet if module is self._unet else self._call_controlnet)(module, forward, args, kwargs)
        except Refused as refusal:
            self._swaps[module].ledger.note(refusal.reason)
            self._outcomes(module)[refusal.reason] += 1
        return forward(*args, **kwargs)

    def _call_unet(self, unet: Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        self.was_called, given, swap = True, unet_arguments(args, kwargs), self._swaps[unet]
        if reason := self._pass_obstacle or self._adapter.obstacle(unet, extras_of(given)):
            raise Refused(reason)
        if self._weights_mark != (mark := self._adapter.weights_mark(unet, given["x"].device)):
            self._weights_mark = mark
            swap.doubt_weights()

        def call(network: Network) -> Any:
            return self._adapter.call_unet(network, forward, given, self._runner(unet, network))

        return swap.with_network(vars(unet)[_WATCH], call)

    def _call_controlnet(self, module: Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        if not is_original(module, "forward", forward):
            raise Refused(Reason(Why.CONTROLNET, "Its forward is replaced."))
        given = controlnet_arguments(args, kwargs)

        def call(network: Network) -> Any:
            return self._adapter.call_controlnet(module, network, forward, given, self._runner(module, network))

        return self._swaps[module].with_network(vars(module)[_WATCH], call)

    def _runner(self, module: Module, network: Network) -> Run:
        swap = self._swaps[module]

        def need(call: AnyCall) -> Need:
            return Need(swap.architecture, swap.toolchain, call.shape)

        def run(call: Call, architecture: Architecture) -> Result:
            result = swap.run(call, network, architecture, lambda call, network: self._prepare(need(call)))
            assert swap.ledger.last is not None
            self._outcomes(module)[swap.ledger.last] += 1
            if reason := swap.without_fp8:
                if reason not in self._record.without_fp8:
                    self._record.without_fp8.append(reason)
                if reason.why in MENDED_BY_A_BUILD:
                    self._record.uncovered[need(call)._replace(architecture=in_fp8(architecture))] = reason
            if isinstance(swap.ledger.last, Reason) and swap.ledger.last.why in (
                Why.NOT_COVERED,
                Why.NO_FEATURE_ENGINE,
            ):
                self._record.uncovered[need(call)] = swap.ledger.last
            return result

        return run

    def _outcomes(self, module: Module) -> Outcomes:
        return self._record.outcomes if module is self._unet else self._record.control_outcomes


def unwatch(module: Module) -> None:
    """A watch and its network refer to each other, which would delay the end of one that the host drops."""
    vars(module).pop(_WATCH, None)


def _watch(module: Module, rules: Rules) -> None:
    if vars(module).setdefault(_WATCH, None) is None:  # set first, so that the watch sees no change in its arrival
        vars(module)[_WATCH] = Watch(module, rules)
