"""Step caching in a real WebUI's samplers and infotext."""

import numpy as np
import pytest
from client import assert_agree

from trt_ext.webui import settings

INTERVAL = settings.STEP_CACHING[0]


@pytest.fixture
def cached(webui, plain):
    def picture(interval=2, overrides=None, **job):
        return webui.pictures(override_settings={INTERVAL: interval, **(overrides or {})}, **{"steps": 4, **job})[0]

    yield picture
    webui.set(**{INTERVAL: 1})


def test_it_changes_the_picture_repeatably_and_1_is_off(webui, cached):
    plain, (pixels, text) = webui.pictures(steps=4)[0][0], cached()
    assert "Step caching: 2, Step caching from: 0.0, Step caching to: 1.0, Cached calls: 2" in text
    assert np.abs(pixels - plain).max() > 1  # both are from one engine, which repeats its pixels
    assert np.array_equal(cached()[0], pixels)
    pixels, text = cached(1)
    assert np.array_equal(pixels, plain)
    assert "aching" not in text


def test_a_split_guidance_batch_gives_the_same_picture(webui, cached):
    if not webui.is_a1111:
        pytest.skip("this host splits by its free memory")
    together = cached()[0]
    try:
        apart, text = cached(overrides={"batch_cond_uncond": False})
    finally:
        webui.set(batch_cond_uncond=True)
    assert "Cached calls: 4" in text
    assert_agree(apart, together)


def test_a_second_order_sampler_and_a_hires_pass(cached):
    hires = {"enable_hr": True, "hr_scale": 1, "hr_upscaler": "None", "hr_additional_modules": []}
    _, text = cached(sampler_name="Heun", steps=3, denoising_strength=0.6, **hires)
    assert ", Cached calls: 2" in text
    assert "Hires Cached calls: 2" in text


def test_a_pasted_infotext_restores_it_or_switches_it_off(webui, cached):
    with_it, without = cached()[1], cached(1)[1]
    assert webui.ask("/probe/paste", {"text": with_it})[INTERVAL] == 2
    webui.ask("/tensorrt/v1/step-caching", {"interval": 3})
    assert webui.ask("/probe/paste", {"text": without})[INTERVAL] == 1


def test_a_picture_on_pytorch_does_not_record_it(webui, cached):
    webui.ask("/probe/patch/hook", {})
    try:
        _, text = cached()
    finally:
        webui.ask("/probe/undo", {})
    assert "% with PyTorch (probe)" in text
    assert "aching" not in text


def test_a_pass_that_did_without_it_does_so_again_after_pasting(webui, cached):
    hires = {"enable_hr": True, "hr_scale": 1, "hr_upscaler": "None", "hr_additional_modules": []}
    try:
        _, text = cached(overrides={settings.WITHOUT_STEP_CACHING: "Hires"}, denoising_strength=0.6, **hires)
    finally:
        webui.set(**{settings.WITHOUT_STEP_CACHING: ""})
    assert ", Cached calls: 2, Hires Cached calls: 0, Without step caching: Hires" in text
    assert webui.ask("/probe/paste", {"text": text})[settings.WITHOUT_STEP_CACHING] == "Hires"
