"""`generate` makes diffusers' own picture of a model, however that was saved."""

import copy
import shutil
import sys
import types

import diffusers
import numpy as np
import pytest
import single_files
import tiny
import torch
from PIL import Image
from safetensors.torch import save_file

from trt_ext.cli import pipeline
from trt_ext.models.unet import recognise

MARKER = torch.empty(0)
V = {"prediction_type": "v_prediction"}
ZERO_SNR = V | {"rescale_betas_zero_snr": True}


@pytest.fixture(autouse=True)
def _small_families(monkeypatch, reference):
    """A single file must be of a known family, and the real ones are ten times as wide."""
    for width, name in ((32, "sd1"), (40, "sdxl")):
        monkeypatch.setitem(recognise._FAMILIES, (32, width), recognise._Family(name, lambda channels: 2))


class Model:
    def __init__(self, folder, config):
        self.folder, self.pipe = folder, single_files.pipeline(folder, config)
        self.tensors = single_files.tensors(self.pipe)
        self.configs = shutil.copytree(folder, f"{folder} configs", ignore=shutil.ignore_patterns("*.safetensors"))

    def euler(self, settings):
        return diffusers.EulerDiscreteScheduler.from_config(self.pipe.scheduler.config, **settings)

    def picture(self, **parts):
        pipe = copy.copy(self.pipe)
        vars(pipe).update(parts)
        seed = torch.Generator().manual_seed(0)
        return 255 * pipe("a cat", num_inference_steps=3, guidance_scale=7, generator=seed, output_type="np").images[0]


@pytest.fixture(scope="module")
def sd(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("sd"), single_files.SD)


@pytest.fixture(scope="module")
def xl(tmp_path_factory):
    return Model(tmp_path_factory.mktemp("xl"), single_files.XL)


@pytest.fixture
def generate(cli, tmp_path, common_cache):
    def run(path, *words, like=None):
        """With `like`, the engine must have made that picture. Without, it gives the error."""
        job = ("--prompt", "a cat", "--steps", 3, "-o", tmp_path / "out.png", "--cache", common_cache)
        _, data = cli("generate", path, *job, *words)
        if like is None:
            assert not (tmp_path / "out.png").exists()
            return data["error"]
        assert (data.get("error"), data.get("engine_calls"), data.get("pytorch_calls")) == (None, 3, 0)
        with Image.open(tmp_path / "out.png") as picture:
            assert np.abs(np.asarray(picture) - like).max() < 1
        return data

    return run


def saved(folder, tensors, metadata=None):
    save_file(tensors, folder / "m.safetensors", metadata)
    return folder / "m.safetensors"


@pytest.mark.parametrize(
    ("markers", "header", "settings", "kind"),
    [
        pytest.param((), {"modelspec.prediction_type": "epsilon"}, {}, None, id="Pony and Illustrious"),
        pytest.param(
            ("v_pred", "ztsnr"), {"modelspec.predict_key": "epsilon"}, ZERO_SNR, "v-ztsnr", id="NoobAI v-pred"
        ),
        pytest.param(("v_pred",), None, V, "v", id="v alone"),
        pytest.param(("model.diffusion_model.v_pred",), None, V, "v", id="under the UNet's prefix"),
        pytest.param((), {"modelspec.prediction_type": "v"}, V, "v", id="in the header"),
    ],
)
def test_an_sdxl_fine_tune_is_sampled_as_it_is_marked(markers, header, settings, kind, xl, generate, tmp_path):
    path = saved(tmp_path, xl.tensors | dict.fromkeys(markers, MARKER), header)
    data = generate(path, "--config", xl.configs, like=xl.picture(scheduler=xl.euler(settings)))
    assert data["prediction"] == kind


def test_the_three_discrete_samplers_give_three_pictures(xl):
    epsilon, v, zero_snr = (xl.picture(scheduler=xl.euler(settings)) for settings in ({}, V, ZERO_SNR))
    assert min(np.abs(epsilon - v).max(), np.abs(v - zero_snr).max()) > 5


def test_cosxl_is_sampled_with_the_range_in_its_markers(xl, generate, tmp_path):
    markers = {"edm_vpred.sigma_max": torch.tensor(30.0), "edm_vpred.sigma_min": torch.tensor(0.25), "v_pred": MARKER}
    path = saved(tmp_path, xl.tensors | markers)
    assert "EDM" in generate(path, "--config", xl.configs, "--step-caching", 2, "--step-caching-range", 0, 0.5)
    scheduler = diffusers.EDMEulerScheduler(0.25, 30, sigma_data=1, sigma_schedule="exponential", **V)
    generate(path, "--config", xl.configs, like=xl.picture(scheduler=scheduler))


def test_playground_gets_its_schedule_and_the_scale_of_its_latents(xl, generate, tmp_path):
    mean, std = [-1.5, 2, -2.5, 2], [8.5, 6, 6.5, 5]
    markers = {"edm_mean": torch.tensor(mean).view(1, 4, 1, 1), "edm_std": torch.tensor(std).view(1, 4, 1, 1)}
    vae = tiny.vae(latents_mean=mean, latents_std=std, scaling_factor=0.5)
    like = xl.picture(scheduler=diffusers.EDMDPMSolverMultistepScheduler(), vae=vae)
    generate(saved(tmp_path, xl.tensors | markers), "--config", xl.configs, like=like)


@pytest.mark.parametrize(
    ("markers", "header", "message"),
    [
        ({"ztsnr": MARKER}, None, "lone marker ztsnr"),
        ({"edm_mean": torch.ones(4)}, None, "lone marker edm_mean"),
        ({"edm_vpred.sigma_max": MARKER}, None, "no usable EDM schedule"),
        ({"edm_vpred.sigma_max": torch.tensor(0.0)}, None, "no usable EDM schedule"),
        ({}, {"modelspec.prediction_type": "flow"}, "'flow', according to modelspec.prediction_type"),
    ],
)
def test_markers_that_cannot_be_followed_are_refused(markers, header, message, xl, generate, tmp_path):
    assert message in generate(saved(tmp_path, xl.tensors | markers, header), "--config", xl.configs)


def test_a_yaml_beside_the_file_is_followed_unless_the_user_knows_better(sd, generate, tmp_path):
    path = saved(tmp_path, sd.tensors)
    yaml = 'model:\n  params:\n    # parameterization: "x0"\n    parameterization: "v"\n'
    (tmp_path / "m.yaml").write_text(yaml, encoding="utf-8-sig", newline="\r\n")
    generate(path, "--config", sd.configs, like=sd.picture(scheduler=sd.euler(V)))
    generate(path, "--config", sd.configs, "--prediction", "epsilon", like=sd.picture())


@pytest.mark.parametrize(("gain", "settings"), [(1, {}), (4, V)])
def test_an_unmarked_sd2_file_is_told_by_its_weights(gain, settings, sd, generate, tmp_path, monkeypatch):
    monkeypatch.setitem(recognise._FAMILIES, (32, 32), recognise._Family("sd2", lambda channels: 2))
    configs = shutil.copytree(sd.configs, tmp_path / "configs")
    monkeypatch.setattr(pipeline, "_usual_config", lambda checkpoint: str(configs))
    sd.euler(V).save_pretrained(configs / "scheduler")  # diffusers takes every SD 2.x file for this kind.
    pipe = copy.copy(sd.pipe)
    vars(pipe)["unet"] = copy.deepcopy(pipe.unet)
    pipe.unet.up_blocks[0].attentions[-1].transformer_blocks[0].norm1.bias.mul_(gain)
    like = sd.picture(unet=pipe.unet, scheduler=sd.euler(settings))
    generate(saved(tmp_path, single_files.tensors(pipe)), like=like)


@pytest.mark.parametrize("name", ["UPPER.SAFETENSORS", "safetensors.ckpt"])
def test_a_file_is_read_by_its_content(name, sd, generate, tmp_path):
    generate(saved(tmp_path, sd.tensors).rename(tmp_path / name), "--config", sd.configs, like=sd.picture())


@pytest.mark.skipif(torch.__version__ < "2.6", reason="an older torch cannot be told to pass over other objects")
def test_a_ckpt_with_the_state_of_its_training(sd, generate, tmp_path, monkeypatch):
    name = "pytorch_lightning.callbacks.model_checkpoint"
    callback = type("ModelCheckpoint", (), {"__module__": name})
    with monkeypatch.context() as patch:
        for module in (name, "pytorch_lightning.callbacks", "pytorch_lightning"):
            patch.setitem(sys.modules, module, types.SimpleNamespace(ModelCheckpoint=callback))
        torch.save({"state_dict": sd.tensors, "callbacks": {callback: {}}}, tmp_path / "m.ckpt")
    generate(tmp_path / "m.ckpt", "--config", sd.configs, like=sd.picture())


@pytest.mark.parametrize(
    ("lacking", "words"),
    [
        ("first_stage", "no VAE."),
        ("cond_stage", "no text encoder."),
        (("first", "cond"), "no VAE and no text encoder."),
    ],
)
def test_what_a_file_lacks_comes_from_a_folder_or_is_named(lacking, words, sd, generate, tmp_path):
    path = saved(tmp_path, {key: value for key, value in sd.tensors.items() if not key.startswith(lacking)})
    assert words in generate(path, "--config", sd.configs)
    generate(path, "--config", sd.folder, like=sd.picture())


def test_the_parts_of_another_family_are_refused(sd, xl, generate, tmp_path):
    path = saved(tmp_path, {key: value for key, value in sd.tensors.items() if key.startswith("model.")})
    assert "of the same family" in generate(path, "--config", xl.folder)


@pytest.mark.parametrize("form", ["converted", "a UNet alone", "folder"])
def test_an_lcm_gets_its_guidance_and_its_sampler(form, sd, generate, tmp_path):
    unet = tiny.unet(single_files.SD | {"time_cond_proj_dim": 16})
    parts = {"unet": unet, "scheduler": diffusers.LCMScheduler.from_config(sd.pipe.scheduler.config)}
    if form == "folder":
        diffusers.LatentConsistencyModelPipeline(**sd.pipe.components | parts).save_pretrained(path := tmp_path / "lcm")
    elif form == "converted":
        guidance = {"model.diffusion_model.time_embedding.cond_proj.weight": unet.time_embedding.cond_proj.weight}
        path = saved(tmp_path, sd.tensors | guidance)
    else:
        path = saved(tmp_path, unet.state_dict())
    assert "reads no negative prompt" in generate(path, "--config", sd.folder, "--negative-prompt", "a dog")
    generate(path, "--config", sd.folder, like=sd.picture(**parts))


def test_a_distilled_file_needs_only_the_usual_configs(sd, generate, tmp_path):
    stages = {"down_block_types": (tiny.CROSS_DOWN,) * 3, "up_block_types": (tiny.CROSS_UP,) * 3}
    unet = tiny.unet(single_files.SD | stages | {"block_out_channels": (32, 64, 64), "mid_block_type": None})
    rest = {key: value for key, value in sd.tensors.items() if not key.startswith("model.")}
    path = saved(tmp_path, rest | single_files.as_converted(unet))
    generate(path, "--config", sd.configs, like=sd.picture(unet=unet))


@pytest.mark.parametrize(
    ("others", "unet"),
    [("fp16", {"variant": "fp16", "max_shard_size": "1MB"}), ("bf16", {"variant": "bf16"}), ("fp16", {})],
    ids=["sharded fp16", "bf16", "a plain UNet among fp16"],
)
def test_a_folder_in_any_variant(others, unet, sd, generate, tmp_path):
    sd.pipe.save_pretrained(folder := tmp_path / "模型", variant=others)
    shutil.rmtree(folder / "unet")
    sd.pipe.unet.save_pretrained(folder / "unet", **unet)
    generate(folder, like=sd.picture())


def test_the_unet_of_a_folder_brings_its_pipeline(sd, generate):
    for path in (sd.folder / "unet", sd.folder / "unet" / "diffusion_pytorch_model.safetensors"):
        generate(path, like=sd.picture())


def test_a_folder_without_a_part_names_it(sd, generate, tmp_path):
    shutil.copytree(sd.folder, tmp_path / "model", ignore=shutil.ignore_patterns("model.safetensors"))
    assert "no weights in its folder text_encoder" in generate(tmp_path / "model")
