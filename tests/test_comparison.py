"""The comparison with PyTorch: on the job's own call, at little cost, and fair to an engine that beats the host."""

import copy
import itertools
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.loaded import LoadedEngine
from trt_ext.engines.profile import Shape
from trt_ext.swap import comparison
from trt_ext.swap.call import Call, relative_error
from trt_ext.swap.reasons import Refused, Why

RUNNER = "onnxruntime"


@pytest.fixture
def unet(reference, tmp_path):
    unet = tiny.unet()
    tiny.engine_for(unet, tmp_path)
    return unet


@pytest.fixture
def seen(monkeypatch):
    """The calls that PyTorch has made, and whether each of an engine's was precise."""
    seen, on_pytorch, run = (
        SimpleNamespace(pytorch=[], engine=[], fault=lambda precise: 1),
        Call.on_pytorch,
        LoadedEngine.run,
    )

    def faulty(engine, feed, **more):
        seen.engine.append(precise := more["kernels"].precise)
        return {name: value * seen.fault(precise) for name, value in run(engine, feed, **more).items()}

    monkeypatch.setattr(Call, "on_pytorch", lambda call: seen.pytorch.append(call) or on_pytorch(call))
    monkeypatch.setattr(LoadedEngine, "run", faulty)
    return seen


def vae_pipe(dtype=torch.float32):
    return SimpleNamespace(unet=tiny.unet(), vae=tiny.vae((8,) * 4, norm_num_groups=2).requires_grad_(False).to(dtype))


@pytest.mark.parametrize("shape", [Shape(2, 8, 8, 154), Shape(2, 9, 8, 77), Shape(1, 8, 8, 77)], ids=str)
def test_a_new_kind_of_size_costs_one_pytorch_call_on_its_own_inputs_and_changes_no_bit(shape, unet, seen, tmp_path):
    inputs = Inputs.random(unet, shape)
    with tiny.swapped(unet, tmp_path, RUNNER) as swap:
        tiny.assert_on_engine(swap, unet, RUNNER)
        seen.pytorch.clear(), seen.engine.clear()
        checked = inputs.through(unet)
        assert (len(seen.pytorch), len(seen.engine)) == (1, 1)
        assert torch.equal(inputs.through(unet), checked)
    (call,) = seen.pytorch
    assert torch.equal(call.inputs["sample"], inputs.sample)
    assert torch.equal(call.inputs["timesteps"], inputs.timesteps)


@pytest.mark.parametrize("shape", [Shape(2, 8, 16, 140), Shape(2, 16, 8, 154)], ids=str)
def test_a_prompt_length_or_a_size_of_a_known_kind_costs_none(shape, unet, seen, tmp_path):
    with tiny.swapped(unet, tmp_path, RUNNER) as swap:
        tiny.assert_on_engine(swap, unet, RUNNER, Shape(2, 8, 16, 154))
        seen.pytorch.clear()
        tiny.assert_on_engine(swap, unet, RUNNER, shape)
    assert not seen.pytorch


def test_new_weights_are_compared_at_a_timestep_that_shows_their_faults(unet, seen, tmp_path):
    """At the first step a trained denoiser returns little but its input, so a fault barely shows there."""
    inputs = Inputs.random(unet, tiny.SHAPE)._replace(timesteps=torch.full((2,), 999.0))
    seen.fault = lambda precise: 1.01 if seen.pytorch[-1].inputs["timesteps"].min() > 900 else 1.14
    with tiny.swapped(unet, tmp_path, RUNNER) as swap:
        assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
    assert swap.reason.startswith(Why.WRONG.value)
    assert torch.equal(seen.pytorch[0].inputs["sample"], inputs.sample)


def test_a_blank_sample_is_not_what_an_engine_is_judged_on(unet, seen, tmp_path):
    inputs = Inputs.random(unet, tiny.SHAPE)
    with tiny.swapped(unet, tmp_path, RUNNER) as swap:
        tiny.assert_on_engine(swap, unet, RUNNER, inputs=inputs._replace(sample=torch.zeros_like(inputs.sample)))
    assert seen.pytorch
    assert all(call.inputs["sample"].std() > 0.5 for call in seen.pytorch)


def test_a_vae_is_compared_once_for_a_class_of_sizes_so_a_new_size_gains_at_once(reference, seen, tmp_path):
    pipe = vae_pipe()
    with tiny.swapped(pipe, tmp_path, RUNNER, build=True, vae=True):
        pipe.vae.decoder(torch.randn(1, 4, 4, 4))
        seen.pytorch.clear(), seen.engine.clear()
        pipe.vae.decoder(torch.randn(1, 4, 5, 3))
        assert (len(seen.pytorch), len(seen.engine)) == (0, 1)
        pipe.vae.decoder(torch.randn(1, 4, 8, 8))
        assert seen.pytorch


def test_a_size_is_compared_only_where_it_is_odd_at_another_level_that_is_halved(reference, seen, tmp_path):
    unet, compared = tiny.unet(tiny.SDXL), []
    assert len(unet.down_blocks) == 3
    with tiny.swapped(unet, tmp_path, RUNNER, build=True):
        for height in (16, 20, 18, 22, 17, 21, 19):
            seen.pytorch.clear()
            Inputs.random(unet, Shape(2, height, 32, 77)).through(unet)
            compared += [height] * bool(seen.pytorch)
    assert compared == [16, 18, 17, 19]


def test_precise_kernels_are_tried_before_giving_up_and_kept_for_those_weights_alone(unet, seen, tmp_path):
    sound = copy.deepcopy(unet)
    sound.conv_out.bias.neg_()
    seen.fault = lambda precise: 1 if precise else 1.03
    with tiny.swapped(unet, tmp_path, RUNNER) as swap:
        for shape in (tiny.SHAPE, tiny.SHAPE, Shape(1, 5, 7, 77)):
            tiny.assert_on_engine(swap, unet, RUNNER, shape)
    assert seen.engine[:2] == [False, True]
    assert all(seen.engine[1:])
    seen.fault = lambda precise: 1
    for module, precise in ((unet, True), (sound, False)):
        seen.engine.clear()
        with tiny.swapped(module, tmp_path, RUNNER) as swap:
            tiny.assert_on_engine(swap, module, RUNNER)
        assert set(seen.engine) == {precise}


def test_an_engine_that_is_wrong_on_all_kernels_leaves_the_call_to_pytorch(unet, seen, tmp_path):
    inputs, seen.fault = Inputs.random(unet, tiny.SHAPE), lambda precise: 1.03
    with tiny.swapped(unet, tmp_path, RUNNER) as swap:
        assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
    assert swap.reason.startswith(Why.WRONG.value)


def coarse(dtype):
    """A call whose host loses a fifth of the result to rounding: it takes two nearly equal sums from each other."""
    weight = torch.tensor([1 + 2**-7, 1.0]).view(2, 1, 1, 1).to(dtype)

    def forward(inputs):
        return torch.conv2d(inputs["sample"][:, :1], weight).diff(dim=1)

    call = tiny.bare_call(tiny.SHAPE, forward)
    sample = torch.randn(call.inputs["sample"].shape, generator=torch.Generator().manual_seed(0)).to(dtype)
    return Call(call.network, call.design, {**call.inputs, "sample": sample}, forward), -sample[:, :1].float() / 2**7


@pytest.mark.parametrize(("factor", "passes"), [(1, True), (1.1, True), (1.17, False), (0, False)])
def test_an_engine_may_be_as_far_from_fp32_as_the_host_is_within_a_limit(factor, passes):
    call, exact = coarse(torch.bfloat16)
    assert 0.18 < relative_error(call.on_pytorch(), exact) < 0.5
    result = comparison.compare(lambda call, precise: exact * factor, call, only_precise=False)
    assert (result.passed, result.precise) == (passes, not passes)


@pytest.mark.parametrize("fault", [torch.cuda.OutOfMemoryError, None], ids=["no memory", "not finite"])
def test_without_an_fp32_result_nothing_is_forgiven(fault):
    call, exact = coarse(torch.bfloat16)

    def forward(inputs):
        if inputs["sample"].dtype != torch.float32:
            return call.forward(inputs)
        if fault:
            raise fault
        return exact / 0

    unsure = Call(call.network, call.design, call.inputs, forward)
    with pytest.raises(Refused, check=lambda refusal: refusal.reason.why is Why.NO_MEMORY) if fault else nullcontext():
        assert not comparison.compare(lambda call, precise: exact * 3, unsure, only_precise=False).passed


@pytest.mark.parametrize("half", ["decoder", "encoder"])
def test_a_bf16_vae_is_run_in_fp32_without_being_changed(half):
    module = getattr(vae_pipe(torch.bfloat16).vae, half)
    sample = torch.randn(1, module.conv_in.in_channels, 8, 8).bfloat16()
    call = Call(None, None, {"sample": sample}, lambda inputs: module(inputs["sample"]))
    assert relative_error(comparison._in_fp32(call), copy.deepcopy(module).float()(sample.float())) < 1e-5
    assert torch.backends.cudnn.allow_tf32
    assert {weight.dtype for weight in module.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(("engine_ms", "expected"), [(0.75, (0.83, 1.02)), (1.5, (1.58, 1.02)), (20, (20.5, 10.1))])
def test_a_short_part_is_not_judged_by_the_wait_for_its_first_kernel(monkeypatch, engine_ms, expected):
    """Each call takes its Python's milliseconds, and then queues those of its kernels."""
    clock = SimpleNamespace(cpu=0, gpu=0)

    def launch(python, kernels):
        clock.cpu += python
        clock.gpu = max(clock.cpu, clock.gpu) + kernels

    def now(device):
        clock.cpu = max(clock.cpu, clock.gpu)
        return clock.cpu / 1000

    monkeypatch.setattr(comparison, "now", now)
    call = SimpleNamespace(device=None, on_pytorch=lambda: launch(0.1, 10 if engine_ms > 10 else 1))
    assert comparison.race_in_a_row(lambda: launch(0.5, engine_ms), call) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("disturbed", [0, 1, 8])
def test_a_hiccup_of_the_hosts_wins_no_race_for_a_slower_block(monkeypatch, disturbed):
    spent, calls = [], itertools.count()
    monkeypatch.setattr(comparison, "now", lambda device: sum(spent) / 1000)
    call = SimpleNamespace(device=None, on_pytorch=lambda: spent.append(6 if next(calls) == disturbed else 1.9))
    assert comparison.race_in_a_row(lambda: spent.append(2.3), call) == pytest.approx((2.3, 1.9))


@pytest.mark.parametrize("shape", [(), (0,), (7,), (2, 3, 5, 4), (1, 37, 3)])
def test_the_error_is_the_same_piece_by_piece(shape, monkeypatch):
    monkeypatch.setattr("trt_ext.swap.call._COMPARED_AT_ONCE", 5)
    result, expected = torch.randn((2, *shape), generator=torch.Generator().manual_seed(0)).half().numpy()
    whole = np.linalg.norm(np.float64(result) - expected) / (np.linalg.norm(np.float64(expected)) or 1)
    assert relative_error(torch.tensor(result), torch.tensor(expected)) == pytest.approx(whole, rel=1e-12)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_one_value_that_is_not_finite_gives_a_huge_error_in_any_piece(value, monkeypatch):
    monkeypatch.setattr("trt_ext.swap.call._COMPARED_AT_ONCE", 5)
    for spoilt in torch.ones(12, 12).fill_diagonal_(value):
        assert relative_error(spoilt, torch.ones(12)) == relative_error(torch.ones(12), spoilt) == 1e9
