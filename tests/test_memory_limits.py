"""A card that says it has more free than it does, as under Windows."""

from types import SimpleNamespace

import pytest
import tiny
import torch

from trt_ext.engines import memory
from trt_ext.engines.cache import EngineCache
from trt_ext.runtime.gpu import free_memory
from trt_ext.swap import verdicts
from trt_ext.swap.state import Options, PassState

CARD, MIB, GIB = torch.device("cuda", 0), 2**20, 2**30


@pytest.fixture
def spilling(monkeypatch):
    """CUDA offers 6 GiB, of which other programs hold all but 100 MiB. Torch has 50 MiB cached."""
    stats = {"reserved_bytes": {"all": {"current": 950 * MIB}}, "allocated_bytes": {"all": {"current": 900 * MIB}}}
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (6 * GIB, 8 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    monkeypatch.setattr(memory, "free_memory", lambda index: 100 * MIB)


@pytest.mark.usefixtures("spilling")
def test_the_smaller_figure_counts_and_room_is_asked_for_before_allocating(monkeypatch):
    assert (memory.free_bytes(CARD), memory.may_spill(CARD)) == (150 * MIB, True)
    monkeypatch.setattr(torch, "empty", lambda size, **_: size)  # The driver never refuses.
    assert memory.allocate(662 * MIB, CARD) == 662 * MIB  # Other programs can spare a little.
    with pytest.raises(torch.cuda.OutOfMemoryError, match="663 MiB of VRAM are needed, and 150 MiB are free"):
        memory.allocate(663 * MIB, CARD)


@pytest.mark.usefixtures("spilling")
def test_without_nvml_cudas_figure_counts(monkeypatch):
    monkeypatch.setattr(memory, "free_memory", lambda index: None)
    assert (memory.free_bytes(CARD), memory.may_spill(CARD)) == (6 * GIB + 50 * MIB, False)


@pytest.mark.parametrize("may_spill", [False, True])
def test_no_speed_is_kept_from_a_nearly_full_card(may_spill, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "may_spill", lambda device: may_spill)
    with tiny.swapped(unet := tiny.unet(), tmp_path, "onnxruntime", build=True) as swap:
        for shape in (tiny.Shape(2, 8, 16, 77), tiny.Shape(2, 16, 8, 77)):
            tiny.assert_on_engine(swap, unet, "onnxruntime", shape)
    assert swap._pass.record.checks == 1  # It holds in memory, so the next size is not timed again.
    assert bool(verdicts.load(*EngineCache(tmp_path).entries())) != may_spill


@pytest.mark.parametrize(("free_mib", "tight"), [(1500, 3), (1700, 2), (2000, 1), (4100, 0)])
def test_the_workspace_is_held_between_calls_where_the_host_has_room_for_that_size(monkeypatch, free_mib, tight):
    monkeypatch.setattr(memory, "free_bytes", lambda device: free_mib * MIB)
    state = PassState(Options(), None, None)
    calls = [SimpleNamespace(device=CARD, shape=tiny.Shape(2, side, side, 77)) for side in (192, 128, 64)]
    assert list(map(state.is_tight_for, calls)) == [True] * tight + [False] * (3 - tight)
    assert state.is_tight_for(calls[1], by_parts=True) == (free_mib < 1792 + 256)


@pytest.mark.gpu
@pytest.mark.whole_card
def test_nvml_speaks_of_the_same_card_as_cuda():
    before, taken = free_memory(), torch.empty(2 * GIB, dtype=torch.uint8, device=CARD)
    assert free_memory() <= before - len(taken)
    assert free_memory() <= torch.cuda.mem_get_info(CARD)[1]


@pytest.mark.gpu
def test_a_workspace_that_would_spill_sends_the_call_to_pytorch(common_cache, monkeypatch):
    unet = tiny.unet(runner="tensorrt")
    with tiny.swapped(unet, common_cache, "tensorrt", build=True) as swap:
        tiny.assert_on_engine(swap, unet, "tensorrt")
        swap.release_memory()
        monkeypatch.setattr(memory, "free_memory", lambda index: 0)
        monkeypatch.setattr(memory, "_cached_bytes", lambda device: 0)
        monkeypatch.setattr(memory, "_IDLE_BYTES", 0)
        inputs = tiny.Inputs.random(unet, tiny.SHAPE)
        assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
    assert swap.runner == "pytorch" and "not enough free VRAM" in swap.reason
