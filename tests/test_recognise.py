import json
import os
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import single_files
import tiny
import torch
from safetensors.torch import save_file

from benchmarks.random_checkpoint import CONFIGS
from trt_ext.cli.pytorch import empty_unet, load_unet, weights_of
from trt_ext.errors import ModelError
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.models.unet.diffusers_config import config_for
from trt_ext.models.unet.graph import unet_graph
from trt_ext.models.unet.live import recognise_module
from trt_ext.models.unet.recognise import family, recognise

LAYOUTS = Path(__file__).parents[2] / "shared" / "layouts"
needs_layouts = pytest.mark.skipif(not LAYOUTS.is_dir(), reason="the real key listings are not here")
UNETS = {
    "sd15_unet": ("sd1", 4, 859_520_964),
    "sd15_inpaint_unet": ("sd1", 9, 859_535_364),
    "sd15_pix2pix_unet": ("sd1", 8, 859_532_484),
    "sd2_unet": ("sd2", 4, 865_910_724),
    "sd2_inpaint_unet": ("sd2", 9, 865_925_124),
    "sd2_depth_unet": ("sd2", 5, 865_913_604),
    "sdxl_base_unet": ("sdxl", 4, 2_567_463_684),
    "sdxl_base_unet_diffusers_names": ("sdxl", 4, 2_567_463_684),
    "sdxl_refiner_unet": ("sdxl-refiner", 4, 2_259_526_660),
}
OTHERS = {
    "flux_dev_dit": "Flux",
    "sd3_medium_dit": "SD3",
    "sd15_lora_kohya_unet": "LoRA",
    "sd_vae": "VAE",
    "sd15_controlnet": "ControlNet",
}


def listing(name):
    rows = (line.split("\t") for line in (LAYOUTS / f"{name}.tsv").read_text().splitlines())
    return {key: [4 if size == "-1" else int(size) for size in sizes.split(",") if size] for key, sizes in rows}


def real_shapes(config):
    return {f"model.diffusion_model.{key}": list(value.shape) for key, value in weights_of(empty_unet(config)).items()}


@pytest.fixture(scope="module")
def sdxl():
    return empty_unet(CONFIGS["sdxl"])


@needs_layouts
def test_every_listing_has_a_case():
    assert {path.stem for path in LAYOUTS.glob("*.tsv")} <= UNETS.keys() | OTHERS.keys()


@needs_layouts
def test_a_real_controlnet_is_recognised_without_its_hint_block():
    shapes = {key.removeprefix("control_model."): tuple(shape) for key, shape in listing("sd15_controlnet").items()}
    architecture = recognise({key: shape for key, shape in shapes.items() if "input_hint_block" not in key})
    assert (architecture.network, family(architecture), len(architecture.skips)) == ("controlnet", "sd1", 12)


@needs_layouts
@pytest.mark.parametrize("name", UNETS)
def test_a_real_layout_is_recognised_and_each_key_used_once(name, tmp_path, cli):
    others = listing("sd_vae") | {"v_pred": [], "model_ema.decay": []}
    shapes = listing(name) | ({} if "diffusers" in name else others)
    path = tiny.save_listing(tmp_path / "flux-lora.SAFETENSORS", shapes)
    _, data = cli("inspect", path)
    assert (data["family"], data["in_channels"], data["parameters"]) == UNETS[name]
    checkpoint = open_checkpoint(path)
    graph = unet_graph(checkpoint.architecture, "float16")
    read = [operand for node in graph.nodes for operand in node.inputs if operand in checkpoint.shapes]
    assert sorted(read) == sorted(checkpoint.shapes)
    assert len(read) == len(listing(name))
    assert recognise_module(empty_unet(config_for(checkpoint.architecture))).architecture == checkpoint.architecture


@needs_layouts
@pytest.mark.parametrize("name", OTHERS)
def test_another_kind_of_model_is_refused_by_name(name, tmp_path):
    with pytest.raises(ModelError, match=f"This is [^,]*{OTHERS[name]}"):
        open_checkpoint(tiny.save_listing(tmp_path / "sd15.safetensors", listing(name) | listing("sd_vae")))


@needs_layouts
@pytest.mark.parametrize(("config", "name"), [("sd15", "sd15_unet"), ("sdxl", "sdxl_base_unet")])
def test_diffusers_names_become_the_real_checkpoint_keys(config, name):
    assert real_shapes(CONFIGS[config]) == listing(name)


def test_our_keys_agree_with_the_converter_of_diffusers():
    from diffusers.loaders.single_file_utils import convert_ldm_unet_checkpoint

    module = tiny.unet(tiny.SDXL)
    single_file = {f"model.diffusion_model.{key}": value for key, value in weights_of(module).items()}
    converted = convert_ldm_unet_checkpoint(single_file, dict(module.config))
    torch.testing.assert_close(converted, dict(module.state_dict()), rtol=0, atol=0)


def test_a_pruned_sdxl_keeps_its_family(tmp_path):
    ssd_1b = CONFIGS["sdxl"] | {
        "mid_block_type": "UNetMidBlock2D",
        "transformer_layers_per_block": (1, (2, 2), (4, 4)),
        "reverse_transformer_layers_per_block": ((4, 4, 10), (2, 1, 1), 1),
    }
    checkpoint = open_checkpoint(tiny.save_listing(tmp_path / "model.safetensors", real_shapes(ssd_1b)))
    assert family(checkpoint.architecture) == "sdxl"
    assert checkpoint.architecture == recognise_module(empty_unet(ssd_1b)).architecture
    assert checkpoint.architecture == recognise_module(empty_unet(config_for(checkpoint.architecture))).architecture


DISTILLED = {
    "BK-SDM-Base": ({"layers_per_block": 1}, 579_384_964),
    "small-sd": ({"layers_per_block": 1, "mid_block_type": None}, 482_346_884),
    "tiny-sd": (
        {
            "layers_per_block": 1,
            "mid_block_type": None,
            "block_out_channels": (320, 640, 1280),
            "down_block_types": (tiny.CROSS_DOWN,) * 3,
            "up_block_types": (tiny.CROSS_UP,) * 3,
        },
        323_384_964,
    ),
}


@pytest.mark.parametrize(("config", "parameters"), DISTILLED.values(), ids=DISTILLED)
def test_a_distilled_unet_is_recognised_under_the_block_numbers_of_sd15(config, parameters, tmp_path):
    module = empty_unet(CONFIGS["sd15"] | config)
    shapes = {key: list(value.shape) for key, value in single_files.as_converted(module).items()}
    assert not any(".input_blocks.2." in key for key in shapes)
    checkpoint = open_checkpoint(tiny.save_listing(tmp_path / "m.safetensors", shapes))
    assert (family(checkpoint.architecture), checkpoint.parameters) == ("sd1", parameters)
    assert checkpoint.architecture == recognise_module(module).architecture
    assert checkpoint.architecture == recognise_module(empty_unet(config_for(checkpoint.architecture))).architecture


@pytest.mark.parametrize("block", ["input_blocks.2.", "output_blocks.4.", "input_blocks.4.0.", "output_blocks.0."])
def test_a_lost_block_is_not_taken_for_distilling(block, tmp_path):
    shapes = {key: shape for key, shape in real_shapes(CONFIGS["sd15"]).items() if block not in key}
    with pytest.raises(ModelError, match="do not mirror"):
        open_checkpoint(tiny.save_listing(tmp_path / "m.safetensors", shapes))


@pytest.mark.parametrize(
    ("markers", "prediction"),
    [
        pytest.param((), "unmarked", id="Pony and Illustrious"),
        pytest.param(("v_pred", "ztsnr"), "v-ztsnr", id="NoobAI v-pred"),
        pytest.param(("edm_vpred.sigma_max", "edm_vpred.sigma_min"), "edm-v", id="CosXL"),
        pytest.param(("edm_mean", "edm_std"), "edm", id="Playground 2.5"),
    ],
)
@pytest.mark.parametrize("prefix", ["model.diffusion_model.", ""])
def test_an_sdxl_fine_tune_shares_the_engines_of_sdxl(markers, prediction, prefix, sdxl, tmp_path, cli):
    shapes = {prefix + key: list(value.shape) for key, value in weights_of(sdxl).items()}
    others = {name: [] for name in (*markers, "denoiser.sigmas", "conditioner.embedders.1.model.logit_scale")}
    _, data = cli("inspect", tiny.save_listing(tmp_path / "m.safetensors", shapes | others))
    assert (data["family"], data["prediction"], data["parameters"]) == ("sdxl", prediction, 2_567_463_684)
    assert data["architecture"] == recognise_module(sdxl).architecture.id


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["scaled_fp8"], "quantised"),
        (["time_embed.0.scale_weight"], "quantised"),
        (["time_embed.0.weight_scale", "time_embed.0.comfy_quant"], "quantised"),
        (["time_embed.0.weight.absmax", "time_embed.0.weight.quant_state.bitsandbytes__nf4"], "quantised"),
        (["time_embed.0.SCB"], "quantised"),
        (["input_blocks.1.0.time_stack.in_layers.0.weight"], "a video model"),
        (["label_emb.weight"], "x4 upscaler"),
        (["encoder_hid_proj.weight"], "Kolors"),
    ],
)
def test_a_unet_of_another_kind_is_refused_with_the_cause(names, message, tmp_path):
    shapes = {f"model.diffusion_model.{name}": [1] for name in ("input_blocks.0.0.bias", "out.2.bias", *names)}
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tiny.save_listing(tmp_path / "m.safetensors", shapes))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("model.diffusion_model.transformer_blocks.0.img_mod.1.weight", "Qwen-Image"),
        ("distilled_guidance_layer.in_proj.weight", "Chroma"),
        ("cap_embedder.0.weight", "Lumina"),
        ("head.modulation", "Wan"),
        ("model.diffusion_model.blocks.0.weight", "another design"),
        ("model.diffusion_model.input_blocks.0.0.weight", "no complete Stable Diffusion UNet"),
    ],
)
def test_a_checkpoint_is_not_called_a_vae_for_including_one(name, message, tmp_path):
    shapes = {name: [1], "first_stage_model.decoder.conv_in.weight": [1]}
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tiny.save_listing(tmp_path / "m.safetensors", shapes))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"middle_block.1.norm.bias": None}, "lacks the tensor middle_block.1.norm.bias"),
        ({"out.0.bias": [321]}, r"out.0.bias has shape \(321,\)"),
        ({"time_embed.gate.weight": [320, 256]}, "would ignore, such as time_embed.gate"),
        ({"output_blocks.11.0.in_layers.2.weight": None}, "do not mirror"),
    ],
)
def test_a_unet_that_differs_is_refused_with_the_tensor(change, message, tmp_path):
    shapes = real_shapes(CONFIGS["sd15"]) | {f"model.diffusion_model.{key}": shape for key, shape in change.items()}
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tiny.save_listing(tmp_path / "m.safetensors", {k: v for k, v in shapes.items() if v}))


def test_unknown_heads_are_not_guessed(tmp_path):
    with pytest.raises(ModelError, match="do not tell its attention heads"):
        open_checkpoint(tiny.save_single_file(tmp_path / "m.safetensors", tiny.unet()))


@pytest.mark.parametrize(
    "options", [{}, {"variant": "fp16"}, {"safe_serialization": False}, {"max_shard_size": "300KB"}], ids=str
)
def test_a_diffusers_folder_is_read_as_it_is_saved(options, tmp_path):
    module = tiny.unet()
    module.save_pretrained(tmp_path / "模型 [1]" / "unet", **options)
    config = tmp_path / "模型 [1]" / "unet" / "config.json"
    config.write_text(config.read_text(), encoding="utf-8-sig", newline="\r\n")  # as Notepad saves it
    for path in (tmp_path / "模型 [1]", tmp_path / "模型 [1]" / "unet"):
        checkpoint = open_checkpoint(path)
        assert checkpoint.architecture == recognise_module(module).architecture
        assert family(checkpoint.architecture) == "unet"
        loaded = load_unet(checkpoint, torch.device("cpu"), torch.float32)
        torch.testing.assert_close(loaded.state_dict(), module.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("change", [{"act_fn": "gelu"}, {"flip_sin_to_cos": False}, {"attention_head_dim": "x"}])
def test_a_config_that_changes_the_arithmetic_is_refused(change, tmp_path):
    tiny.unet().save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ModelError, match=next(iter(change))):
        open_checkpoint(tmp_path)


@pytest.mark.skipif(torch.__version__ < "2.6", reason="an older torch cannot be told to pass over other objects")
def test_a_ckpt_opens_with_what_training_left_in_it(tmp_path, monkeypatch):
    name = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": name})
    for module in (name, "pytorch_lightning.callbacks", "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(ModelCheckpoint=callback))
    one = torch.tensor(0.5, dtype=torch.bfloat16)
    state = {key: one.expand(shape) for key, shape in real_shapes(CONFIGS["sd15"]).items()}
    torch.save({"state_dict": state, "callbacks": {callback: {"best": np.float64(0.1)}}}, tmp_path / "m.ckpt")
    checkpoint = open_checkpoint(tmp_path / "m.ckpt")
    assert family(checkpoint.architecture) == "sd1"
    assert checkpoint.read("out.2.bias").tolist() == [0.5] * 4


@pytest.mark.parametrize("save", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))])
def test_the_code_in_a_pickle_is_never_run(save, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    save({"state_dict": {}, "extra": MakesFolder()}, tmp_path / "m.ckpt")
    with pytest.raises(ModelError, match=r"\.safetensors"):
        open_checkpoint(tmp_path / "m.ckpt")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>Sign in</html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4\n", "Git LFS pointer"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"PK\x03\x04 and no more", "truncated or damaged"),
        ((2**39).to_bytes(8, "little") + b"{}", "truncated or damaged"),
        (b'{"error": "Unauthorized"}', "not a .safetensors or .ckpt file"),
    ],
)
def test_a_file_that_is_no_model_is_called_what_it_is(content, message, tmp_path):
    if content is not None:
        (tmp_path / "m.safetensors").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tmp_path / "m.safetensors")


@pytest.mark.parametrize("kept", [20, -1])
def test_a_download_that_broke_off_is_called_truncated(kept, tmp_path):
    path = tmp_path / "m.safetensors"
    save_file({"weight": torch.ones(64)}, path)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ModelError, match="truncated"):
        open_checkpoint(path)
