"""The blocks and the linear layers of diffusers' transformers."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Collection
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ...engines.torch_kernels import HostAttention
from ...models.table import Model
from ...swap.blocks.translator import BlockTranslator, Linear, LowRank
from ...swap.call import tensors_in
from ...swap.reach import Reach, Reaches
from ...swap.reasons import Reason, Refused, Why, unusable
from ...swap.translator import Arguments, Change, parameters_of
from ...swap.trust import Trust
from ...swap.watch import Rules, is_original
from .rules import casting_hook, is_lora, lora_objection, trust, unmerged

# These bring a module's weights in or cast them, and keep no count of its calls.
_FETCHING_HOOKS = {
    ("accelerate.hooks", "AlignDevicesHook"),
    ("diffusers.hooks.group_offloading", "GroupOffloadingHook"),
    ("diffusers.hooks.layerwise_casting", "LayerwiseCastingHook"),
    ("diffusers.hooks.layerwise_casting", "PeftInputAutocastDisableHook"),
}
_WRAPPERS = ("accelerate.hooks", "diffusers.hooks.hooks")


class TransformerTranslator(BlockTranslator):
    def __init__(self, module: Any, model: Model) -> None:
        rules = Rules(trust(), watched=("processor", "_hf_hook", "_old_forward"), harmless=_only_fetches)
        super().__init__(module, model, rules)
        self._prompts: deque[weakref.ref[Tensor]] = deque(maxlen=2)
        self._time, self._stride = math.nan, 0.0  # of the latest call, and from the latest other one to it
        self._backends = Reaches(partial(_code_of, rules.trust))

    def begin_call(self, arguments: Arguments) -> Change:
        """A pipeline keeps one prompt tensor for a pass, or two where it guides with calls of their own.

        Where a program keeps its prompt for many pictures, the time turns back. Z-Image's runs the other way.
        """
        given = arguments.by_name(parameters_of(type(self.module).forward))
        prompt = next(tensors_in([given.get("encoder_hidden_states"), given.get("cap_feats")]), None)
        time = next((float(each.max()) for each in tensors_in([given.get("timestep"), given.get("t")])), math.nan)
        stride, self._time = time - self._time, time
        begins_a_pass = stride * self._stride < 0
        if prompt is not None and not any(each() is prompt for each in self._prompts):
            self._prompts.append(weakref.ref(prompt))
            begins_a_pass = True
        self._stride = 0 if begins_a_pass else stride or self._stride
        return Change.NEW_PASS if begins_a_pass else Change.NONE

    def weights_mark(self) -> object:
        return [(name, id(config)) for name, config in getattr(self.module, "peft_config", {}).items()]

    def drop_caches(self) -> None:
        """diffusers' own reset would also end the cache context that the pipeline is in."""
        for module in self.module.modules():
            for hook in getattr(getattr(module, "_diffusers_hook", None), "hooks", {}).values():
                getattr(getattr(hook, "state_manager", None), "_state_cache", {}).clear()

    def is_idle(self, name: str, value: Any, names: Collection[str]) -> bool:
        """The network has put a LoRA's scale into the layers by now."""
        is_a_scale = name == "joint_attention_kwargs" and isinstance(value, dict) and value.keys() <= {"scale"}
        return is_a_scale or super().is_idle(name, value, names)

    def attention(self, block: Module) -> HostAttention:
        """diffusers looks its back ends up in a table, where a block's watch does not follow."""
        from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

        processor = next(child.processor for child in block.children() if hasattr(child, "processor"))
        if getattr(processor, "_parallel_config", None) is not None:
            raise unusable("an attention that is spread over several GPUs")
        active = _AttentionBackendRegistry.get_active_backend()[0]
        backend = AttentionBackendName(getattr(processor, "_attention_backend", None) or active)
        for each in {backend, active}:  # Not every processor passes its own on.
            if foreign := self._backends.of(_AttentionBackendRegistry._backends[each]).foreign:
                raise Refused(Reason(Why.MODIFIED, foreign))
        return _attention(backend.value)

    def linear(self, layer: Any) -> Linear | None:
        """Offloaded weights are left to their hooks, since on the CPU they may be placeholders."""
        base, loras = layer, []
        if any("forward" in vars(each) and not casting_hook(each) for each in layer.modules() if each._parameters):
            return None
        if is_lora(layer):
            base, names = layer.base_layer, unmerged(layer)
            if lora_objection(layer) or any(name in layer.lora_magnitude_vector for name in names):
                return None
            loras = [LowRank(layer.lora_A[n].weight, layer.lora_B[n].weight, layer.scaling[n]) for n in names]
        is_plain = type(base) is torch.nn.Linear and type(base.weight) is Parameter
        return Linear(base.weight, None, base.bias, loras, [base]) if is_plain else None


def _code_of(trusted: Trust, backend: object) -> Reach:
    reach = Reach(trusted)
    reach.follow(backend, "diffusers' attention")
    return reach


@cache
def _attention(backend: str) -> HostAttention:
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
        return dispatch_attention_fn(*(x.unflatten(2, (heads, -1)) for x in (q, k, v)), backend=backend).flatten(2)

    return HostAttention(f"diffusers' {backend}", None if backend == "native" else attend)


def _only_fetches(module: Module, name: str, function: Any) -> bool:
    """Whether `function` is the wrapper of such hooks, right around the module's own forward.

    A group that is fetched on a stream, ahead of its turn, counts on the host's order of calls.
    """
    home = getattr(function.func, "__globals__", {}).get("__name__") if isinstance(function, partial) else None
    if name != "forward" or home not in _WRAPPERS:
        return False
    if home == "accelerate.hooks":
        hooks, inner = [vars(module).get("_hf_hook")], vars(module).get("_old_forward")
    else:
        registry = vars(module)["_diffusers_hook"]
        hooks, inner = list(registry.hooks.values()), registry._fn_refs[0].forward
    return is_original(module, name, inner) and all(
        (type(hook).__module__, type(hook).__name__) in _FETCHING_HOOKS
        and getattr(getattr(hook, "group", None), "stream", None) is None
        for hook in hooks
    )
