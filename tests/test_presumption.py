"""A steady step starts before the look at the network. What has changed meanwhile must still count."""

import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.loaded import LoadedEngine
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.swap import residence
from trt_ext.swap.step_caching import StepCaching
from trt_ext.swap.watch import Watch


@pytest.fixture
def unet(runner):
    return tiny.unet(runner=runner)


@pytest.fixture
def inputs(unet):
    return Inputs.random(unet, tiny.SHAPE)


@pytest.fixture
def swap(unet, inputs, runner, common_cache):
    """In the middle of a pass."""
    with tiny.swapped(unet, common_cache, runner, build=True) as acceleration:
        tiny.assert_on_engine(acceleration, unet, runner, inputs=inputs)
        yield acceleration


@pytest.fixture
def events(swap, monkeypatch):
    seen = []
    for owner, name in ((Watch, "look"), (LoadedEngine, "run")):
        method = getattr(owner, name)
        monkeypatch.setattr(
            owner, name, lambda *given, name=name, method=method, **more: seen.append(name) or method(*given, **more)
        )
    return seen


def test_the_engine_starts_first(swap, unet, inputs, runner, events):
    tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    assert events == ["run", "look"]


@pytest.mark.usefixtures("whole_only")
def test_a_new_hook_is_not_ignored(swap, unet, inputs):
    unet.conv_out.register_forward_hook(lambda layer, given, result: -result)
    assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
    assert (swap.engine_calls, swap.pytorch_calls) == (1, 1)
    assert "conv_out has a hook" in swap.reason


@pytest.mark.usefixtures("whole_only")
def test_a_baked_engine_which_reads_no_weight_does_not_miss_a_change_either(unet, inputs, runner, tmp_path):
    with Acceleration(unet, EngineCache(tmp_path), runner, True, True, True, caching=StepCaching(3)) as swap:
        tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
        unet.conv_out.register_forward_hook(lambda layer, given, result: -result)
        later = inputs._replace(timesteps=inputs.timesteps - 1)
        assert torch.equal(later.through(unet), tiny.on_pytorch(unet, later))
    assert (swap.engine_calls, swap.cached_calls) == (1, 0)


def test_a_replaced_weight_is_used(swap, unet, inputs, runner):
    unet.conv_out.weight.data = -unet.conv_out.weight.data
    tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    assert swap.engine_calls == 2


def test_no_engine_starts_on_memory_that_may_be_gone(swap, unet, inputs, runner, events):
    if runner != "tensorrt":
        pytest.skip("the reference runner keeps no address")
    unet.conv_out.weight.data = unet.conv_out.weight.data.clone()
    torch.empty(2**26, device="cuda")
    torch.cuda.empty_cache()
    tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    assert events == ["look", "run"]


def test_under_cuda_malloc_no_engine_starts_on_a_weight_that_was_freed(swap, unet, inputs, runner, events, monkeypatch):
    monkeypatch.setattr(residence, "_keeps_freed_memory", lambda device: False)
    for _ in range(2):  # The first change has the storages watched.
        events.clear()
        unet.conv_out.weight.data = -unet.conv_out.weight.data
        tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    assert events[:2] == ["look", "run"]  # the other weights then get their check
    events.clear()
    tiny.assert_on_engine(swap, unet, runner, inputs=inputs)
    assert events == ["run", "look"]
