"""LoRA, ControlNet and the other features in a real WebUI. Each changes the picture, and alike on both runners."""

import numpy as np
import pytest
from client import ENGINE, MODELS, assert_agree, differs, lora, unit

from trt_ext.webui import settings

HIRES = {
    "enable_hr": True,
    "hr_scale": 1,
    "hr_upscaler": "None",
    "hr_additional_modules": [],
    "denoising_strength": 0.6,
}


@pytest.fixture
def waiting(webui, plain):
    """Jobs wait for the engines of their features."""
    webui.set(**{settings.PREPARATION: settings.WAIT})
    yield webui
    webui.set(**{settings.PREPARATION: settings.MANUAL})


def test_lora_a_then_b_then_none_then_a_is_a_again(webui):
    before = webui.engines()
    pictures = [webui.pictures(prompt=prompt)[0] for prompt in (lora(a=1), lora(b=1), lora(), lora(a=1))]
    (a, _), (b, _), (none, _), (again, _) = pictures
    assert all(ENGINE in text and "PyTorch" not in text for _, text in pictures)
    assert differs(a, b) and differs(b, none) and differs(none, a)
    assert np.array_equal(again, a)
    assert webui.engines() == before


@pytest.mark.parametrize("strengths", [{"a": 0.7, "b": -0.4}, {"c": 1}, {"d": 1}], ids=["two", "loha", "dora"])
def test_loras_of_each_kind(webui, plain, strengths):
    assert differs(webui.compare(prompt=lora(**strengths))[0], plain)


def test_the_hires_pass_has_another_lora(webui):
    job = {"prompt": lora(a=1), **HIRES}
    pixels, text = webui.compare(**job, hr_prompt=lora(b=1))
    assert f"Hires UNet runner: {ENGINE}" in text
    assert differs(pixels, webui.pictures(**job)[0][0])


def test_a_feature_runs_block_by_block_until_its_engine_is_built_in_the_background(webui, plain):
    job = webui.script("controlnet", unit(webui, "control", plain))
    first = webui.compare_by_parts("no feature engine", 95, **job)
    assert "Control runner: PyTorch (no feature engine)" in webui.pictures(**job)[0][1]
    before = webui.engines()
    webui.set(**{settings.PREPARATION: settings.BACKGROUND})
    try:
        webui.pictures(**job)
        status = webui.ask("/tensorrt/v1/status")
        webui.await_engines(before + 2)
    finally:
        webui.set(**{settings.PREPARATION: settings.MANUAL})
    pixels, text = webui.pictures(**job)[0]
    assert sorted(build["purpose"] for build in status["queue"]["builds"][-2:]) == [
        ["ControlNet"],
        ["ControlNet model"],
    ]
    assert "PyTorch" not in text
    assert_agree(pixels, first)


def test_two_controlnet_units_with_guidance_ranges(waiting, plain):
    early = {"guidance_end": 0.3}
    units = [unit(waiting, "control", plain, **early), unit(waiting, "control", 255 - plain, weight=0.5, **early)]
    pixels, text = waiting.compare(**waiting.script("controlnet", *units), steps=3)
    assert differs(pixels, waiting.pictures(on=False, steps=3)[0][0])
    assert waiting.purposes(text) == [[], ["ControlNet"]]
    assert waiting.purposes(text, "Control runner") == [["ControlNet model"]]


def test_a_union_controlnet_follows_its_kind_of_control(waiting, plain):
    """Only Mikubill's extension is told the kind by the job."""
    pictures = [plain]
    for more in ({}, {"union_control_type": "Depth"})[: 1 + waiting.is_a1111]:
        pixels, text = waiting.compare(**waiting.script("controlnet", unit(waiting, "union", plain, **more)))
        assert all(differs(pixels, other) for other in pictures)
        assert waiting.purposes(text, "Control runner") == [["ControlNet model"]]
        pictures.append(pixels)


def test_controlnet_in_a_hires_pass_of_an_odd_size(waiting, plain):
    job = waiting.script("controlnet", unit(waiting, "control", plain)) | HIRES | {"hr_scale": 1.375}
    _, text = waiting.compare(**job)
    assert waiting.purposes(text, "Hires UNet runner") == [["ControlNet"]]
    assert waiting.purposes(text, "Hires Control runner") == [["ControlNet model"]]


def test_a_t2i_adapter(waiting, plain):
    pixels, text = waiting.compare(**waiting.script("controlnet", unit(waiting, "t2iadapter", plain)))
    assert differs(pixels, plain)
    assert waiting.purposes(text) == [["T2I-Adapter"]]


def test_an_ip_adapter_with_a_weight_and_an_end(waiting, plain):
    pixels, text = waiting.compare(
        **waiting.script("controlnet", unit(waiting, "ip-adapter", plain, weight=0.8, guidance_end=0.3)), steps=3
    )
    assert differs(pixels, waiting.pictures(on=False, steps=3)[0][0])
    assert waiting.purposes(text) == [[], ["IP-Adapter"]]
    waiting.assert_plain(plain)


def test_freeu(waiting):
    size = {"width": 128, "height": 128, "steps": 2}  # the host divides by a map's range, and by the steps less one
    pixels, text = waiting.compare(**waiting.script("freeu", True, 1.5, 1.6, 0.9, 0.2), **size)
    assert differs(pixels, waiting.pictures(on=False, **size)[0][0])
    assert waiting.purposes(text) == [["FreeU"]]


def test_tiling(waiting, plain):
    pixels, text = waiting.compare(tiling=True)
    if np.abs(waiting.pictures(on=False, tiling=True)[0][0] - waiting.pictures(on=False)[0][0]).max() <= 1:
        pytest.skip("this host ignores tiling")
    assert differs(pixels, plain)
    assert waiting.purposes(text) == [["Tiling"]]


def test_adetailer_with_its_own_lora_checkpoint_and_size(webui, plain):
    own = {
        "ad_model": "mediapipe_face_full",
        "ad_prompt": lora(b=1),
        "ad_use_checkpoint": True,
        "ad_checkpoint": f"{MODELS[1]}.safetensors",
        "ad_use_inpaint_width_height": True,
        "ad_inpaint_width": 128,
        "ad_inpaint_height": 64,
    }
    job = webui.script("adetailer", True, False, own)
    calls = sum(webui.ask("/tensorrt/v1/status")["calls"].values())
    webui.pictures(on=False, **job)  # the VAE's encoder draws from the global generator, as the last job left it
    pixels, text = webui.compare(levels=2, **job)  # each face starts from a picture that was rounded to 8 bits
    assert differs(pixels, plain)
    assert f"ADetailer UNet runner: {ENGINE}" in text
    assert sum(webui.ask("/tensorrt/v1/status")["calls"].values()) >= calls + 3
    assert "ADetailer" not in webui.assert_plain(plain)


def test_fp8_storage_and_online_loras(webui, plain):
    options = webui.ask("/sdapi/v1/options")
    key = next((key for key in ("forge_unet_storage_dtype", "fp8_storage") if key in options), None)
    if key is None or (key == "fp8_storage" and not webui.is_a1111):
        pytest.skip("this host has no setting for it")

    def store(value):
        webui.set(**{key: value})
        if not webui.is_a1111:
            webui.ask("/probe/apply-storage", {})

    if webui.is_a1111:
        webui.ask("/probe/tidy", {})  # what an LLLite has left would get round the host's own casting
        webui.ask("/probe/patch/exact", {})
    store("Enable" if webui.is_a1111 else "float8-e4m3fn (fp16 LoRA)")
    try:
        pixels, _ = webui.compare(prompt=lora(a=1))
        storage = webui.ask("/probe/storage", {})
        assert differs(pixels, webui.compare()[0])
    finally:
        store(options[key])
        if webui.is_a1111:
            webui.ask("/probe/undo", {})
    assert "torch.float8_e4m3fn" in storage["types"]
    assert webui.is_a1111 or storage["unmerged"]
    webui.assert_plain(plain)
