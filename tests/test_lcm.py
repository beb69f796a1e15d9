"""Latent consistency models, whose UNet is told the guidance scale through `timestep_cond`."""

import onnxruntime
import pytest
import tiny
import torch

from benchmarks.random_checkpoint import CONFIGS
from trt_ext.cli.pytorch import Inputs, empty_unet, weights_of
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.models.unet.live import recognise_module
from trt_ext.swap.call import relative_error

LCM = tiny.SMALL | {"time_cond_proj_dim": 16}


def test_the_engine_follows_the_guidance_of_each_call(runner, common_cache):
    unet = tiny.unet(LCM, runner=runner)
    tiny.engine_for(unet, common_cache, runner=runner)
    guidance = Inputs.random(unet, tiny.SHAPE).guidance
    with tiny.swapped(unet, common_cache, runner) as swap:
        first = tiny.assert_on_engine(swap, unet, runner, timestep_cond=guidance)
        for other in (-guidance, -guidance[:1], None):
            assert relative_error(tiny.assert_on_engine(swap, unet, runner, timestep_cond=other), first) > 0.05
        rows = tiny.SHAPE._replace(batch=7)
        tiny.assert_on_engine(swap, unet, runner, rows, timestep_cond=Inputs.random(unet, rows).guidance)


@pytest.mark.parametrize("kind", [[], ["--baked"]], ids=["shared", "baked"])
def test_a_folder_is_built_and_verified(kind, runner, tmp_path, cli):
    tiny.unet(LCM).save_pretrained(tmp_path / "unet")
    status, data = cli("verify", tmp_path / "unet", "--height", 64, "--width", 64, "--fixed", *kind)
    assert (status, data["ok"]) == (0, True)


def test_the_export_takes_the_guidance(tmp_path, cli):
    (unet := tiny.unet(LCM)).save_pretrained(tmp_path / "unet")
    cli("export", tmp_path / "unet", "-o", tmp_path / "m.onnx", "--precision", "fp32")
    inputs = Inputs.random(unet, tiny.SHAPE)
    feed = {name: value.numpy() for name, value in inputs.feed(unet).items()}
    (result,) = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, feed)
    assert relative_error(torch.from_numpy(result), tiny.on_pytorch(unet, inputs, timestep_cond=inputs.guidance)) < 1e-4


@pytest.mark.parametrize("name", ["time_embedding.cond_proj.weight", "time_embed.cond_proj.weight"])
def test_a_webui_loads_the_file_as_plain_sd15_and_so_does_the_tab(name, tmp_path):
    plain, lcm = empty_unet(CONFIGS["sd15"]), empty_unet(CONFIGS["sd15"] | {"time_cond_proj_dim": 256})
    shapes = {key: list(value.shape) for key, value in weights_of(plain).items()} | {name: [320, 256]}
    path = tiny.save_listing(tmp_path / "m.safetensors", {f"model.diffusion_model.{k}": v for k, v in shapes.items()})
    assert open_checkpoint(path).architecture == recognise_module(plain).architecture
    assert open_checkpoint(path, as_in_webui=False).architecture == recognise_module(lcm).architecture
