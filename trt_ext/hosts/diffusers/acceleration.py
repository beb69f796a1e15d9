"""What `accelerate` returns: one pass over a pipeline's networks, which lasts until it is undone."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from ...engines.cache import EngineCache
from ...engines.torch_kernels import HostAttention, xformers_attention
from ...errors import SettingError
from ...models.table import VAE_DECODER, VAE_ENCODER, Model, transformer_for
from ...swap.hook import hook_on
from ...swap.outcome import Ledger, Ran, engine_of, reason_of, share_of
from ...swap.passes import Pass
from ...swap.reasons import Reason, Why
from ...swap.state import Options
from ...swap.step_caching import StepCaching
from ...swap.swap import Swap
from ...swap.translator import Translator
from ..pictures import PictureTranslator
from .builder import build_engine
from .calls import UNetTranslator
from .controlnets import ControlNetTranslator
from .rules import rules_for
from .transformers import TransformerTranslator

_PREPARING_STEPS = 4  # An img2img pipeline makes only a share of them, which must come to one or more.


class Accelerated:
    """Tells what ran one network of a pipeline."""

    def __init__(self, translator: Translator, owner: Pass, swap: Swap, in_use: Callable[[Module], bool]) -> None:
        """`in_use` tells whether the pipeline still has the module."""
        self._module, self._pass, self._swap, self._in_use = translator.module, owner, swap, in_use
        self._ledger = Ledger(translator.model)
        self._final: list[Ran | None] = []

    @property
    def engine_calls(self) -> int:
        return self._ledger.calls.total() - self.pytorch_calls

    @property
    def pytorch_calls(self) -> int:
        return self._ledger.calls["pytorch"]

    @property
    def runner(self) -> str | None:
        """What ran the latest call, or its `share`: "tensorrt", "onnxruntime" or "pytorch"."""
        ran = self._ran()
        return entry.toolchain.runner if (entry := engine_of(ran)) else "pytorch" if ran else None

    @property
    def engine(self) -> str | None:
        """The id of the engine that ran the latest call, if one did."""
        return entry.id if (entry := engine_of(self._ran())) else None

    @property
    def share(self) -> float:
        """How much of the latest call's work an engine did, from 0 to 1."""
        return share_of(ran) if (ran := self._ran()) else 0.0

    @property
    def reason(self) -> str | None:
        """Why some or all of the latest call ran on PyTorch, or why calls no longer reach the engine."""
        return str(reason) if (reason := reason_of(self._ran())) else None

    def _ran(self) -> Ran | None:
        if self._final:
            return self._final[0]
        if bypass := self._bypass():
            return bypass
        hook = hook_on(self._module)  # it is another's where a later `accelerate` has taken the module over
        last = (hook.owner.ledger_of(self._module) if hook else self._ledger).last
        return last and last.ran

    def _bypass(self) -> Reason | None:
        if not self._in_use(self._module):
            return Reason(Why.BYPASSED, "The pipeline has another network in its place. Accelerate it again.")
        if is_compiled(self._module):
            return Reason(Why.BYPASSED, "It is compiled with torch.compile.")
        if not (self._pass.is_attached(self._module) or hook_on(self._module)):
            return Reason(Why.BYPASSED, "A later `accelerate` took this network over, and was undone.")
        if self._pass.is_bypassed(self._module):
            return Reason(Why.BYPASSED, "Its forward is replaced, and no call has come through since.")
        return None

    def _freeze(self) -> None:
        """After `undo`, the attributes go on telling of the last call before it."""
        self._final = [self._ran()]


class Acceleration(Accelerated):
    """It tells of the denoiser, and holds the like for the other networks. In a `with`, it is undone at the end."""

    def __init__(
        self,
        pipe: Any,
        cache: EngineCache,
        runner: str,
        baked: bool,
        build: bool,
        insist: bool = False,
        vae: bool = True,
        caching: StepCaching | None = None,
        fp8: bool = False,
        tensorrt_only: bool = False,
    ) -> None:
        owner, in_use = Pass(partial(build_engine, cache)), _membership(pipe)
        options = Options(waits=build, insist=insist, tensorrt_only=tensorrt_only)

        def swap_for(module: Module) -> Swap:
            return Swap(cache, runner, partial(_attention_backend, module))

        def attach(handle: Accelerated, translator: Translator, options: Options) -> Accelerated:
            if earlier := hook_on(translator.module):
                earlier.owner.hand_over(translator.module)
            owner.attach(translator, handle._swap, handle._ledger, options)
            return handle

        def accelerated(translator: Translator) -> Accelerated:
            return attach(Accelerated(translator, owner, swap_for(translator.module), in_use), translator, options)

        def half(name: str, model: Model) -> Accelerated | None:
            module = getattr(getattr(pipe, "vae", None), name, None)
            if not (vae and _is_eager(module)):
                return None
            return accelerated(PictureTranslator(module, model, rules_for([1.0]), is_one_call_a_pass=True))

        denoiser = denoiser_of(pipe)
        model = transformer_for(denoiser)
        main = TransformerTranslator(denoiser, model) if model else UNetTranslator(denoiser)
        super().__init__(main, owner, swap_for(denoiser), in_use)
        self._pipe = pipe
        with ExitStack() as undoing:
            undoing.enter_context(owner)
            attach(self, main, options._replace(baked=baked, fp8=fp8, caching=caching or StepCaching()))
            nets = filter(_is_eager, dict.fromkeys(() if model else _controlnets(pipe)))
            self.controlnets = [accelerated(ControlNetTranslator(net)) for net in nets]
            self.vae_decoder, self.vae_encoder = half("decoder", VAE_DECODER), half("encoder", VAE_ENCODER)
            if isinstance(decoder := getattr(getattr(pipe, "vae", None), "decoder", None), Module):
                undoing.enter_context(decoder.register_forward_pre_hook(lambda *_: owner.release_memory()))
            self._undoing = undoing.pop_all()

    @property
    def cached_calls(self) -> int:
        """Those of `engine_calls` that reused an earlier step's deep features."""
        return self._pass.record.cached_calls

    @property
    def fp8_reason(self) -> str | None:
        """Why the latest call did without FP8, where that was asked for."""
        last = self._ledger.last
        return str(last.without_fp8) if last and last.without_fp8 else None

    def prepare(self, *args: Any, **kwargs: Any) -> None:
        """Builds, loads and checks the engines for a call with these arguments, also where `build` is false.

        It makes that call, by default with an empty prompt and few steps, and leaves torch's random state as it was.
        """
        if isinstance(self._pipe, Module) and not (args or kwargs):
            raise SettingError("A bare network is prepared with a call's inputs. Give its sample, timestep and prompt.")
        if not isinstance(self._pipe, Module):
            has_prompt = args or "prompt_embeds" in kwargs
            kwargs = {"num_inference_steps": _PREPARING_STEPS, **({} if has_prompt else {"prompt": ""}), **kwargs}
        device = getattr(self._pipe, "_execution_device", self._pipe.device)  # An offloaded one lies on the CPU.
        cards = [device] if device.type == "cuda" else []
        with self._pass.waiting_for_builds(), torch.random.fork_rng(cards), torch.no_grad():
            self._pipe(*args, **kwargs)

    def release_memory(self) -> None:
        """Gives temporary VRAM back to torch until the next call. A pipeline does this before it decodes."""
        self._pass.release_memory()

    def undo(self) -> None:
        """Gives the networks their own forward back, and frees the engines' memory."""
        handles = list(filter(None, (self, *self.controlnets, self.vae_decoder, self.vae_encoder)))
        for handle in handles:
            handle._freeze()
        self._undoing.close()
        for handle in handles:
            handle._swap.close()

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def denoiser_of(pipe: Any) -> Any:
    """A pipeline's UNet or transformer. A bare network is its own."""
    return next((each for name in ("unet", "transformer") if (each := getattr(pipe, name, None)) is not None), pipe)


def is_compiled(network: object) -> bool:
    """Whether its owner chose torch.compile for it, as a wrapper or in place."""
    return hasattr(network, "_orig_mod") or getattr(network, "_compiled_call_impl", None) is not None


def _is_eager(network: object) -> bool:
    return isinstance(network, Module) and not is_compiled(network)


def _controlnets(pipe: Any) -> list[Any]:
    control = getattr(pipe, "controlnet", None)
    return list(getattr(control, "nets", [control] if control else []))


def _networks(pipe: Any) -> Iterator[object]:
    yield denoiser_of(pipe)
    yield from _controlnets(pipe)
    yield from (getattr(getattr(pipe, "vae", None), name, None) for name in ("decoder", "encoder"))


def _membership(pipe: Any) -> Callable[[Module], bool]:
    """Only the handles hold the pipeline. The hooks do not, so its other parts can be freed while the UNet lives."""
    return lambda module: any(module is network for network in _networks(pipe))


def _attention_backend(network: Module) -> HostAttention:
    processors = (module.processor for module in network.modules() if hasattr(module, "processor"))
    name = next((type(processor).__name__ for processor in processors), "no attention")
    return HostAttention(name, xformers_attention if "XFormers" in name else None)
