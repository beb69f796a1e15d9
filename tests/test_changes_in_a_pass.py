"""Weights that change between two calls of one pass, threads, gradients, and what a check is good for."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import features
import pytest
import tiny
import torch
from test_patched_code import PATCHES

import trt_ext
from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.archive import EngineFile
from trt_ext.engines.binding import Binding
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.loaded import LoadedEngine, open_runner
from trt_ext.errors import BindError
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.swap import check, comparison, fp8, weights
from trt_ext.swap.call import relative_error
from trt_ext.swap.reasons import Why
from trt_ext.swap.stamp import Stamp
from trt_ext.swap.step_caching import StepCaching

QUERIES = "mid_block.attentions.0.transformer_blocks.0.attn1.to_q"


@pytest.fixture
def unet(runner, common_cache):
    unet = tiny.unet(runner=runner)
    tiny.engine_for(unet, common_cache, runner=runner)
    return unet


def steps(unet, inputs=None):
    """The inputs of one pass: one prompt tensor, and timesteps that fall."""
    inputs = inputs or Inputs.random(unet, tiny.SHAPE)
    return (inputs._replace(timesteps=inputs.timesteps - step) for step in range(400))


def counted(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


EDITS = {
    "the stored weight": lambda layer: layer.base_layer.weight.mul_(-2),
    "the stored weight's data": lambda layer: layer.base_layer.weight.data[3].mul_(-20),
    "a matrix of the LoRA": lambda layer: layer.lora_B["a"].weight.data.mul_(-9),
    "its strength": lambda layer: layer.scaling.update(a=-5.0),
}


@pytest.mark.parametrize("name", EDITS)
def test_a_merged_copy_follows_an_edit_at_the_next_call(unet, runner, common_cache, name):
    features.add_lora(unet, "a", seed=1)
    calls = steps(unet)
    with tiny.swapped(unet, common_cache, runner) as swap:
        tiny.assert_on_engine(swap, unet, runner, inputs=next(calls))
        before = tiny.on_pytorch(unet, inputs := next(calls))
        EDITS[name](unet.get_submodule(QUERIES.replace("to_q", "to_v")))
        after = tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    assert relative_error(after, before) > 2 * tiny.TOLERANCE["tensorrt"]


def test_strengths_that_change_at_every_call_run_on_pytorch_until_they_rest(unet, runner, common_cache):
    features.add_lora(unet, "a", seed=1)
    calls, runners = steps(unet), []
    with tiny.swapped(unet, common_cache, runner) as swap:
        for strength in (1, 0, 1, 0, 1, 0, 0, 0, 0, 0):
            unet.get_submodule(QUERIES).scaling["a"] = 5.0 * strength
            result = (inputs := next(calls)).through(unet)
            assert relative_error(result, tiny.on_pytorch(unet, inputs)) < tiny.TOLERANCE[runner]
            runners.append(swap.reason)
    assert runners == [None] * 3 + [Why.CHANGING.value] * 6 + [None]


def test_a_baked_engine_is_left_at_the_next_call(unet, runner, tmp_path):
    tiny.engine_for(unet, tmp_path, runner=runner, baked=True)
    calls = steps(unet)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        tiny.assert_on_engine(swap, unet, runner, inputs=next(calls))
        unet.mid_block.resnets[0].conv1.weight.data[:, 5].neg_()
        assert torch.equal((inputs := next(calls)).through(unet), tiny.on_pytorch(unet, inputs))


def test_fp8_weights_follow_too_and_a_merge_gets_its_own_calibration(unet, runner, common_cache, monkeypatch):
    calibrations, calls = counted(monkeypatch, fp8, "_largest_inputs"), steps(unet)
    with tiny.swapped(unet, common_cache, runner, build=True, fp8=True) as swap:
        before = next(calls).through(unet)
        unet.get_submodule(QUERIES.replace("attn1.to_q", "ff.net.2")).weight.data.neg_()
        after = (inputs := next(calls)).through(unet)
    assert (swap.runner, swap.fp8_reason, len(calibrations)) == (runner, None, 2)
    assert relative_error(after, tiny.on_pytorch(unet, inputs)) < 0.06 < relative_error(after, before)


def test_deep_features_are_not_reused_across_an_edit(unet, runner, common_cache):
    calls = steps(unet)
    with Acceleration(unet, EngineCache(common_cache), runner, False, False, True, caching=StepCaching(3)) as swap:
        next(calls).through(unet)
        unet.mid_block.resnets[0].conv1.weight.data.neg_()
        tiny.assert_on_engine(swap, unet, runner, inputs=next(calls))
    assert swap.cached_calls == 0


def test_an_ip_adapter_follows_its_own_weights(runner, common_cache):
    unet = tiny.unet(runner=runner)
    processors = features.load_ip_adapters(unet)
    calls = steps(unet, features.with_images(unet, Inputs.random(unet, tiny.SHAPE), 1))
    edited = [[each.to_v_ip[0].weight for each in processors], list(unet.encoder_hid_proj.parameters())[:1], []]
    with tiny.swapped(unet, common_cache, runner, build=True) as swap:
        results = []
        for tensors in edited:
            results.append(tiny.assert_on_engine(swap, unet, runner, inputs=next(calls)))
            for weight in tensors:
                weight.data.mul_(-3)
    assert min(map(relative_error, results, results[1:])) > 0.05


@pytest.mark.parametrize("shape", [(320, 2048), (2048, 320), (640, 320, 3, 3), (4, 9000), (9000, 4)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_stamp_shows_an_edit_of_any_row_or_column_that_torch_does_not_count(shape, layout):
    with torch.inference_mode():
        weight, chance = torch.ones(shape).to(memory_format=layout if len(shape) == 4 else None), random.Random(0)
        stamp = Stamp((), [weight])
        for dim in [0, 1] * 20:
            assert stamp.holds([weight])
            part = weight.select(dim, chance.choice([0, -1, chance.randrange(shape[dim])])).neg_()
            assert not stamp.holds([weight])
            part.neg_()


def test_a_stamp_shows_an_edit_of_any_block():
    weight = torch.ones(1280, 1280)
    stamp = Stamp((), [weight])
    for rows in weight.data.split(40):
        for block in rows.split(160, dim=1):
            block.neg_()
            assert not stamp.holds([weight])
            block.neg_()
    assert stamp.holds([weight])


def test_a_loop_that_makes_its_prompt_anew_is_one_pass(unet, runner, common_cache, monkeypatch):
    digests, calls = counted(monkeypatch, weights, "digest"), steps(unet)
    with tiny.swapped(unet, common_cache, runner) as swap:
        for inputs in (next(calls) for _ in range(4)):
            tiny.assert_on_engine(swap, unet, runner, inputs=inputs._replace(context=inputs.context.clone()))
    assert len(digests) == 1


def test_a_checkpoint_that_has_failed_is_compared_at_every_size(unet, runner, tmp_path, monkeypatch):
    tiny.engine_for(unet, tmp_path, runner=runner)
    shapes, error, runners = [tiny.SHAPE._replace(height=height) for height in (6, 7, 8)], comparison.error_of, []
    with tiny.swapped(unet, tmp_path, runner) as swap:
        for shape in shapes:
            tiny.assert_on_engine(swap, unet, runner, shape)
        unet.conv_out.bias.neg_()
        monkeypatch.setattr(comparison, "error_of", lambda call, *pair: error(call, *pair) + (call.shape != shapes[1]))
        for shape in shapes:
            Inputs.random(unet, shape).through(unet)
            runners.append(swap.runner)
    assert runners == ["pytorch", runner, "pytorch"]


def test_a_handle_follows_a_wrapper_that_calls_through(reference, common_cache):
    unet = tiny.unet()
    with tiny.swapped(unet, common_cache, "onnxruntime", build=True) as swap:
        hook = unet.forward
        unet.forward = lambda *args, **kwargs: hook(*args, **kwargs)
        tiny.assert_on_engine(swap, unet, "onnxruntime")


def test_an_engine_is_compared_once_for_each_start_size_and_checkpoint(unet, runner, tmp_path, monkeypatch):
    tiny.engine_for(unet, tmp_path, runner=runner)
    checks, other_size = counted(monkeypatch, check, "compare"), tiny.SHAPE._replace(height=6)
    states = [tiny.unet(seed=seed, runner=runner).state_dict() for seed in (0, 1)]
    for _ in range(2):
        counts = []
        with tiny.swapped(unet, tmp_path, runner) as swap:
            for seed, shape in ((0, tiny.SHAPE), (0, tiny.SHAPE), (0, other_size), (1, tiny.SHAPE), (1, other_size)):
                unet.load_state_dict(states[seed])
                tiny.assert_on_engine(swap, unet, runner, shape)
                counts.append(len(checks))
        assert counts == [1, 1, 2, 3, 3]
        checks.clear()


def test_a_checkpoint_that_fails_bars_no_other(unet, runner, common_cache, monkeypatch):
    inputs, error = Inputs.random(unet, tiny.SHAPE), comparison.error_of
    monkeypatch.setattr(comparison, "error_of", lambda *given: error(*given) + float(unet.conv_out.bias[0] == 7))
    sound = unet.conv_out.bias.clone()
    with tiny.swapped(unet, common_cache, runner) as swap:
        for _ in range(2):
            unet.conv_out.bias[0] = 7
            inputs.through(unet)
            assert swap.reason.startswith(Why.WRONG.value)
            unet.conv_out.bias.copy_(sound)
            tiny.assert_on_engine(swap, unet, runner)


def test_gradients_reach_weights_that_alone_need_them(unet, runner, common_cache):
    inputs, weight = Inputs.random(unet, tiny.SHAPE), unet.conv_out.bias.requires_grad_()

    def gradient():
        return torch.autograd.grad(unet(*inputs[:3], added_cond_kwargs=inputs.added).sample.sum(), weight)[0]

    expected = gradient()
    with tiny.swapped(unet, common_cache, runner) as swap:
        assert torch.equal(gradient(), expected)
        assert "gradients to compute" in swap.reason
        tiny.assert_on_engine(swap, unet, runner)


def test_gradients_reach_a_vae_too(reference, tmp_path):
    pipe = SimpleNamespace(unet=tiny.unet(), vae=tiny.vae())
    with tiny.swapped(pipe, tmp_path, "onnxruntime", build=True, vae=True):
        pipe.vae.decoder(torch.ones(1, 4, 2, 2)).sum().backward()
    assert pipe.vae.decoder.conv_out.weight.grad.any()


def in_threads(*jobs):
    start = threading.Barrier(len(jobs))
    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(lambda job: (start.wait(), job())[1], jobs))


@pytest.mark.parametrize("interval", [1, 3])
def test_threads_each_get_the_results_that_they_would_get_alone(unet, runner, common_cache, interval):
    """Two of them share a prompt, and one has a ControlNet, whose engine is built while the others run."""
    base = Inputs.random(unet, tiny.SHAPE)
    control = features.control(features.controlnet(unet), base)

    def job(seed, **more):
        calls = steps(unet, base._replace(sample=features.noise(unet, *base.sample.shape, seed=seed)))

        @torch.no_grad()
        def work():
            each = (next(calls)._replace(sample=features.noise(unet, 2, 4, 8, 8, seed=seed + n)) for n in range(6))
            return torch.stack([unet(*call[:3], added_cond_kwargs=call.added, **more).sample for call in each])

        return work

    def results(run):
        cache, caching = EngineCache(common_cache / f"threads-{interval}"), StepCaching(interval)
        with Acceleration(unet, cache, runner, False, True, True, caching=caching) as swap:
            made = run(job(10), job(20), job(30, **control))
        assert (swap.engine_calls, swap.cached_calls) == (18, 12 * (interval > 1))
        return made

    together = results(in_threads)
    alone = results(lambda *jobs: [in_threads(each)[0] for each in jobs])
    assert all(map(torch.equal, together, alone))


def test_an_engine_refuses_an_input_that_it_does_not_take(reference, tmp_path):
    file = EngineFile(tiny.engine_for(tiny.unet(), tmp_path).path)
    engine = LoadedEngine(lambda: open_runner(file, torch.device("cpu")))
    feed = {name: torch.ones(spec.opt) for name, spec in engine.program.inputs.items()}
    with pytest.raises(BindError, match="has no input 'residual_middle'"):
        engine.run(feed | {"residual_middle": torch.ones(2, 64, 4, 4)}, Binding({}))


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_of_patches_edits_and_threads_gives_pytorchs_result(seed, unet, runner, common_cache):
    features.add_lora(unet, "a", seed=1)
    chance, calls, patches = random.Random(seed), steps(unet), contextlib.ExitStack()
    layers = [layer for layer in unet.modules() if hasattr(layer, "scaling")]

    def edit():
        weight = chance.choice(list(unet.parameters()))
        chance.choice([weight, weight.data, weight.data[chance.randrange(len(weight))]]).neg_()

    def strength():
        chance.choice(layers).scaling["a"] = chance.uniform(-2, 2)

    def patch():
        patches.enter_context(chance.choice([apply for name, (apply, _) in PATCHES.items() if name != "a mode"])(unet))

    def new_pass():
        nonlocal calls
        calls = steps(unet)

    shares = []

    def rest():
        """Nothing changes."""

    with patches, tiny.swapped(unet, common_cache, runner) as swap:
        for _ in range(30):
            chance.choice([edit, edit, strength, patch, patches.close, patches.close, new_pass, new_pass, rest])()
            batch = [next(calls)._replace(sample=features.noise(unet, 2, 4, 8, 8, seed=n)) for n in range(2)]
            batch = batch[: chance.randint(1, 2)]
            results = in_threads(*(lambda inputs=inputs: inputs.through(unet) for inputs in batch))
            for inputs, result in zip(batch, results, strict=True):
                assert relative_error(result, tiny.on_pytorch(unet, inputs)) < tiny.TOLERANCE[runner]
            shares.append(swap.share)
    assert shares.count(1) > 3 and min(shares) < 1


@pytest.mark.parametrize("how", ["replaced", "compiled", "forward put back", "forward replaced", "sibling undone"])
def test_a_handle_stops_naming_an_engine_that_calls_no_longer_reach(reference, common_cache, how):
    pipe = SimpleNamespace(unet=tiny.unet())
    with tiny.swapped(pipe, common_cache, "onnxruntime", build=True) as swap:
        tiny.assert_on_engine(swap, pipe.unet, "onnxruntime")
        if how == "replaced":
            pipe.unet = tiny.unet(seed=1)
        elif how == "compiled":
            if not hasattr(pipe.unet, "compile"):
                pytest.skip("this torch cannot compile a module in place")
            pipe.unet.compile(backend="eager")
        elif how == "forward put back":
            del pipe.unet.forward
        elif how == "forward replaced":
            pipe.unet.forward = lambda *args, **kwargs: type(pipe.unet).forward(pipe.unet, *args, **kwargs)
        else:
            with tiny.swapped(SimpleNamespace(unet=pipe.unet), common_cache, "onnxruntime") as sibling:
                Inputs.random(pipe.unet, tiny.SHAPE._replace(height=400)).through(pipe.unet)
                assert swap.reason == sibling.reason is not None
        assert (swap.runner, swap.engine) == ("pytorch", None)
        assert swap.reason.startswith(Why.BYPASSED.value)


@pytest.mark.skipif(not hasattr(torch.nn.Module, "compile"), reason="this torch cannot compile a module in place")
def test_a_unet_that_is_compiled_in_place_is_refused():
    unet = tiny.unet()
    unet.compile(backend="eager")
    with pytest.raises(trt_ext.TrtExtError, match="without compiling it"):
        trt_ext.accelerate(unet)


def test_a_failure_while_attaching_leaves_no_hook(reference):
    class Pipe:
        unet = tiny.unet()
        controlnet = SimpleNamespace(nets=None)

    with pytest.raises(TypeError):
        trt_ext.accelerate(Pipe())
    assert "forward" not in vars(Pipe.unet)
