"""A server can have its engines before the first request."""

import pytest
import tiny
import torch

import trt_ext
from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.cache import EngineCache
from trt_ext.errors import SettingError

SIZE = {"height": 64, "width": 64}


def test_a_prepared_pipeline_builds_and_checks_nothing_more_and_keeps_the_random_state(reference, tmp_path):
    pipe = tiny.pipeline(tmp_path / "pipe")
    with trt_ext.accelerate(pipe, cache=tmp_path / "engines", build=False) as swap:
        state = torch.get_rng_state()
        swap.prepare(**SIZE)
        assert torch.equal(torch.get_rng_state(), state)
        entries, checks = EngineCache(tmp_path / "engines").entries(), swap._pass.record.checks
        assert [entry.purpose for entry in entries] == [[], ["VAE decoder"]]
        pipe("a cat", num_inference_steps=2, **SIZE)
        assert (swap.pytorch_calls, swap.vae_decoder.pytorch_calls, swap._pass.record.checks) == (0, 0, checks)
        pipe.enable_freeu(0.6, 0.2, 1.3, 1.5)
        pipe("a cat", num_inference_steps=1, **SIZE)
        assert "no engine for these features" in swap.reason and EngineCache(tmp_path / "engines").entries() == entries


def test_a_bare_unet_is_prepared_with_its_inputs(reference, tmp_path):
    unet = tiny.unet()
    inputs = Inputs.random(unet, tiny.SHAPE)
    with trt_ext.accelerate(unet, cache=tmp_path, build=False) as swap:
        with pytest.raises(SettingError, match="Give its sample, timestep and prompt"):
            swap.prepare()
        swap.prepare(*inputs[:3], added_cond_kwargs=inputs.added)
        assert swap.runner == "onnxruntime"
