"""Builds that are killed, hang, or cannot write."""

import errno
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import builders
import psutil
import pytest
import tiny
from harm import contents, permissions, room_for, until

from trt_ext.engines import jobs
from trt_ext.engines.jobs import Control, run_build
from trt_ext.engines.profile import Profile
from trt_ext.errors import BuildCancelled, BuildError, CacheError, SaveError
from trt_ext.webui import settings
from trt_ext.webui.service import Service

pytestmark = pytest.mark.child_process
on_posix = pytest.mark.skipif(sys.platform == "win32", reason="holds the GIL through libc")


def builders_in(folder, parent=None):
    """The processes that `parent`, by default this one, has started to build there."""
    return [child for child in psutil.Process(parent).children(True) if str(folder) in " ".join(child.cmdline())]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class At(Control):
    """Does something once, when the build first reports `phase`."""

    def __init__(self, phase, action):
        self.actions = {phase: action}

    def progress(self, phase, done):
        self.actions.pop(phase, lambda: None)()


@pytest.mark.parametrize("phase", ["graph", "build"])
def test_a_killed_tensorrt_builder_leaves_nothing(phase, cache):
    before, kill = contents(cache.folder), At(phase, lambda: builders_in(cache.folder)[0].kill())
    with pytest.raises(BuildError, match=r"builder stopped with status .* try again"):
        tiny.engine_for(tiny.unet(), cache.folder, runner="tensorrt", baked=True, control=kill)
    assert contents(cache.folder) == before


def test_a_job_whose_builder_is_killed_as_it_starts_runs_on_pytorch_and_does_not_retry(start, cache, caplog):
    webui, before = start(settings.WAIT), contents(cache.folder)
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: until(lambda: builders_in(cache.folder))[0].kill())
        assert webui.runner() == "PyTorch (failed)"
    assert "The builder stopped with status" in caplog.text
    assert webui.runner() == "PyTorch (failed)"
    assert [build.state for build in webui.queue.builds()] == ["failed"]
    assert contents(cache.folder) == before


@pytest.mark.parametrize(
    ("recipe", "words"), [(builders.DiesInMidSentence(), "status 9"), (builders.RunsOutOfMemory(), "MemoryError")]
)
def test_a_builder_that_crashes_keeps_the_old_engine(recipe, words, tmp_path):
    (tmp_path / "m.engine").write_bytes(b"old")
    with pytest.raises(BuildError, match=f"{words}.* Free some memory"):
        run_build(recipe, tmp_path / "m.engine", Control())
    assert contents(tmp_path) == {"m.engine": b"old"}


@pytest.mark.parametrize("holding_the_gil", [False, pytest.param(True, marks=on_posix)])
def test_a_builder_that_hangs_is_stopped(holding_the_gil, tmp_path, monkeypatch):
    impatient = At("build", lambda: monkeypatch.setattr(jobs, "STALL_SECONDS", 0.5))
    with pytest.raises(BuildError, match=r"no progress .* Try again"):
        run_build(builders.Hangs(holding_the_gil), tmp_path / "m.engine", impatient)
    assert (contents(tmp_path), builders_in(tmp_path)) == ({}, [])


@on_posix
def test_a_builder_without_a_heartbeat_can_be_cancelled(tmp_path):
    control = At("build", lambda: threading.Timer(0.3, setattr, (control, "cancelled", lambda: True)).start())
    with pytest.raises(BuildCancelled):
        run_build(builders.Hangs(holding_the_gil=True), tmp_path / "m.engine", control)
    assert (contents(tmp_path), builders_in(tmp_path)) == ({}, [])


def test_a_slow_builder_may_take_longer_than_the_limit_in_all(tmp_path, monkeypatch):
    impatient = At("build", lambda: monkeypatch.setattr(jobs, "STALL_SECONDS", 2))
    run_build(builders.Crawls(steps=10, seconds=0.3), tmp_path / "m.engine", impatient)
    assert contents(tmp_path) == {"m.engine": b"whole"}


@pytest.mark.parametrize("with_its_builder", [False, True])
def test_a_killed_host_leaves_no_process_no_engine_and_no_lasting_folder(with_its_builder, cache, tmp_path):
    before, listed = contents(cache.folder), cache.entries()
    tiny.unet().save_pretrained(tmp_path / "model")
    command = [sys.executable, "-m", "trt_ext", "build", tmp_path / "model", "--cache", cache.folder]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as host:
        until(lambda: list(cache.folder.glob(".building-*/*.engine")))
        children = builders_in(cache.folder, host.pid)
        assert children
        victims = [psutil.Process(host.pid), *(children if with_its_builder else [])]
        for process in victims:
            process.suspend()  # so that neither sees the other go, as in a power cut
        for process in victims:
            process.kill()
    until(lambda: all(map(has_ended, children)))
    assert cache.entries() == listed
    assert (contents(cache.folder) != before) is with_its_builder
    built = tiny.engine_for(tiny.unet(), cache.folder, Profile.fixed(tiny.SHAPE))
    assert contents(cache.folder).keys() - before.keys() == {f"{built.id}.engine", f"{built.id}.json"}


@pytest.mark.parametrize(("room", "baked"), [(0, False), (10_000, True), (10_000, False)], ids=str)
def test_a_disk_that_fills_at_the_recipe_the_weights_or_the_engine_is_named(room, baked, cache):
    before, unet = contents(cache.folder), tiny.unet()
    with pytest.raises(SaveError, match=r"Free some (disk )?space"), room_for(room):
        tiny.engine_for(unet, cache.folder, Profile.fixed(tiny.SHAPE), baked=baked)
    assert contents(cache.folder) == before


def test_a_disk_that_fills_at_the_metadata_keeps_no_unlisted_engine(cache, monkeypatch):
    before, write_text = contents(cache.folder), Path.write_text

    def full(path, *arguments, **options):
        if path.parent == cache.folder:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_text(path, *arguments, **options)

    monkeypatch.setattr(Path, "write_text", full)
    with pytest.raises(CacheError, match=r"No space left.* Free some space"):
        tiny.engine_for(tiny.unet(), cache.folder, Profile.fixed(tiny.SHAPE))
    assert contents(cache.folder) == before


def test_on_a_full_disk_a_job_runs_on_pytorch(start, caplog):
    webui = start(settings.WAIT)
    with room_for(10_000):
        assert webui.runner() == "PyTorch (failed)"
    assert "Free some space" in caplog.text


def test_a_read_only_cache_serves_what_it_has(start, cache, entry, caplog):
    with permissions(cache.folder, 0o555):
        assert entry.id in start(settings.WAIT).runner()
        with pytest.raises(CacheError, match=r"Permission denied.* permissions"):
            cache.remove(entry.id)
    assert "cannot be saved" in caplog.text
    assert entry in cache.entries()


@pytest.mark.parametrize("closed", ["to writing", "altogether", "above"])
def test_a_cache_that_is_closed_gives_pytorch_and_the_cause(closed, start, cache, caplog):
    webui = start(settings.WAIT)
    with permissions(cache.folder.parent if closed == "above" else cache.folder, 0o555 * (closed == "to writing")):
        assert webui.runner() == "PyTorch (failed)"
        assert "Permission denied" in Service(webui.extension).status().detail
    assert re.search(r"Permission denied.* permissions", caplog.text)
