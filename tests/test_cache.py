"""Builds in child processes, and the folder that they fill."""

import json
import os
import shutil
import subprocess
import sys
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from trt_ext.cli.pytorch import weights_of
from trt_ext.engines import archive, memory, toolchain
from trt_ext.engines.cache import EngineCache, Weights
from trt_ext.engines.fingerprint import fingerprint
from trt_ext.engines.jobs import Control, run_build
from trt_ext.engines.profile import Profile
from trt_ext.errors import BuildCancelled, BuildError, CacheError
from trt_ext.files import sealed
from trt_ext.models.unet.live import recognise_module
from trt_ext.runtime.gpu import Gpu


class Recorder(Control):
    def __init__(self, cancel_at=None):
        self.reports, self.cancel_at = [], cancel_at

    def progress(self, phase, done):
        self.reports.append((phase, done))

    def cancelled(self):
        return any(phase == self.cancel_at for phase, _ in self.reports)


def leftovers(folder):
    return [path.name for path in folder.iterdir() if path.suffix != ".lock"]


@pytest.mark.parametrize(("profile", "baked"), [(tiny.DYNAMIC, True), (Profile.fixed(tiny.SHAPE), False)])
def test_tensorrt_builds_an_engine_and_reports_progress(profile, baked, tmp_path):
    recorder = Recorder()
    entry = tiny.engine_for(tiny.unet(), tmp_path / "引擎 [1]", profile, "tensorrt", baked, recorder)
    assert EngineCache(tmp_path / "引擎 [1]").entries() == [entry]
    assert {piece[:4] for piece in archive.EngineFile(entry.path).pieces()} == {b"vtrt"}
    building = [done for phase, done in recorder.reports if phase == "build"]
    assert len(building) > 10
    assert building == sorted(building)
    assert (building[0], building[-1]) == (0, 1)


@pytest.mark.parametrize("phase", ["weights", "graph", "build"])
def test_a_cancelled_build_leaves_nothing(phase, tmp_path):
    with pytest.raises(BuildCancelled):
        tiny.engine_for(tiny.unet(), tmp_path, runner="tensorrt", baked=True, control=Recorder(cancel_at=phase))
    assert leftovers(tmp_path) == []


@dataclass
class Crashes:
    def write(self, path, progress):
        path.write_bytes(b"half")
        print("out of memory", file=sys.stderr, flush=True)
        os._exit(9)


def test_a_crashed_builder_leaves_nothing_but_its_last_words(tmp_path):
    with pytest.raises(BuildError, match=r"status 9 \(out of memory\)"):
        run_build(Crashes(), tmp_path / "m.engine", Control())
    assert leftovers(tmp_path) == []


def test_a_builder_whose_parent_is_killed_cleans_up(tmp_path):
    tiny.unet().save_pretrained(tmp_path / "model")
    command = [sys.executable, "-m", "trt_ext", "build", tmp_path / "model", "--cache", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as parent:
        while not list(tmp_path.glob(".building-*/*.engine")):
            assert parent.poll() is None
            time.sleep(0.02)
        parent.kill()
    for _ in range(600):
        if leftovers(tmp_path) != ["model"]:
            time.sleep(0.1)
    assert leftovers(tmp_path) == ["model"]


@pytest.mark.child_process
def test_two_who_ask_at_once_share_one_build(tmp_path):
    unet, recorders = tiny.unet(), [Recorder(), Recorder()]
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda recorder: tiny.engine_for(unet, tmp_path, control=recorder), recorders)
    assert first == second
    assert sorted(bool(recorder.reports) for recorder in recorders) == [False, True]


def test_it_knows_which_engines_serve_which_checkpoint(tmp_path):
    first, second, other = tiny.unet(), tiny.unet(seed=1), tiny.unet(tiny.SMALL | {"attention_head_dim": 4})
    shared, baked = tiny.engine_for(first, tmp_path), tiny.engine_for(first, tmp_path, baked=True)

    def serving(unet):
        weights = weights_of(unet)
        return EngineCache(tmp_path).serving(recognise_module(unet).architecture, Weights("", weights, weights.get))

    assert (serving(first), serving(second), serving(other)) == ([shared, baked], [shared], [])


def test_the_disk_is_the_only_index(common_cache, tmp_path, caplog):
    entry, cache = tiny.engine_for(tiny.unet(), common_cache), EngineCache(tmp_path)
    shutil.copy(entry.path, tmp_path)
    assert cache.entries() == []
    metadata = tmp_path / f"{entry.id}.json"
    metadata.write_text(json.dumps(sealed(entry.metadata())), encoding="utf-8-sig")
    assert cache.entries() == [replace(entry, path=tmp_path / entry.path.name)]
    for text, warning in ((json.dumps(entry.metadata() | {"format": 2}), "newer release"), ("{", "is damaged")):
        metadata.write_text(text)
        assert cache.entries() == []
        assert warning in caplog.text
    cache.remove(entry.id)
    assert leftovers(tmp_path) == []


def test_a_damaged_engine_is_built_again(tmp_path):
    entry = tiny.engine_for(tiny.unet(), tmp_path)
    entry.path.write_bytes(entry.path.read_bytes()[:1000])
    assert zipfile.ZipFile(tiny.engine_for(tiny.unet(), tmp_path).path).testzip() is None


@pytest.mark.parametrize("engine_id", ["*", "../notes", "notes", "0123456789ab", ""])
def test_remove_takes_only_ids(engine_id, tmp_path):
    (tmp_path / "notes.json").touch()
    with pytest.raises(CacheError, match="has no engine"):
        EngineCache(tmp_path).remove(engine_id)
    assert leftovers(tmp_path) == ["notes.json"]


def test_another_tensorrt_or_gpu_makes_an_engine_stale(monkeypatch):
    built = toolchain.Toolchain.current("tensorrt")
    assert built.staleness() is None
    assert "built for tensorrt-rtx 1.1, but" in replace(built, library="tensorrt-rtx 1.1").staleness()
    turing = Gpu("GeForce RTX 2060", (7, 5), (13, 0), "580")
    monkeypatch.setattr(toolchain, "gpu", lambda index: turing)
    assert built.staleness() == "built for Ampere and later, but this machine has Turing"


def test_damaged_kernels_are_dropped(tmp_path):
    path = archive.kernels_path(tmp_path / "m.engine", "GeForce RTX 4090")
    archive.write_kernels(path, b"compiled code")
    assert archive.read_kernels(path) == b"compiled code"
    path.write_bytes(path.read_bytes().replace(b"code", b"cade"))
    assert archive.read_kernels(path) == b""


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.sampled_from([(8,), (8, 12), (4, 9, 3, 3)]), st.integers(0, 10**6), st.integers(0, 15))
def test_a_fingerprint_sees_every_bit(shape, position, bit):
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).half()
    changed = weight.clone()
    changed.view(-1).numpy().view("uint16")[position % weight.numel()] ^= 1 << bit
    prints = [fingerprint(["w"], {"w": w}.get, "float16") for w in (weight, weight.float(), changed, weight.flip(0))]
    assert prints[0] == prints[1]
    assert len(set(prints)) == 3


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 5000), st.integers(0, 9), st.integers(0, 4)), max_size=12))
def test_buffers_that_live_together_never_overlap(buffers):
    sizes = {str(index): size for index, (size, _, _) in enumerate(buffers)}
    lifetimes = {str(index): (first, first + length) for index, (_, first, length) in enumerate(buffers)}
    offsets, total = memory.lay_out(sizes, lifetimes)
    for step in range(14):
        spans = sorted((offsets[n], offsets[n] + sizes[n]) for n in sizes if lifetimes[n][0] <= step <= lifetimes[n][1])
        edges = [edge for span in spans for edge in span] + [total]
        assert edges == sorted(edges)
        assert all(start % 512 == 0 for start, _ in spans)
