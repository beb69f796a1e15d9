"""A patched or offloaded UNet runs its untouched parts on the engine, and each patch as its author wrote it."""

import random
from contextlib import ExitStack, contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import accelerate
import features
import pytest
import test_accelerate
import tiny
import torch
from diffusers.hooks import apply_layerwise_casting
from diffusers.models.attention_processor import AttnProcessor2_0
from test_patched_code import PATCHES
from torch.utils.flop_counter import FlopCounterMode

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import memory
from trt_ext.engines.loaded import LoadedEngine
from trt_ext.engines.profile import Shape
from trt_ext.errors import RunError
from trt_ext.hosts.parts import UNetParts
from trt_ext.models.table import interface_of
from trt_ext.models.unet.live import recognise_module
from trt_ext.swap import part_runner, trial
from trt_ext.swap.call import relative_error
from trt_ext.swap.reasons import Why
from trt_ext.swap.swap import Swap
from trt_ext.swap.translator import Translator

BLOCK = "mid_block.attentions.0.transformer_blocks.0"
KEY = "middle_block.1.transformer_blocks.0"
CLOSE = {"onnxruntime": 1e-5, "tensorrt": 0.015}


unet, swap = test_accelerate.unet, test_accelerate.swap  # fixtures


@pytest.fixture
def slices(monkeypatch):
    """The key of each slice that runs, and whether it may become a CUDA graph."""
    ran, own = {}, LoadedEngine.run_slice

    def run_slice(self, key, feed, weights, as_graph, kernels):
        result = own(self, key, feed, weights, as_graph, kernels)
        ran[key] = as_graph
        return result

    monkeypatch.setattr(LoadedEngine, "run_slice", run_slice)
    return ran


def scaling(module, factor=-0.5):
    own = module.forward
    return patch.object(module, "forward", lambda *args, **kwargs: factor * own(*args, **kwargs))


def hooking(module, factor=0.9):
    return module.register_forward_hook(lambda module, args, result: factor * result)


def through(unet, inputs, **more):
    with torch.no_grad():
        return unet(*inputs[:3], added_cond_kwargs=inputs.added, **more).sample


def assert_matches(swap, unet, runner, inputs=None, **more):
    """The first call makes the comparisons, and the second runs without them."""
    inputs = inputs or Inputs.random(unet, tiny.SHAPE)
    first, second = through(unet, inputs, **more), through(unet, inputs, **more)
    assert torch.equal(first, second)
    assert relative_error(first, tiny.on_pytorch(unet, inputs, **more)) < CLOSE[runner]
    return swap.share


@pytest.mark.skipif(torch.__version__ < "2.4", reason="this torch cannot compile a block as one graph")
@pytest.mark.parametrize("in_place", [True, False])
def test_no_hook_is_put_into_a_block_that_is_compiled(swap, unet, runner, in_place):
    hooking(unet.conv_in)
    assert assert_matches(swap, unet, runner) > 0.9
    block = unet.get_submodule(BLOCK)
    if in_place:
        block.compile(backend="eager", fullgraph=True)
    else:
        block.forward = torch.compile(block.forward, backend="eager", fullgraph=True)
    assert assert_matches(swap, unet, runner) == 0
    assert "compiled with torch.compile" in swap.reason


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_part_of_every_family_runs_at_an_odd_size(family, runner, tmp_path, slices):
    unet = tiny.unet(tiny.FAMILIES[family], runner=runner)
    architecture = recognise_module(unet).architecture
    inputs = Inputs.random(unet, Shape(2, 11, 14, 77))
    with tiny.swapped(unet, tmp_path, runner, build=True) as swap, hooking(unet.conv_in), ExitStack() as patches:
        assert assert_matches(swap, unet, runner, inputs) > 0.9
        assert slices.keys() == {layer.key for layer in architecture.layers}
        assert (swap.runner, swap.pytorch_calls) == (runner, 0) and "conv_in has a hook" in swap.reason
        for name, module in unet.named_modules():
            if name.endswith("proj_in"):
                patches.enter_context(hooking(module))
        assert_matches(swap, unet, runner, inputs)
    assert slices.keys() == interface_of(architecture).work_of_parts.keys()
    assert len(list(tmp_path.glob("*.engine"))) == 1


def test_the_whole_and_its_parts_share_one_engine(swap, unet, runner):
    tiny.assert_on_engine(swap, unet, runner)
    whole = swap.engine, swap.share
    with hooking(unet.conv_in):
        assert_matches(swap, unet, runner)
    assert (swap.engine, 1) == whole
    tiny.assert_on_engine(swap, unet, runner)
    assert not [name for name, module in unet.named_modules() if name and "forward" in vars(module)]


@pytest.mark.parametrize("name", ["attn1", "attn2", "ff"])
def test_a_patch_on_one_part_of_a_transformer_block_leaves_the_other_two(swap, unet, runner, slices, name):
    with scaling(unet.get_submodule(f"{BLOCK}.{name}")):
        assert_matches(swap, unet, runner)
    assert {key for key in slices if key.startswith("middle_block.1")} == {
        f"{KEY}.{other}" for other in ("attn1", "attn2", "ff") if other != name
    }


def test_the_share_is_that_of_torchs_own_count_of_operations(reference, common_cache):
    unet = tiny.unet()
    inputs = Inputs.random(unet, Shape(2, 16, 12, 154))
    unet.set_default_attn_processor()  # Torch does not count the fused attention of a CPU.
    with FlopCounterMode(display=False) as counter:
        through(unet, inputs)
    counts = {name.partition(".")[2]: sum(each.values()) for name, each in counter.get_flop_counts().items()}
    shares = interface_of(recognise_module(unet).architecture).shares(Shape(2, 16, 12, 154)._asdict())
    for key, name in [(f"{KEY}.{n}", f"{BLOCK}.{n}") for n in ("attn1", "attn2", "ff")] + [
        ("output_blocks.1.0", "up_blocks.0.resnets.1"),
        ("output_blocks.1.2", "up_blocks.0.upsamplers.0"),
    ]:
        assert shares[key] == pytest.approx(counts[name] / counter.get_total_flops())
    tiny.engine_for(unet, common_cache)
    with tiny.swapped(unet, common_cache, "onnxruntime") as swap, hooking(unet.up_blocks[0].upsamplers[0].conv):
        through(unet, inputs)
    assert swap.share == pytest.approx(1 - shares["output_blocks.1.2"], abs=0.015)


def test_no_patch_of_code_or_settings_is_ignored(swap, unet, runner):
    inputs = Inputs.random(unet, tiny.SHAPE)
    for name, (apply, reason) in PATCHES.items():
        tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
        with hooking(unet.conv_out):
            assert_matches(swap, unet, runner, inputs)  # Now the comparisons are made, and only the watches can tell.
        with apply(unet):
            assert relative_error(through(unet, inputs), tiny.on_pytorch(unet, inputs)) < CLOSE[runner], name
        assert reason in swap.reason, name


def test_no_replaced_layer_or_global_hook_is_ignored(swap, unet, runner):
    for apply, reason in test_accelerate.PATCHES.items():
        undo = apply(unet)
        try:
            assert_matches(swap, unet, runner)
            assert reason in swap.reason
        finally:
            undo()


def test_a_feature_runs_block_by_block_until_it_has_an_engine(swap, unet, runner):
    unet.enable_freeu(0.9, 0.2, 1.2, 1.4)
    assert assert_matches(swap, unet, runner) > 0.95
    assert swap.reason == "There is no engine for these features yet. FreeU."


def test_image_prompts_and_perturbed_attention_stay_with_their_processors(swap, unet, runner):
    features.load_ip_adapters(unet)
    features.perturb(unet)
    inputs = features.with_images(unet, Inputs.random(unet, Shape(3, 8, 8, 77)), 1)
    assert 0.5 < assert_matches(swap, unet, runner, inputs) < 0.95


def test_tiling_on_all_or_some_convolutions(unet, runner, tmp_path, slices):
    features.tile(unet)
    with tiny.swapped(unet, tmp_path, runner, build=True) as swap, hooking(unet.conv_in):
        inputs = Inputs.random(unet, tiny.SHAPE)
        assert assert_matches(swap, unet, runner, inputs) > 0.95
        unet.mid_block.resnets[0].conv2.padding_mode = "zeros"
        slices.clear()
        assert_matches(swap, unet, runner, inputs)
    assert "middle_block.2" in slices and "middle_block.0" not in slices


def test_a_patch_runs_once_a_call_though_the_parts_are_compared(swap, unet, runner):
    calls = []
    layers = unet.conv_in, unet.get_submodule(f"{BLOCK}.attn2"), unet.get_submodule(f"{BLOCK}.ff.net.2")
    for layer in layers:
        layer.register_forward_hook(lambda module, args, result: calls.append(module))
    through(unet, Inputs.random(unet, tiny.SHAPE))
    assert swap.share > 0.5 and calls == list(layers)


@pytest.mark.parametrize("change", ["hook", "weight", "setting"])
def test_a_part_is_changed_by_a_patch_that_runs_before_it_in_the_same_call(swap, unet, runner, change):
    block, inputs, undoing = unet.mid_block.resnets[0], Inputs.random(unet, tiny.SHAPE), ExitStack()
    changes = {
        "hook": lambda: hooking(block.conv1, -3),
        "weight": lambda: patch.dict(block.conv1._parameters, weight=torch.nn.Parameter(-block.conv1.weight, False)),
        "setting": lambda: patch.object(block, "output_scale_factor", 3),
    }
    with hooking(unet.conv_in):
        plain = through(unet, inputs)

        def begin(*_):
            undoing.enter_context(changes[change]())

        unet.conv_in.register_forward_hook(begin)
        unet.conv_out.register_forward_hook(lambda *_: undoing.close())
        assert assert_matches(swap, unet, runner, inputs) > 0.5
        assert relative_error(through(unet, inputs), plain) > 0.03


def test_a_patch_may_resize_a_map_as_kohyas_fix_does(swap, unet, runner, slices):
    def resized(size):
        return lambda module, args: (torch.nn.functional.interpolate(args[0], size), *args[1:])

    for size, is_covered in (((3, 5), True), ((1, 1), False), ((40, 3), False)):
        slices.clear()
        with (
            hooking(unet.conv_in),
            unet.mid_block.resnets[0].register_forward_pre_hook(resized(size)),
            unet.mid_block.resnets[1].register_forward_pre_hook(resized((4, 4))),
        ):
            assert_matches(swap, unet, runner)
        assert ("middle_block.0" in slices) == is_covered and "middle_block.2" in slices


def test_a_size_outside_the_ranges_costs_no_comparison(swap, unet, runner, monkeypatch):
    compared, own = [], part_runner.compare
    monkeypatch.setattr(
        part_runner, "compare", lambda engine, call, *more: compared.append(1) or own(engine, call, *more)
    )
    inputs, resize = Inputs.random(unet, tiny.SHAPE), torch.nn.functional.interpolate
    unet.mid_block.register_forward_pre_hook(lambda module, args: (resize(args[0], (40, 40)), *args[1:]))
    unet.mid_block.register_forward_hook(lambda module, args, result: resize(result, (4, 4)))
    through(unet, inputs)
    compared.clear()
    assert_matches(swap, unet, runner, inputs)
    assert not compared


def test_a_patch_may_give_a_part_more_rows_than_the_engine_takes(swap, unet, runner, slices):
    """Forge Couple repeats the queries for each region."""
    attention = unet.get_submodule(f"{BLOCK}.attn2")

    def repeat(module, args, more):
        prompts = more["encoder_hidden_states"]
        regions = torch.cat([prompts, -prompts, prompts.flip(0), 2 * prompts])
        return (args[0].repeat(4, 1, 1),), more | {"encoder_hidden_states": regions}

    attention.register_forward_pre_hook(repeat, with_kwargs=True)
    attention.register_forward_hook(lambda module, args, result: result.unflatten(0, (4, -1)).mean(0))
    assert_matches(swap, unet, runner)
    assert f"{KEY}.attn2" in slices


def test_an_argument_of_sdxls_own_code_is_idle_only_at_zero():
    parts, name = UNetParts(None, None), "n_times_crossframe_attn_in_self"
    assert [parts.is_idle(name, value, ()) for value in (0, 2)] == [True, False]


def test_weights_that_keep_changing_are_not_compared_at_each_step(swap, unet, runner, monkeypatch):
    inputs, marks = Inputs.random(unet, tiny.SHAPE), [0]
    monkeypatch.setattr(Translator, "weights_mark", lambda self: marks[0])
    with hooking(unet.conv_in):
        for marks[0] in range(6):
            unet.mid_block.resnets[0].conv1.weight.data.mul_(1.1)
            assert_matches(swap, unet, runner, inputs)
    assert swap._pass.record.checks == 3


class Sharper(AttnProcessor2_0):
    def __call__(self, attn, hidden_states, *args, **kwargs):
        return super().__call__(attn, 2 * hidden_states, *args, **kwargs)


def test_processors_masks_and_fused_projections_keep_only_attention_on_pytorch(swap, unet, runner, slices):
    def attentions():
        ran = {key.rpartition(".")[2] for key in slices if "transformer_blocks" in key}
        slices.clear()
        return ran

    mask = (torch.arange(77, device=unet.device) < 9).expand(2, -1)
    assert assert_matches(swap, unet, runner, encoder_attention_mask=mask) > 0.5
    assert attentions() == {"attn1", "ff"}
    unet.fuse_qkv_projections()
    assert assert_matches(swap, unet, runner) > 0.5 and attentions() == {"ff"}
    unet.unfuse_qkv_projections()
    unet.set_attn_processor({name: Sharper() if "attn1" in name else own for name, own in unet.attn_processors.items()})
    assert assert_matches(swap, unet, runner) > 0.5 and attentions() == {"attn2", "ff"}


def test_layerwise_casting_is_taken_a_part_at_a_time(swap, unet, runner, slices):
    unet.enable_layerwise_casting(torch.float8_e4m3fn, unet.dtype)
    assert assert_matches(swap, unet, runner) > 0.8
    assert f"{KEY}.ff" in slices and "middle_block.1" not in slices and not any(slices.values())
    assert unet.mid_block.resnets[0].conv1.weight.dtype == torch.float8_e4m3fn


def test_sequential_offloading_is_taken_a_part_at_a_time(unet, runner, common_cache, slices):
    tiny.engine_for(unet, common_cache, runner=runner)
    inputs = Inputs.random(unet, tiny.SHAPE)
    expected = through(unet, inputs)
    accelerate.cpu_offload(unet, execution_device=unet.device)
    with tiny.swapped(unet, common_cache, runner) as swap:
        assert relative_error(through(unet, inputs), expected) < CLOSE[runner]
    assert swap.share > 0.8 and not any(slices.values())
    assert all(weight.is_meta for weight in unet.parameters())


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_after_a_pass_the_graphs_stay_only_if_no_weights_are_offloaded(is_offloaded, swap, unet, runner, monkeypatch):
    asked = []
    monkeypatch.setattr(torch.nn.Parameter, "is_cuda", property(lambda weight: not weight.is_meta), raising=False)
    if is_offloaded:
        accelerate.cpu_offload(unet.mid_block.resnets[0].conv1, execution_device=unet.device)
    assert_matches(swap, unet, runner)
    monkeypatch.setattr(memory, "vacate_if_short", lambda device, host_offloads: asked.append(host_offloads))
    swap.release_memory()
    assert asked == [is_offloaded]


def test_a_patch_beneath_an_offloading_or_casting_hook_is_seen(swap, unet, runner, slices):
    first, second = (block.conv1 for block in unet.mid_block.resnets)
    for layer in (first, second):
        layer.forward = (lambda own: lambda x: 1.001 * own(x))(layer.forward)
    accelerate.cpu_offload(first, execution_device=unet.device)
    apply_layerwise_casting(second, torch.float8_e4m3fn, unet.dtype)
    assert_matches(swap, unet, runner)
    assert "middle_block.1" in slices and not slices.keys() & {"middle_block.0", "middle_block.2"}


def test_an_unmerged_lora_is_followed_with_the_calls_scale(swap, unet, runner):
    features.add_lora(unet, "a", seed=1)
    inputs = Inputs.random(unet, tiny.SHAPE)
    with hooking(unet.conv_in):
        for scale in (1.0, 0.3, -2.0):
            assert assert_matches(swap, unet, runner, inputs, cross_attention_kwargs={"scale": scale}) > 0.8
        features.add_lora(unet, "b", seed=2, lora_bias=True)
        assert assert_matches(swap, unet, runner, inputs) < 0.3


def test_a_part_whose_weights_move_gets_no_more_cuda_graphs(swap, unet, runner, slices):
    """A1111's --lowvram brings a block in anew at each call."""
    weight, kept, inputs = unet.mid_block.resnets[0].conv1.weight, [], Inputs.random(unet, tiny.SHAPE)

    def move(*_):
        kept.append(weight.data)
        weight.data = weight.data.clone()

    with unet.mid_block.register_forward_pre_hook(move):
        assert_matches(swap, unet, runner, inputs)
    assert (slices["middle_block.0"], slices["middle_block.2"]) == (False, True)


@contextmanager
def spoiling(key, spoil):
    own = LoadedEngine.run_slice

    def run_slice(self, name, *more):
        return spoil(own(self, name, *more)) if name == key else own(self, name, *more)

    with patch.object(LoadedEngine, "run_slice", run_slice):
        yield


def test_a_wrong_part_is_left_to_the_host_and_named(swap, unet, runner):
    with hooking(unet.conv_in), spoiling("middle_block.2", lambda result: 1.03 * result):
        assert 0.8 < assert_matches(swap, unet, runner) < 0.98
    assert "differs from PyTorch's. Its residual block middle_block.2 is off by 0.03" in swap.reason


def test_parts_are_compared_again_for_another_checkpoint(swap, unet, runner):
    with hooking(unet.conv_in):
        assert_matches(swap, unet, runner)
        unet.load_state_dict(tiny.unet(seed=1).state_dict())
        with spoiling("middle_block.2", lambda result: -result):
            assert_matches(swap, unet, runner)
    assert "middle_block.2 is off" in swap.reason


def test_a_result_that_is_not_finite_is_made_again_with_all_its_residuals(swap, unet, runner):
    inputs, name = Inputs.random(unet, tiny.SHAPE), "down_intrablock_additional_residuals"
    residuals = [torch.ones(2, channels, 4, 4).to(inputs.sample) for channels in (32, 64)]
    with hooking(unet.conv_in):
        through(unet, inputs)
        with spoiling("middle_block.2", lambda result: result * torch.nan):
            result = through(unet, inputs, **{name: list(residuals)})
        assert torch.equal(result, tiny.on_pytorch(unet, inputs, **{name: residuals}))
    assert (swap.runner, swap.share) == ("pytorch", 0) and "not finite" in swap.reason


def test_after_a_failure_the_host_runs_the_rest_of_the_pass(swap, unet, runner, slices):
    def fail(result):
        raise RunError("It broke.")

    inputs = Inputs.random(unet, tiny.SHAPE)
    with hooking(unet.conv_in):
        with spoiling("middle_block.0", fail):
            assert relative_error(through(unet, inputs), tiny.on_pytorch(unet, inputs)) < CLOSE[runner]
        assert "middle_block.2" not in slices and swap.reason == "The engine failed. It broke."
        through(unet, inputs)
        assert (swap.share, swap.reason) == (0, "The engine failed. It broke.")
        assert not swap._swap._execution.engines
        assert assert_matches(swap, unet, runner) > 0.95


def test_the_host_runs_the_parts_at_which_it_is_faster(swap, unet, runner, slices, monkeypatch):
    races, own = [], part_runner.PartRunner.run

    def race(on_engine, call):
        races.append(call)
        return (2, 1) if any("attn" in key for key in call.network) else (1, 2)

    monkeypatch.setattr(part_runner, "race_in_a_row", race)
    monkeypatch.setattr(part_runner.PartRunner, "run", lambda self, *more: own(self._replace(insists=False), *more))
    inputs = Inputs.random(unet, tiny.SHAPE)
    with hooking(unet.conv_in):
        assert_matches(swap, unet, runner, inputs)
        slices.clear()
        races.clear()
        through(unet, inputs)
    assert not races
    assert {key for key in slices if key.startswith("middle")} == {"middle_block.0", f"{KEY}.ff", "middle_block.2"}


@pytest.mark.parametrize("may_spill", [False, True])
def test_a_parts_win_is_timed_again_only_if_it_came_from_a_nearly_full_card(swap, unet, monkeypatch, may_spill):
    races, own, clock = [], part_runner.PartRunner.run, SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(part_runner, "race_in_a_row", lambda on_engine, call: races.append(call) or (1, 2))
    monkeypatch.setattr(part_runner.PartRunner, "run", lambda self, *more: own(self._replace(insists=False), *more))
    monkeypatch.setattr(memory, "may_spill", lambda device: may_spill)
    for module in (part_runner, trial):
        monkeypatch.setattr(module, "time", clock)
    inputs = Inputs.random(unet, tiny.SHAPE)
    with hooking(unet.conv_in):
        for seconds, is_timed in ((0, True), (1799, False), (1801, may_spill)):
            clock.monotonic = partial(float, seconds)
            races.clear()
            through(unet, inputs)
            assert bool(races) == is_timed and swap.share > 0.95


@pytest.mark.parametrize(("walk_seconds", "may_spill"), [(0.5, False), (0.5, True), (2, False)])
def test_the_host_runs_where_the_whole_call_is_slower_block_by_block(
    swap, unet, slices, monkeypatch, walk_seconds, may_spill
):
    clock, own, inputs = SimpleNamespace(seconds=0, day=0), Swap.part_runner, Inputs.random(unet, tiny.SHAPE)

    def not_insisting(*arguments):
        runner, need = own(*arguments)
        return runner._replace(insists=False), need

    def tick(*_):
        clock.seconds += walk_seconds if slices else 1
        slices.clear()

    def shares(count):
        return [(through(unet, inputs), swap.share > 0)[1] for _ in range(count)]

    monkeypatch.setattr(Swap, "part_runner", not_insisting)
    monkeypatch.setattr(part_runner, "race_in_a_row", lambda on_engine, call: (1, 2))
    monkeypatch.setattr(trial, "now", lambda device: clock.seconds)
    monkeypatch.setattr(trial, "time", SimpleNamespace(monotonic=lambda: clock.day))
    monkeypatch.setattr(memory, "may_spill", lambda device: may_spill)
    unet.conv_out.register_forward_hook(tick)
    assert shares(6) == [True] * 4 + [False] * 2 and swap.reason == Why.TIMING.value
    assert shares(3) == [walk_seconds < 1] * 3
    assert ("1000.0 ms against 2000.0 ms block by block" in swap.reason) == (walk_seconds > 1)
    clock.day += 1801
    assert shares(4) == [True] * 3 + [walk_seconds < 1 and not may_spill]  # A trial begins anew, or its win holds.


def test_a_part_that_a_patch_takes_gradients_through_runs_on_pytorch(swap, unet, runner):
    block, gradients = unet.mid_block.resnets[0], []

    def guide(module, args):
        with torch.enable_grad():
            x = args[0].detach().requires_grad_()
            gradients.extend(torch.autograd.grad(block(x, args[1]).square().sum(), x))

    inputs = Inputs.random(unet, tiny.SHAPE)
    with unet.mid_block.register_forward_pre_hook(guide):
        through(unet, inputs)
        tiny.on_pytorch(unet, inputs)
    assert swap.share > 0.9 and relative_error(*gradients) < 10 * CLOSE[runner]


def _at_random(unet, chance, undoing):
    """Each change is too small for a comparison to find. Offloading and casting last."""
    module = chance.choice([one for one in unet.modules() if one is not unet and type(one).__name__ != "ModuleList"])
    layer = chance.choice([each for each in unet.modules() if isinstance(each, torch.nn.Conv2d | torch.nn.Linear)])
    is_fresh = "forward" not in vars(layer) and layer is not unet.add_embedding.linear_1

    def scaled(value):
        return 1.002 * value if isinstance(value, torch.Tensor) and value.is_floating_point() else value

    kind = chance.choice(["hook", "pre-hook", "method", "class", "offload", "cast", "edit"])
    if kind == "hook":
        undoing.enter_context(module.register_forward_hook(lambda module, args, result: scaled(result)))
    elif kind == "pre-hook":
        undoing.enter_context(module.register_forward_pre_hook(lambda module, args: tuple(map(scaled, args))))
    elif kind in ("method", "class"):
        owner = module if kind == "method" else type(module)
        own = owner.forward
        undoing.enter_context(patch.object(owner, "forward", lambda *args, **kwargs: scaled(own(*args, **kwargs))))
    elif kind == "offload" and is_fresh:
        accelerate.cpu_offload(layer, execution_device=unet.conv_norm_out.weight.device)
    elif kind == "cast" and is_fresh:
        apply_layerwise_casting(layer, torch.bfloat16, unet.conv_norm_out.weight.dtype)
    elif not layer.weight.is_meta:
        layer.weight.data.mul_(1.01)


@pytest.mark.parametrize("seed", range(6))
def test_random_patches_and_offloading_always_give_pytorchs_result(swap, unet, runner, seed):
    chance, inputs, shares = random.Random(seed), Inputs.random(unet, tiny.SHAPE), []
    for _ in range(8):
        with ExitStack() as undoing:
            for _ in range(chance.randint(1, 5)):
                _at_random(unet, chance, undoing)
                assert relative_error(through(unet, inputs), tiny.on_pytorch(unet, inputs)) < CLOSE[runner]
                shares.append(swap.share)
    assert sum(0.3 < share < 1 for share in shares) > len(shares) / 2
