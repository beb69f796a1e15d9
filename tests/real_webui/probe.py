"""A second extension, which patches the UNet as unknown ones do and tells what is on it."""

import sys

import torch
from modules import devices, infotext_utils, script_callbacks, sd_models, shared


def unet():
    model = shared.sd_model
    return (model.forge_objects.unet.model if hasattr(model, "forge_objects") else model.model).diffusion_model


class Motion(torch.nn.Module):
    def forward(self, x):
        return -x


class Quantised(torch.nn.Parameter):
    pass


def replaced(owner, name, function):
    """`function` gets what it replaces as its first argument."""
    own, was_held = getattr(owner, name), name in vars(owner)
    setattr(owner, name, lambda *args, **kwargs: function(own, *args, **kwargs))
    return lambda: setattr(owner, name, own) if was_held else delattr(owner, name)


def negated(own, *args, **kwargs):
    return -own(*args, **kwargs)


def hook():
    return unet().out.register_forward_hook(lambda module, arguments, result: -result).remove


def regions():
    """Regional prompting replaces the forward of a cross-attention."""
    return replaced(unet().output_blocks[-1][1].transformer_blocks[0].attn2, "forward", negated)


def decorated():
    """A block class's forward is replaced under one of torch's decorators."""
    kind = type(unet().output_blocks[-1][1].transformer_blocks[0])
    own = kind.forward
    kind.forward = torch.no_grad()(lambda *args, **kwargs: -own(*args, **kwargs))
    return lambda: setattr(kind, "forward", own)


def activation():
    """A function of torch's is replaced, below every forward of the host's."""
    return replaced(torch.nn.functional, "gelu", lambda own, *args, **kwargs: -9 * own(*args, **kwargs))


def motion():
    """AnimateDiff adds its modules to the UNet's blocks."""
    block = unet().output_blocks[-1].append(Motion())
    return lambda: delattr(block, str(len(block) - 1))


def quantised():
    """An nf4 or GGUF weight is of a class of its own, and its stored values are not the weight's."""
    layer = unet().out[-1]
    own = layer.weight
    with torch.inference_mode(False):
        layer.weight = Quantised(-own.detach(), requires_grad=False)
    return lambda: setattr(layer, "weight", own)


def exact():
    """With fp8 storage A1111 computes in bf16 on a CPU, and on leaving it rounds its noise schedule for good."""
    model, autocast = shared.sd_model, devices.autocast
    schedule = {name: value.clone() for name, value in model.named_buffers(recurse=False)}
    devices.autocast = lambda disable=False: devices.manual_cast(torch.float32)

    def undo():
        devices.autocast = autocast
        for name, value in {**schedule, "alphas_cumprod_original": schedule["alphas_cumprod"]}.items():
            setattr(model, name, value)

    return undo


def last_block():
    lists = (getattr(unet(), name, None) for name in ("single_blocks", "layers", "blocks"))
    return next(filter(None, lists))[-1]


def last_layers(kind):
    return [module for module in last_block().modules() if type(module).__name__ == kind]


def around_block():
    return replaced(last_block(), "forward", negated)


def after_block():
    return last_block().register_forward_hook(lambda module, arguments, result: -result).remove


def on_norm():
    return last_layers("RMSNorm")[0].register_forward_hook(lambda module, arguments, result: -30 * result).remove


def on_layer():
    """An LLLite replaces the forward of linear layers."""
    return replaced(last_layers("Linear")[:3][-1], "forward", lambda own, x: -3 * own(x))


def last_bit():
    """Changes the sample by about one rounding of fp32."""
    return replaced(
        type(unet()), "forward", lambda own, unet, x, *more, **named: own(unet, x * (1 + 2**-22), *more, **named)
    )


def on_block_class():
    return replaced(type(last_block()), "forward", negated)


def on_layer_class():
    return replaced(type(last_layers("Linear")[0]), "forward", lambda own, *args: 1.3 * own(*args))


def on_attention():
    """Each of the host's model files has a name of its own for the attention."""
    return replaced(sys.modules[type(last_block()).__module__], "attention_function", negated)


def reloading(**functions):
    """Replaces those of these functions that a Forge's memory management has, and has it load the model again."""
    memory = sys.modules["backend.memory_management"]
    undos = [replaced(memory, name, function) for name, function in functions.items() if hasattr(memory, name)]
    sd_models.model_data.forge_hash = ""

    def undo():
        for each in undos:
            each()
        sd_models.model_data.forge_hash = ""

    return undo


def computing_in(dtype):
    """The host chooses as on a card that has this one 16-bit type. The VAE stays in fp32."""
    return reloading(
        should_use_bf16=lambda *_, **__: dtype == torch.bfloat16,
        should_use_fp16=lambda *_, **__: dtype == torch.float16,
        vae_dtype=lambda *_, **__: torch.float32,
    )


def bfloat16():
    return computing_in(torch.bfloat16)


def float16():
    return computing_in(torch.float16)


def fp8_card():
    """Neo then makes the products of scaled weights in fp8."""
    return reloading(supports_fp8_compute=lambda *_, **__: True)


FP8_INPUTS = set()


def noting_fp8_inputs():
    """Notes the shape of each input that Neo rounds."""
    FP8_INPUTS.clear()
    tensor = sys.modules["backend.operations_mixed_precision"].QuantizedTensor
    own = vars(tensor)["from_float"]

    def noting(cls, x, *args, **kwargs):
        FP8_INPUTS.add(tuple(x.shape))
        return own.__func__(cls, x, *args, **kwargs)

    tensor.from_float = classmethod(noting)
    return lambda: setattr(tensor, "from_float", own)


def restoring_after_a_refiner():
    """Neo puts the checkpoint's own weights back only where its page shows the refiner's controls."""
    refiner = sys.modules["modules.sd_samplers_common"]

    def process(own, job):
        try:
            return own(job)
        finally:
            refiner.ORIGINAL_CHECKPOINT, sd_models.model_data.forge_hash = None, ""

    return replaced(sys.modules["modules.api.api"], "process_images", process)


def offloaded():
    """The host loads the denoiser as if half of it fitted on the GPU."""
    memory = sys.modules["backend.memory_management"]

    def load(own, loaded, *args, **kwargs):
        patcher = loaded.model
        if not hasattr(patcher.model, "diffusion_model"):
            return own(loaded, *args, **kwargs)
        held = patcher.loaded_size() if hasattr(patcher, "loaded_size") else 0  # Neo is told how much more to load.
        return own(loaded, memory.module_size(patcher.model) // 2 - held or 1, **kwargs)

    undos = replaced(memory.LoadedModel, "model_load", load), reloading()
    return lambda: [each() for each in undos]


PATCHES = (
    *(hook, regions, decorated, activation, motion, quantised, exact),
    *(around_block, after_block, on_norm, on_layer, last_bit, on_block_class, on_layer_class, on_attention),
    *(bfloat16, float16, fp8_card, offloaded, noting_fp8_inputs, restoring_after_a_refiner),
)


def insist(demo, app):
    """At the tests' tiny sizes a dynamic engine can be slower than PyTorch."""
    from trt_ext.webui import controller

    own = controller._options
    controller._options = lambda preparation: own(preparation)._replace(insist=True)


def routes(demo, app):
    undos = []

    @app.post("/probe/patch/{name}")
    def patch(name: str):
        undos.append({each.__name__: each for each in PATCHES}[name]())

    @app.post("/probe/paste")
    def paste(body: dict):
        """The settings that the page overrides for a pasted infotext."""
        parameters = infotext_utils.parse_generation_parameters(body["text"])
        script_callbacks.infotext_pasted_callback(body["text"], parameters)
        return {key: value for _, key, value in infotext_utils.get_override_settings(parameters)}

    @app.post("/probe/undo")
    def undo():
        undos.pop()()

    @app.post("/probe/storage")
    def storage():
        """The weights' types, and the number of layers that hold an unmerged LoRA."""
        unmerged = [m for m in unet().modules() if vars(m).get("forge_online_loras") or vars(m).get("weight_function")]
        return {"types": sorted({str(weight.dtype) for weight in unet().parameters()}), "unmerged": len(unmerged)}

    @app.post("/probe/transformer")
    def transformer():
        """The type in which it computes, how many of its layers are offloaded, and its modules with a `forward`."""
        modules = dict(unet().named_modules())
        return {
            "computes": str(unet().computation_dtype),
            "offloaded": sum(hasattr(module, "prev_parameters_manual_cast") for module in modules.values()),
            "fp8_inputs": sorted(FP8_INPUTS),
            "hooked": [name for name, module in modules.items() if "forward" in vars(module)],
        }

    @app.post("/probe/apply-storage")
    def apply_storage():
        from modules_forge import main_entry

        main_entry.refresh_model_loading_parameters()

    @app.post("/probe/tidy")
    def tidy():
        """Mikubill's extension leaves a module's own method behind as an attribute."""
        for module in unet().modules():
            if getattr(module.forward, "__func__", None) is type(module).forward:
                vars(module).pop("forward", None)

    @app.post("/probe/traces")
    def traces():
        return [name for name in vars(unet()) if name == "forward" or "trt" in name]

    @app.post("/probe/reload")
    def reload():
        shared.state.request_restart()


script_callbacks.on_app_started(routes)
script_callbacks.on_app_started(insist)
