"""The automatic swap in a real WebUI."""

import os

import numpy as np
import pytest
from client import ENGINE, LORAS, MODELS, assert_agree, differs, engine_in, png

from trt_ext.webui import settings


def test_the_counter_shows_that_the_swap_ran(webui, plain):
    def engine_calls():
        return sum(count for ran, count in webui.ask("/tensorrt/v1/status")["calls"].items() if ran != "pytorch")

    webui.set(**{settings.ENABLED: True})
    before = engine_calls()
    webui.compare(steps=3)
    webui.set(**{settings.ENABLED: True})
    assert engine_calls() == before + 3


def test_an_odd_size_with_uneven_prompts(webui):
    pixels, _ = webui.compare(width=72, height=88, prompt="a cat " * 50)
    if pixels.shape == (64, 64, 3):
        pytest.skip("this host rounds a first pass to 64 pixels; its hires pass has an odd size")
    assert pixels.shape == (88, 72, 3)


def test_an_odd_batch(webui):
    webui.compare(prompt="a cat AND a dog")


def test_hires_fix_records_each_pass(webui):
    pixels, text = webui.compare(
        enable_hr=True, hr_scale=1.375, hr_upscaler="None", hr_additional_modules=[], denoising_strength=0.6
    )
    assert f"Hires UNet runner: {ENGINE}" in text
    assert pixels.shape == (88, 88, 3)


def test_img2img(webui, plain):
    webui.compare(route="img2img", init_images=[png(plain)], denoising_strength=0.6)


def test_an_sd_unet_setting_left_by_nvidias_extension_changes_nothing(webui, plain):
    if "sd_unet" not in webui.ask("/sdapi/v1/options"):
        pytest.skip("this host has no SD Unet setting")
    webui.set(sd_unet=f"[TRT] {MODELS[0]}")
    try:
        webui.assert_plain(plain)
        assert webui.ask("/sdapi/v1/options")["sd_unet"] == f"[TRT] {MODELS[0]}"
    finally:
        webui.set(sd_unet="Automatic")


def test_an_unmerged_lora_in_a1111_runs_on_pytorch(webui, plain):
    if not webui.is_a1111:
        pytest.skip("the setting is A1111's")
    webui.set(lora_functional=True)
    try:
        assert differs(webui.compare("PyTorch (feature)", prompt=f"a cat <lora:{LORAS[0]}:1>")[0], plain)
    finally:
        webui.set(lora_functional=False)
    webui.assert_plain(plain)


def test_switched_off_it_leaves_no_trace(webui):
    webui.ask("/probe/tidy", {})
    webui.pictures()
    assert "forward" not in webui.ask("/probe/traces", {})
    webui.set(**{settings.ENABLED: False})
    assert webui.ask("/probe/traces", {}) == []


def test_the_grid_has_an_axis(webui):
    script = next(s for s in webui.ask("/sdapi/v1/script-info") if s["name"] == "x/y/z plot" and not s["is_img2img"])
    arguments = [argument["value"] for argument in script["args"]]
    arguments[0:3] = [script["args"][0]["choices"].index("[TensorRT] Enabled"), "True,False", ["True", "False"]]
    arguments[3:9] = [0, "", [], 0, "", []]
    arguments[next(i for i, argument in enumerate(script["args"]) if argument["label"] == "Include Sub Images")] = True
    (on, on_text), (off, off_text) = webui.pictures(script_name="x/y/z plot", script_args=arguments)[-2:]
    assert ENGINE in on_text
    assert "UNet runner" not in off_text
    assert_agree(on, off)
    assert webui.ask("/tensorrt/v1/status")["state"] == "mixed"
    arguments[1] = "off\uff0c关"
    arguments[
        next(i for i, argument in enumerate(script["args"]) if "text input" in str(argument["label"]).lower())
    ] = True
    cells = webui.pictures(script_name="x/y/z plot", script_args=arguments)[-2:]
    assert [np.array_equal(pixels, off) for pixels, _ in cells] == [True, True]
    assert webui.ask("/tensorrt/v1/status")["state"] == "pytorch"


@pytest.fixture
def background(webui, plain):
    webui.set(**{settings.PREPARATION: settings.BACKGROUND})
    yield webui
    webui.set(**{settings.PREPARATION: settings.MANUAL})


def test_one_engine_serves_every_size_and_nothing_is_built_for_one(background, plain):
    engine, before = engine_in(background.assert_plain(plain)), background.last_build()
    for job in ({"width": 128}, {"height": 192, "batch_size": 2}, {"prompt": "a cat " * 90}) * 2:
        assert engine_in(background.compare(**job)[1]) == engine
    assert background.last_build() == before
    background.assert_plain(plain)


def test_a_prompt_past_the_default_ranges_gets_one_more_engine_but_not_within_the_job(background, plain):
    job = dict.fromkeys(("prompt", "negative_prompt"), "cat BREAK " * 21)
    default, before = engine_in(background.assert_plain(plain)), background.engines()
    texts = [text for _, text in background.pictures(n_iter=4, do_not_save_grid=True, **job)]
    assert all("UNet runner: PyTorch (not covered)" in text for text in texts)
    background.await_engines(before + 1)
    assert engine_in(background.compare(**job)[1]) not in ("", default)
    assert engine_in(background.assert_plain(plain)) == default


@pytest.mark.skipif("--nowebui" in os.environ.get("TRT_EXT_WEBUI_COMMAND", ""), reason="there is no UI")
def test_reload_ui_leaves_one_working_swap(webui, plain):
    webui.reload()
    webui.assert_plain(plain)


def test_a_refiner_and_another_checkpoint_use_the_same_engine(webui, plain):
    # It has to take over at the second step, since the last does not show.
    refined, _ = webui.compare(refiner_checkpoint=f"{MODELS[1]}.safetensors", refiner_switch_at=0.3, steps=3)
    assert differs(refined, webui.pictures(steps=3)[0][0])
    webui.assert_plain(plain)


def test_a_job_can_wait_for_the_engine_of_an_inpainting_model(webui, plain):
    webui.set(**{settings.PREPARATION: settings.WAIT})
    mask = png(np.tril(np.full((64, 64), 255)))
    job = {"route": "img2img", "checkpoint": MODELS[2], "init_images": [png(plain)], "mask": mask}
    webui.pictures(on=False, **job)  # the VAE's encoder draws from the global generator, as the last job left it
    webui.compare(**job)
