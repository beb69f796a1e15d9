"""Which engines the WebUI builds by itself, and when."""

import os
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
from trt_ext.webui import settings
from trt_ext.webui.builds import Build, BuildQueue, Urgency
from trt_ext.webui.preparer import Preparer

ARCHITECTURE, TOOLCHAIN = recognise_module(tiny.unet()).architecture, Toolchain("onnxruntime")


def need(side, tokens=77):
    return Need(ARCHITECTURE, TOOLCHAIN, tiny.SHAPE._replace(height=side, tokens=tokens))


def finish(queue):
    for build in queue.builds():
        queue.wait(build, lambda: False)


@pytest.fixture
def options():
    return {settings.BUDGET: 0}


@pytest.fixture
def preparer(reference, options, monkeypatch):
    monkeypatch.setattr(preparer_module, "_RAM_NEEDED", 0)
    host = types.SimpleNamespace(option=options.get, device_index=lambda: 0, interrupted=lambda: False)
    return Preparer(host, EngineCache())


def test_coverage_comes_first_then_repeated_shapes_by_the_time_spent_on_them(preparer):
    preparer.queue.pause(True)
    preparer.record({need(4): 1, need(5): 9, need(6): 100})
    assert preparer.queue.builds() == []
    preparer.record({need(4): 1, need(5): 9})
    preparer.cover(need(4))
    preparer.cover(need(5))
    assert [build.state for build in preparer.queue.builds()] == ["queued"] * 3
    preparer.queue.pause(False)
    finish(preparer.queue)
    profiles = [entry.profile for entry in EngineCache().entries()]
    assert profiles == [Profile.default("unet"), *(Profile.any_prompt(need(side).shape) for side in (5, 4))]


def test_prompts_of_changing_length_share_one_engine_also_after_a_restart(preparer):
    preparer.record({need(4, 154): 1, need(4, 77): 1})
    assert preparer.queue.builds() == []
    for tokens in (231, 231, 1540):
        preparer.record({need(4, tokens): 1})
    finish(preparer.queue)
    assert [entry.profile for entry in EngineCache().entries()] == [Profile.any_prompt(need(4).shape)]
    restarted = Preparer(preparer._host, EngineCache())
    for _ in range(2):
        restarted.record({need(4, 308): 1})
    assert restarted.queue.builds() == []


def test_a_cancelled_build_is_not_queued_again_by_itself(preparer):
    preparer.queue.pause(True)
    preparer.cover(need(4))
    assert preparer.queue.cancel(preparer.queue.builds()[0].id)
    preparer.cover(need(4))
    assert [build.state for build in preparer.queue.builds()] == ["cancelled"]


def test_a_cancelled_build_is_made_after_all_for_a_job_that_waits(preparer):
    preparer.queue.pause(True)
    for _ in range(2):
        preparer.record({need(4): 1})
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


def test_the_budget_evicts_the_longest_unused_fixed_shape(preparer, options):
    dynamic = tiny.engine_for(tiny.unet(), None)
    preparer.wait_for(need(4))
    preparer.wait_for(need(5))
    _, used, unused = EngineCache().entries()
    for entry in (dynamic, unused):
        os.utime(entry.path, (0, 0))
    options[settings.BUDGET] = 3.5 * used.bytes / 1e9
    preparer.wait_for(need(6))
    assert [entry.profile.corners[1].height for entry in EngineCache().entries()] == [8, 4, 6]


def test_a_build_waits_while_memory_is_short():
    asked, enough = threading.Event(), threading.Event()
    queue = BuildQueue(EngineCache(), lambda: asked.set() or not enough.is_set(), lambda entry: None)
    build = queue.add(Build(ARCHITECTURE, tiny.DYNAMIC, TOOLCHAIN, Urgency.ASKED))
    asked.wait()
    assert [each.state for each in queue.builds()] == ["queued"]
    assert queue.waiting_for_memory
    enough.set()
    finish(queue)
    assert build.state == "done"


def test_pausing_puts_a_running_build_back():
    queue = BuildQueue(EngineCache(), lambda: False, lambda entry: None)
    build = queue.add(Build(ARCHITECTURE, tiny.DYNAMIC, Toolchain.current("tensorrt"), Urgency.COVERAGE))
    queue.wait(build, lambda: build.phase == "build")
    queue.pause(True)
    queue.wait(build, lambda: build.state == "queued")
    assert (build.state, EngineCache().entries()) == ("queued", [])
    queue.pause(False)
    finish(queue)
    assert EngineCache().entries() == [build.entry]
