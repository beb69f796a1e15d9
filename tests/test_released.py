"""What each release stored still opens. `settings.json` has the values that each setting could take."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from onnx_models import DENSE_RANGES, assert_near, expected, noise

from trt_ext.engines.cache import EngineCache
from trt_ext.swap import verdicts
from trt_ext.utilities import Engine
from trt_ext.webui import settings


@pytest.fixture(params=sorted(Path(__file__).with_name("released").iterdir()), ids=lambda folder: folder.name)
def stored(request, reference, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_unets_engine_is_found_and_runs(stored):
    unet, (entry,) = tiny.unet(), EngineCache(stored / "cache").entries()
    assert [by_shape[tiny.SHAPE].passed for by_shape in verdicts.load(entry).values()] == [True]
    assert tiny.engine_for(unet, stored / "cache") == entry
    with tiny.swapped(unet, stored / "cache", "onnxruntime") as swap:
        tiny.assert_on_engine(swap, unet, "onnxruntime")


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
