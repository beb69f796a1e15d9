"""Wan's VAE, for one frame, against diffusers."""

import copy
from types import SimpleNamespace

import diffusers
import pytest
import tiny
import torch
from test_schedule import Card
from test_vae import error_in_fp16, noise, through_translator

from trt_ext.cli.pytorch import placement
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile
from trt_ext.engines.toolchain import Toolchain
from trt_ext.hosts.frames import call_one_frame
from trt_ext.models.table import MODELS
from trt_ext.swap.call import relative_error
from trt_ext.swap.comparison import _in_fp32
from trt_ext.swap.reasons import Refused
from trt_ext.swap.translator import Arguments

CLASSES = ("AutoencoderKLWan", "AutoencoderKLQwenImage")
HALVES = ("decoder", "encoder")
pytestmark = pytest.mark.skipif(not hasattr(diffusers, CLASSES[1]), reason="needs a later diffusers")
both_classes = pytest.mark.parametrize("vae", CLASSES, indirect=True)
both_halves = pytest.mark.parametrize("half", HALVES)


def wan(name=CLASSES[1], seed=0, **config):
    torch.manual_seed(seed)
    vae = getattr(diffusers, name)(**{"base_dim": 8, "num_res_blocks": 1} | config).eval().requires_grad_(False)
    for key, weight in vae.named_parameters():
        if key.endswith("gamma"):
            weight.uniform_(0.5, 1.5)
    return vae


def swapped(vae, folder, runner):
    return tiny.swapped(SimpleNamespace(unet=tiny.unet(runner=runner), vae=vae), folder, runner, build=True, vae=True)


@pytest.fixture
def vae(request, runner):
    return wan(getattr(request, "param", CLASSES[1])).to(*placement(runner, "This test"))


@pytest.fixture
def swap(vae, runner, common_cache):
    with swapped(vae, common_cache, runner) as acceleration:
        yield acceleration


def sample(half, rows=1, frames=1, height=3, width=2):
    """The sizes are the latent's."""
    if half == "decoder":
        return noise(rows, 16, frames, height, width)
    return noise(rows, 3, 4 * frames - 3, 8 * height, 8 * width)


def through(vae, half, inputs):
    inputs = inputs.to(vae.device, vae.dtype)
    return vae.decode(inputs).sample if half == "decoder" else vae.encode(inputs).latent_dist.parameters


def assert_on_engine(swap, vae, half, runner, inputs):
    result, used = through(vae, half, inputs), getattr(swap, f"vae_{half}")
    assert (used.runner, used.reason, used.pytorch_calls, result.dtype) == (runner, None, 0, vae.dtype)
    # On a GPU, torch's fp32 attention refuses the strides that diffusers gives a latent of one pixel.
    expected = through(copy.deepcopy(vae).float().cpu(), half, inputs).to(result.device)
    assert result.shape == expected.shape
    assert relative_error(result, expected) < (0.03 if vae.dtype == torch.bfloat16 else tiny.TOLERANCE[runner])
    return result


@both_classes
@both_halves
def test_one_engine_serves_every_size_and_file(swap, vae, half, runner):
    first = assert_on_engine(swap, vae, half, runner, sample(half))
    engine = getattr(swap, f"vae_{half}").engine
    for rows, height, width in [(2, 5, 7), (1, 1, 1), (1, 8, 4)]:
        assert_on_engine(swap, vae, half, runner, sample(half, rows, 1, height, width))
    vae.load_state_dict(wan(seed=1).state_dict())
    assert relative_error(assert_on_engine(swap, vae, half, runner, sample(half)), first) > 0.1
    assert getattr(swap, f"vae_{half}").engine == engine


@both_halves
def test_a_host_in_bf16(swap, vae, half, runner):
    assert_on_engine(swap, vae.to(torch.bfloat16), half, runner, sample(half))


@both_halves
def test_the_check_can_run_a_bf16_host_in_fp32(half):
    module, inputs = getattr(wan().to(torch.bfloat16), half), sample(half).bfloat16()
    exact = through_translator(module, half, inputs, _in_fp32)
    assert relative_error(exact, module.float()(inputs.float())) < 1e-5


@both_classes
@both_halves
def test_the_hosts_own_tiles(swap, vae, half, runner):
    vae.enable_tiling(32, 32, 24, 24)
    assert_on_engine(swap, vae, half, runner, sample(half, height=5, width=4))
    assert getattr(swap, f"vae_{half}").engine_calls == 4


@both_classes
@both_halves
@pytest.mark.parametrize("tiles", [1, 2])
def test_a_videos_later_frames_are_pytorchs_own(swap, vae, half, runner, tiles):
    if tiles > 1:
        vae.enable_tiling(32, 32, 24, 24)
    video, used = sample(half, rows=2, frames=3, height=5), getattr(swap, f"vae_{half}")
    result, expected = through(vae, half, video), through(copy.deepcopy(vae), half, video)
    assert (used.engine_calls, used.pytorch_calls) == (2 * tiles, 2 * tiles)
    assert (used.runner, "the frames of a video" in used.reason) == ("pytorch", True)
    assert torch.equal(result[:, :, 1:], expected[:, :, 1:])
    assert relative_error(result[:, :, 0], expected[:, :, 0]) < tiny.TOLERANCE[runner]


@pytest.mark.parametrize(("half", "frames"), [("decoder", 1), ("encoder", 4)])
def test_the_cache_is_right_after_the_swap_has_ended_and_the_first_frame_is_gone(swap, vae, half, frames, runner):
    def second_chunk(module, between):
        video, cache = sample(half, frames=2).to(vae.device, vae.dtype), [None] * 32
        module(video[:, :, :1], cache, [0])
        video[:, :, :1] = 0
        between()
        return module(video[:, :, 1 : 1 + frames], cache, [0])

    expected = second_chunk(copy.deepcopy(getattr(vae, half)), lambda: None)
    assert torch.equal(second_chunk(getattr(vae, half), swap.undo), expected)
    assert getattr(swap, f"vae_{half}").engine_calls == 1


def test_several_frames_without_a_cache_run_on_pytorch(swap, vae):
    video = sample("decoder", frames=2).to(vae.device, vae.dtype)
    assert torch.equal(vae.decoder(video), copy.deepcopy(vae.decoder)(video))
    assert "the frames of a video" in swap.vae_decoder.reason


def test_neos_decoder_gives_a_list_and_has_a_cache_only_for_videos():
    def call(forward, cache=None):
        neos = SimpleNamespace(head=None, run_up=None)
        arguments = Arguments((frame,), {"feat_cache": cache, "feat_idx": [0]})
        return call_one_frame(neos, forward, arguments, lambda on_host, pictures: on_host(pictures))

    frame = sample("decoder")
    result = call(lambda x: [2 * x])
    assert isinstance(result, list) and torch.equal(torch.cat(result, 2), 2 * frame)
    with pytest.raises(Refused, match="the frames of a video"):
        call(lambda x: [x], cache=[None])
    with pytest.raises(Refused, match="a result of an unusual form"):
        call(lambda x: x)


@both_halves
def test_the_names_of_wans_own_files(half):
    """diffusers' converter says which of its weights each one is."""
    from diffusers.loaders.single_file_utils import convert_wan_vae_to_diffusers

    with torch.device("meta"):
        module, model = getattr(wan(base_dim=96, num_res_blocks=2), half), MODELS[f"vae-{half}"]
    row, blocks, ends = ("upsamples", 3, ["head.2"]) if half == "decoder" else ("downsamples", 2, ["conv1"])
    convs, gains = [*ends, f"{row}.{blocks + 1}.shortcut"], ["head.0"] if half == "decoder" else []
    convs += [f"{row}.6.shortcut"] if half == "encoder" else []
    for index in range(4 * blocks + 3):
        is_block = index % (blocks + 1) < blocks
        convs += [f"{row}.{index}.{leaf}" for leaf in (("residual.2", "residual.6") if is_block else ("resample.1",))]
        gains += [f"{row}.{index}.residual.{place}" for place in (0, 3) if is_block]
    names = [f"{conv}.{leaf}" for conv in convs for leaf in ("weight", "bias")] + [f"{gain}.gamma" for gain in gains]
    converted = convert_wan_vae_to_diffusers({f"{half}.{name}": name for name in names})
    theirs = {name: key.removeprefix(f"{half}.") for key, name in converted.items()}
    weights = [(name, module.get_parameter(key)) for name, key in theirs.items()]
    live = model.recognise(SimpleNamespace(named_parameters=lambda: weights, modules=list), model.aside)
    usual = model.recognise(module, model.aside)
    assert live.architecture == usual.architecture
    assert {key: theirs[name] for key, name in live.names.items()} == usual.names


def wrap_around(vae):
    for layer in vae.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"


def setting(path, name, value):
    return lambda vae: setattr(vae.get_submodule(path), name, value)


@pytest.mark.parametrize(
    ("half", "change", "reason"),
    [
        ("decoder", wrap_around, "padding_mode = circular"),
        ("decoder", setting("decoder.conv_out", "_padding", (1, 1, 1, 1, 1, 1)), "_padding = (1, 1, 1, 1, 1, 1)"),
        ("decoder", setting("decoder.norm_out", "scale", 1.0), "scale = 1.0"),
        ("decoder", setting("decoder.norm_out", "bias", 0.5), "bias = 0.5"),
        ("decoder", setting("decoder", "nonlinearity", torch.nn.Identity()), "in place of SiLU"),
        ("decoder", setting("decoder.up_blocks.0.upsamplers.0.resample.0", "mode", "bilinear"), "mode = bilinear"),
        ("encoder", setting("encoder.down_blocks.1.resample.0", "padding", (1, 0, 1, 0)), "padding = (1, 0, 1, 0)"),
        ("encoder", setting("encoder", "nonlinearity", torch.nn.Identity()), "in place of SiLU"),
    ],
)
def test_what_the_engine_would_ignore_runs_on_pytorch(swap, vae, runner, half, change, reason):
    assert_on_engine(swap, vae, half, runner, sample(half))
    change(vae)
    assert torch.equal(through(vae, half, sample(half)), through(copy.deepcopy(vae), half, sample(half)))
    assert reason in getattr(swap, f"vae_{half}").reason


@both_halves
def test_wan_2_2_stays_on_pytorch(reference, tmp_path, half):
    vae = wan(CLASSES[0], is_residual=True)
    expected = through(vae, half, sample(half, frames=2))
    with swapped(vae, tmp_path, "onnxruntime") as swap:
        assert torch.equal(through(vae, half, sample(half, frames=2)), expected)
        assert "Wan 2.2's" in getattr(swap, f"vae_{half}").reason


@both_halves
@pytest.mark.parametrize("factor", [1, 3e5])
def test_the_fp16_graph_holds_for_maps_beyond_its_range(half, factor):
    vae = wan()
    for layer in (vae.decoder.up_blocks[1].upsamplers[0].resample[1], vae.encoder.down_blocks[0].conv1):
        layer.weight.mul_(factor)
    assert error_in_fp16(getattr(vae, half), half, sample(half, height=2, width=1)) < 0.01


@both_halves
def test_it_is_right_on_the_libraries_kernels(half, tmp_path):
    def run(call):
        entry = EngineCache(tmp_path).build(call.design, Profile.default("vae"), Toolchain("onnxruntime"))
        weights = {key: call.network.value(key).contiguous() for key in call.network}
        return call.answer(Card(entry, tmp_path).run(call.feed(), weights))

    module = getattr(wan(), half)
    assert relative_error(through_translator(module, half, sample(half), run), module(sample(half))) < 1e-4


@both_halves
def test_tensorrt_builds_them_at_real_size(half, tmp_path):
    with torch.device("meta"):
        module, model = getattr(wan(base_dim=96, num_res_blocks=2), half), MODELS[f"vae-{half}"]
    design = model.recognise(module, model.aside).architecture
    entry = EngineCache(tmp_path).build(design, Profile.default("vae"), Toolchain.current())
    assert (design.kind, entry.purpose, str(entry.profile)) == ("wan", [f"VAE {half}"], "8-2560 x 8-2560")


@pytest.mark.gpu
@pytest.mark.real_size
@both_halves
def test_at_real_size(half, common_cache):
    vae = wan(base_dim=96, num_res_blocks=2).to("cuda", torch.bfloat16)
    with swapped(vae, common_cache, "tensorrt") as swap:
        assert_on_engine(swap, vae, half, "tensorrt", sample(half, height=128, width=128))
