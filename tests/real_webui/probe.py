"""A second extension, which patches the UNet as unknown ones do and tells what is on it."""

from modules import script_callbacks, shared


def unet():
    model = shared.sd_model
    return (model.forge_objects.unet.model if hasattr(model, "forge_objects") else model.model).diffusion_model


def routes(demo, app):
    hooks = []

    @app.post("/probe/hook")
    def hook():
        if hooks:
            hooks.pop().remove()
        else:
            hooks.append(unet().out.register_forward_hook(lambda module, arguments, result: -result))

    @app.post("/probe/storage")
    def storage():
        """The weights' types, and the number of layers that hold an unmerged LoRA."""
        unmerged = [m for m in unet().modules() if vars(m).get("forge_online_loras") or vars(m).get("weight_function")]
        return {"types": sorted({str(weight.dtype) for weight in unet().parameters()}), "unmerged": len(unmerged)}

    @app.post("/probe/apply-storage")
    def apply_storage():
        from modules_forge import main_entry

        main_entry.refresh_model_loading_parameters()

    @app.post("/probe/traces")
    def traces():
        return [name for name in vars(unet()) if name == "forward" or "trt" in name]

    @app.post("/probe/reload")
    def reload():
        shared.state.request_restart()


script_callbacks.on_app_started(routes)
