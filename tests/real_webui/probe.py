"""A second extension, which patches the UNet as unknown ones do and tells what is on it."""

import torch
from modules import devices, infotext_utils, script_callbacks, shared


def unet():
    model = shared.sd_model
    return (model.forge_objects.unet.model if hasattr(model, "forge_objects") else model.model).diffusion_model


class Motion(torch.nn.Module):
    def forward(self, x):
        return -x


class Quantised(torch.nn.Parameter):
    pass


def hook():
    return unet().out.register_forward_hook(lambda module, arguments, result: -result).remove


def regions():
    """Regional prompting replaces the forward of a cross-attention."""
    attention = unet().output_blocks[-1][1].transformer_blocks[0].attn2
    own = attention.forward
    attention.forward = lambda *args, **kwargs: -own(*args, **kwargs)
    return lambda: delattr(attention, "forward")


def decorated():
    """A block class's forward is replaced under one of torch's decorators."""
    kind = type(unet().output_blocks[-1][1].transformer_blocks[0])
    own = kind.forward
    kind.forward = torch.no_grad()(lambda *args, **kwargs: -own(*args, **kwargs))
    return lambda: setattr(kind, "forward", own)


def activation():
    """A function of torch's is replaced, below every forward of the host's."""
    own = torch.nn.functional.gelu
    torch.nn.functional.gelu = lambda *args, **kwargs: -9 * own(*args, **kwargs)
    return lambda: setattr(torch.nn.functional, "gelu", own)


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


def insist(demo, app):
    """At the tests' tiny sizes a dynamic engine can be slower than PyTorch."""
    from trt_ext.webui import controller

    own = controller._options
    controller._options = lambda preparation: own(preparation)._replace(insist=True)


def routes(demo, app):
    undos = []

    @app.post("/probe/patch/{name}")
    def patch(name: str):
        undos.append(
            {each.__name__: each for each in (hook, regions, decorated, activation, motion, quantised, exact)}[name]()
        )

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
