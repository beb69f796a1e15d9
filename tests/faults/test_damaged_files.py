"""Engines, metadata, verdicts and kernels that are damaged, foreign, or from a newer release."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import tiny
from harm import USUAL, contents, flipped
from onnx_models import DENSE_RANGES, dense

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import archive
from trt_ext.engines.profile import Profile
from trt_ext.engines.program import Program, Step
from trt_ext.errors import CacheError, LoadError
from trt_ext.files import sealed
from trt_ext.onnx_import.cache import OnnxCache
from trt_ext.swap import verdicts
from trt_ext.swap.verdicts import Verdict
from trt_ext.utilities import Engine
from trt_ext.webui import settings

DAMAGE = {
    "zeros": lambda data: bytes(len(data)),  # as after a power cut
    "middle byte": lambda data: flipped(data, 200),
}


def harm(path, damage):
    path.write_bytes(DAMAGE[damage](path.read_bytes()))


def each_damage(path, bits=(0,)):
    """Puts every truncation of the file in its place in turn, and each byte inverted or with one of `bits` flipped."""
    data = path.read_bytes()
    for position in range(len(data)):
        inverted = data[:position] + bytes([data[position] ^ 255]) + data[position + 1 :]
        for damaged in (data[:position], inverted, *(flipped(data, position, bit) for bit in bits)):
            path.write_bytes(damaged)
            yield


def test_no_damage_gets_other_bytes_past_the_checksums(entry):
    program = Program("tensorrt", (), (Step(0, {}), Step(1, {})))
    with archive.writing(entry.path) as writer:
        writer.add_piece(b"first plan")
        writer.add_piece(b"second plan")
        writer.finish(program, {"bias": np.ones(1)})
    for _ in each_damage(entry.path):
        try:
            file = archive.EngineFile(entry.path)
            read = file.program, list(file.pieces()), list(file.held()["bias"])
        except LoadError as error:
            assert "is damaged" in str(error)
        else:  # a date, say
            assert read == (program, [b"first plan", b"second plan"], [1])


def test_a_copy_without_its_first_byte_is_not_taken_for_a_bare_plan(entry, tmp_path):
    (tmp_path / "mine.trt").write_bytes(flipped(entry.path.read_bytes(), 0))
    with pytest.raises(LoadError, match="is damaged"):
        Engine(tmp_path / "mine.trt").load()


def test_no_damage_gets_other_kernels_to_tensorrt(tmp_path):
    archive.write_kernels(path := tmp_path / "m.kernels", b"compiled code")
    assert {archive.read_kernels(path) for _ in each_damage(path, bits=range(8))} == {b"", b"compiled code"}


def test_kernels_are_kept_apart_by_gpu_and_go_with_their_engine(cache, entry):
    ours, theirs = (archive.kernels_path(entry.path, name) for name in ("GeForce RTX 4090", "GeForce RTX 3060"))
    archive.write_kernels(theirs, b"compiled code")
    assert archive.read_kernels(ours) == b""
    cache.remove(entry.id)
    assert not theirs.exists()


def test_no_damage_to_metadata_lists_another_engine(cache, entry, caplog):
    whole, others = cache.entries(), [other for other in cache.entries() if other != entry]
    for _ in each_damage(entry.path.with_suffix(".json")):
        caplog.clear()
        if (listed := cache.entries()) != whole:
            assert listed == others
            assert f"{entry.id} is damaged" in caplog.text


def test_no_damage_to_an_onnx_models_plan_or_metadata_is_served(tmp_path):
    plan = Engine.from_onnx(dense(tmp_path / "m.onnx"), DENSE_RANGES).engine_path
    (entry,) = OnnxCache().entries()
    assert entry.is_intact()
    harm(plan, "middle byte")
    assert not entry.is_intact()
    for _ in each_damage(plan.with_suffix(".source")):
        assert OnnxCache().entries() in ([], [entry])


def test_no_damage_turns_a_failed_check_into_a_passed_one(entry):
    verdicts.store(entry, "card", tiny.SHAPE, Verdict(error=0.1, engine_ms=5, pytorch_ms=10, tolerance=0.02))
    stored = verdicts.load(entry)
    assert not stored["card"][tiny.SHAPE].passed
    for _ in each_damage(entry.path.with_suffix(".verdicts"), bits=range(8)):
        assert verdicts.load(entry) in ({}, stored)


def test_records_without_a_checksum_count_as_damaged(cache, entry):
    entry.path.with_suffix(".json").write_text(json.dumps(entry.metadata()))
    row = {"conditions": "card", "shape": tiny.SHAPE, "error": 0.01, "engine_ms": 5, "pytorch_ms": 10, "tolerance": 1}
    entry.path.with_suffix(".verdicts").write_text(json.dumps([row]))
    assert entry not in cache.entries()
    assert verdicts.load(entry) == {}


@pytest.mark.parametrize("text", ['[{"conditions": "CPU', '{"format": 2, "rows": []}'])
def test_verdicts_that_cannot_be_read_are_made_again(text, start, entry):
    entry.path.with_suffix(".verdicts").write_text(text)
    assert entry.id in start().runner()
    assert [verdict.passed for by_shape in verdicts.load(entry).values() for verdict in by_shape.values()] == [True]


@pytest.mark.parametrize(
    ("damage", "preparation"),
    [("middle byte", settings.BACKGROUND), ("zeros", settings.WAIT)],
)
def test_a_webui_builds_a_damaged_engine_again(damage, preparation, start, entry, caplog):
    harm(entry.path, damage)
    webui = start(preparation)
    assert webui.runner() == "PyTorch (failed)"
    assert f"{entry.path} is damaged" in caplog.text
    assert [build.state for build in webui.finished_builds() if build.profile == USUAL] == ["done"]
    assert entry.id in webui.runner()


@pytest.mark.parametrize("baked", [False, True], ids=["shared", "baked"])
def test_a_pipeline_builds_a_damaged_engine_again(baked, reference, tmp_path):
    unet = tiny.unet()
    entry = tiny.engine_for(unet, tmp_path, Profile.fixed(tiny.SHAPE) if baked else USUAL, baked=baked)
    harm(entry.path, "middle byte")
    with tiny.swapped(unet, tmp_path, "onnxruntime", build=True, baked=baked) as swap:
        Inputs.random(unet, tiny.SHAPE).through(unet)
        assert "is damaged" in swap.reason
        tiny.assert_on_engine(swap, unet, "onnxruntime")
    assert swap.engine == entry.id


def test_a_webui_that_builds_only_when_asked_mends_an_engine_when_asked(start, entry):
    harm(entry.path, "middle byte")
    webui = start(settings.MANUAL)
    assert webui.runner() == "PyTorch (failed)"
    assert webui.queue.builds() == []
    tiny.engine_for(webui.unet, webui.cache, USUAL)
    assert entry.id in webui.runner()


def test_a_webui_replaces_an_engine_whose_metadata_is_damaged(start, entry):
    metadata = entry.path.with_suffix(".json")
    metadata.write_text(metadata.read_text().replace(entry.architecture, entry.architecture[::-1]))
    assert entry.id in start(settings.WAIT).runner()


@pytest.mark.parametrize("change", [{"library": "tensorrt-rtx 1.0.0"}, {"target": "Turing"}, {"platform": "win32"}])
def test_an_engine_for_another_machine_is_kept_and_never_opened(change, start, cache, entry):
    foreign = replace(entry, toolchain=replace(entry.toolchain, **change))
    entry.path.with_suffix(".json").write_text(json.dumps(sealed(foreign.metadata())))
    entry.path.write_bytes(b"opening this would fail")
    assert start().runner() == "PyTorch (no engine)"
    assert foreign in cache.entries()
    assert f"built for {next(iter(change.values()))}" in foreign.toolchain.staleness()


@pytest.mark.parametrize("newer", ["metadata", "engine"])
def test_a_newer_releases_engine_is_neither_run_nor_overwritten(newer, start, cache, entry, caplog):
    if newer == "metadata":
        entry.path.with_suffix(".json").write_text(json.dumps({"format": 2}))
    else:
        with zipfile.ZipFile(entry.path, "w") as file:
            file.writestr("program.json", json.dumps({"format": 2}))
    webui, before = start(settings.WAIT), contents(cache.folder)
    assert webui.runner() == "PyTorch (failed)"
    assert "newer release. Update this extension" in caplog.text
    with pytest.raises(CacheError, match=f"trt-ext remove {entry.id}"):
        tiny.engine_for(webui.unet, cache.folder, USUAL)
    assert contents(cache.folder) == before
