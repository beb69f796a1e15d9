"""Talks to a running WebUI."""

import base64
import io
import json
import os
import re
import time
import urllib.request

import numpy as np
import pytest
from PIL import Image

from trt_ext.engines.toolchain import REFERENCE, Toolchain
from trt_ext.webui import settings

MODELS = os.environ.get("TRT_EXT_WEBUI_MODELS", "sd15_a,sd15_b,sd15_inpainting").split(",")
LORAS = os.environ.get("TRT_EXT_WEBUI_LORAS", "sd15_lora,sd15_lora_b,sd15_loha,sd15_dora").split(",")
RUNNER = os.environ.get("TRT_EXT_WEBUI_RUNNER", REFERENCE)
ENGINE = Toolchain(RUNNER).label


class WebUI:
    def __init__(self, port, cache, is_a1111):
        self.port, self.cache, self.is_a1111 = port, cache, is_a1111

    def ask(self, path, body=None, method=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            f"http://127.0.0.1:{self.port}{path}", data, {"Content-Type": "application/json"}, method=method
        )
        with urllib.request.urlopen(request, timeout=900) as answer:
            return json.load(answer)

    def set(self, **options):
        self.ask("/sdapi/v1/options", options)

    def pictures(self, on=True, route="txt2img", checkpoint=MODELS[0], **job):
        """The pixels and the infotext of each. Of several steps, the last is too small to show in them."""
        self.set(**{settings.ENABLED: on})
        job = {"prompt": "a cat", "seed": 1, "steps": 1, "width": 64, "height": 64, "sampler_name": "Euler", **job}
        file = checkpoint if checkpoint.endswith(".gguf") else f"{checkpoint}.safetensors"
        overrides = {"sd_model_checkpoint": file, **job.pop("override_settings", {})}
        job |= {"override_settings": overrides, "override_settings_restore_afterwards": False}
        answer = self.ask(f"/sdapi/v1/{route}", job)
        images = [
            np.asarray(Image.open(io.BytesIO(base64.b64decode(text))).convert("RGB"), dtype=int)
            for text in answer["images"]
        ]
        return list(zip(images, json.loads(answer["info"])["infotexts"], strict=False))

    def compare(self, ran=ENGINE, levels=1, **job):
        """The swap goes first, so that it cannot profit from what PyTorch's run has merged or loaded."""
        on, off = self.pictures(True, **job), self.pictures(False, **job)
        for (swapped, text), (plain, plain_text) in zip(on, off, strict=True):
            assert f"UNet runner: {ran}" in text
            assert "UNet runner" not in plain_text
            assert ran != ENGINE or "PyTorch" not in text
            assert plain.std() > 10
            assert_agree(swapped, plain, levels, exactly=ran != ENGINE)
        return on[0]

    def compare_by_parts(self, named, least, most=99, levels=1, **job):
        """The job runs block by block. The infotext has a share in these percents, and blames what is `named`."""
        (on, text), (off, _) = self.pictures(True, **job)[0], self.pictures(False, **job)[0]
        shares = re.findall(r"(\d+)% with PyTorch \(([^)]*)\)", text)
        print(f"the shares are {shares}")
        assert shares, text
        assert all(least <= int(share) <= most and re.fullmatch(named, name) for share, name in shares), text
        assert off.std() > 10
        assert_agree(on, off, levels)
        return on

    def plain(self, **job):
        """PyTorch's pixels, against which a feature must show."""
        return self.pictures(on=False, **job)[0][0]

    def assert_plain(self, plain):
        """Nothing of an earlier job is left: a plain one is on the engine again, with the same pixels."""
        pixels, text = self.pictures()[0]
        assert f"UNet runner: {ENGINE}" in text and "PyTorch" not in text
        assert np.array_equal(pixels, plain)
        return text

    def script(self, name, *first):
        """A script's part of a job, with its own defaults after the `first` arguments."""
        scripts = [each for each in self.ask("/sdapi/v1/script-info") if not each["is_img2img"]]
        script = next((each for each in scripts if (each["name"] or "").startswith(name)), None)
        if script is None:
            pytest.skip(f"this host has no {name}")
        defaults = [argument["value"] for argument in script["args"]] if name not in ("controlnet", "adetailer") else []
        return {"alwayson_scripts": {script["name"]: {"args": [*first, *defaults[len(first) :]]}}}

    def purposes(self, text, key="UNet runner"):
        """What each engine that the infotext names under `key` is for, sorted."""
        named = re.search(f'(?:, |\n){key}: ("[^"]*"|[^,]*)', text)[1]
        return sorted(each["purpose"] for each in self.ask("/tensorrt/v1/engines")["engines"] if each["id"] in named)

    def measure(self, **request):
        task = self.ask("/tensorrt/v1/tasks/measure", request)
        deadline = time.monotonic() + 600
        while task["state"] in ("queued", "running") and time.monotonic() < deadline:
            time.sleep(0.5)
            task = next(each for each in self.ask("/tensorrt/v1/status")["tasks"] if each["id"] == task["id"])
        assert (task["state"], task["error"]) == ("done", "")
        return self.ask("/tensorrt/v1/measurement")

    def reload(self):
        starts = (self.cache.parent / "log").read_bytes().count(b"Startup time")
        self.ask("/probe/reload", {})
        for _ in range(600):
            if (self.cache.parent / "log").read_bytes().count(b"Startup time") > starts:
                return
            time.sleep(0.5)
        pytest.fail("the WebUI did not come back")

    def engines(self):
        return len(list(self.cache.glob("*.json")))

    def last_build(self):
        return max(build["id"] for build in self.ask("/tensorrt/v1/builds")["builds"])

    def await_engines(self, count):
        for _ in range(3000):
            if self.engines() >= count:
                return
            time.sleep(0.2)
        pytest.fail(f"{self.cache} never held {count} engines")


def lora(**strengths):
    """Between `a` and `d`, each names one of `LORAS`."""
    return "a cat" + "".join(f"<lora:{LORAS['abcd'.index(name)]}:{value}>" for name, value in strengths.items())


def unit(webui, kind, picture, **more):
    webui.script("controlnet")
    model = next((name for name in webui.ask("/controlnet/model_list")["model_list"] if name.startswith(kind)), None)
    if model is None:
        pytest.skip(f"there is no {kind} model")
    modules = ("none", "ip-adapter_clip_h") if webui.is_a1111 else ("None", "CLIP-ViT-H (IPAdapter)")
    module = modules[kind == "ip-adapter"]
    return {
        "enabled": True,
        "image": png(picture),
        "module": module,
        "model": model,
        "save_detected_map": False,
        **more,
    }


def engine_in(text, key="UNet runner"):
    return text.partition(f"{key}: {ENGINE} ")[2][:12]


def distance(one, other):
    return np.abs(one - other).mean()


def differs(one, other):
    return distance(one, other) > 2


def assert_agree(one, other, levels=1, exactly=False):
    """On TensorRT they need only be nearer than any feature would leave them."""
    error = np.abs(one - other)
    print(f"they differ by up to {error.max()}, and by {error.mean():.2f} on average")
    assert error.max() <= levels if exactly or RUNNER == REFERENCE else not differs(one, other)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels.astype("uint8")).save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
