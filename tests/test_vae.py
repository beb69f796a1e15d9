"""The VAE's decoder and encoder against diffusers."""

import copy
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import tiny
import torch
from onnx import numpy_helper
from test_recognise import listing, needs_layouts

from trt_ext.cli.pytorch import placement
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile
from trt_ext.engines.toolchain import Toolchain
from trt_ext.graph.onnx_file import to_model
from trt_ext.hosts.diffusers.rules import rules_for
from trt_ext.hosts.pictures import PictureTranslator
from trt_ext.models.table import MODELS, graph_of, interface_of
from trt_ext.models.vae import ASIDE
from trt_ext.swap.call import relative_error
from trt_ext.swap.translator import Arguments

REAL = {"widths": (128, 256, 512, 512), "layers_per_block": 2}


def small(seed=0):
    return tiny.vae((16, 32, 48, 48), seed, norm_num_groups=4).requires_grad_(False)


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


INPUTS = {"decoder": noise(2, 4, 5, 3), "encoder": noise(2, 3, 40, 24)}


@pytest.fixture
def vae(runner):
    return small().to(*placement(runner, "This test"))


@pytest.fixture
def swap(vae, runner, common_cache):
    pipe = SimpleNamespace(unet=tiny.unet(runner=runner), vae=vae)
    with tiny.swapped(pipe, common_cache, runner, build=True, vae=True) as acceleration:
        yield acceleration


def assert_on_engine(swap, vae, half, runner, inputs=None):
    module, swapped = getattr(vae, half), getattr(swap, f"vae_{half}")
    inputs = INPUTS[half] if inputs is None else inputs
    result = module(inputs.to(vae.device, vae.dtype))
    assert (swapped.runner, swapped.reason, result.dtype) == (runner, None, vae.dtype)
    tolerance = 0.03 if vae.dtype == torch.bfloat16 else tiny.TOLERANCE[runner]  # the middle is then in bf16
    assert relative_error(result, copy.deepcopy(module).float()(inputs.to(vae.device))) < tolerance
    return result


def overflow(vae):
    """As in SDXL's VAE, the maps between the norms pass 65504."""
    for layer in (vae.decoder.up_blocks[1].upsamplers[0].conv, vae.encoder.down_blocks[0].resnets[0].conv1):
        layer.weight.mul_(3e5)
    return vae


@pytest.mark.parametrize("half", INPUTS)
def test_one_engine_serves_any_batch_and_any_vae_file(swap, vae, half, runner):
    first = assert_on_engine(swap, vae, half, runner)
    engine = getattr(swap, f"vae_{half}").engine
    assert torch.equal(assert_on_engine(swap, vae, half, runner, INPUTS[half][1:]), first[1:])
    vae.load_state_dict(small(seed=1).state_dict())
    assert relative_error(assert_on_engine(swap, vae, half, runner), first) > 0.1
    vae.float()  # as SDXL's pipelines do before they decode
    assert_on_engine(swap, vae, half, runner)
    assert getattr(swap, f"vae_{half}").engine == engine


@pytest.mark.parametrize("half", INPUTS)
def test_seamless_tiling(swap, vae, half, runner):
    plain = assert_on_engine(swap, vae, half, runner)
    for layer in vae.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    assert relative_error(assert_on_engine(swap, vae, half, runner), plain) > 0.05


@pytest.mark.parametrize(("half", "sizes"), [("decoder", (2, 16, 5, 3)), ("encoder", (2, 3, 40, 24))])
def test_fluxs_sixteen_channels(half, sizes, runner, common_cache):
    config = {"latent_channels": 16, "use_quant_conv": False, "use_post_quant_conv": False, "norm_num_groups": 4}
    vae = tiny.vae((16, 32, 48, 48), **config).requires_grad_(False).to(*placement(runner, "This test"))
    pipe = SimpleNamespace(unet=tiny.unet(runner=runner), vae=vae)
    with tiny.swapped(pipe, common_cache, runner, build=True, vae=True) as swap:
        assert_on_engine(swap, vae, half, runner, noise(*sizes))


@pytest.mark.skipif(not hasattr(diffusers, "AutoencoderKLFlux2"), reason="this diffusers is older than Flux.2")
@pytest.mark.parametrize(("half", "sizes"), [("decoder", (2, 32, 5, 3)), ("encoder", (2, 3, 40, 24))])
def test_flux_2s_vae_with_its_narrower_decoder(half, sizes, runner, common_cache):
    widths = {"block_out_channels": (16, 32, 48, 48), "decoder_block_out_channels": (16, 16, 32, 32)}
    vae = diffusers.AutoencoderKLFlux2(**widths, layers_per_block=1, norm_num_groups=4).eval().requires_grad_(False)
    pipe = SimpleNamespace(unet=tiny.unet(runner=runner), vae=vae.to(*placement(runner, "This test")))
    with tiny.swapped(pipe, common_cache, runner, build=True, vae=True) as swap:
        assert_on_engine(swap, vae, half, runner, noise(*sizes))


def test_the_hosts_own_tiles(swap, vae, runner):
    vae.enable_tiling()
    vae.tile_latent_min_size, vae.tile_sample_min_size = 4, 32
    latent = noise(1, 4, 5, 3).to(vae.device, vae.dtype)
    result, expected = vae.decode(latent).sample, copy.deepcopy(vae).decode(latent).sample
    assert (swap.vae_decoder.engine_calls, swap.vae_decoder.pytorch_calls) == (2, 0)
    assert relative_error(result, expected) < tiny.TOLERANCE[runner]


def through_translator(module, half, inputs, run):
    translator = PictureTranslator(module, MODELS[f"vae-{half}"], rules_for([1]))
    return translator.call(translator.new_watch().look(), module.forward, Arguments((inputs,), {}), run)


def error_in_fp16(module, half, inputs):
    """ONNX's own evaluator, which rounds every result to fp16. ONNX Runtime would compute in fp32 on a CPU."""
    evaluator = pytest.importorskip("onnx.reference").ReferenceEvaluator

    def run(call):
        network, graph = call.network, graph_of(call.design, "float16")
        weights = [numpy_helper.from_array(network.value(key).half().numpy(), key) for key in network]
        sample = call.feed()["sample"].numpy().astype(graph.types["sample"].dtype)
        (result,) = evaluator(to_model(graph, weights)).run(None, {"sample": sample})
        assert result.dtype == {"decoder": np.float16, "encoder": np.float32}[half]
        return call.answer([torch.tensor(result).float()])

    return relative_error(through_translator(module, half, inputs, run), module(inputs))


@pytest.mark.parametrize("half", INPUTS)
def test_the_fp16_graph_holds_where_pytorch_overflows(half):
    module, inputs = getattr(overflow(small()), half), INPUTS[half][:1, :, :16, :8]
    rounding = copy.deepcopy(module)  # Torch 2.1 cannot convolve in fp16 on a CPU, so each result is rounded to that.
    for layer in rounding.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.register_forward_hook(lambda layer, given, result: result.half().float())
    assert module(inputs).isfinite().all() and not rounding(inputs).isfinite().all()
    assert error_in_fp16(module, half, inputs) < 0.01


def test_the_fp16_encoder_sees_detail_that_rounding_the_picture_would_lose():
    encoder, picture = small().encoder, 0.75 + 5e-5 * noise(1, 3, 16, 8)
    assert (picture.half() == 0.75).all()
    encoder.conv_in.weight.zero_()[:, :2, 1, 1] = torch.tensor([8192.0, -8192.0])  # It reads red less green.
    assert error_in_fp16(encoder, "encoder", picture) < 0.01


@pytest.mark.parametrize("half", INPUTS)
def test_weights_that_overflow_fp16(swap, vae, half, runner):
    assert_on_engine(swap, overflow(vae.float()), half, runner)


@pytest.mark.parametrize(
    ("change", "inputs", "reason"),
    [
        (lambda half: None, noise(1, 3, 20, 16), "no multiple of 8 pixels"),
        (lambda half: half.down_blocks[1].register_forward_hook(lambda _, __, out: 2 * out), None, "a hook from"),
        (lambda half: setattr(half.down_blocks[0].resnets[0].norm1, "eps", 0.5), None, "its norms"),
        (lambda half: setattr(half.down_blocks[0].downsamplers[0].conv, "padding", (1, 1)), None, "padding = (1, 1)"),
    ],
)
def test_what_the_engine_would_ignore_runs_on_pytorch(swap, vae, runner, change, inputs, reason):
    assert_on_engine(swap, vae, "encoder", runner)
    change(vae.encoder)
    inputs = (INPUTS["encoder"] if inputs is None else inputs)[:1].to(vae.device, vae.dtype)
    assert torch.equal(vae.encoder(inputs), type(vae.encoder).forward(vae.encoder, inputs))
    assert (swap.vae_encoder.runner, reason in swap.vae_encoder.reason) == ("pytorch", True)


def test_taesd_stays_on_pytorch(reference, tmp_path):
    from diffusers import AutoencoderTiny

    pipe = SimpleNamespace(unet=tiny.unet(), vae=AutoencoderTiny().eval())
    with tiny.swapped(pipe, tmp_path, "onnxruntime", build=True, vae=True) as swap, torch.no_grad():
        assert pipe.vae.decode(noise(1, 4, 2, 2)).sample.shape == (1, 3, 16, 16)
        assert swap.vae_decoder.reason.startswith("The VAE is not one that")


def real(half, **config):
    with torch.device("meta"):
        model = MODELS[f"vae-{half}"]
        return model.recognise(getattr(tiny.vae(**REAL, **config), half), model.aside).architecture


@pytest.mark.parametrize(("half", "known"), [("decoder", "036697f71ac2dbdb"), ("encoder", "f824bea4a8b40930")])
def test_sds_and_fluxs_vaes_share_the_engines_that_users_have(half, known):
    assert real(half).id == real(half, latent_channels=16).id == known


@needs_layouts
@pytest.mark.parametrize("half", INPUTS)
def test_the_graphs_use_the_keys_of_a_real_vae(half):
    listed = {
        key.partition(f"{half}.")[2]: tuple(shape) for key, shape in listing("sd_vae").items() if f"{half}." in key
    }
    aside = ASIDE[f"vae-{half}"].match
    used = {key: shape for key, (_, shape) in interface_of(real(half)).weights.items()}
    assert used == {key: shape for key, shape in listed.items() if not aside(key)}


@pytest.mark.parametrize("half", INPUTS)
def test_tensorrt_builds_them_at_real_size(half, tmp_path):
    entry = EngineCache(tmp_path).build(real(half), Profile.default("vae"), Toolchain.current())
    assert (entry.family, entry.purpose, str(entry.profile)) == ("vae", [f"VAE {half}"], "8-2560 x 8-2560")
    assert entry.bytes < 50e6


@pytest.mark.gpu
@pytest.mark.real_size
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_at_real_size(dtype, common_cache):
    vae = tiny.vae(**REAL).requires_grad_(False).to("cuda", dtype)
    pipe = SimpleNamespace(unet=tiny.unet(runner="tensorrt"), vae=vae)
    with tiny.swapped(pipe, common_cache, "tensorrt", build=True, vae=True) as swap:
        assert_on_engine(swap, vae, "decoder", "tensorrt", noise(1, 4, 128, 128))
        assert_on_engine(swap, vae, "encoder", "tensorrt", noise(1, 3, 1024, 1024))
