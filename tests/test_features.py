"""ControlNet and the other features through `accelerate`, against diffusers' own results."""

import itertools
from types import SimpleNamespace

import features
import numpy as np
import pytest
import tiny
import torch
from diffusers import ControlNetUnionModel, StableDiffusionControlNetPipeline
from diffusers.utils.torch_utils import apply_freeu
from tiny import assert_on_engine, on_pytorch

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.cache import EngineCache, Weights
from trt_ext.engines.profile import Shape
from trt_ext.engines.toolchain import Toolchain
from trt_ext.hosts.forge_patches import freeu_strengths
from trt_ext.hosts.hints import Hints
from trt_ext.models.architecture import with_features
from trt_ext.models.features import MIDDLE_RESIDUAL, Features, encoder_residual, skip_residual
from trt_ext.models.unet.live import recognise_module
from trt_ext.swap.call import relative_error
from trt_ext.swap.reasons import Refused

ODD = Shape(3, 9, 11, 77)
VISIBLE = 0.05  # well above what the tolerances let through


def purposes(folder):
    return [entry.purpose for entry in EngineCache(folder).entries()]


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_every_feature_alone_changes_the_result_and_all_together_match_diffusers(family, runner, tmp_path):
    unet, shape = tiny.unet(tiny.FAMILIES[family], runner=runner), Shape(3, 16, 8, 77)  # SD 1's last level is 2 by 1
    inputs, more = Inputs.random(unet, shape), {}
    changes = [
        lambda: more.update(features.control(features.controlnet(unet), inputs)),
        lambda: more.update(features.t2i_adapter(unet, inputs)),
        lambda: unet.enable_freeu(0.6, 0.2, 1.3, 1.5),
        lambda: features.tile(unet),
        lambda: features.perturb(unet, "up_blocks"),
    ]
    results = [on_pytorch(unet, inputs)]
    for change in changes:
        change()
        results.append(on_pytorch(unet, inputs, **{name: value[:] for name, value in more.items()}))
    features.load_ip_adapters(unet)
    features.perturb(unet, "up_blocks")
    with tiny.swapped(unet, tmp_path, runner, build=True) as swap:
        results.append(assert_on_engine(swap, unet, runner, inputs=features.with_images(unet, inputs, 1), **more))
    assert min(map(relative_error, results, results[1:])) > VISIBLE
    assert purposes(tmp_path) == [["ControlNet", "T2I-Adapter", "IP-Adapter", "FreeU", "PAG", "Tiling"]]


def test_one_dynamic_engine_takes_the_features_at_odd_sizes_and_in_split_batches(runner, tmp_path):
    unet = tiny.unet(runner=runner)
    plain, model = recognise_module(unet).architecture, features.controlnet(unet)
    residuals = tuple(sorted([MIDDLE_RESIDUAL, *map(skip_residual, range(4))]))
    wanted = Features(circular=True, residuals=residuals, image_tokens=(4,), freeu=(0, 1, 2, 3))
    entry = EngineCache(tmp_path).build(with_features(plain, wanted), tiny.DYNAMIC, Toolchain.current(runner))
    features.load_ip_adapters(unet)
    features.tile(unet)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        for shape, strength in ((ODD, 0.3), (Shape(7, 4, 5, 154), 1.4), (Shape(1, 16, 16, 77), 0.8)):
            unet.enable_freeu(strength, 0.5, 1.2, strength)
            inputs = Inputs.random(unet, shape)
            assert_on_engine(
                swap, unet, runner, inputs=features.with_images(unet, inputs, 1), **features.control(model, inputs)
            )
    assert EngineCache(tmp_path).serving(plain, Weights("", [], None)) == [entry]


def test_tensorrt_builds_every_feature_and_a_controlnet_with_dynamic_shapes(tmp_path):
    unet = tiny.unet()
    plain = recognise_module(unet).architecture
    residuals = (encoder_residual(2), MIDDLE_RESIDUAL, skip_residual(1))
    wanted = Features(True, residuals, (4, 16), (0, 2), tuple(plain.transformer_blocks)[:1])
    control = recognise_module(features.controlnet(unet), aside=lambda name: "cond_embedding" in name).architecture
    for architecture in (with_features(plain, wanted), control):
        assert EngineCache(tmp_path).build(architecture, tiny.DYNAMIC, Toolchain.current("tensorrt")).bytes > 10_000


def test_a_forges_freeu_is_read_from_what_it_does_and_refused_where_that_is_something_else():
    architecture = recognise_module(tiny.unet()).architecture

    def patch(x, skip, options):
        return apply_freeu(0 if x.shape[1] == 64 else 2, x, skip, s1=0.3, b1=1.4)

    found = freeu_strengths(architecture, patch, {})
    assert list(found) == [0, 1, 2]
    assert found[0] == pytest.approx((0.4, 0, -0.7), abs=1e-5)
    for other in (lambda x, skip, options: (2 * x, skip), lambda x, skip, options: (x, 0.5 * skip)):
        with pytest.raises(Refused):
            freeu_strengths(architecture, other, {})


@pytest.mark.usefixtures("whole_only")
def test_a_feature_without_its_engine_runs_on_pytorch_and_says_which(runner, common_cache):
    unet = tiny.unet(runner=runner)
    inputs = Inputs.random(unet, tiny.SHAPE)
    tiny.engine_for(unet, common_cache, runner=runner)
    with tiny.swapped(unet, common_cache, runner) as swap:
        unet.enable_freeu(0.9, 0.2, 1.2, 1.4)
        assert torch.equal(inputs.through(unet), on_pytorch(unet, inputs))
        assert swap.reason == "There is no engine for these features yet. FreeU."
        unet.disable_freeu()
        assert_on_engine(swap, unet, runner)


SMALL_CONTROLNET = {"down_block_types": ["DownBlock2D"] * 3, "transformer_layers_per_block": [0, 0, 0]}


@pytest.mark.parametrize(
    ("family", "config"),
    [("sd1", {"controlnet_conditioning_channel_order": "bgr"}), ("sdxl", {}), ("sdxl", SMALL_CONTROLNET)],
    ids=["sd1", "sdxl", "sdxl-small"],
)
def test_the_controlnet_model_runs_on_an_engine(family, config, runner, tmp_path):
    unet = tiny.unet(tiny.FAMILIES[family], runner=runner)
    model, inputs = features.controlnet(unet, **config), Inputs.random(unet, ODD)
    assert any("attn" in name for name, _ in model.named_parameters()) != (config is SMALL_CONTROLNET)
    settings = [{}, {"conditioning_scale": 0.6, "guess_mode": True}]
    expected = [features.control(model, inputs, **more) for more in settings]
    with tiny.swapped(SimpleNamespace(unet=unet, controlnet=model), tmp_path, runner, build=True) as swap:
        for more, wanted in zip(settings, expected, strict=True):
            assert features.worst_error(features.control(model, inputs, **more), wanted) < tiny.TOLERANCE[runner]
    assert (swap.controlnets[0].engine_calls, swap.controlnets[0].reason) == (2, None)
    assert purposes(tmp_path) == [["ControlNet model"]]
    assert "forward" not in vars(model)


def test_a_pipeline_with_two_controlnets_and_guidance_ranges_makes_the_same_picture(runner, tmp_path):
    plain = tiny.pipeline(tmp_path / "pipe", runner)
    models = [features.controlnet(plain.unet, seed) for seed in (1, 2)]
    pipe = StableDiffusionControlNetPipeline(**plain.components, controlnet=models, requires_safety_checker=False)

    def picture(pipe, **job):
        return pipe("a cat", num_inference_steps=3, generator=torch.manual_seed(1), output_type="np", **job).images

    hints = [features.noise(plain.unet, 1, 3, 64, 64, seed=seed).sigmoid() for seed in (1, 2)]
    job = {"image": hints, "controlnet_conditioning_scale": [0.8, 0.5], "control_guidance_end": [0.5, 1.0]}
    expected = picture(pipe, **job)
    assert np.abs(expected - picture(plain)).max() > 0.1
    with tiny.swapped(pipe, tmp_path, runner, build=True) as swap:
        assert np.abs(picture(pipe, **job) - expected).max() < (1e-3 if runner == "onnxruntime" else 0.05)
    assert [(each.engine_calls, each.pytorch_calls) for each in (swap, *swap.controlnets)] == [(3, 0)] * 3
    assert purposes(tmp_path) == [["ControlNet model"], ["ControlNet"]]


def test_a_union_controlnet_with_one_hint_or_several(runner, tmp_path):
    unet = tiny.unet(runner=runner)
    config = {key: value for key, value in tiny.SMALL.items() if key not in ("up_block_types", "sample_size")}
    model = ControlNetUnionModel(**config, num_trans_channel=32, num_proj_channel=32).requires_grad_(False).eval()
    features.randomise(model.parameters(), 0)
    model, inputs = model.to(unet.device, unet.dtype), Inputs.random(unet, tiny.SHAPE)
    hints = [features.noise(unet, 2, 3, 64, 64, seed=seed) for seed in (1, 2)]

    def residuals(forward, kinds, **more):
        used = torch.eye(6)[kinds].sum(0).expand(2, -1).to(inputs.sample)
        with torch.no_grad():
            result = forward(*inputs[:3], hints[: len(kinds)], used, kinds, added_cond_kwargs=inputs.added, **more)
        return dict(result)

    cases = [
        ([0], {}),
        ([4], {}),
        ([4], {"conditioning_scale": 0.5, "guess_mode": True}),
        ([1, 3], {"conditioning_scale": [0.5, 2.0]}),
        ([1, 3], {"conditioning_scale": [0.5, 2.0], "guess_mode": True}),
        ([1, 3], {"conditioning_scale": [0.5, 2.0], "from_multi": True}),
    ]
    expected = [residuals(model, kinds, **more) for kinds, more in cases]
    assert all(features.worst_error(*pair) > VISIBLE for pair in itertools.pairwise(expected))
    with tiny.swapped(SimpleNamespace(unet=unet, controlnet=model), tmp_path, runner, build=True) as swap:
        for (kinds, more), theirs in zip(cases, expected, strict=True):
            assert features.worst_error(residuals(model, kinds, **more), theirs) < tiny.TOLERANCE[runner]
            assert (swap.controlnets[0].runner, swap.controlnets[0].share) == (runner, 1)
    assert purposes(tmp_path) == [["ControlNet model"]]


def test_a_hints_block_runs_once_a_pass_and_again_after_any_change(runner, tmp_path, monkeypatch):
    unet = tiny.unet(runner=runner)
    model, inputs = features.controlnet(unet), Inputs.random(unet, tiny.SHAPE)
    hint, computed, guide = features.noise(unet, 2, 3, 64, 64), [], Hints.guide
    monkeypatch.setattr(
        Hints, "guide", lambda self, *given: guide(self, *given[:2], lambda: computed.append(1) or given[2]())
    )

    def step():
        with torch.no_grad():
            arguments, more = (*inputs[:3], hint), {"added_cond_kwargs": inputs.added}
            ours, theirs = model(*arguments, **more), type(model).forward(model, *arguments, **more)
        assert features.worst_error(dict(ours), dict(theirs)) < tiny.TOLERANCE[runner]
        return len(computed)

    with tiny.swapped(SimpleNamespace(unet=unet, controlnet=model), tmp_path, runner, build=True) as swap:
        assert (step(), step()) == (1, 1)
        hint.data[1, 2, 33, 17] += 1
        assert (step(), step()) == (2, 2)
        model.controlnet_cond_embedding.conv_out.weight.data.neg_()
        assert (step(), step()) == (3, 3)
        swap.release_memory()
        assert step() == 4 and swap.controlnets[0].share == 1


def test_a_patched_controlnet_runs_block_by_block(runner, tmp_path):
    unet = tiny.unet(runner=runner)
    model, inputs = features.controlnet(unet), Inputs.random(unet, tiny.SHAPE)
    model.conv_in.register_forward_hook(lambda module, args, result: -result)
    expected = features.control(model, inputs)
    with tiny.swapped(SimpleNamespace(unet=unet, controlnet=model), tmp_path, runner, build=True) as swap:
        assert features.worst_error(features.control(model, inputs), expected) < tiny.TOLERANCE[runner]
    assert 0.9 < swap.controlnets[0].share < 1


def test_ip_adapters_follow_their_weights_and_pictures(runner, tmp_path):
    unet = tiny.unet(runner=runner)
    processors, plain = features.load_ip_adapters(unet, 2), Inputs.random(unet, tiny.SHAPE)
    inputs = features.with_images(unet, plain, 1, 2)
    with tiny.swapped(unet, tmp_path, runner, build=True) as swap:
        results = [assert_on_engine(swap, unet, runner, inputs=inputs)]
        for index, processor in enumerate(processors):
            processor.scale = [0.0 if index % 2 else 2.0, 0.3]
        results.append(assert_on_engine(swap, unet, runner, inputs=inputs))
        inputs.added["image_embeds"][0].neg_()
        results.append(assert_on_engine(swap, unet, runner, inputs=inputs))
        assert purposes(tmp_path) == [["IP-Adapter"]]
        masks = {"ip_adapter_masks": [features.noise(unet, 1, count, 64, 64) for count in (1, 2)]}
        unet(*inputs[:3], added_cond_kwargs=inputs.added, cross_attention_kwargs=masks)
        assert "It has cross_attention_kwargs" in swap.reason
    assert min(map(relative_error, results, results[1:])) > VISIBLE


@pytest.mark.usefixtures("whole_only")
def test_residuals_that_do_not_fit_are_left_to_diffusers(reference, tmp_path):
    unet = tiny.unet()
    inputs = Inputs.random(unet, tiny.SHAPE)
    skips, middle = features.control(features.controlnet(unet), inputs).values()
    with tiny.swapped(unet, tmp_path, "onnxruntime", build=True) as swap:
        more = {"down_block_additional_residuals": skips, "mid_block_additional_residual": middle[..., :3]}
        with pytest.raises(RuntimeError, match="must match"):
            unet(*inputs[:3], added_cond_kwargs=inputs.added, **more)
        assert "residual_middle of shape (2, 64, 4, 3), where (2, 64, 4, 4) is usual" in swap.reason
        more = {"mid_block_additional_residual": middle}
        assert torch.equal(unet(*inputs[:3], added_cond_kwargs=inputs.added, **more).sample, on_pytorch(unet, inputs))
    assert purposes(tmp_path) == []


def test_a_result_that_is_not_finite_is_made_again_on_pytorch(runner, common_cache, monkeypatch):
    from trt_ext.engines.loaded import LoadedEngine

    unet = tiny.unet(runner=runner)
    inputs, run = Inputs.random(unet, tiny.SHAPE), LoadedEngine.run
    tiny.engine_for(unet, common_cache, runner=runner)

    def overflow(engine, feed, weights, **more):
        return run(engine, feed | {"sample": feed["sample"] * torch.inf}, weights)

    with tiny.swapped(unet, common_cache, runner) as swap:
        first = assert_on_engine(swap, unet, runner)
        with monkeypatch.context() as patch:
            patch.setattr(LoadedEngine, "run", overflow)
            assert torch.equal(inputs.through(unet), on_pytorch(unet, inputs))
        assert "was not finite" in swap.reason
        assert torch.equal(assert_on_engine(swap, unet, runner), first)
