import shutil
from functools import partial

import pytest
import tiny
from harm import USUAL, WebUi
from webui import stand_in

from trt_ext.engines.cache import EngineCache
from trt_ext.runtime.diagnosis import diagnose
from trt_ext.webui import preparer


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return stand_in.write_checkpoints(tmp_path_factory.mktemp("faults") / "models")


@pytest.fixture(scope="session")
def diagnosis():
    return diagnose()


@pytest.fixture(scope="session")
def originals(models, tmp_path_factory):
    """The engine for the stand-in's job, and another model's. Tests harm copies of them."""
    folder = tmp_path_factory.mktemp("originals")
    return tiny.engine_for(stand_in._load(models / stand_in.FIRST), folder, USUAL), tiny.engine_for(tiny.unet(), folder)


@pytest.fixture
def cache(originals, tmp_path):
    """With the other model's engine, which must come to no harm."""
    cache, other = EngineCache(tmp_path / "引擎 [1]" / "TensorRT"), originals[1].path
    cache.folder.mkdir(parents=True)
    files = {cache.folder / path.name: path.read_bytes() for path in (other, other.with_suffix(".json"))}
    for path, content in files.items():
        path.write_bytes(content)
    yield cache
    assert all(path.read_bytes() == content for path, content in files.items())


@pytest.fixture
def entry(originals, cache):
    """The engine for the stand-in's job, in that cache."""
    for suffix in (".engine", ".json"):
        shutil.copy(originals[0].path.with_suffix(suffix), cache.folder)
    return next(entry for entry in cache.entries() if entry.id == originals[0].id)


@pytest.fixture
def start(models, cache, diagnosis, reference, monkeypatch):
    """Starts a WebUI on that cache."""
    monkeypatch.setattr(preparer, "_RAM_NEEDED", 0)
    return partial(WebUi, models, cache.folder, diagnosis)
