"""Which engines the WebUI builds by itself, and when."""

import threading
import types

import pytest
import tiny

from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile
from trt_ext.engines.toolchain import Toolchain
from trt_ext.models.unet.live import recognise_module
from trt_ext.swap.outcome import Need
from trt_ext.swap.reasons import Why
from trt_ext.webui import preparer as preparer_module
from trt_ext.webui.builds import Build, BuildQueue, Urgency
from trt_ext.webui.preparer import Preparer

ARCHITECTURE, TOOLCHAIN = recognise_module(tiny.unet()).architecture, Toolchain("onnxruntime")


def need(side, tokens=77):
    return Need(ARCHITECTURE, TOOLCHAIN, tiny.SHAPE._replace(height=side, tokens=tokens))


def finish(queue):
    for build in queue.builds():
        queue.wait(build, lambda: False)


@pytest.fixture
def preparer(reference, monkeypatch):
    monkeypatch.setattr(preparer_module, "_RAM_NEEDED", 0)
    host = types.SimpleNamespace(device_index=lambda: 0, interrupted=lambda: False)
    return Preparer(host, EngineCache())


def test_one_engine_is_built_for_all_usual_sizes_and_one_for_the_rest_also_after_a_restart(preparer):
    usual, outsize = [need(8), need(9, 231), need(256, 1540)], [need(4), need(257), need(1024), need(8, 7700)]
    for each in (*usual, *outsize, need(1025)):
        preparer.cover(each)
    finish(preparer.queue)
    default, widest = (entry.profile for entry in EngineCache().entries())
    assert default == Profile.default("unet")
    assert not any(widest.gaps(each.shape) for each in outsize)
    restarted = Preparer(preparer._host, EngineCache())
    for each in (need(40, 308), need(300)):
        restarted.cover(each)
    assert restarted.queue.builds() == []


def test_a_cancelled_build_is_not_queued_again_by_itself(preparer):
    preparer.queue.pause(True)
    preparer.cover(need(4))
    assert preparer.queue.cancel(preparer.queue.builds()[0].id)
    preparer.cover(need(4))
    assert [build.state for build in preparer.queue.builds()] == ["cancelled"]


def test_a_cancelled_build_is_made_after_all_for_a_job_that_waits(preparer):
    preparer.queue.pause(True)
    preparer.cover(need(4))
    assert preparer.queue.cancel(preparer.queue.builds()[0].id)
    assert preparer.wait_for(need(4)) is None


def test_a_waiting_job_gets_its_engine_despite_a_pause_or_is_told_why_not(preparer, tmp_path):
    preparer.queue.pause(True)
    assert preparer.wait_for(need(4)) is None
    assert preparer.wait_for(need(5000)).why is Why.NOT_COVERED
    (tmp_path / "cache").rename(tmp_path / "moved")
    (tmp_path / "cache").touch()
    for _ in range(2):
        assert "is a file" in preparer.wait_for(need(5)).detail


def test_a_build_waits_while_memory_is_short():
    asked, enough = threading.Event(), threading.Event()
    queue = BuildQueue(EngineCache(), lambda: asked.set() or not enough.is_set())
    build = queue.add(Build(ARCHITECTURE, tiny.DYNAMIC, TOOLCHAIN, Urgency.ASKED))
    asked.wait()
    assert [each.state for each in queue.builds()] == ["queued"]
    assert queue.waiting_for_memory
    enough.set()
    finish(queue)
    assert build.state == "done"


def test_pausing_puts_a_running_build_back():
    queue = BuildQueue(EngineCache(), lambda: False)
    build = queue.add(Build(ARCHITECTURE, tiny.DYNAMIC, Toolchain.current("tensorrt"), Urgency.COVERAGE))
    queue.wait(build, lambda: build.phase == "build")
    queue.pause(True)
    queue.wait(build, lambda: build.state == "queued")
    assert (build.state, EngineCache().entries()) == ("queued", [])
    queue.pause(False)
    finish(queue)
    assert EngineCache().entries() == [build.entry]
