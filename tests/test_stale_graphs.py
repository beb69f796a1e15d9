"""A CUDA graph is not replayed once something that it holds has gone, though every address is as it was."""

import threading
from ctypes import c_size_t, c_uint64, c_void_p

import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs, weights_of
from trt_ext.engines import allocations, memory
from trt_ext.engines.capture import Pool
from trt_ext.engines.schedule import Schedule
from trt_ext.runtime.gpu import driver
from trt_ext.utilities import Engine

pytestmark = pytest.mark.gpu
HALF = 2**25


def fill(block):
    stream = c_void_p(memory.current_stream(block.device))
    assert driver().cuMemsetD8Async(c_uint64(block.data_ptr()), 0, c_size_t(16), stream) == 0


WORK = {
    "kernel": lambda block, other: block.add_(1),
    "fill": lambda block, other: fill(block),
    "copy to it": lambda block, other: block[:HALF].copy_(other),
    "copy from it": lambda block, other: other.copy_(block[HALF:]),
}


@pytest.fixture
def captures(monkeypatch):
    made, own = [], Pool.capture

    def capture(pool, work):
        made.append(pool)  # `work` would keep the workspace alive.
        return own(pool, work)

    monkeypatch.setattr(Pool, "capture", capture)
    return made


@pytest.fixture
def step(common_cache):
    unet = tiny.unet(runner="tensorrt")
    engine, weights = Engine(tiny.engine_for(unet, common_cache, runner="tensorrt").path), weights_of(unet)
    feed = Inputs.random(unet, tiny.SHAPE).feed(unet)
    yield engine, lambda: engine.infer(feed, weights=weights)["latent"].cpu()
    engine.reset()


@pytest.mark.parametrize("name", WORK)
def test_only_copies_and_fills_tie_a_graph_to_an_allocation(name):
    other = torch.zeros(HALF, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    blocks = [torch.zeros(2 * HALF, dtype=torch.uint8, device="cuda")]
    graph = memory.workspace(other.device).pool().capture(lambda: WORK[name](blocks[0], other))
    assert graph.is_intact
    blocks.clear()
    torch.cuda.empty_cache()
    blocks.append(torch.zeros(2 * HALF, dtype=torch.uint8, device="cuda"))
    assert graph.is_intact == (name == "kernel")


def test_a_graph_that_fills_the_workspace_is_captured_again_after_the_cache_was_emptied(step, captures, monkeypatch):
    def run(schedule, block, *more, own=Schedule.run):
        fill(block)
        own(schedule, block, *more)

    (engine, infer), own_block = step, memory.Workspace.block
    monkeypatch.setattr(Schedule, "run", run)
    monkeypatch.setattr(memory.Workspace, "block", lambda space, size: own_block(space, 16 * HALF))
    expected = infer()
    for _ in range(8):
        engine.release_memory()
        torch.cuda.empty_cache()
        captures.clear()
        assert all(torch.equal(infer(), expected) for _ in range(3))
        assert len(captures) == 1
    captures.clear()
    for _ in range(8):  # as on a full card, where no graph would be replayed twice
        engine.release_memory()
        torch.cuda.empty_cache()
        assert torch.equal(infer(), expected)
    assert len(captures) == 1


def test_a_unets_own_graph_outlasts_the_workspaces_allocation(step, captures, monkeypatch):
    """As in a WebUI, when one picture follows another. Only a new address needs a new graph."""
    (engine, infer), own_block, space = step, memory.Workspace.block, memory.workspace(torch.device("cuda", 0))
    monkeypatch.setattr(memory.Workspace, "block", lambda space, size: own_block(space, 16 * HALF))
    expected, moves = infer(), []
    captures.clear()
    for _ in range(8):
        address, allocation = space.address, allocations.now_at({0: space.address})
        engine.release_memory()
        torch.cuda.empty_cache()
        assert all(torch.equal(infer(), expected) for _ in range(2))
        assert allocations.now_at(allocation) != allocation
        moves.append(space.address != address)
    assert len(captures) == sum(moves) < len(moves)


def test_a_graph_serves_other_threads_for_as_long_as_its_own_lives(step, captures):
    infer, results, has_run, may_end = step[1], [], threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (results.append(infer()), has_run.set(), may_end.wait()), daemon=True)
    thread.start()
    assert has_run.wait(120)
    captures.clear()
    assert (torch.equal(infer(), results[0]), len(captures)) == (True, 0)
    may_end.set()
    thread.join()
    assert (all(torch.equal(infer(), results[0]) for _ in range(3)), len(captures)) == (True, 1)
