"""A cache that other processes, and the user, change under our feet."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event
from types import SimpleNamespace

import pytest
import tiny
import torch
from filelock import FileLock
from harm import contents, until

from trt_ext.engines.archive import EngineFile
from trt_ext.engines.jobs import Control
from trt_ext.engines.profile import Profile
from trt_ext.errors import BuildCancelled
from trt_ext.webui import settings
from trt_ext.webui.infotext import UNET_KEY
from trt_ext.webui.service import Service

pytestmark = pytest.mark.child_process


def test_two_processes_make_one_tensorrt_build(cache, tmp_path):
    tiny.unet().save_pretrained(tmp_path / "model")
    before = contents(cache.folder)
    command = [sys.executable, "-m", "trt_ext", "build", tmp_path / "model", "--fixed", "--json"]
    command += ["--height", "64", "--width", "64", "--cache", cache.folder]
    processes, folders = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)], set()
    until(lambda: folders.update(cache.folder.glob(".building-*")) or None not in [p.poll() for p in processes])
    first, second = (json.loads(process.communicate()[0]) for process in processes)
    assert (first["id"], len(folders)) == (second["id"], 1)
    added = {name for name in contents(cache.folder).keys() - before.keys() if not name.endswith(".kernels")}
    assert added == {f"{first['id']}.engine", f"{first['id']}.json"}
    assert {piece[1:4] for piece in EngineFile(cache.folder / f"{first['id']}.engine").pieces()} == {b"trt"}


def test_a_build_leaves_the_folder_of_a_running_one_alone(cache):
    begun, resume, unet = Event(), Event(), tiny.unet()

    class Held(Control):
        def progress(self, phase, done):
            begun.set()
            resume.wait(120)

    with ThreadPoolExecutor() as pool:
        held = pool.submit(tiny.engine_for, unet, cache.folder, baked=True, control=Held())
        begun.wait(120)
        (folder,) = cache.folder.glob(".building-*")
        os.utime(folder, (0, 0))  # however long it has been running
        other = tiny.engine_for(unet, cache.folder, Profile.fixed(tiny.SHAPE))
        resume.set()
    assert {held.result(), other} < set(cache.entries())


def test_waiting_for_anothers_build_can_be_cancelled(originals, tmp_path):
    answers, control = iter([False, False, True]), Control()
    control.cancelled = answers.__next__
    with FileLock(tmp_path / f"{originals[1].id}.lock"), pytest.raises(BuildCancelled):
        tiny.engine_for(tiny.unet(), tmp_path, control=control)
    assert contents(tmp_path) == {}


def test_an_engine_deleted_in_mid_job_finishes_it(start, cache, entry):
    webui, job = start(), SimpleNamespace(extra_generation_params={})
    assert entry.id in webui.runner()
    inputs = torch.ones(2, 4, 8, 8), torch.ones(2), torch.ones(2, 77, 768)
    with torch.no_grad(), webui.extension.sampling(job):
        first = webui.unet(*inputs)
        cache.remove(entry.id)
        assert torch.equal(webui.unet(*inputs), first)
    assert job.extra_generation_params[UNET_KEY] == f"{entry.toolchain.label} {entry.id}"
    assert webui.runner() == "PyTorch (no engine)"


def test_the_whole_folder_may_be_deleted_between_jobs(start, entry, tmp_path):
    webui = start(settings.WAIT)
    webui.cache = shutil.copytree(webui.cache, tmp_path / "mine")
    assert entry.id in webui.runner()
    shutil.rmtree(webui.cache)
    assert Service(webui.extension).status().state == "pytorch"
    assert entry.id in webui.runner()


def test_an_engine_copied_in_by_hand_appears_and_runs(start, cache, originals):
    webui, original = start(), originals[0]
    service = Service(webui.extension)
    for suffix in (".json", ".engine"):
        assert (webui.runner(), service.status().state) == ("PyTorch (no engine)", "pytorch")
        shutil.copy2(original.path.with_suffix(suffix), cache.folder)
    assert service.status().state == "ready"
    assert original.id in webui.runner()
