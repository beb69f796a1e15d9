"""Registers the extension with the WebUI. Runs at every start, and again at every Reload UI."""

from __future__ import annotations

import functools
import logging
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import gradio as gr
from modules import localization, options, processing, script_callbacks, scripts, sd_samplers_common, shared

from ..runtime.overrides import apply_settings
from . import axis, languages, routes, settings, tab
from .extension import Extension
from .modules_host import ModulesHost
from .service import Service


@functools.cache  # builds and loaded engines outlive Reload UI
def extension() -> Extension:
    apply_settings(shared.opts.data)
    console = logging.StreamHandler(sys.stdout)
    console.setFormatter(logging.Formatter("[TensorRT] %(message)s"))
    log = logging.getLogger("trt_ext")
    log.addHandler(console)
    log.setLevel(logging.WARNING)
    log.propagate = False
    instance = Extension(ModulesHost())
    threading.Thread(target=instance.diagnosis, name="trt-ext diagnosis", daemon=True).start()
    return instance


@functools.cache
def service() -> Service:
    return Service(extension())


def register() -> None:
    instance = extension()
    script_callbacks.on_ui_settings(_add_settings)
    script_callbacks.on_before_ui(_add_axis)
    script_callbacks.on_before_ui(lambda: languages.add_chinese(localization.localizations))
    script_callbacks.on_ui_tabs(tab.tabs)
    script_callbacks.on_app_started(lambda blocks, app: routes.mount(app, service()))
    script_callbacks.on_cfg_denoiser(lambda parameters: instance.step())
    script_callbacks.on_infotext_pasted(lambda text, parameters: instance.complete_pasted(parameters))
    wrappers = ExitStack()
    # Every pass of every job goes through here, also those for which no Script is called.
    _wrap(
        wrappers, sd_samplers_common.Sampler, "launch_sampling", lambda sampler, *_, **__: instance.sampling(sampler.p)
    )
    script_callbacks.on_before_ui(lambda: _wrap_pictures(wrappers, instance))  # the upscalers are imported by then
    script_callbacks.on_script_unloaded(wrappers.close)


def _wrap_pictures(wrappers: ExitStack, instance: Extension) -> None:
    def upscaling(model: Any, *_: Any, **__: Any) -> AbstractContextManager[None]:
        return instance.picturing("upscaler", getattr(model, "model", model))  # spandrel wraps the module

    _wrap(wrappers, processing, "process_images_inner", lambda p, *_, **__: instance.processing(p))
    _wrap(wrappers, scripts.ScriptRunner, "postprocess_image", lambda runner, p, *_, **__: instance.retouching(p))
    _wrap(wrappers, processing, "decode_latent_batch", lambda *_, **__: instance.picturing("vae-decoder"))
    _wrap(wrappers, processing, "images_tensor_to_samples", lambda *_, **__: instance.picturing("vae-encoder"))
    for name in ("modules.esrgan_model", "modules.realesrgan_model"):
        _wrap(wrappers, sys.modules.get(name), "upscale_with_model", upscaling)


def _wrap(wrappers: ExitStack, owner: Any, name: str, around: Callable[..., AbstractContextManager[None]]) -> None:
    """Runs the host's function, if it has one, within `around`, until `wrappers` is closed."""
    original, active = getattr(owner, name, None), True
    if original is None:
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if not active:
            return original(*args, **kwargs)
        with around(*args, **kwargs):
            return original(*args, **kwargs)

    @wrappers.callback
    def undo() -> None:
        nonlocal active
        active = False  # where someone has wrapped us since, we stay in their chain and pass calls on
        if getattr(owner, name) is wrapper:
            setattr(owner, name, original)

    setattr(owner, name, wrapper)


def _add_settings() -> None:
    for setting in settings.SETTINGS:
        component: tuple[Any, ...] = ()
        if setting.choices:
            component = (gr.Radio, {"choices": list(setting.choices)})
        elif setting.slider:
            component = (gr.Slider, dict(zip(("minimum", "maximum", "step"), setting.slider, strict=True)))
        elif isinstance(setting.default, float):  # the hosts pick a component only for str, int and bool
            component = (gr.Number,)
        # The hosts leave a section without an id off the Settings page.
        section = (None if setting.key in settings.CHOSEN_IN_TAB else settings.SECTION, "TensorRT")
        info = shared.OptionInfo(setting.default, setting.label, *component, section=section, infotext=setting.infotext)
        shared.opts.add_option(setting.key, info.info(setting.note) if setting.note else info)
        shared.opts.data.setdefault(setting.key, setting.default)  # or a job's override_settings would outlast it
    note = options.OptionHTML(settings.SEE_TAB)
    note.section = (settings.SECTION, "TensorRT")
    shared.opts.add_option("trt_ext_see_tab", note)
    shared.opts.onchange(settings.ENABLED, extension().apply_switch, call=False)


def _add_axis() -> None:
    for script in scripts.scripts_data:
        if script.path.endswith("xyz_grid.py"):
            axis.add_to(script.module)
