"""The swap on a diffusers pipeline."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..engines.binding import Binding
from ..engines.cache import EngineCache, Entry, Weights
from ..engines.profile import Profile, Shape
from ..engines.progress_bar import ProgressBar
from ..engines.toolchain import chosen_runner
from ..errors import ModelError, TrtExtError
from ..networks.live import recognise_module
from ..swap.call import Call
from ..swap.hook import Hook
from ..swap.reasons import Reason, Why
from ..swap.swap import Swap
from ..swap.watch import TORCH_LAYERS, Rules, Watch

_PLAIN_ATTENTION = {"AttnProcessor", "AttnProcessor2_0", "SlicedAttnProcessor", "XFormersAttnProcessor"}
_PLAIN_ARGUMENTS = {"self", "sample", "timestep", "encoder_hidden_states", "added_cond_kwargs", "return_dict"}
_FREEU = ("s1", "s2", "b1", "b2")
_SCALES = ("output_scale_factor", "rescale_output_factor")


def accelerate(
    pipe: Any, *, cache: str | os.PathLike[str] | None = None, baked: bool = False, build: bool = True
) -> Acceleration:
    """Runs the UNet of a pipeline, or a bare `UNet2DConditionModel`, on TensorRT from its next call on.

    A call at a size that no engine serves well first builds one for that size, unless `build` is false.
    With `baked`, that engine holds the current weights. Accelerating again replaces the earlier settings.
    """
    unet = getattr(pipe, "unet", pipe)
    if hasattr(unet, "_orig_mod"):
        raise ModelError("This UNet is wrapped by torch.compile. Accelerate the pipeline without compiling it.")
    if not isinstance(unet, Module) or not hasattr(unet, "config"):
        raise ModelError(f"{type(pipe).__name__} has no diffusers UNet. Give a Stable Diffusion or SDXL pipeline.")
    if not hasattr(unet, "peft_config"):  # with a LoRA's layers in it, each call says why it runs on PyTorch
        recognise_module(unet)
    return Acceleration(pipe, EngineCache(cache), chosen_runner(), baked, build)


class Acceleration:
    """What `accelerate` returns. In a `with`, it is undone at the end."""

    def __init__(
        self, pipe: Any, cache: EngineCache, runner: str, baked: bool, build: bool, insist: bool = False
    ) -> None:
        unet = getattr(pipe, "unet", pipe)
        for slot in ("forward", "_old_forward"):
            if isinstance(earlier := vars(unet).get(slot), Hook) and earlier.handler:
                earlier.handler.__self__.undo()  # type: ignore[attr-defined]
        self._unet, self._baked, self._build = unet, baked, build
        self._signature = inspect.signature(type(unet).forward)
        self._swap = Swap(cache, runner, lambda: _attention_backend(unet))
        self._swap.watch = Watch(unet, _RULES)
        self._swap.insist(insist)
        self._unbuildable: dict[Shape, Reason] = {}
        self._context: Callable[[], object] = lambda: None
        # Model offloading wraps `forward` in a step that brings the weights in; we belong inside it.
        self._hook = Hook(unet, self._forward, "_old_forward" if hasattr(unet, "_hf_hook") else "forward")
        decoder = getattr(getattr(pipe, "vae", None), "decoder", None)
        self._before_decoding = decoder and decoder.register_forward_pre_hook(lambda *_: self.release_memory())

    @property
    def engine_calls(self) -> int:
        return self._swap.calls.total() - self.pytorch_calls

    @property
    def pytorch_calls(self) -> int:
        return self._swap.calls["pytorch"]

    @property
    def runner(self) -> str | None:
        """What ran the latest call: "tensorrt", "onnxruntime" or "pytorch"."""
        last = self._swap.last
        return last.toolchain.runner if isinstance(last, Entry) else last and "pytorch"

    @property
    def engine(self) -> str | None:
        """The id of the engine that ran the latest call, if one did."""
        return self._swap.last.id if isinstance(self._swap.last, Entry) else None

    @property
    def reason(self) -> str | None:
        """Why the latest call ran on PyTorch, if it did."""
        return str(self._swap.last) if isinstance(self._swap.last, Reason) else None

    def release_memory(self) -> None:
        """Gives temporary VRAM back to torch until the next call. A pipeline does this before it decodes."""
        self._swap.release_memory()

    def undo(self) -> None:
        """Gives the UNet its own forward back, and frees the engines' memory."""
        self._hook.remove()
        if self._before_decoding:
            self._before_decoding.remove()
        self._swap.close()

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self._signature.bind(self._unet, *args, **kwargs).arguments
        call = self._call(given)
        if isinstance(call, Reason):
            self._swap.note(call)
            return self._hook.original(*args, **kwargs)
        if self._context() is not call.context:  # a pipeline keeps one prompt tensor for a pass
            self._context = weakref.ref(call.context)
            self._swap.doubt_weights()
        result = self._swap.run(call, self._build_if_missing if self._build else None)
        if not given.get("return_dict", True):
            return (result,)
        from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput

        return UNet2DConditionOutput(sample=result)

    def _call(self, given: dict[str, Any]) -> Call | Reason:
        unet, sample, context = self._unet, given["sample"], given["encoder_hidden_states"]
        added = given.get("added_cond_kwargs") or {}
        if getattr(self._hook.original, "__func__", None) is not type(unet).forward:
            return Reason(Why.MODIFIED, "The UNet's forward was already replaced.")
        used = [name for name, value in given.items() if name not in _PLAIN_ARGUMENTS and not _is_idle(value)]
        if used := used + sorted(added.keys() - {"text_embeds", "time_ids"}):
            return Reason(Why.FEATURE, f"It has {used[0]}.")
        if not isinstance(context, Tensor):
            return Reason(Why.FEATURE, "Its prompt is not one tensor.")
        tensors = (sample, context, *added.values())
        if torch.is_grad_enabled() and (unet.training or any(tensor.requires_grad for tensor in tensors)):
            return Reason(Why.FEATURE, "It needs gradients.")
        timesteps = torch.as_tensor(given["timestep"]).to(sample.device, torch.float32, non_blocking=True).flatten()
        y = vector(unet, added) if hasattr(unet, "add_time_proj") and len(added) == 2 else None

        def pytorch(sample: Tensor, timesteps: Tensor) -> Tensor:
            others = {name: value for name, value in given.items() if name not in ("self", "return_dict")}
            return self._hook.original(**others | {"sample": sample, "timestep": timesteps}, return_dict=False)[0]

        return Call(sample, timesteps.expand(len(sample)) if len(timesteps) == 1 else timesteps, context, y, pytorch)

    def _build_if_missing(self, call: Call, host: Binding) -> Reason | None:
        """A fixed-shape engine is built unless there is one, or another engine of the wanted kind beats PyTorch."""
        swap = self._swap
        if call.shape in self._unbuildable:
            return self._unbuildable[call.shape]
        wanted = [entry for entry in swap.fitting(call, host) if entry.fingerprint or not self._baked]
        if any(entry.profile.is_fixed and not entry.profile.misses(call.shape) for entry in wanted):
            return None
        if wanted and swap.route(call, host).target in wanted:
            return None
        bake = Weights("a pipeline", list(host), host.__getitem__) if self._baked else None
        device = call.sample.device.index or 0
        try:
            with ProgressBar() as bar:
                swap.cache.build(swap.architecture, Profile.fixed(call.shape), swap.toolchain, bake, bar, device)
        except TrtExtError as error:
            self._unbuildable[call.shape] = Reason(Why.FAILED, str(error))
        swap.refresh()
        return self._unbuildable.get(call.shape)


def vector(unet: Any, added: Mapping[str, Tensor]) -> Tensor:
    """SDXL's `y`, which diffusers assembles inside the UNet: the pooled prompt, then the sizes as sinusoids."""
    sizes = unet.add_time_proj(added["time_ids"].flatten()).reshape(len(added["text_embeds"]), -1)
    return torch.cat([added["text_embeds"], sizes], dim=-1)


def _is_idle(argument: Any) -> bool:
    """Pipelines pass these whether or not their feature is in use. A LoRA scale does nothing without LoRA layers."""
    return argument is None or (isinstance(argument, dict) and argument.keys() <= {"scale"})


def _objection(module: Module) -> str | None:
    attributes = vars(module)
    package = type(module).__module__.partition(".")[0]
    if package == "peft":
        return "a LoRA that is not fused; call fuse_lora() and then unload_lora_weights()"
    if package != "diffusers" and type(module) not in TORCH_LAYERS:
        return f"the class {type(module).__qualname__} from {package}"
    if (processor := getattr(module, "processor", None)) is not None:
        kind = type(processor)
        if kind.__name__ not in _PLAIN_ATTENTION or not kind.__module__.startswith("diffusers."):
            return f"the attention processor {kind.__name__}"
    if all(attributes.get(name) for name in _FREEU):
        return "FreeU"
    if scaled := next((name for name in _SCALES if attributes.get(name, 1) != 1), None):
        return f"{scaled} = {attributes[scaled]}"
    if isinstance(module, torch.nn.Dropout) and module.p and module.training:
        return "dropout"
    return None


def _foreign_code(function: Any) -> str | None:
    package = getattr(function, "__globals__", {}).get("__name__", "elsewhere").partition(".")[0]
    return None if package in ("torch", "diffusers", "peft") else package


def _attention_backend(unet: Module) -> str:
    return next(type(module.processor).__name__ for module in unet.modules() if hasattr(module, "processor"))


_RULES = Rules(_objection, _foreign_code, watched=("processor", *_FREEU, *_SCALES))
