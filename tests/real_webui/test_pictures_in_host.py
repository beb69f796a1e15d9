"""The VAE and the upscalers in a real WebUI. The other tests run with both switched off.

The upscalers are 4x_rrdb.pth and 4x_compact.pth, in models/ESRGAN of TRT_EXT_WEBUI_DATA.
"""

import base64
import io
import re

import numpy as np
import pytest
from client import ENGINE, assert_agree, differs, engine_in, png
from PIL import Image

from trt_ext.webui import settings


@pytest.fixture
def host(webui, plain):
    webui.set(**{settings.VAE: True, settings.UPSCALERS: True, settings.PREPARATION: settings.WAIT})
    yield webui
    webui.set(**{settings.VAE: False, settings.UPSCALERS: False, settings.PREPARATION: settings.MANUAL})


def upscaler(webui, name):
    if name not in [each["name"] for each in webui.ask("/sdapi/v1/upscalers")]:
        pytest.skip(f"there is no upscaler {name}")
    return name


def test_the_decoder_gets_one_engine_for_every_size_at_its_first_use(host):
    host.set(**{settings.PREPARATION: settings.BACKGROUND})
    before = host.engines()
    assert "VAE decoder runner: PyTorch (no engine)" in host.pictures()[0][1]
    host.await_engines(before + 1)
    built = host.last_build()
    texts = [host.compare(**size)[1] for size in ({}, {"width": 128}, {"height": 192})]
    assert len({engine_in(text, "VAE decoder runner") for text in texts}) == 1
    assert host.purposes(texts[0], "VAE decoder runner") == [["VAE decoder"]]
    assert host.last_build() == built


def test_the_decoder_with_a_batch(host):
    _, text = host.compare(batch_size=2)
    assert host.purposes(text, "VAE decoder runner") == [["VAE decoder"]]
    assert "runner" not in host.pictures(on=False)[0][1]


def test_the_encoder(host, plain):
    job = {"route": "img2img", "init_images": [png(plain)], "denoising_strength": 0.3, "steps": 4}
    host.pictures(on=False, **job)  # the VAE's encoder draws from the global generator, as the last job left it
    host.pictures(**job)
    pixels, text = host.compare(**job)
    assert host.purposes(text, "VAE encoder runner") == [["VAE encoder"]]
    assert differs(pixels, host.pictures(**job | {"init_images": [png(255 - plain)]})[0][0])


def test_the_decoder_under_seamless_tiling(host):
    assert f"VAE decoder runner: {ENGINE}" in host.compare(tiling=True)[1]


def test_an_upscaler_in_the_hires_fix(host):
    job = {"enable_hr": True, "hr_scale": 2, "hr_additional_modules": [], "denoising_strength": 0.3, "steps": 2}
    job |= {"hr_upscaler": upscaler(host, "4x_rrdb"), "override_settings": {"ESRGAN_tile": 48}}
    host.pictures(**job)
    pixels, text = host.compare(**job)
    assert host.purposes(text, "Upscaler runner") == [["Upscaler"]]
    assert not re.search("runner: [^,]*PyTorch", text)
    assert differs(pixels, host.pictures(**job | {"hr_upscaler": "None"})[0][0])


@pytest.mark.parametrize("name", ["4x_rrdb", "4x_compact"])
def test_an_upscaler_in_the_extras_tab(host, plain, name):
    """There is no infotext, so a new verdict shows the engine. That takes another class of tiles than the hires fix."""

    def upscaled(on):
        host.set(**{settings.ENABLED: on}, ESRGAN_tile=24, ESRGAN_tile_overlap=8, upscaling_max_images_in_cache=0)
        job = {"image": png(plain), "upscaler_1": upscaler(host, name), "upscaling_resize": 4}
        answer = host.ask("/sdapi/v1/extra-single-image", job)
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["image"]))), dtype=int)

    def checked():
        engines = host.ask("/tensorrt/v1/engines")["engines"]
        return sum(speed["passed"] for each in engines if each["family"] == "upscaler" for speed in each["speeds"])

    before, on, off = checked(), upscaled(True), upscaled(False)
    assert checked() == before + 1
    assert off.std() > 10
    assert_agree(on, off)
