"""An engine that has met many sizes is loaded anew, so that the RAM which TensorRT kept for them is used again."""

import weakref

import pytest
import tiny
import torch
from test_step_caching import play

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import tensorrt_runner
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.reference_runner import ReferenceRunner
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.swap import execution
from trt_ext.swap.step_caching import StepCaching

SIZES = [tiny.SHAPE._replace(height=height) for height in (8, 9, 11)]


@pytest.fixture
def loads(monkeypatch):
    """A weak reference to each runner that was loaded. One size wears it out."""
    runners, load = [], execution.open_runner

    def noted(*given, **more):
        runners.append(weakref.ref(runner := load(*given, **more)))
        return runner

    def session(runner, *arguments, own=ReferenceRunner.session):
        runner.needs_reload = True
        return own(runner, *arguments)

    monkeypatch.setattr(execution, "open_runner", noted)
    monkeypatch.setattr(ReferenceRunner, "session", session)
    monkeypatch.setattr(tensorrt_runner, "_CONTEXTS_BEFORE_RELOAD", 1)
    monkeypatch.setattr(tensorrt_runner, "_SIZES_BEFORE_RELOAD", 1)
    return runners


@pytest.mark.parametrize("baked", [False, True], ids=["shared", "baked"])
def test_only_a_new_size_reloads_it_and_results_repeat(runner, tmp_path, loads, baked):
    unet = tiny.unet(runner=runner)
    tiny.engine_for(unet, tmp_path, tiny.DYNAMIC, runner, baked)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        results = [tiny.assert_on_engine(swap, unet, runner, shape) for shape in (*SIZES, SIZES[0], SIZES[0])]
        assert [each() is not None for each in loads] == [False, False, False, True]
    assert torch.equal(results[0], results[3])


def test_step_caching_goes_on_across_a_reload(runner, tmp_path, loads):
    unet = tiny.unet(tiny.FAMILIES["sd1"], runner=runner)
    tiny.engine_for(unet, tmp_path, tiny.DYNAMIC, runner)
    with Acceleration(unet, EngineCache(tmp_path), runner, False, False, True, caching=StepCaching(2)) as swap:
        play(swap, unet, runner, [(900, "a", None), (800, "a", 0)], Inputs.random(unet, tiny.SHAPE))
    assert len(loads) > 1


def test_a_file_that_is_gone_by_then_leaves_the_call_to_pytorch(runner, tmp_path, loads):
    unet = tiny.unet(runner=runner)
    entry, inputs = tiny.engine_for(unet, tmp_path, tiny.DYNAMIC, runner), Inputs.random(unet, SIZES[1])
    with tiny.swapped(unet, tmp_path, runner) as swap:
        tiny.assert_on_engine(swap, unet, runner, SIZES[0])
        entry.path.unlink()
        assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
        assert entry.id in str(swap.reason)


def test_a_file_that_is_damaged_by_then_is_noted_for_a_new_build(runner, tmp_path, loads):
    unet, cache = tiny.unet(runner=runner), EngineCache(tmp_path)
    entry = tiny.engine_for(unet, tmp_path, tiny.DYNAMIC, runner)
    with Acceleration(unet, cache, runner, baked=False, build=False, insist=True) as swap:
        tiny.assert_on_engine(swap, unet, runner, SIZES[0])
        entry.path.write_bytes(bytes(entry.path.stat().st_size))
        for inputs in (Inputs.random(unet, SIZES[1]), Inputs.random(unet, SIZES[0])):
            assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
            assert "is damaged" in swap.reason
        assert cache.damaged == {entry}
