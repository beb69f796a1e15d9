"""FP8 against diffusers' UNet, in which hooks round the same layers' inputs and weights."""

import copy

import features
import pytest
import tiny
import torch

import trt_ext
from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile
from trt_ext.engines.toolchain import Toolchain
from trt_ext.errors import SettingError
from trt_ext.models.architecture import with_features
from trt_ext.models.features import Features
from trt_ext.models.unet.live import recognise_module
from trt_ext.runtime.gpu import Gpu
from trt_ext.swap import fp8, weights
from trt_ext.swap.call import relative_error

ROUNDED = ("attn1.to_q", "attn1.to_k", "attn1.to_v", "attn2.to_q", "ff.net.0.proj", "ff.net.2")


@pytest.fixture
def unet(runner):
    return tiny.unet(runner=runner)


@pytest.fixture
def swap(unet, runner, common_cache):
    with tiny.swapped(unet, common_cache, runner, build=True, fp8=True) as acceleration:
        yield acceleration


def to_three_bits(tensor):
    """FP8's precision, with no limit to its range."""
    fraction, exponent = torch.frexp(tensor.float())
    return torch.ldexp((fraction * 16).round() / 16, exponent).to(tensor.dtype)


def assert_in_fp8(swap, unet, runner):
    """Its result is nearer to the rounded UNet's than to the plain one's."""
    inputs, rounded = Inputs.random(unet, tiny.SHAPE), copy.deepcopy(unet)
    for name, layer in rounded.named_modules():
        if name.endswith(ROUNDED):
            layer.weight.copy_(to_three_bits(layer.weight))
            layer.register_forward_pre_hook(lambda layer, arguments: to_three_bits(arguments[0]))
    result = inputs.through(unet)
    assert (swap.runner, swap.reason, swap.fp8_reason) == (runner, None, None)
    plain = relative_error(result, tiny.on_pytorch(unet, inputs))
    # fp16's own errors make some values round the other way.
    assert (
        relative_error(result, tiny.on_pytorch(rounded, inputs)) < {"onnxruntime": 0.8, "tensorrt": 1}[runner] * plain
    )
    assert plain < 0.06
    return result


def test_it_follows_a_lora_and_another_checkpoint_without_a_build(swap, unet, runner):
    first, engine, original = assert_in_fp8(swap, unet, runner), swap.engine, copy.deepcopy(unet.state_dict())
    features.add_lora(unet, "a", seed=1)
    unmerged = Inputs.random(unet, tiny.SHAPE).through(unet)
    unet.fuse_lora()
    unet.unload_lora()
    assert relative_error(unmerged, merged := assert_in_fp8(swap, unet, runner)) < 0.05 < relative_error(merged, first)
    unet.load_state_dict(tiny.unet(seed=1, runner=runner).state_dict())
    assert_in_fp8(swap, unet, runner)
    unet.load_state_dict(original)
    assert torch.equal(assert_in_fp8(swap, unet, runner), first)
    assert (swap.engine, swap.pytorch_calls) == (engine, 0)


def test_calibration_fits_inputs_far_past_its_range_and_is_done_once_a_checkpoint(swap, unet, runner, monkeypatch):
    calibrations, calibrate = [], fp8._largest_inputs
    monkeypatch.setattr(fp8, "_largest_inputs", lambda *given: calibrations.append(1) or calibrate(*given))
    assert_in_fp8(swap, unet, runner)
    for name, block in unet.named_modules():
        if name.endswith("transformer_blocks.0"):
            block.norm3.weight *= 1024
            block.norm3.bias *= 1024
            block.ff.net[0].proj.weight /= 1024
    for _ in range(2):
        assert_in_fp8(swap, unet, runner)
    assert len(calibrations) == 2
    assert not any(module._forward_pre_hooks for module in unet.modules())


def test_values_that_would_be_clipped_get_the_plain_engine(swap, unet, runner):
    assert_in_fp8(swap, unet, runner)
    block = unet.mid_block.attentions[0].transformer_blocks[0]
    block.norm3.weight[0], block.ff.net[0].proj.weight[:, 0], block.ff.net[0].proj.weight[0, 1] = 4000, 0, 4
    tiny.assert_on_engine(swap, unet, runner)
    assert swap.fp8_reason.endswith("middle_block.1.transformer_blocks.0.ff.net.0.proj are too large.")


def test_without_memory_for_its_weights_the_plain_engine_runs(swap, unet, runner, monkeypatch, caplog):
    monkeypatch.setattr(weights, "room_for", lambda size, device: False)
    tiny.assert_on_engine(swap, unet, runner)
    assert "Its FP8 weights take" in swap.fp8_reason
    assert "Running without FP8" in caplog.text


def test_an_older_card_is_refused_by_name(monkeypatch):
    cards = [Gpu("RTX 3090", (8, 6), (13, 0), "580"), Gpu("RTX 4060", (8, 9), (13, 0), "580")]
    monkeypatch.setattr(fp8, "gpu", cards.__getitem__)
    assert str(fp8.refusal("tensorrt", 0)) == "FP8 needs an RTX 40 card or a later one. This one is RTX 3090."
    assert fp8.refusal("tensorrt", 1) is None


def test_a_baked_engine_cannot_use_it():
    with pytest.raises(SettingError, match="Leave out one"):
        trt_ext.accelerate(tiny.unet(), baked=True, fp8=True)


def test_tensorrt_builds_it_for_any_size(tmp_path):
    architecture = with_features(recognise_module(tiny.unet()).architecture, Features(fp8=True))
    entry = EngineCache(tmp_path).build(architecture, Profile.default("sd1"), Toolchain.current())
    assert entry.purpose == ["FP8"]
