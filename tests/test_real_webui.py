"""The swap in a real WebUI on the CPU, with the reference runner in TensorRT's place.

TRT_EXT_WEBUI names the WebUI's folder, and TRT_EXT_WEBUI_COMMAND the command that starts it there on the CPU
(by default `python launch.py`). Its Python needs onnx and onnxruntime. TRT_EXT_WEBUI_MODELS names, with commas
between them, two SD 1.5 checkpoints, an inpainting one and a LoRA that it can find. Random weights will do.
Where the host has ControlNet, TRT_EXT_WEBUI_CONTROLNET is the path of one for SD 1.5.
"""

import base64
import io
import json
import os
import shlex
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from trt_ext.webui import settings

FOLDER = os.environ.get("TRT_EXT_WEBUI")
MODELS = os.environ.get("TRT_EXT_WEBUI_MODELS", "sd15_a,sd15_b,sd15_inpainting,sd15_lora").split(",")
CONTROLNET = os.environ.get("TRT_EXT_WEBUI_CONTROLNET")
ENGINE = "ONNX Runtime (reference)"
pytestmark = pytest.mark.skipif(not FOLDER, reason="TRT_EXT_WEBUI names no WebUI")

# A second extension, which patches the UNet as unknown ones do and tells what is left on it.
PROBE = """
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

    @app.post("/probe/unmerged")
    def unmerged():
        layer = unet().out[2]
        layer.weight_function = [] if getattr(layer, "weight_function", None) else [lambda weight: -weight]

    @app.post("/probe/traces")
    def traces():
        return [name for name in vars(unet()) if name == "forward" or "trt" in name]

    @app.post("/probe/reload")
    def reload():
        shared.state.request_restart()

script_callbacks.on_app_started(routes)
"""


class WebUI:
    def __init__(self, port, cache, is_a1111):
        self.port, self.cache, self.is_a1111 = port, cache, is_a1111

    def ask(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}
        )
        with urllib.request.urlopen(request, timeout=900) as answer:
            return json.load(answer)

    def set(self, **options):
        self.ask("/sdapi/v1/options", options)

    def pictures(self, on=True, route="txt2img", checkpoint=MODELS[0], **job):
        """The pixels and the infotext of each."""
        self.set(**{settings.ENABLED: on})
        job = {"prompt": "a cat", "seed": 1, "steps": 2, "width": 64, "height": 64, "sampler_name": "Euler", **job}
        overrides = {"sd_model_checkpoint": f"{checkpoint}.safetensors", **job.pop("override_settings", {})}
        job |= {"override_settings": overrides, "override_settings_restore_afterwards": False}
        answer = self.ask(f"/sdapi/v1/{route}", job)
        images = [
            np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGB"), dtype=int)
            for text in answer["images"]
        ]
        return list(zip(images, json.loads(answer["info"])["infotexts"], strict=False))

    def compare(self, ran=ENGINE, **job):
        """The swap goes first, so that it cannot profit from what PyTorch's run has merged or loaded."""
        on, off = self.pictures(True, **job), self.pictures(False, **job)
        for (swapped, text), (plain, plain_text) in zip(on, off, strict=True):
            assert f"UNet runner: {ran}" in text
            assert "UNet runner" not in plain_text
            assert ran != ENGINE or "PyTorch" not in text
            assert plain.std() > 10
            assert np.abs(swapped - plain).max() <= 1
        return on[0]

    def reload(self):
        starts = (self.cache.parent / "log").read_bytes().count(b"Startup time")
        self.ask("/probe/reload", {})
        for _ in range(600):
            if (self.cache.parent / "log").read_bytes().count(b"Startup time") > starts:
                return
            time.sleep(0.5)
        pytest.fail("the WebUI did not come back")

    def await_engines(self, count):
        for _ in range(600):
            if len(list(self.cache.glob("*.json"))) >= count:
                return
            time.sleep(0.2)
        pytest.fail(f"{self.cache} never held {count} engines")


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    data = tmp_path_factory.mktemp("data")
    (data / "extensions" / "probe" / "scripts").mkdir(parents=True)
    (data / "extensions" / "probe" / "scripts" / "probe.py").write_text(PROBE)
    (data / "extensions" / "trt").symlink_to(Path(__file__).parents[1], target_is_directory=True)
    if CONTROLNET:
        (data / "models" / "ControlNet").mkdir(parents=True)
        (data / "models" / "ControlNet" / "control.safetensors").symlink_to(CONTROLNET)
    (data / "config.json").write_text(json.dumps({"res_step": 8, "VERSION_UID": "PY313"}))  # for Neo: any multiple of 8
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = shlex.split(os.environ.get("TRT_EXT_WEBUI_COMMAND", "python launch.py"))
    command += ["--api", "--port", str(port), "--data-dir", str(data)]
    environment = os.environ | {"TRT_EXT_RUNNER": "onnxruntime", "TRT_EXT_CACHE": str(data / "engines")}
    environment["PYTHONUNBUFFERED"] = "1"
    with (data / "log").open("wb") as log:
        host = subprocess.Popen(command, cwd=FOLDER, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        while b"Startup time" not in (data / "log").read_bytes():  # an earlier request can break the start
            assert host.poll() is None, (data / "log").read_text()
            time.sleep(0.5)
        time.sleep(2)  # under --nowebui the port opens after that line
        yield WebUI(port, data / "engines", is_a1111=not Path(FOLDER, "modules_forge").exists())
    finally:
        host.kill()
        host.wait()
    assert "trt_ext/" not in (data / "log").read_text().replace("\\", "/"), f"there is a traceback in {data / 'log'}"


@pytest.fixture(scope="module")
def webui(started):
    """With the default engine in place, and no builds after it."""
    _, text = started.pictures()[0]
    assert "UNet runner: PyTorch (no engine)" in text
    started.await_engines(1)
    started.set(**{settings.PREPARATION: settings.MANUAL})
    return started


@pytest.fixture(scope="module")
def plain(webui):
    return webui.compare()[0]


def differs(one, other):
    return np.abs(one - other).mean() > 2


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.astype("uint8")).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def test_the_counter_shows_that_the_swap_ran(webui, plain):
    def engine_calls():
        return sum(count for ran, count in webui.ask("/tensorrt/v1/status")["calls"].items() if ran != "pytorch")

    webui.set(**{settings.ENABLED: True})
    before = engine_calls()
    assert np.array_equal(webui.pictures(steps=2)[0][0], plain)
    assert engine_calls() == before + 2
    webui.pictures(on=False)
    webui.set(**{settings.ENABLED: True})
    assert engine_calls() == before + 2


def test_an_odd_size_with_uneven_prompts(webui):
    pixels, _ = webui.compare(width=72, height=88, prompt="a cat " * 50)
    if pixels.shape == (64, 64, 3):
        pytest.skip("this host rounds a first pass to 64 pixels; its hires pass has an odd size")
    assert pixels.shape == (88, 72, 3)


def test_an_odd_batch(webui):
    webui.compare(prompt="a cat AND a dog", steps=1)


def test_hires_fix_records_each_pass(webui):
    pixels, text = webui.compare(
        enable_hr=True, hr_scale=1.375, hr_upscaler="None", hr_additional_modules=[], steps=1, denoising_strength=0.6
    )
    assert f"Hires UNet runner: {ENGINE}" in text
    assert pixels.shape == (88, 88, 3)


def test_img2img(webui, plain):
    webui.compare(route="img2img", init_images=[png(plain)], denoising_strength=0.6)


def test_a_lora_is_applied_and_taken_out_again(webui, plain):
    webui.pictures(prompt=f"a cat <lora:{MODELS[3]}:1>", steps=1)
    assert np.array_equal(webui.pictures()[0][0], plain)
    assert differs(webui.compare(prompt=f"a cat <lora:{MODELS[3]}:1>")[0], plain)


def test_an_unknown_hook_sends_the_call_to_pytorch(webui, plain):
    webui.ask("/probe/hook", {})
    try:
        assert differs(webui.compare("PyTorch (modified)")[0], plain)
    finally:
        webui.ask("/probe/hook", {})
    assert np.array_equal(webui.pictures()[0][0], plain)


def test_a_feature_of_the_host_sends_the_call_to_pytorch(webui, plain):
    if webui.is_a1111:
        webui.set(hypertile_enable_unet=True)
        assert "PyTorch (feature)" in webui.pictures(steps=1)[0][1]
        webui.set(hypertile_enable_unet=False)
    try:
        assert "UNet runner: PyTorch (" in webui.pictures(steps=1, override_settings={"token_merging_ratio": 0.5})[0][1]
    finally:
        webui.set(token_merging_ratio=0)
    assert np.array_equal(webui.pictures()[0][0], plain)


@pytest.mark.skipif(not CONTROLNET, reason="TRT_EXT_WEBUI_CONTROLNET names no model")
def test_controlnet_sends_the_call_to_pytorch(webui, plain):
    model = next(name for name in webui.ask("/controlnet/model_list")["model_list"] if name.startswith("control"))
    unit = {"enabled": True, "image": png(plain), "module": "None", "model": model}
    assert differs(webui.compare("PyTorch (", alwayson_scripts={"controlnet": {"args": [unit]}})[0], plain)


def test_an_unmerged_lora_is_never_ignored(webui, plain):
    """The Forges leave one unmerged only on quantised or offloaded layers, so there its mark is injected."""
    if webui.is_a1111:
        webui.set(lora_functional=True)
    else:
        webui.ask("/probe/unmerged", {})
    try:
        pixels, _ = webui.compare("PyTorch (", prompt=f"a cat <lora:{MODELS[3]}:1>" if webui.is_a1111 else "a cat")
    finally:
        webui.set(lora_functional=False) if webui.is_a1111 else webui.ask("/probe/unmerged", {})
    assert differs(pixels, plain) or not webui.is_a1111
    assert np.array_equal(webui.pictures()[0][0], plain)


def test_switched_off_it_leaves_no_trace(webui):
    webui.pictures(steps=1)
    assert "forward" not in webui.ask("/probe/traces", {})
    webui.set(**{settings.ENABLED: False})
    assert webui.ask("/probe/traces", {}) == []


def test_the_grid_has_an_axis(webui):
    script = next(s for s in webui.ask("/sdapi/v1/script-info") if s["name"] == "x/y/z plot" and not s["is_img2img"])
    arguments = [argument["value"] for argument in script["args"]]
    arguments[0:3] = [script["args"][0]["choices"].index("[TensorRT] Enabled"), "True,False", ["True", "False"]]
    arguments[3:9] = [0, "", [], 0, "", []]
    arguments[next(i for i, argument in enumerate(script["args"]) if argument["label"] == "Include Sub Images")] = True
    (on, on_text), (off, off_text) = webui.pictures(script_name="x/y/z plot", script_args=arguments, steps=1)[-2:]
    assert ENGINE in on_text
    assert "UNet runner" not in off_text
    assert np.abs(on - off).max() <= 1


def test_a_shape_used_again_gets_its_own_engine_but_not_within_the_job(webui):
    webui.set(**{settings.PREPARATION: settings.BACKGROUND})
    try:
        texts = [text for _, text in webui.pictures(n_iter=4, steps=1, width=128, do_not_save_grid=True)]
        webui.await_engines(2)
        texts.append(webui.pictures(steps=1, width=128)[0][1])
    finally:
        webui.set(**{settings.PREPARATION: settings.MANUAL})
    *job, after = (text.partition(f"{ENGINE} ")[2][:12] for text in texts)
    assert len(set(job)) == 1
    assert after not in ("", job[0])


def test_a_size_past_the_profile_runs_on_pytorch(webui):
    assert "UNet runner: PyTorch (not covered)" in webui.pictures(steps=1, prompt="cat BREAK " * 21)[0][1]


@pytest.mark.skipif("--nowebui" in os.environ.get("TRT_EXT_WEBUI_COMMAND", ""), reason="there is no UI")
def test_reload_ui_leaves_one_working_swap(webui, plain):
    webui.reload()
    pixels, text = webui.pictures()[0]
    assert np.array_equal(pixels, plain)
    assert f"UNet runner: {ENGINE}" in text
    assert "PyTorch" not in text


def test_a_refiner_and_another_checkpoint_use_the_same_engine(webui, plain):
    refined, _ = webui.compare(refiner_checkpoint=f"{MODELS[1]}.safetensors", refiner_switch_at=0.4, steps=3)
    assert differs(refined, webui.pictures(steps=3)[0][0])
    assert np.array_equal(webui.pictures()[0][0], plain)


def test_a_job_can_wait_for_the_engine_of_an_inpainting_model(webui, plain):
    webui.set(**{settings.PREPARATION: settings.WAIT})
    mask = png(np.tril(np.full((64, 64), 255)))
    job = {"route": "img2img", "checkpoint": MODELS[2], "init_images": [png(plain)], "mask": mask}
    webui.pictures(on=False, **job)  # the VAE's encoder draws from the global generator, as the last job left it
    webui.compare(**job)
