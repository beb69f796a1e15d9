"""A diffusers folder resolves to the files that diffusers loads, whatever else lies there."""

import json
import shutil

import pytest
import tiny
import torch
from diffusers import UNet2DConditionModel

from trt_ext.cli.pytorch import load_unet
from trt_ext.errors import ModelError
from trt_ext.models.unet.checkpoint import open_checkpoint

STEM = "diffusion_pytorch_model"
FP16, BIN, TWO, MANY = {"variant": "fp16"}, {"safe_serialization": False}, "3MB", "1MB"


def assert_as_diffusers_loads(folder, **options):
    ours = load_unet(open_checkpoint(folder), torch.device("cpu"), torch.float32)
    theirs = UNet2DConditionModel.from_pretrained(folder, **options)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("saves", "variant"),
    [
        pytest.param([{"max_shard_size": MANY}, {"max_shard_size": TWO}], None, id="stale shards"),
        pytest.param([{"max_shard_size": TWO}, {"max_shard_size": MANY}], None, id="stale larger shards"),
        pytest.param([{"max_shard_size": MANY}, {}], None, id="an index beside one file"),
        pytest.param([BIN, {}, FP16, {"variant": "non_ema"}], None, id="all that SD 1.5 has"),
        pytest.param([BIN, FP16], None, id="a plain .bin"),
        pytest.param([{"variant": "bf16"}, FP16, {"variant": "ema"}], "fp16", id="variants only"),
        pytest.param([{"variant": "non-ema"}], "non-ema", id="a variant with a hyphen"),
        pytest.param([FP16, FP16 | {"max_shard_size": MANY}], "fp16", id="a sharded variant"),
    ],
)
def test_each_save_has_other_weights_and_the_right_one_is_read(saves, variant, tmp_path):
    for seed, options in enumerate(saves):
        tiny.unet(seed=seed).save_pretrained(tmp_path / str(seed), **options)
        shutil.copytree(tmp_path / str(seed), tmp_path / "unet", dirs_exist_ok=True)
    for litter in (f"{STEM} (1).safetensors", f"._{STEM}.safetensors", f"{STEM}.safetensors.part", "model.safetensors"):
        (tmp_path / "unet" / litter).touch()
    assert_as_diffusers_loads(tmp_path / "unet", variant=variant)


def test_weights_that_a_browser_has_renamed_are_not_called_missing(tmp_path):
    tiny.unet().save_pretrained(tmp_path)
    (tmp_path / f"{STEM}.safetensors").rename(tmp_path / f"{STEM} (1).safetensors")
    with pytest.raises(ModelError, match=rf"\(1\).safetensors. Rename it to {STEM}.safetensors"):
        open_checkpoint(tmp_path)


@pytest.fixture
def sharded(tmp_path):
    tiny.unet().save_pretrained(tmp_path / "unet", max_shard_size=MANY)
    return tmp_path / "unet"


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_shards_under_their_older_names(sharded):
    for file in list(sharded.glob("*.safetensors")):
        file.rename(file.with_suffix(".fp16.safetensors"))
    index = (sharded / f"{STEM}.safetensors.index.json").rename(sharded / f"{STEM}.safetensors.fp16.index.json")
    index.write_text(index.read_text().replace(".safetensors", ".fp16.safetensors"))
    assert_as_diffusers_loads(sharded, variant="fp16")


@pytest.mark.parametrize(("lost", "message"), [("*-00002-of-*", "lacks the shard .*-00002-"), ("*.index.*", "index")])
def test_a_missing_file_is_named(lost, message, sharded):
    next(sharded.glob(lost)).unlink()
    with pytest.raises(ModelError, match=message):
        open_checkpoint(sharded)


@pytest.mark.parametrize("places", [None, [], {}, {"a": 1}, {"a": "../other.safetensors"}], ids=str)
def test_an_index_that_lists_no_shards_of_its_folder_is_refused(places, sharded):
    (sharded / f"{STEM}.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    with pytest.raises(ModelError, match="does not list shards"):
        open_checkpoint(sharded)


def test_one_shard_is_not_called_an_incomplete_unet(sharded):
    with pytest.raises(ModelError, match="one shard of a model"):
        open_checkpoint(next(sharded.glob("*-00001-of-*")))


@pytest.mark.parametrize(("part", "message"), [("unet", "lacks its folder unet"), ("transformer", "has no UNet")])
def test_a_pipeline_without_a_unet_says_whether_it_should_have_one(part, message, tmp_path):
    (tmp_path / "model_index.json").write_text(json.dumps({"_class_name": "APipeline", part: ["diffusers", "A"]}))
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tmp_path)
