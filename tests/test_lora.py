"""peft's LoRA and DoRA through `accelerate`, and any order of changes to the weights."""

import random

import features
import pytest
import tiny
import torch
from tiny import assert_on_engine, on_pytorch

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Shape
from trt_ext.hosts.diffusers import rules
from trt_ext.swap.call import relative_error


@pytest.fixture
def unet(runner, common_cache):
    unet = tiny.unet(runner=runner)
    tiny.engine_for(unet, common_cache, runner=runner)
    features.add_lora(unet, "a", seed=1)
    features.add_lora(unet, "b", seed=2, use_dora=True)
    return unet


def choose(unet, **strengths):
    if strengths:
        unet.enable_lora()
        unet.set_adapters(list(strengths), list(strengths.values()))
    else:
        unet.disable_lora()
    unet.requires_grad_(False)


def test_loras_of_any_number_and_strength_need_no_build_and_the_first_comes_back_exactly(unet, runner, common_cache):
    results = []
    with tiny.swapped(unet, common_cache, runner) as swap:
        for strengths in ({"a": 1}, {"b": 1}, {}, {"a": 0.4, "b": -0.7}, {"a": 2}, {"a": 1}):
            choose(unet, **strengths)
            results.append(assert_on_engine(swap, unet, runner))
        results.append(assert_on_engine(swap, unet, runner, cross_attention_kwargs={"scale": 0.25}))
        unet.fuse_lora(adapter_names=["a"])
        assert relative_error(assert_on_engine(swap, unet, runner), results[0]) < tiny.TOLERANCE[runner]
    assert torch.equal(results[5], results[0])
    assert min(map(relative_error, results, results[1:])) > 0.05


def test_an_unchanged_lora_is_merged_once_a_pass(unet, runner, common_cache, monkeypatch):
    merges, merge, inputs = [], rules._merged_weight, Inputs.random(unet, tiny.SHAPE)
    monkeypatch.setattr(rules, "_merged_weight", lambda layer, scale: merges.append(layer) or merge(layer, scale))
    with tiny.swapped(unet, common_cache, runner) as swap:
        for step in range(4):
            inputs._replace(timesteps=inputs.timesteps - 50 * step).through(unet)
    assert swap.engine_calls == 4
    assert len(merges) == len(set(merges)) > 0


def test_a_baked_engine_holds_the_lora_and_serves_no_other(unet, runner, tmp_path):
    choose(unet, a=1)
    with tiny.swapped(unet, tmp_path, runner, build=True, baked=True) as swap:
        first = assert_on_engine(swap, unet, runner)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        for strengths in ({"a": 0.99}, {}):
            choose(unet, **strengths)
            Inputs.random(unet, tiny.SHAPE).through(unet)
            assert swap.runner == "pytorch"
        choose(unet, a=1)
        assert torch.equal(assert_on_engine(swap, unet, runner), first)
    assert [entry.kind for entry in EngineCache(tmp_path).entries()] == ["baked"]


@pytest.mark.usefixtures("whole_only")
def test_a_lora_that_is_no_change_of_weights_runs_on_pytorch(unet, runner, common_cache):
    features.add_lora(unet, "c", seed=3, lora_bias=True)
    inputs = Inputs.random(unet, tiny.SHAPE)
    with tiny.swapped(unet, common_cache, runner) as swap:
        assert torch.equal(inputs.through(unet), on_pytorch(unet, inputs))
    assert "a LoRA with a bias" in swap.reason


@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_changes_gives_pytorchs_result_and_equal_states_equal_bits(seed, unet, runner, common_cache):
    chance, state, seen = random.Random(seed), {"checkpoint": 0, "loras": (), "shape": tiny.SHAPE}, {}
    checkpoints = [tiny.unet(seed=number, runner=runner).state_dict() for number in range(2)]
    swaps = [tiny.swapped(unet, common_cache, runner)]
    choose(unet)

    def checkpoint():
        state["checkpoint"], in_place = chance.randrange(2), chance.random() < 0.5
        for name, weight in unet.named_parameters():
            if (values := checkpoints[state["checkpoint"]].get(name.replace(".base_layer", ""))) is not None:
                weight.data = weight.data.copy_(values) if in_place else values.clone()

    def loras():
        state["loras"] = chance.choice([(), (("a", 1),), (("b", 0.5),), (("a", -1), ("b", 1))])
        choose(unet, **dict(state["loras"]))

    def size():
        state["shape"] = chance.choice([tiny.SHAPE, Shape(1, 5, 7, 154), Shape(4, 4, 4, 77)])

    def offload():
        for weight in unet.parameters():
            weight.data = weight.data.to("cpu", copy=True).to(weight.device)
        if swaps:
            swaps[0].release_memory()

    def switch():
        swaps.pop().undo() if swaps else swaps.append(tiny.swapped(unet, common_cache, runner))

    for _ in range(40):
        chance.choice([checkpoint, loras, size, offload, switch])()
        inputs = Inputs.random(unet, state["shape"])
        if swaps:
            result = assert_on_engine(swaps[0], unet, runner, inputs=inputs)
            assert torch.equal(seen.setdefault(tuple(state.values()), result), result)
        else:
            assert torch.equal(inputs.through(unet), on_pytorch(unet, inputs))
    assert len(seen) > 3
