"""A card that runs out of memory or fails. The faults are raised where CUDA would raise them."""

import gc
import weakref
import zipfile
from types import SimpleNamespace

import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.loaded import LoadedEngine
from trt_ext.engines.reference_runner import ReferenceRunner, ReferenceSession
from trt_ext.errors import RunError, TrtExtError
from trt_ext.swap import setbacks
from trt_ext.swap.reasons import Why
from trt_ext.swap.weights import Weights
from trt_ext.utilities import Engine

FULL = torch.cuda.OutOfMemoryError("CUDA out of memory")
ILLEGAL = RuntimeError("CUDA error: an illegal memory access was encountered\nCUDA kernel errors might be late")


@pytest.fixture
def unet(reference):
    return tiny.unet()


@pytest.fixture
def swap(unet, tmp_path):
    tiny.engine_for(unet, tmp_path)
    with tiny.swapped(unet, tmp_path, "onnxruntime") as acceleration:
        yield acceleration


@pytest.mark.parametrize("checked", [False, True], ids=["in its check", "in mid-job"])
@pytest.mark.parametrize(
    ("owner", "method", "fault", "why"),
    [
        (ReferenceRunner, "session", FULL, Why.NO_MEMORY),
        (ReferenceSession, "run", FULL, Why.NO_MEMORY),
        (Weights, "for_shared_engine", FULL, Why.NO_MEMORY),
        (ReferenceSession, "run", RuntimeError("CUDA error: operation failed during capture"), Why.FAILED),
    ],
)
def test_pytorch_goes_on_and_only_the_next_job_tries_again(swap, unet, monkeypatch, checked, owner, method, fault, why):
    inputs, tries, resets = Inputs.random(unet, tiny.SHAPE), [], []
    if checked:
        tiny.assert_on_engine(swap, unet, "onnxruntime")
        next(iter(swap._swap._execution.engines.values()))._sessions.clear()

    def fail(*arguments):
        tries.append(1)
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, fail)
        patch.setattr(LoadedEngine, "release_memory", lambda engine: resets.append(engine))
        for _ in range(3):
            assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
    assert (len(tries), swap.reason.startswith(why.value), swap._swap._execution.engines) == (1, True, {})
    assert resets or owner is Weights
    swap._swap.refresh()
    tiny.assert_on_engine(swap, unet, "onnxruntime")


@pytest.mark.parametrize("checked", [False, True], ids=["in its check", "in mid-job"])
@pytest.mark.parametrize("relief", ["memory", "time"])
def test_on_a_full_card_jobs_do_not_try_again_until_there_is_hope(swap, unet, monkeypatch, checked, relief):
    inputs, tries, card = Inputs.random(unet, tiny.SHAPE), [], {"memory": 2**30, "time": 0}
    if checked:
        tiny.assert_on_engine(swap, unet, "onnxruntime")
    monkeypatch.setattr(setbacks, "is_tight", lambda device: True)
    held = weakref.WeakSet()  # the failing frames' memory
    free = SimpleNamespace(free_bytes=lambda device: card["memory"] - len(held) * 2**29)
    monkeypatch.setattr(setbacks, "memory", free)
    monkeypatch.setattr(setbacks, "time", SimpleNamespace(monotonic=lambda: card["time"]))

    def fail(*arguments):
        tries.append(1)
        held.add(_workspace := torch.empty(1))
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(ReferenceSession, "run", fail)
        for _ in range(3):
            swap._swap.refresh()
            assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
            card["memory"] += 2**20
    assert (len(tries), swap.reason.startswith(Why.NO_MEMORY.value)) == (1, True)
    card[relief] += 2**29
    swap._swap.refresh()
    tiny.assert_on_engine(swap, unet, "onnxruntime")


@pytest.mark.parametrize(
    ("owner", "method", "fault"),
    [(ReferenceRunner, "session", torch.cuda.OutOfMemoryError), (zipfile.ZipFile, "read", zipfile.BadZipFile)],
)
def test_the_memory_of_a_failed_call_is_free_at_once(unet, tmp_path, monkeypatch, owner, method, fault):
    """PyTorch needs it for the same call, long before the next garbage collection."""
    engine, held = Engine(tiny.engine_for(unet, tmp_path).path), weakref.WeakSet()

    def fail(*arguments):
        held.add(_workspace := torch.empty(1))
        raise fault

    def call():
        held.add(_copy_of_a_weight := torch.empty(1))
        engine.allocate_buffers()

    monkeypatch.setattr(owner, method, fail)
    gc.disable()
    try:
        try:
            call()
        except TrtExtError:
            while_handled = len(held)
        assert (while_handled, len(held)) == (1, 0)
    finally:
        gc.enable()


def test_an_error_that_poisons_cuda_asks_for_a_restart(swap, unet, monkeypatch, caplog):
    def refuse(*arguments, **options):
        raise ILLEGAL

    def poison(*arguments):
        monkeypatch.setattr(torch.Tensor, "item", refuse)
        raise ILLEGAL

    tiny.assert_on_engine(swap, unet, "onnxruntime")
    inputs = Inputs.random(unet, tiny.SHAPE)
    monkeypatch.setattr(ReferenceSession, "run", poison)
    with pytest.raises(RunError, match=r"illegal memory access was encountered\), and .* Restart"):
        inputs.through(unet)
    assert "Restart" in caplog.text
