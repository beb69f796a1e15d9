"""`inspect` tells a transformer by its tensors, and finds the design that the loaded network has."""

import diffusers
import pytest
import tiny
import tiny_dit
import torch
from test_recognise import listing, needs_layouts
from tiny_dit import FAMILIES

from trt_ext.models.table import transformer_for


def shapes_of(network, prefix=""):
    return {prefix + key: list(value.shape) for key, value in network.state_dict().items()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_its_shards_and_a_single_file_give_the_networks_own_design(family, tmp_path, cli):
    network = tiny_dit.transformer(family)
    design = transformer_for(network).recognise(network).architecture
    network.save_pretrained(tmp_path / "pipeline" / "transformer", max_shard_size="2MB")
    single = tiny.save_listing(tmp_path / "sd15 模型.safetensors", shapes_of(network, "transformer."))
    for path in (tmp_path / "pipeline", tmp_path / "pipeline" / "transformer", single):
        status, data = cli("inspect", path)
        assert (status, data["family"], data["architecture"]) == (0, family, design.id)


@needs_layouts
@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
def test_a_real_flux_is_recognised_alone_and_beside_its_vae(prefix, tmp_path, cli):
    shapes = {prefix + key.removeprefix("model.diffusion_model."): s for key, s in listing("flux_dev_dit").items()}
    _, data = cli("inspect", tiny.save_listing(tmp_path / "a.safetensors", shapes | listing("sd_vae")))
    assert (data["family"], data["width"], data["mlp_width"]) == ("flux", 3072, 12288)


OTHERS = {
    "ChromaTransformer2DModel": {"num_layers": 1, "num_single_layers": 1},
    "FluxControlNetModel": {"num_layers": 1, "num_single_layers": 1},
    "Lumina2Transformer2DModel": {"num_layers": 1},
    "QwenImageTransformer2DModel": {"num_layers": 1},
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_relative_is_not_taken_for_one_of_ours(name, tmp_path, cli):
    with torch.device("meta"):
        network = getattr(diffusers, name)(**OTHERS[name])
    status, data = cli("inspect", tiny.save_listing(tmp_path / "flux.safetensors", shapes_of(network)))
    assert status == 1
    assert "Give a Stable Diffusion" in data["error"]


@pytest.mark.parametrize("words", [["build"], ["list"], ["bench"], ["verify"], ["generate", "--prompt", "a cat"]])
def test_the_other_commands_say_what_runs_it(words, tmp_path, cli, reference):
    path = tiny.save_listing(tmp_path / "a.safetensors", shapes_of(tiny_dit.transformer("z-image")))
    status, data = cli(*words, path)
    assert status == 1
    assert "is a model of Z-Image, and this command takes only UNets. Use it in a WebUI" in data["error"]
