"""The VAE and the upscalers in a WebUI: against spandrel's own modules, and what the infotext says."""

import sys
import threading
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import stand_in
import tiny
import torch

from trt_ext.cli.pytorch import placement
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile
from trt_ext.engines.reference_runner import ReferenceSession
from trt_ext.engines.toolchain import Toolchain
from trt_ext.models.table import UPSCALER
from trt_ext.swap import check
from trt_ext.swap.reasons import Reason, Refused, Why
from trt_ext.swap.weights import Weights
from trt_ext.webui import settings
from trt_ext.webui.extension import JOB_ENABLED

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
ENGINE = "ONNX Runtime (reference)"
TILE = torch.rand(1, 3, 24, 16, generator=torch.Generator().manual_seed(0))
LATENT = torch.randn(1, 4, 3, 2, generator=torch.Generator().manual_seed(0))
SMALL_RRDB, SMALL_COMPACT = {"num_filters": 16, "num_blocks": 2}, {"num_feat": 16, "num_conv": 10}
KINDS = {
    "4x": ("ESRGAN", SMALL_RRDB),
    "1x": ("ESRGAN", SMALL_RRDB | {"scale": 1}),
    "x2plus": ("ESRGAN", SMALL_RRDB | {"in_nc": 12, "shuffle_factor": 2}),
    "compact 4x": ("Compact", SMALL_COMPACT),
    "compact 1x": ("Compact", SMALL_COMPACT | {"upscale": 1}),
}


@pytest.fixture(scope="module")
def spandrel():
    """Two of its other architectures import torchvision, which the tests do without."""
    absent = dict.fromkeys(("torchvision", "torchvision.transforms", "torchvision.transforms.functional"), MagicMock())
    with pytest.MonkeyPatch.context() as patch:
        for name in absent.keys() - sys.modules.keys():
            patch.setitem(sys.modules, name, absent[name])
        return pytest.importorskip("spandrel")


@pytest.fixture
def upscaler(spandrel):
    def make(name, options, seed=0):
        """Through spandrel's loader, as in the hosts. Its pictures are mid-grey, with some contrast."""
        torch.manual_seed(seed)
        module = getattr(getattr(spandrel.architectures, name), name)(**options)
        for key, weight in module.state_dict().items():
            if weight.ndim == 4:
                weight.normal_(std=0.8 * weight[0].numel() ** -0.5)
            elif key.endswith("weight"):
                weight.uniform_(0, 0.5)  # a PReLU's slopes
        if name == "ESRGAN":
            module.model[-1].bias.data.fill_(0.5)
        return spandrel.ModelLoader().load_from_state_dict(module.state_dict()).eval()

    return make


def hosting(cache, preparation):
    host = stand_in.StandIn(cache, cache)
    host.options[settings.PREPARATION] = preparation
    host.unet, host.vae = SimpleNamespace(input_blocks=()), tiny.vae()
    return host


@pytest.fixture
def host(reference, tmp_path):
    return hosting(tmp_path, settings.WAIT)


def job(host, network, work, upscaler=None, **attributes):
    """The result of `work`, and what the infotext says of it."""
    host.jobs += 1
    p = SimpleNamespace(extra_generation_params={"Upscaler runner": "of another cell of the grid"}, **attributes)
    with torch.inference_mode(), host.extension.processing(p), host.extension.picturing(network, upscaler):
        result = work()
    return result, " ".join(p.extra_generation_params.values())


def upscale(host, model, tile=TILE):
    return job(host, "upscaler", lambda: model(tile.to(model.device, model.dtype)), model.model)


def decode(host, **attributes):
    return job(host, "vae-decoder", lambda: host.vae.decode(LATENT).sample, **attributes)


@pytest.mark.parametrize("kind", KINDS)
def test_one_engine_gives_the_pixels_of_every_upscaler_of_a_kind(runner, upscaler, kind, tmp_path):
    host, texts = hosting(tmp_path, settings.WAIT), set()
    for seed in (0, 1):
        model = upscaler(*KINDS[kind], seed).to(placement(runner, "This test")[0])
        (result, text), expected = upscale(host, model), model(TILE.to(model.device))
        assert expected.std() > 0.03
        assert (result - expected).abs().max() < (1e-4 if runner == "onnxruntime" else 2 / 255)
        assert "forward" not in vars(model.model)
        texts.add(text)
    (entry,) = EngineCache(tmp_path).entries()
    assert (texts, entry.purpose) == ({f"{entry.toolchain.label} {entry.id}"}, ["Upscaler"])


@pytest.mark.parametrize(
    ("name", "options", "tile", "why"),
    [
        ("ESRGAN", SMALL_RRDB | {"plus": True}, TILE, "upscaler"),
        ("Compact", SMALL_COMPACT | {"upscale": 3}, TILE, "upscaler"),
        ("SPAN", {"num_in_ch": 3, "num_out_ch": 3}, TILE, "upscaler"),
        ("ESRGAN", SMALL_RRDB, TILE[..., :13], "feature"),
    ],
)
def test_the_others_stay_on_pytorch(host, upscaler, name, options, tile, why):
    model = upscaler(name, options)
    result, text = upscale(host, model, tile)
    assert (text, host.extension.controller().cache.entries()) == (f"PyTorch ({why})", [])
    assert torch.equal(result, model(tile))


def test_another_slope_is_noticed_after_the_engine_has_passed(host, upscaler):
    model = upscaler(*KINDS["4x"])
    assert upscale(host, model)[1].startswith(ENGINE)
    model.model.model[4].negative_slope = 0.1
    assert upscale(host, model)[1] == "PyTorch (upscaler)"


def test_an_upscaler_that_is_off_by_three_levels_in_one_pixel_fails_its_check(host, upscaler, monkeypatch):
    model = upscaler(*KINDS["4x"])
    run = ReferenceSession.run

    def spotted(*arguments):
        (result,) = (outputs := run(*arguments)).values()
        result.view(-1)[(result - 0.5).abs().argmin()] += 3 / 255
        return outputs

    monkeypatch.setattr(ReferenceSession, "run", spotted)
    assert upscale(host, model)[1] == "PyTorch (wrong)"


@pytest.mark.parametrize("name", ["ESRGAN", "Compact"])
def test_tensorrt_builds_them_at_real_size(spandrel, name, tmp_path):
    with torch.device("meta"):
        design = UPSCALER.recognise(getattr(getattr(spandrel.architectures, name), name)(), UPSCALER.aside).architecture
    entry = EngineCache(tmp_path).build(design, Profile.default("upscaler"), Toolchain.current())
    assert (entry.family, str(entry.profile), entry.toolchain.runner) == ("upscaler", "8-640 x 8-640", "tensorrt")


def test_the_first_use_orders_one_engine_for_all_sizes_in_the_background(reference, tmp_path):
    host = hosting(tmp_path, settings.BACKGROUND)
    queue, (expected, text) = host.extension.controller().preparer.queue, decode(host)
    (build,) = queue.builds()
    assert (text, build.profile) == ("PyTorch (no engine)", Profile.default("vae"))
    queue.wait(build, lambda: False)
    result, text = decode(host)
    assert text == f"{ENGINE} {build.entry.id}"
    assert torch.allclose(result, expected, atol=1e-4)


def test_nothing_is_done_where_it_is_off_or_beside_flux(host):
    assert decode(host, **{JOB_ENABLED: False})[1] == ""
    host.options[settings.VAE] = False
    assert decode(host)[1] == ""
    host.options[settings.VAE], host.unet = True, SimpleNamespace(double_blocks=())
    assert decode(host)[1] == ""
    assert host.extension.controller().preparer.queue.builds() == []


def test_a_live_preview_on_another_thread_is_left_alone(host):
    previews = []

    def preview():
        thread = threading.Thread(target=lambda: previews.append(host.vae.decode(LATENT).sample))
        thread.start()
        thread.join()

    assert job(host, "vae-decoder", preview)[1] == ""
    assert previews[0].shape == (1, 3, 24, 16)


def test_another_extensions_forward_is_respected(host):
    host.vae.decoder.forward = theirs = lambda latent: latent
    result, text = decode(host)
    assert (result.shape, text) == (LATENT.shape, "PyTorch (vae)")
    assert host.vae.decoder.forward is theirs


def test_each_file_and_precision_is_checked(host, monkeypatch):
    checked, compare = [], check.compare
    monkeypatch.setattr(check, "compare", lambda *given: checked.append(given[1].dtype) or compare(*given))

    def checks():
        assert decode(host)[1].startswith(ENGINE)
        return len(checked)

    assert [checks(), checks()] == [1, 1]
    host.vae = tiny.vae(seed=1)
    assert checks() == 2
    host.vae.bfloat16()
    job(host, "vae-decoder", lambda: host.vae.decode(LATENT.bfloat16()))
    assert checked[2:] == [torch.bfloat16]


def test_no_check_is_begun_without_room_for_the_weights(host, monkeypatch):
    def refuse(*arguments):
        raise Refused(Reason(Why.NO_MEMORY))

    monkeypatch.setattr(Weights, "for_shared_engine", refuse)
    monkeypatch.setattr(check, "compare", lambda *arguments: pytest.fail("a check was begun"))
    assert decode(host)[1] == "PyTorch (no memory)"


def test_a_job_within_a_job_follows_the_cell_of_the_grid(host):
    with host.extension.processing(SimpleNamespace(**{JOB_ENABLED: False})):
        assert decode(host)[1] == ""
        inner = SimpleNamespace(extra_generation_params={}, _ad_inner=True)
        with host.extension.sampling(inner):
            assert host.extension.latest_job.passes == ()
