"""The swap, through diffusers, on the reference runner and, with a GPU, on TensorRT."""

import copy
import gc
import weakref
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import tiny
import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from tiny import assert_on_engine, on_pytorch

import trt_ext
from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import memory
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile, Shape
from trt_ext.errors import ModelError
from trt_ext.swap import check, verdicts
from trt_ext.swap.call import relative_error


@pytest.fixture
def unet(runner):
    return tiny.unet(runner=runner)


@pytest.fixture
def swap(unet, runner, common_cache):
    tiny.engine_for(unet, common_cache, runner=runner)
    with tiny.swapped(unet, common_cache, runner) as acceleration:
        yield acceleration


def test_a_pipeline_makes_the_same_picture_and_can_be_undone(runner, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "race", lambda *_: (1.0, 2.0))  # So tiny a VAE can be faster on PyTorch.
    pipe = tiny.pipeline(tmp_path / "pipe", runner)

    def picture():
        return pipe("a cat", num_inference_steps=3, generator=torch.Generator().manual_seed(1), output_type="np").images

    before, attributes = picture(), set(vars(pipe.unet))
    acceleration = trt_ext.accelerate(pipe)
    during = picture()
    assert (acceleration.engine_calls, acceleration.pytorch_calls, acceleration.runner) == (3, 0, runner)
    assert [entry.id for entry in EngineCache().entries()] == [acceleration.engine, acceleration.vae_decoder.engine]
    assert before.std() > 0.02
    assert np.abs(during - before).max() < (1e-3 if runner == "onnxruntime" else 0.05)
    acceleration.undo()
    assert set(vars(pipe.unet)) == attributes
    assert np.array_equal(picture(), before)
    assert acceleration.engine_calls == 3


def test_weights_that_change_or_move_are_followed(swap, unet, runner):
    first = assert_on_engine(swap, unet, runner)
    unet.load_state_dict(tiny.unet(seed=1, runner=runner).state_dict())  # in place
    assert relative_error(assert_on_engine(swap, unet, runner), first) > 0.1
    old = weakref.ref(unet.conv_out.weight)
    unet.load_state_dict(tiny.unet(runner=runner).state_dict(), assign=True)
    gc.collect()
    assert old() is None
    assert torch.equal(assert_on_engine(swap, unet, runner), first)


def test_channels_last_weights_are_followed_too(swap, unet, runner):
    first = assert_on_engine(swap, unet, runner)
    unet.to(memory_format=torch.channels_last)
    assert torch.equal(assert_on_engine(swap, unet, runner), first)
    unet.conv_out.weight.data.neg_()
    assert not torch.equal(assert_on_engine(swap, unet, runner), first)


def test_a_batch_past_the_profile_is_split(swap, unet, runner):
    assert_on_engine(swap, unet, runner, tiny.SHAPE._replace(batch=7))


def test_a_size_past_the_profile_names_the_dimension(unet, runner, tmp_path):
    tiny.engine_for(unet, tmp_path, runner=runner)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        Inputs.random(unet, Shape(2, 8, 20, 77)).through(unet)
    assert swap.reason == "No engine covers this size. The width is 160, and the nearest engine takes 32-128."


class OwnProcessor(AttnProcessor2_0):
    pass


def hook(unet):
    return unet.conv_out.register_forward_hook(lambda module, arguments, result: -result).remove


def global_hook(unet):
    return torch.nn.modules.module.register_module_forward_hook(lambda module, arguments, result: None).remove


def override(unet):
    original = unet.conv_in.forward
    unet.conv_in.forward = lambda x: original(-x)
    return lambda: setattr(unet.conv_in, "forward", original)


def processor(unet):
    unet.set_attn_processor(OwnProcessor())
    return lambda: unet.set_attn_processor(AttnProcessor2_0())


def setting(path, name, value):
    def patch(unet):
        module = unet.get_submodule(path)
        original = getattr(module, name)
        setattr(module, name, value)
        return lambda: setattr(module, name, original)

    return patch


def class_patch(unet):
    original = torch.nn.Conv2d._conv_forward
    torch.nn.Conv2d._conv_forward = lambda self, x, weight, bias: original(self, x.flip(3), weight, bias)
    return lambda: setattr(torch.nn.Conv2d, "_conv_forward", original)


PATCHES = {
    class_patch: "Conv2d._conv_forward is replaced by test_accelerate",
    setting("mid_block.resnets.0", "output_scale_factor", 2): "output_scale_factor = 2",
    setting("mid_block.resnets.0", "nonlinearity", torch.nn.Identity()): "Identity in place of SiLU",
    setting("conv_out", "stride", (2, 2)): "stride = (2, 2)",
    hook: "conv_out has a hook",
    global_hook: "hook on every module",
    override: "conv_in has its forward replaced",
    setting("conv_in", "padding_mode", "circular"): "pad with circular and zeros",
    processor: "OwnProcessor",
    setting("", "conv_act", torch.nn.ReLU()): "conv_act has the class ReLU",
}


@pytest.mark.usefixtures("whole_only")
def test_what_the_engine_would_ignore_runs_on_pytorch_until_it_is_gone(swap, unet, runner):
    inputs = Inputs.random(unet, tiny.SHAPE)
    for patch, reason in PATCHES.items():
        assert_on_engine(swap, unet, runner)
        undo = patch(unet)
        try:
            assert torch.equal(inputs.through(unet), on_pytorch(unet, inputs))
            assert reason in swap.reason
        finally:
            undo()
    assert_on_engine(swap, unet, runner)


@pytest.mark.usefixtures("whole_only")
def test_arguments_that_the_engine_would_ignore_run_on_pytorch(swap, unet, caplog):
    inputs = Inputs.random(unet, tiny.SHAPE)
    mask = {"encoder_attention_mask": (torch.arange(77, device=unet.device) < 5).expand(2, -1)}
    for _ in range(2):
        result = unet(inputs.sample, inputs.timesteps, inputs.context, added_cond_kwargs=inputs.added, **mask).sample
    assert torch.equal(result, on_pytorch(unet, inputs, **mask))
    assert caplog.text.count("It has encoder_attention_mask") == 1
    sample = inputs.sample.requires_grad_()
    assert unet(sample, 500, inputs.context, added_cond_kwargs=inputs.added).sample.requires_grad
    assert "gradients to compute" in swap.reason


def test_a_copy_of_the_unet_runs_its_own_weights(swap, unet, runner):
    twin, inputs = copy.deepcopy(unet), Inputs.random(unet, tiny.SHAPE)
    twin.conv_out.weight.neg_()
    assert torch.equal(inputs.through(twin), on_pytorch(twin, inputs))


def test_unfused_projections_return_to_the_engine(swap, unet, runner):
    unet.fuse_qkv_projections()
    unet.unfuse_qkv_projections()
    assert_on_engine(swap, unet, runner)


def test_a_baked_engine_serves_only_its_own_weights(unet, runner, tmp_path):
    baked = tiny.engine_for(unet, tmp_path, Profile.fixed(tiny.SHAPE), runner, baked=True)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        first = assert_on_engine(swap, unet, runner)
        assert swap.engine == baked.id
        unet.conv_out.weight.data[1, 2, 0, 0] *= -1
        later = Inputs.random(unet, tiny.SHAPE)
        later._replace(timesteps=later.timesteps - 100).through(unet)  # a pass that starts below the last one's end
        assert swap.reason == "There is no engine for this model yet."
        unet.conv_out.weight.data[1, 2, 0, 0] *= -1
        assert torch.equal(assert_on_engine(swap, unet, runner), first)


def test_a_wrong_engine_is_rejected_once_after_each_start(reference, tmp_path, monkeypatch):
    unet = tiny.unet()
    entry = tiny.engine_for(unet, tmp_path, baked=True)
    with zipfile.ZipFile(entry.path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    held = safetensors.numpy.load(members["held.safetensors"])
    members["held.safetensors"] = safetensors.numpy.save({k: v * ("emb_layers" not in k) for k, v in held.items()})
    with zipfile.ZipFile(entry.path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    inputs = Inputs.random(unet, tiny.SHAPE)
    checks, compare = [], check.compare
    monkeypatch.setattr(check, "compare", lambda *given: checks.append(1) or compare(*given))
    for starts in (1, 2):
        with trt_ext.accelerate(unet, cache=tmp_path, build=False) as swap:
            for _ in range(2):
                assert torch.equal(inputs.through(unet), on_pytorch(unet, inputs))
        assert f"differs from PyTorch's. Engine {entry.id} is off by" in swap.reason
        assert len(checks) == starts
    assert [list(by_shape) for by_shape in verdicts.load(entry).values()] == [[tiny.SHAPE]]


def test_an_engine_that_cannot_be_loaded_or_built_is_a_reason(reference, tmp_path):
    unet = tiny.unet()
    inputs = Inputs.random(unet, tiny.SHAPE)
    tiny.engine_for(unet, tmp_path / "damaged").path.write_bytes(b"PK")
    (tmp_path / "file").touch()
    for folder, build, reason in (
        ("damaged", False, "is damaged"),
        ("file", False, "is a file"),
        ("file/x", True, "cannot be"),
    ):
        with trt_ext.accelerate(unet, cache=tmp_path / folder, build=build) as swap:
            assert torch.equal(inputs.through(unet), on_pytorch(unet, inputs))
        assert reason in swap.reason


def test_weights_off_the_gpu_stay_on_pytorch_and_build_nothing():
    unet = tiny.unet()
    with trt_ext.accelerate(unet) as swap:
        Inputs.random(unet, tiny.SHAPE).through(unet)
    assert swap.reason == "The model's weights are not all on the GPU. It runs on cpu."
    assert not EngineCache().entries()


def test_accelerating_twice_leaves_one_hook(reference):
    unet = tiny.unet()
    trt_ext.accelerate(unet)
    trt_ext.accelerate(unet).undo()
    assert "forward" not in vars(unet)


def test_something_else_is_refused():
    with pytest.raises(ModelError, match="Linear has no diffusers UNet"):
        trt_ext.accelerate(torch.nn.Linear(1, 1))


@pytest.mark.gpu
@pytest.mark.whole_card
def test_on_a_full_card_no_temporary_memory_is_held_between_calls(tmp_path, monkeypatch):
    unet, shape = tiny.unet(runner="tensorrt"), Shape(2, 64, 64, 77)
    tiny.engine_for(unet, tmp_path, Profile.fixed(shape), "tensorrt")
    inputs, held, results = Inputs.random(unet, shape), [], []
    with tiny.swapped(unet, tmp_path, "tensorrt") as swap:
        for free in (2**40, 2**30):
            monkeypatch.setattr(memory, "free_bytes", lambda device, free=free: free)
            swap.release_memory()
            results += [inputs.through(unet).cpu() for _ in range(3)]
            held.append(torch.cuda.memory_allocated())
    assert swap.engine_calls == 6
    assert all(torch.equal(result, results[0]) for result in results)
    assert held[1] < held[0] - 2**20


@pytest.mark.gpu
@pytest.mark.whole_card
def test_on_a_full_card_the_graphs_memory_goes_back_after_a_pass(tmp_path, monkeypatch):
    unet, shape = tiny.unet(runner="tensorrt"), Shape(2, 64, 64, 77)
    tiny.engine_for(unet, tmp_path, Profile.fixed(shape), "tensorrt")
    inputs, idle, results = Inputs.random(unet, shape), [], []
    with tiny.swapped(unet, tmp_path, "tensorrt") as swap:
        for free in (2**40, 2**30, 2**30):
            monkeypatch.setattr(memory, "free_bytes", lambda device, free=free: free)
            results += [inputs.through(unet).cpu() for _ in range(3)]
            swap.release_memory()
            torch.cuda.empty_cache()
            in_pools = [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]
            idle.append(sum(each["total_size"] for each in in_pools if not each["allocated_size"]))
    assert swap.engine_calls == 9
    assert all(torch.equal(result, results[0]) for result in results)
    assert idle[0] > idle[1] == idle[2] == 0


@pytest.mark.gpu
def test_model_offloading_works_in_either_order(tmp_path):
    pipe = tiny.pipeline(tmp_path / "pipe", "tensorrt")
    tiny.engine_for(pipe.unet, tmp_path, Profile.fixed(tiny.SHAPE), "tensorrt")
    for _ in range(2):
        with tiny.swapped(pipe.unet, tmp_path, "tensorrt") as swap:
            pipe.enable_model_cpu_offload()
            pictures = [pipe("a", num_inference_steps=2, generator=torch.manual_seed(1)).images[0] for _ in range(2)]
        assert (swap.engine_calls, swap.reason) == (4, None)
        assert pictures[0] == pictures[1]
        assert pipe.unet.device.type == "cpu"
