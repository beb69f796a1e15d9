"""Step caching against diffusers' UNet, in which a hook swaps the deep features for those of an earlier call."""

from contextlib import contextmanager
from dataclasses import replace

import features
import numpy as np
import pytest
import tiny
import torch

import trt_ext
from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import shallow
from trt_ext.engines.archive import EngineFile
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Shape
from trt_ext.errors import SettingError
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.swap import execution
from trt_ext.swap.call import relative_error
from trt_ext.swap.step_caching import StepCaching


@pytest.fixture
def unet(runner):
    return tiny.unet(runner=runner)


@pytest.fixture
def caching(runner, common_cache):
    def start(unet, *setting, baked=False):
        cache = EngineCache(common_cache / "steps")
        return Acceleration(unet, cache, runner, baked, build=True, insist=True, caching=StepCaching(*setting))

    return start


@contextmanager
def hooked(unet, hook):
    """On the layer whose result enters the last two output blocks."""
    last = unet.up_blocks[-1]
    layer = getattr(last, "attentions", last.resnets)[-3] if len(last.resnets) > 2 else unet.up_blocks[-2].upsamplers[0]
    with layer.register_forward_hook(lambda module, arguments, result: hook(result)):
        yield


def play(swap, unet, runner, calls, base=None):
    """Each call is a timestep, a prompt, and the index of the call whose features it should have; None for its own."""
    base, kept, prompts = base or Inputs.random(unet, tiny.SHAPE), [], {}
    context = base.context.clone()  # one tensor throughout, as in a pipeline
    for index, (timestep, prompt, source, *more) in enumerate(calls):
        context.copy_(prompts.setdefault(prompt, features.noise(unet, *context.shape, seed=len(prompts))))
        sample, extra = features.noise(unet, *base.sample.shape, seed=100 + index), dict(*more)
        inputs = base._replace(sample=sample, timesteps=torch.full_like(base.timesteps, timestep), context=context)
        with torch.no_grad():
            result = unet(*inputs[:3], added_cond_kwargs=inputs.added, **extra).sample
        with hooked(unet, kept.append):
            whole = tiny.on_pytorch(unet, inputs, **extra)
        with hooked(unet, lambda own, source=source: own if source is None else kept[source]):
            expected = tiny.on_pytorch(unet, inputs, **extra)
        assert (swap.runner, swap.reason) == (runner, None)
        assert relative_error(result, expected) < tiny.TOLERANCE[runner], index
        assert source is None or relative_error(expected, whole) > 0.1
    assert swap.cached_calls == sum(call[2] is not None for call in calls)


SEQUENCES = {
    "interval 3": ((3,), [(900, "a", None), (800, "a", 0), (700, "a", 0), (600, "a", None), (500, "a", 3)]),
    "a range": (
        (2, 0.25, 0.65),
        [(900, "a", None), (800, "a", None), (700, "a", 1), (400, "a", None), (300, "a", None)],
    ),
    "a split guidance batch": ((2,), [(900, "a", None), (900, "b", None), (800, "a", 0), (800, "b", 1)]),
    "tiles": ((2,), [(900, "a", None), (900, "a", None), (800, "a", 0), (800, "a", 1)]),
    "second order": ((2,), [(900, "a", None), (800, "a", 0), (800, "a", None), (700, "a", None), (700, "a", 2)]),
    "a prompt that changes": ((3,), [(900, "a", None), (800, "b", None), (700, "b", 1)]),
    "a skipped negative prompt": ((2,), [(900, "b", None), (900, "a", None), (800, "a", None)]),
    "an interrupted job, then another": ((3,), [(900, "a", None), (800, "a", 0), (900, "a", None), (800, "a", 2)]),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_each_call_gets_its_own_features(caching, unet, runner, name):
    setting, calls = SEQUENCES[name]
    with caching(unet, *setting) as swap:
        play(swap, unet, runner, calls)


@pytest.mark.parametrize(("family", "baked"), [("sd1", False), ("sdxl", False), ("sd1-without-middle", True)])
def test_every_family_at_an_odd_size(caching, runner, family, baked):
    unet = tiny.unet(tiny.FAMILIES[family], runner=runner)
    with caching(unet, 2, baked=baked) as swap:
        play(swap, unet, runner, [(900, "a", None), (800, "a", 0)], Inputs.random(unet, Shape(1, 9, 11, 77)))


def test_a_batch_that_is_run_in_parts(runner, unet, tmp_path):
    tiny.engine_for(unet, tmp_path, runner=runner)
    with Acceleration(unet, EngineCache(tmp_path), runner, False, False, True, caching=StepCaching(2)) as swap:
        play(swap, unet, runner, [(900, "a", None), (800, "a", 0)], Inputs.random(unet, Shape(5, 8, 8, 77)))


def test_controlnet_residuals_stay_fresh_and_its_end_starts_afresh(caching, unet, runner):
    base = Inputs.random(unet, tiny.SHAPE)
    one, other = (features.control(features.controlnet(unet, seed), base) for seed in (0, 1))
    with caching(unet, 3) as swap:
        play(swap, unet, runner, [(900, "a", None, one), (800, "a", 0, other), (700, "a", None), (600, "a", 2)], base)


def test_a_cached_step_runs_few_of_the_pieces(reference, tmp_path):
    program = EngineFile(tiny.engine_for(tiny.unet(tiny.SDXL), tmp_path).path).program
    parts = shallow.parts_of(program, "output_blocks.7.0.in_layers.0.weight")
    read = {name for step in parts.taking.steps for name in step.names.values() if name in program.weights}
    outer = ("time_embed.", "label_emb.", "input_blocks.0.", "input_blocks.1.", "output_blocks.7.", "output_blocks.8.")
    assert read == {key for key in program.weights if key.startswith((*outer, "out."))}
    assert parts.giving.steps == program.steps


def test_a_cached_step_that_is_wrong_is_never_used(caching, unet, runner, monkeypatch):
    def with_a_wrong_weight(program, weight):
        parts = shallow.parts_of(program, weight)
        wrong = {"out.0.weight": "out.0.bias"}
        steps = (
            s._replace(names={at: wrong.get(name, name) for at, name in s.names.items()}) for s in parts.taking.steps
        )
        return parts._replace(taking=replace(parts.taking, steps=tuple(steps)))

    monkeypatch.setattr(execution, "parts_of", with_a_wrong_weight)
    with caching(unet, 2) as swap:
        inputs = Inputs.random(unet, tiny.SHAPE)
        assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
        assert "A cached step of engine" in swap.reason


def test_in_a_pipeline_interval_1_is_the_plain_picture(runner, tmp_path):
    pipe = tiny.pipeline(tmp_path / "pipe", runner)

    def picture(**options):
        with trt_ext.accelerate(pipe, vae=False, **options) as swap:
            generator = torch.Generator().manual_seed(1)
            return pipe("a cat", num_inference_steps=5, generator=generator, output_type="np").images, swap.cached_calls

    (plain, _), (once, none), (cached, count) = picture(), picture(step_caching=1), picture(step_caching=2)
    assert (none, count, picture(step_caching=2, step_caching_range=(0.5, 1))[1]) == (0, 2, 2)
    assert np.array_equal(once, plain)
    assert np.abs(cached - plain).max() > 0.01
    assert np.array_equal(picture(step_caching=2)[0], cached)


@pytest.mark.parametrize("setting", [(0,), (11,), (2.5,), ("2",), (2, 0.8, 0.2), (2, 0, 80), (2, None, 1)])
def test_a_setting_that_makes_no_sense_is_refused(setting):
    with pytest.raises(SettingError, match="Give"):
        StepCaching(*setting)
