"""Checkpoints as users store and name them."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from harm import USUAL
from safetensors.torch import load_file, save_file
from webui.stand_in import FIRST

from trt_ext.engines.cache import Weights
from trt_ext.engines.fingerprint import fingerprint
from trt_ext.engines.toolchain import Toolchain
from trt_ext.errors import ModelError
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.webui import catalogue
from trt_ext.webui.service import Service

PREFIX = "model.diffusion_model."
NAMES = {
    "upper case": "MODEL.SAFETENSORS",
    "dots": "v1.5.pruned..ema.fp16.safetensors",
    "brackets": "[2.5D] mix (v3) {final} 100% #1 & 'more'.safetensors",
    "emoji and Chinese": "写实 🎨/麦橘 模型✨.safetensors",
    "a long path": "/".join(["a folder with a rather long name, as collections have"] * 5) + "/m.safetensors",
    "the longest name": "模" * 81 + ".safetensors",
}


@pytest.fixture(scope="module")
def plain(models):
    return open_checkpoint(models / FIRST)


@pytest.fixture(scope="module")
def tensors(models):
    return load_file(models / FIRST)


def assert_same(path, plain, dtype=torch.float32):
    """It gives a baked engine the bits that a host has, after loading the same file as fp16."""
    checkpoint = open_checkpoint(path)
    assert (checkpoint.architecture, checkpoint.shapes) == (plain.architecture, plain.shapes)
    loaded = {key: plain.read(key).to(dtype).half() for key in plain.shapes}
    weights = Weights.of(checkpoint)
    assert weights.fingerprint("float16") == fingerprint(loaded, loaded.get, "float16")
    for key, array in weights.arrays("float16", lambda phase, done: None):
        assert array.tobytes() == loaded[key].numpy().tobytes()
    return checkpoint


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_any_storage_type(dtype, tensors, plain, tmp_path):
    dtype = getattr(torch, dtype)
    save_file({key: value.to(dtype) for key, value in tensors.items()}, tmp_path / "m.safetensors")
    assert_same(tmp_path / "m.safetensors", plain, dtype)


@pytest.mark.parametrize("name", ["m.safetensors", "m.CKPT"])
def test_ema_copies_and_other_extras_are_passed_over(name, tensors, plain, tmp_path):
    ema = {f"model_ema.{key.removeprefix('model.').replace('.', '')}": value + 1 for key, value in tensors.items()}
    extras = {
        "model_ema.num_updates": torch.tensor(7),
        "cond_stage_model.transformer.text_model.embeddings.position_ids": torch.arange(77),
        "first_stage_model.decoder.conv_in.weight": torch.ones(1),
        "edm_vpred.sigma_max": torch.tensor(120.0),
        **{marker: torch.empty(0) for marker in ("v_pred", "ztsnr")},
    }
    if name.endswith("CKPT"):
        torch.save({"state_dict": ema | extras | tensors, "global_step": 7}, tmp_path / name)
    else:
        save_file(ema | extras | tensors, tmp_path / name, {"modelspec.thumbnail": "A" * 5_000_000})
    assert assert_same(tmp_path / name, plain).markers.keys() == {"v_pred", "ztsnr", "edm_vpred.sigma_max"}


@pytest.mark.parametrize("prefix", ["", "diffusion_model.", "unet."])
def test_a_unet_alone(prefix, tensors, plain, tmp_path):
    renamed = {prefix + key.removeprefix(PREFIX): value for key, value in tensors.items()}
    save_file(renamed | {"v_pred": torch.empty(0), "edm_vpred.sigma_max": torch.ones(())}, tmp_path / "m.safetensors")
    assert_same(tmp_path / "m.safetensors", plain)


def test_scaled_fp8_is_refused_and_not_misread(tensors, tmp_path):
    scales = {f"{PREFIX}time_embed.0.scale_weight": torch.ones(1), f"{PREFIX}scaled_fp8": torch.empty(0)}
    save_file(tensors | scales, tmp_path / "m.safetensors")
    with pytest.raises(ModelError, match="is quantised"):
        open_checkpoint(tmp_path / "m.safetensors")


@pytest.mark.parametrize("name", NAMES.values(), ids=NAMES)
def test_any_name_is_served_and_exported(name, start, entry, models, tmp_path):
    webui, path = start(), tmp_path / name
    path.parent.mkdir(parents=True, exist_ok=True)
    os.link(models / FIRST, path)
    webui.files[name], webui.selected = path, name
    library, listed = Service(webui.extension).library(), catalogue.find(webui, None)
    assert library.describe(listed).engines == [entry.id]
    (exported,) = library.export(listed, lambda done: None)
    assert exported.stat().st_size > 0.49 * path.stat().st_size


def test_a_link_is_baked_under_its_own_name(start, cache, models, tmp_path):
    webui, name = start(), "写实 🎨 [v1.5].safetensors"
    (tmp_path / "blob").symlink_to(models / FIRST)  # as in Hugging Face's cache
    (tmp_path / name).symlink_to("blob")
    (tmp_path / "linked folder").symlink_to(tmp_path, target_is_directory=True)
    webui.files[name], webui.selected = tmp_path / "linked folder" / name, name
    checkpoint = open_checkpoint(webui.files[name])
    entry = cache.build(checkpoint.architecture, USUAL, Toolchain.current(), Weights.of(checkpoint))
    assert [found.checkpoint for found in cache.entries() if found.fingerprint] == [name]
    assert entry.id in webui.runner()


@pytest.mark.parametrize(
    ("target", "words"), [("gone", "does not exist"), ("link", "cannot be read"), ("x" * 300, "cannot be read")]
)
def test_a_link_that_leads_nowhere_is_explained_in_the_tab(target, words, start, tmp_path):
    webui = start()
    (tmp_path / "link").symlink_to(target)
    webui.files[FIRST] = tmp_path / "link"
    service = Service(webui.extension)
    assert service.status().state == "unsupported"
    assert words in service.library().describe(catalogue.find(webui, None)).unsupported


@pytest.mark.parametrize("change", [Path.unlink, lambda path: os.truncate(path, 1000)], ids=["deleted", "truncated"])
def test_a_checkpoint_that_goes_while_its_bake_is_queued_is_named(change, cache, models, reference, tmp_path):
    checkpoint = open_checkpoint(shutil.copy(models / FIRST, tmp_path / "m.safetensors"))
    change(checkpoint.path)
    with pytest.raises(ModelError, match=r"m\.safetensors has changed or gone .* try again"):
        cache.build(checkpoint.architecture, USUAL, Toolchain.current(), Weights.of(checkpoint))
