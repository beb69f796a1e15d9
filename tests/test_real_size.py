"""SD 1.5 at 512 and SDXL at 1024 pixels on a GPU, with seeded random weights. Needs about 12 GB of VRAM."""

import pytest
import tiny
import torch

import trt_ext
from benchmarks.random_checkpoint import CONFIGS
from trt_ext.cli.pytorch import Inputs, fp32_result, weights_of
from trt_ext.engines import cache
from trt_ext.engines.profile import Profile, Shape
from trt_ext.swap.call import relative_error
from trt_ext.utilities import Engine

pytestmark = [pytest.mark.gpu, pytest.mark.real_size]
DEFAULTS = {"sd15": Profile.default("sd1"), "sdxl": Profile.default("sdxl")}


@pytest.mark.parametrize("baked", [False, True], ids=["shared", "baked"])
@pytest.mark.parametrize("fixed", [False, True], ids=["dynamic", "fixed"])
@pytest.mark.parametrize("family", CONFIGS)
def test_engines_match_fp32_pytorch(family, fixed, baked, tmp_path):
    unet, usual = tiny.unet(CONFIGS[family], runner="tensorrt"), DEFAULTS[family].corners[1]
    profile = Profile.fixed(usual) if fixed else DEFAULTS[family]
    engine = Engine(tiny.engine_for(unet, tmp_path, profile, "tensorrt", baked).path)
    for shape in [usual] if fixed else [usual, Shape(3, 57, 75, 154), profile.corners[0]]:
        inputs = Inputs.random(unet, shape)
        expected = fp32_result(unet, inputs)
        error = relative_error(
            engine.infer(inputs.feed(unet) | ({} if baked else weights_of(unet)))["latent"], expected
        )
        print(f"error at {shape}: {error:.4f}")
        assert error < 0.015
    engine.reset()


@pytest.mark.parametrize("family", CONFIGS)
def test_one_engine_for_a_size_takes_prompts_of_any_length(family, tmp_path):
    unet, usual = tiny.unet(CONFIGS[family], runner="tensorrt"), DEFAULTS[family].corners[1]
    tiny.engine_for(unet, tmp_path, Profile.any_prompt(usual), "tensorrt")
    with tiny.swapped(unet, tmp_path, "tensorrt") as swap:
        for tokens in (77, 231, 1540):
            tiny.assert_on_engine(swap, unet, "tensorrt", usual._replace(tokens=tokens))


@pytest.mark.parametrize("family", CONFIGS)
def test_a_second_checkpoint_needs_no_build_and_the_first_comes_back_exactly(family, tmp_path):
    unet = tiny.unet(CONFIGS[family], runner="tensorrt")
    inputs = Inputs.random(unet, DEFAULTS[family].corners[1])
    tiny.engine_for(unet, tmp_path, Profile.fixed(DEFAULTS[family].corners[1]), "tensorrt")
    with tiny.swapped(unet, tmp_path, "tensorrt") as swap:
        first = inputs.through(unet)
        unet.load_state_dict(tiny.unet(CONFIGS[family], seed=1, runner="tensorrt").state_dict())
        second = inputs.through(unet)
        other = {name: weight.cpu() for name, weight in unet.state_dict().items()}
        unet.load_state_dict(tiny.unet(CONFIGS[family], runner="tensorrt").state_dict(), assign=True)
        assert torch.equal(inputs.through(unet), first)
    assert (swap.engine_calls, swap.pytorch_calls) == (3, 0)
    unet.load_state_dict(other)
    assert relative_error(second, fp32_result(unet, inputs)) < 0.015


@pytest.mark.parametrize("family", CONFIGS)
def test_fp8(family, tmp_path):
    unet = tiny.unet(CONFIGS[family], runner="tensorrt")
    inputs = Inputs.random(unet, DEFAULTS[family].corners[1])
    expected = fp32_result(unet, inputs)
    with tiny.swapped(unet, tmp_path, "tensorrt", build=True, fp8=True) as swap:
        error = relative_error(inputs.through(unet), expected)
    print(f"error {error:.4f}")
    assert (swap.runner, swap.fp8_reason) == ("tensorrt", None)
    assert 0.015 < error < 0.2


def wholly_baked(recipe, folder, monkeypatch):
    """SD 1.5, inputs for it, and the error of its engine from that recipe."""
    monkeypatch.setattr(cache, "GraphRecipe", recipe)
    unet, shape = tiny.unet(CONFIGS["sd15"], runner="tensorrt"), DEFAULTS["sd15"].corners[1]
    inputs = Inputs.random(unet, shape)
    engine = Engine(tiny.engine_for(unet, folder, Profile.fixed(shape), "tensorrt", baked=True).path)
    return unet, inputs, relative_error(engine.infer(inputs.feed(unet))["latent"], fp32_result(unet, inputs))


def test_the_check_rejects_an_engine_that_lost_a_bias(tmp_path, monkeypatch):
    unet, inputs, error = wholly_baked(tiny.LosesTheGateBias, tmp_path, monkeypatch)
    if error < 0.015:
        pytest.skip("this TensorRT and GPU do not have the fault")
    with trt_ext.accelerate(unet, cache=tmp_path, build=False) as acceleration:
        result = inputs.through(unet)
    print(f"error {error:.4f}; {acceleration.reason}")
    assert "differs from PyTorch's" in acceleration.reason
    assert relative_error(result, inputs.through(unet)) < 0.005


def test_our_graph_is_right_with_every_weight_constant_as_in_an_export(tmp_path, monkeypatch):
    _, _, error = wholly_baked(tiny.BakesBiasesToo, tmp_path, monkeypatch)
    print(f"error {error:.4f}")
    assert error < 0.015
