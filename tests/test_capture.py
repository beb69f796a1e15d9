"""Other threads use the GPU while a CUDA graph is captured, as a WebUI's do on Save or Apply settings."""

import threading

import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs, weights_of
from trt_ext.engines.schedule import Schedule
from trt_ext.engines.tensorrt_pieces import TensorRtPieces
from trt_ext.runtime.gpu import driver
from trt_ext.swap.call import relative_error
from trt_ext.utilities import Engine

pytestmark = pytest.mark.gpu
RUNNER = "tensorrt"


def torch_gc(synchronize=torch.cuda.synchronize):
    """One of its functions was looked up before the capture began."""
    synchronize()
    torch.cuda.empty_cache()
    torch.cuda.ipc_collect()


def wait_past_torch():
    torch.cuda.current_stream().query()  # It gives this thread the context.
    if status := driver().cuCtxSynchronize():
        raise RuntimeError(status)


def run_with_intruder(work, common_cache, monkeypatch):
    """Another thread does `work` in the middle of the first capture. Returns its errors, and the captures made."""
    unet, errors, captures, enqueue = tiny.unet(runner=RUNNER), [], [], Schedule.run
    tiny.engine_for(unet, common_cache, runner=RUNNER)

    def intrude():
        try:
            work()
        except RuntimeError as error:
            errors.append(error)

    intruder = threading.Thread(target=intrude)

    def counted(*arguments):
        if torch.cuda.is_current_stream_capturing():
            captures.append(0)
        enqueue(*arguments)

    def interrupted(*arguments, run=TensorRtPieces.run):
        if len(captures) == 1 and torch.cuda.is_current_stream_capturing():
            captures[0] += 1
            if captures[0] == 40:  # The libraries' kernels have memory of their own by now.
                intruder.start()
                intruder.join(1)
        run(*arguments)

    monkeypatch.setattr(Schedule, "run", counted)
    monkeypatch.setattr(TensorRtPieces, "run", interrupted)
    with tiny.swapped(unet, common_cache, RUNNER) as swap:
        for _ in range(3):
            tiny.assert_on_engine(swap, unet, RUNNER)
    intruder.join()
    assert torch.randn(9, device="cuda").isfinite().all()
    torch.empty(2**28, dtype=torch.uint8, device="cuda")
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved - 2**28
    return errors, len(captures)


def test_a_thread_that_synchronises_and_empties_the_cache_waits_for_the_capture(common_cache, monkeypatch):
    synchronize = torch._C._cuda_synchronize
    assert run_with_intruder(torch_gc, common_cache, monkeypatch) == ([], 1)
    assert torch._C._cuda_synchronize is synchronize


def test_a_capture_that_is_broken_all_the_same_is_made_again_and_torch_stays_usable(common_cache, monkeypatch):
    if torch.cuda.get_allocator_backend() != "native":
        pytest.skip("under cudaMallocAsync torch ends the process when it frees a broken capture's memory")
    errors, captures = run_with_intruder(wait_past_torch, common_cache, monkeypatch)
    assert (len(errors), captures) == (1, 2)


@pytest.mark.whole_card
def test_between_passes_no_size_keeps_a_buffer(tmp_path):
    unet, held = tiny.unet(runner=RUNNER), []
    tiny.engine_for(unet, tmp_path, runner=RUNNER)
    with tiny.swapped(unet, tmp_path, RUNNER) as swap:
        for height in (8, 9, 10, 8):
            inputs = Inputs.random(unet, tiny.SHAPE._replace(height=height))
            assert relative_error(inputs.through(unet), tiny.on_pytorch(unet, inputs)) < tiny.TOLERANCE[RUNNER]
            del inputs
            swap.release_memory()
            held.append(torch.cuda.memory_allocated())
    assert (swap.engine_calls, held) == (4, held[:1] * 4)


def test_callers_on_two_streams_take_turns_on_the_workspace(common_cache):
    unet, streams = tiny.unet(runner=RUNNER), [torch.cuda.Stream() for _ in range(2)]
    engine, weights = Engine(tiny.engine_for(unet, common_cache, runner=RUNNER).path), weights_of(unet)
    feeds = [Inputs.random(unet, tiny.SHAPE, seed).feed(unet) for seed in range(2)]
    expected = [engine.infer(feed, weights=weights)["latent"] for feed in feeds]
    torch.cuda.synchronize()
    results = []
    for stream, feed in [*zip(streams, feeds, strict=True)] * 10:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**7)  # both streams then have work waiting
            results.append(engine.infer(feed, weights=weights)["latent"])
    torch.cuda.synchronize()
    assert all(map(torch.equal, results, expected * 10))
