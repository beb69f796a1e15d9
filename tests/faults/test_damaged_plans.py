"""A bare plan or a timing cache that has changed since its checksum was written does not reach TensorRT."""

import hashlib
import json
import shutil
from types import SimpleNamespace

import pytest
from onnx_models import DENSE_RANGES, dense

from trt_ext.engines.archive import EngineFile
from trt_ext.engines.plans import build_plan
from trt_ext.engines.store import Store
from trt_ext.errors import DamagedError, NewerError, SaveError
from trt_ext.runtime.flavours import flavour
from trt_ext.utilities import Engine


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x40
    path.write_bytes(content)


def given_to_tensorrt(path):
    return b"".join(EngineFile(path).pieces())


def test_a_cached_plan(tmp_path):
    path = Engine.from_onnx(dense(tmp_path / "m.onnx"), DENSE_RANGES).engine_path
    plan, metadata = path.read_bytes(), path.with_suffix(".source")
    assert given_to_tensorrt(path) == given_to_tensorrt(shutil.copyfile(path, tmp_path / "alone.plan")) == plan
    flip_a_bit(path)
    with pytest.raises(DamagedError, match=f"does not match the checksum in {metadata.name}"):
        given_to_tensorrt(path)
    metadata.write_bytes(metadata.read_bytes()[:-9])
    with pytest.raises(DamagedError):
        given_to_tensorrt(path)
    (tmp_path / "alone.source").write_text("somebody's notes")
    assert given_to_tensorrt(tmp_path / "alone.plan") == plan


def test_a_plan_that_build_wrote(tmp_path):
    path, checksum = tmp_path / "模型.trt", tmp_path / "模型.trt.sha256"
    for seed in (0, 1):
        Engine(path).build(dense(tmp_path / "m.onnx", seed), False, DENSE_RANGES)
        plan = given_to_tensorrt(path)
        assert (plan[1:4], plan) == (b"trt", path.read_bytes())
    assert checksum.read_text("utf-8") == f"{hashlib.sha256(plan).hexdigest()}  模型.trt\n# Written by trt-ext.\n"
    flip_a_bit(path)
    with pytest.raises(DamagedError, match=f"another plan in its place, delete {checksum.name}"):
        given_to_tensorrt(path)
    checksum.unlink()
    assert given_to_tensorrt(path) == path.read_bytes()


@pytest.mark.gpu
def test_load_refuses_it(tmp_path):
    engine = Engine.from_onnx(dense(tmp_path / "m.onnx"), DENSE_RANGES)
    flip_a_bit(engine.engine_path)
    with pytest.raises(DamagedError):
        engine.load()


def test_a_timing_cache(tmp_path, monkeypatch):
    """Only classic TensorRT has timing caches, so a stand-in takes and gives this one."""
    model, timings, given = dense(tmp_path / "m.onnx").read_bytes(), tmp_path / "timings", []
    cache = SimpleNamespace(serialize=lambda: b"ours")
    monkeypatch.setattr(flavour(), "use_timing_cache", lambda config, saved: given.append(saved) or cache)
    for is_damaged in (False, False, True, False):
        if is_damaged:
            flip_a_bit(timings)
        build_plan(model, [DENSE_RANGES], None, timings)
    assert given == [b"", b"ours", b"", b"ours"]

    (other := tmp_path / "model.safetensors").write_bytes(content := b"another tool's")
    for _ in ("without a checksum", "with its own checksum"):
        build_plan(model, [DENSE_RANGES], None, other)
        assert given[-1] == other.read_bytes() == content
        (tmp_path / "model.safetensors.sha256").write_text(f"{hashlib.sha256(content).hexdigest()}  {other.name}\n")


def test_build_replaces_only_an_engine(tmp_path):
    model = dense(tmp_path / "m.onnx")
    for name, content in {"other.onnx": model.read_bytes(), "weights.ckpt": b"PK\3\4archive/data.pkl"}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(SaveError, match="is no engine"):
            Engine(tmp_path / name).build(model, False, DENSE_RANGES)
        assert (tmp_path / name).read_bytes() == content
    engine = Engine(path := tmp_path / "engine.bin")
    for refit in (False, True, False):
        engine.build(model, False, DENSE_RANGES, refit)
        assert (EngineFile(path).program is not None) == refit


def test_remove_takes_the_checksum_that_build_wrote(tmp_path):
    engine = Engine.from_onnx(model := dense(tmp_path / "m.onnx"), DENSE_RANGES, cache=tmp_path / "store")
    engine.build(model, False, DENSE_RANGES)
    Store(tmp_path / "store").remove(engine.engine_path.stem)
    assert {file.suffix for file in (tmp_path / "store").iterdir()} <= {".lock"}


def test_a_newer_release_s_plan_is_not_run(tmp_path):
    path = Engine.from_onnx(dense(tmp_path / "m.onnx"), DENSE_RANGES).engine_path
    record = path.with_suffix(".source")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 2}))
    with pytest.raises(NewerError):
        given_to_tensorrt(path)
