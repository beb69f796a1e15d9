"""Prompts of changing length, on dynamic engines and on those that are fixed but for that length."""

from types import SimpleNamespace

import features
import pytest
import tiny
import torch
from test_step_caching import play
from tiny import assert_on_engine

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.archive import EngineFile
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile, Shape
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.swap.step_caching import StepCaching

ODD = Shape(3, 9, 11, 77)


def profiles(folder):
    return [entry.profile for entry in EngineCache(folder).entries()]


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_a_new_length_needs_no_build(family, runner, tmp_path):
    unet = tiny.unet(tiny.FAMILIES[family], runner=runner)
    with tiny.swapped(unet, tmp_path, runner, build=True) as swap:
        results = [assert_on_engine(swap, unet, runner, ODD._replace(tokens=n)) for n in (154, 231, 77, 1540, 154)]
    assert profiles(tmp_path) == [Profile.default("unet")]
    assert torch.equal(results[0], results[-1])


def test_after_a_second_length_no_other_needs_a_baked_build(runner, tmp_path):
    unet, engines = tiny.unet(runner=runner), []
    with tiny.swapped(unet, tmp_path, runner, build=True, baked=True) as swap:
        for tokens in (154, 231, 77, 1540, 154):
            assert_on_engine(swap, unet, runner, ODD._replace(tokens=tokens))
            engines.append(swap.engine)
    assert profiles(tmp_path) == [Profile.fixed(ODD._replace(tokens=154)), Profile.any_prompt(ODD)]
    fixed, wide = (entry.id for entry in EngineCache(tmp_path).entries())
    assert engines == [fixed, wide, wide, wide, fixed]


def test_lengths_that_take_turns_on_a_dynamic_engine_do_not_disturb_each_other(runner, tmp_path):
    unet = tiny.unet(runner=runner)
    tiny.engine_for(unet, tmp_path, tiny.DYNAMIC, runner)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        results = [assert_on_engine(swap, unet, runner, ODD._replace(tokens=n)) for n in (77, 154, 77, 154)]
    assert all(map(torch.equal, results[:2], results[2:]))


def test_it_is_taken_before_a_dynamic_engine(runner, tmp_path):
    unet = tiny.unet(runner=runner)
    tiny.engine_for(unet, tmp_path, tiny.DYNAMIC, runner)
    wide = tiny.engine_for(unet, tmp_path, Profile.any_prompt(tiny.SHAPE), runner)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        assert_on_engine(swap, unet, runner)
    assert swap.engine == wide.id


def test_tensorrt_builds_it_with_only_the_prompts_keys_and_values_in_dynamic_pieces(tmp_path):
    entry = tiny.engine_for(tiny.unet(), tmp_path, Profile.any_prompt(ODD), "tensorrt")
    program = EngineFile(entry.path).program
    dynamic = [step for step in program.steps if "encoder_hidden_states" in step.names.values()]
    weights = {name for step in dynamic for name in step.names.values() if name in program.weights}
    assert weights == {key for key in program.weights if "attn2.to_k" in key or "attn2.to_v" in key}
    assert len({step.piece for step in dynamic}) == 1 < len(dynamic)


def test_with_a_controlnet_an_image_prompt_and_perturbed_attention(runner, tmp_path):
    unet = tiny.unet(runner=runner)
    model = features.controlnet(unet)
    features.load_ip_adapters(unet)
    features.perturb(unet)
    calls = [Inputs.random(unet, ODD._replace(tokens=tokens)) for tokens in (77, 154, 308)]
    expected = [features.control(model, inputs) for inputs in calls]
    with tiny.swapped(SimpleNamespace(unet=unet, controlnet=model), tmp_path, runner, build=True) as swap:
        for inputs, residuals in zip(calls, expected, strict=True):
            assert features.worst_error(features.control(model, inputs), residuals) < tiny.TOLERANCE[runner]
            assert_on_engine(swap, unet, runner, inputs=features.with_images(unet, inputs, 1), **residuals)
    assert swap.controlnets[0].engine_calls == 3
    assert profiles(tmp_path) == [Profile.default("unet")] * 2


def test_with_step_caching(runner, tmp_path):
    unet = tiny.unet(tiny.FAMILIES["sd1"], runner=runner)
    tiny.engine_for(unet, tmp_path, Profile.any_prompt(ODD), runner)
    with Acceleration(unet, EngineCache(tmp_path), runner, False, False, True, caching=StepCaching(2)) as swap:
        play(swap, unet, runner, [(900, "a", None), (800, "a", 0)], Inputs.random(unet, ODD._replace(tokens=231)))
