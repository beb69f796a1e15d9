"""What each release stored still opens whole, and runs.

A release wrote its folder itself, on the reference runner. `unet` is the model that it baked, and `settings.json` has
the values that each setting could take.
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import features
import pytest
import tiny
import torch
from diffusers import UNet2DConditionModel
from onnx_models import DENSE_RANGES, assert_near, expected, noise

from trt_ext.cli.pytorch import Inputs, weights_of
from trt_ext.engines.cache import EngineCache, Weights
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.swap import verdicts
from trt_ext.swap.call import relative_error
from trt_ext.swap.step_caching import StepCaching
from trt_ext.utilities import Engine
from trt_ext.webui import settings

SHARED, BAKED, WITH_FEATURES, VAE, ONNX = "b98f6b50680a", "d641c0cf6739", "d01934aa53ab", "b8515ed5d8dd", "5dade7f7d6f4"


@pytest.fixture(params=sorted(Path(__file__).with_name("released").iterdir()), ids=lambda folder: folder.name)
def stored(request, reference, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def baked_unet(stored):
    return UNet2DConditionModel.from_pretrained(stored / "unet").requires_grad_(False)


def test_all_of_it_is_listed_with_its_verdicts(stored, cli, caplog):
    listed = {row["id"]: row["kind"] for row in cli("list", "--cache", stored / "cache")[1]}
    assert listed == {SHARED: "shared", BAKED: "baked", WITH_FEATURES: "shared", VAE: "shared", ONNX: "onnx"}
    entries = EngineCache(stored / "cache").entries()
    assert [entry.purpose for entry in entries] == [[], [], ["FreeU", "Tiling"], ["VAE decoder"]]
    for entry in entries:
        assert [verdict.passed for by_shape in verdicts.load(entry).values() for verdict in by_shape.values()] == [True]
        assert (entry.revision, entry.is_current) == (1, False)
    assert caplog.text == ""


def test_a_shared_engine_is_found_and_runs(stored):
    unet = tiny.unet()
    with tiny.swapped(unet, stored / "cache", "onnxruntime") as swap:
        tiny.assert_on_engine(swap, unet, "onnxruntime")
        assert swap.engine == SHARED
        features.tile(unet)
        unet.enable_freeu(0.6, 0.2, 1.3, 1.5)
        tiny.assert_on_engine(swap, unet, "onnxruntime")
        assert swap.engine == WITH_FEATURES


def test_a_shared_engine_opens_in_engine_with_its_ranges_and_caches_steps(stored):
    unet, entry = tiny.unet(), EngineCache(stored / "cache").entries()[0]
    inputs = Inputs.random(unet, tiny.SHAPE)
    result = Engine(entry.path).infer(inputs.feed(unet), weights=weights_of(unet))["latent"]
    assert (entry.profile, relative_error(result, inputs.through(unet)) < 1e-4) == (tiny.DYNAMIC, True)
    cache = EngineCache(stored / "cache")
    with Acceleration(unet, cache, "onnxruntime", False, False, True, caching=StepCaching(2)) as swap:
        for timestep in (900, 800):
            inputs._replace(timesteps=torch.full((2,), timestep)).through(unet)
    assert (swap.engine, swap.cached_calls) == (SHARED, 1)


def test_todays_graph_is_built_beside_it_and_comes_first(stored):
    unet, cache = baked_unet(stored), EngineCache(stored / "cache")
    before = cache.entries()
    with tiny.swapped(unet, stored / "cache", "onnxruntime", build=True) as swap:
        tiny.assert_on_engine(swap, unet, "onnxruntime")
    *old, new = cache.entries()
    assert (old, new.is_current, new.kind, swap.engine) == (before, True, "shared", new.id)


def test_a_baked_engine_is_found_for_its_checkpoint_alone_and_runs(stored, cli):
    unet, cache = baked_unet(stored), ("--cache", stored / "cache")
    assert [row["id"] for row in cli("list", stored / "unet", *cache)[1]] == [BAKED]
    with tiny.swapped(unet, stored / "cache", "onnxruntime", build=True, baked=True) as swap:
        tiny.assert_on_engine(swap, unet, "onnxruntime")
        assert swap.engine == BAKED
    unet.conv_in.weight.mul_(2)
    unet.save_pretrained(stored / "other")
    assert cli("list", stored / "other", *cache)[1] == []


def test_the_checksum_that_it_stored_for_tensorrt_is_still_computed(stored):
    assert Weights.of(open_checkpoint(stored / "unet")).fingerprint("float16").startswith("a35994e1aa3390c2")


def test_rebuilding_a_baked_engine_gives_it_the_whole_fingerprint(stored):
    cache, checkpoint = EngineCache(stored / "cache"), open_checkpoint(stored / "unet")
    weights = Weights.of(checkpoint)
    (old,) = cache.serving(checkpoint.architecture, weights)
    new = cache.build(checkpoint.architecture, old.profile, old.toolchain, weights, replaces=old)
    assert cache.serving(checkpoint.architecture, weights) == [new]
    assert new.fingerprint == weights.fingerprint("float32") != old.fingerprint


def test_a_vaes_engine_runs(stored):
    vae, latent = tiny.vae((8,) * 4, norm_num_groups=2).requires_grad_(False), torch.from_numpy(noise(1, 4, 5, 3))
    wanted = vae.decoder(latent).numpy()
    with tiny.swapped(SimpleNamespace(unet=tiny.unet(), vae=vae), stored / "cache", "onnxruntime", vae=True) as swap:
        assert_near(vae.decoder(latent).numpy(), wanted, 1e-4)
        assert (swap.vae_decoder.runner, swap.vae_decoder.engine) == ("onnxruntime", VAE)


def test_an_onnx_models_engine_is_found_and_runs(stored):
    (plan,), feed = (stored / "cache").glob("*.plan"), {"x": noise(2, 8)}
    before = plan.with_suffix(".source").read_bytes()
    engine = Engine.from_onnx(stored / "dense.onnx", DENSE_RANGES, cache=stored / "cache")
    assert (engine.engine_path, plan.with_suffix(".source").read_bytes()) == (plan, before)
    assert_near(engine(feed)["y"], expected(stored / "dense.onnx", feed)["y"])


def test_each_setting_keeps_its_key_and_its_values(stored):
    known = {setting.key: setting for setting in settings.SETTINGS}
    for key, values in json.loads((stored / "settings.json").read_bytes()).items():
        assert all(type(value) is type(known[key].default) for value in values)
        assert not known[key].choices or set(values) <= set(known[key].choices)
