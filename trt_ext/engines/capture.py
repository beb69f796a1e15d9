"""Records CUDA graphs in a process whose other threads go on using the GPU.

A device-wide wait from any thread ends a capture with an error, in both threads. The WebUIs do that, or empty torch's
cache, when a user presses Save or Apply settings.
"""

from __future__ import annotations

import ctypes
import gc
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch

from ..errors import RunError
from ..runtime.gpu import driver
from . import allocations

# These of `torch._C` stand behind `synchronize`, `empty_cache` and `ipc_collect`, however a caller has imported those.
_BREAK_A_CAPTURE = (
    *("_cuda_synchronize", "_cuda_emptyCache", "_cuda_ipc_collect"),
    *("_accelerator_synchronizeDevice", "_accelerator_emptyCache"),
)
_THREAD_LOCAL_MODE = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_capturing = threading.RLock()
_of_this_thread = threading.local()
_log = logging.getLogger("trt_ext")


class BrokenCapture(RunError):
    """Something outside the work has ended the capture. Torch is usable again, and another try may succeed."""


class Graph(NamedTuple):
    """A CUDA graph, with what must outlive it beside the addresses that it was given."""

    recorded: torch.cuda.CUDAGraph
    allocations: dict[int, int]
    # It dies with the capturing thread, as cuDNN's plans do in older releases of torch. A WebUI ends idle threads.
    thread: weakref.ref[Any]

    @property
    def is_intact(self) -> bool:
        return self.thread() is not None and allocations.now_at(self.allocations) == self.allocations

    def replay(self) -> None:
        self.recorded.replay()


class Pool:
    """The memory that PyTorch's kernels take inside CUDA graphs. It goes back once nobody holds this or its graphs.

    They are captured on a stream that runs nothing else. The scratch memory that cuBLAS keeps for that stream is then
    in the pool too, where no other work can be given it while a graph still uses it.
    """

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self._stream, self._id = stream, torch.cuda.graph_pool_handle()
        self._first = self.capture(self._trifle)  # torch ends a pool that has no graph

    def capture(self, work: Callable[[], object]) -> Graph:
        """Raises `BrokenCapture`, or whatever `work` raises by its own fault."""
        graph = torch.cuda.CUDAGraph()
        with _other_threads_waiting(), _no_garbage_collection(), torch.cuda.stream(self._stream):
            _free_cublas_memory_outside_pools()
            graph.capture_begin(self._id, capture_error_mode="thread_local")
            try:
                work()
                tied_to = allocations.in_capture(self._stream.cuda_stream)
            finally:
                _free_cublas_memory_outside_pools()
                self._end(graph)
        return Graph(graph, tied_to, weakref.ref(vars(_of_this_thread).setdefault("token", set())))

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError as error:
            # Torch's allocator and random generator now take the capture to be still running, and nothing but a
            # `capture_end` that succeeds tells them otherwise. So the driver begins another for this graph to end.
            _log.debug("A CUDA graph's capture was broken.", exc_info=True)
            if driver().cuStreamBeginCapture_v2(ctypes.c_void_p(self._stream.cuda_stream), _THREAD_LOCAL_MODE) == 0:
                with suppress(RuntimeError):  # the first launch may still report the old error
                    self._trifle()
                with suppress(RuntimeError):  # newer releases of torch have cleared up by themselves
                    graph.capture_end()
            cause = str(error).partition("\n")[0]
            raise BrokenCapture(f"A CUDA graph could not be recorded ({cause}). Try again.") from None

    def _trifle(self) -> None:
        """Torch warns of a graph that is empty."""
        torch.zeros(1, device=self._stream.device)


def _free_cublas_memory_outside_pools() -> None:
    """The cudaMallocAsync allocator has no pools, so a graph could outlive the scratch memory that cuBLAS keeps.

    Freed before a capture and at its end, that memory is allocated and freed by the graph itself.
    """
    if torch.cuda.get_allocator_backend() != "native":
        torch._C._cuda_clearCublasWorkspaces()


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """It could destroy anybody's old CUDA graph, which is not allowed during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def _other_threads_waiting() -> Iterator[None]:
    """For this long, torch's functions that would break a capture wait for its end."""

    def waiting(function: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with _capturing:
                return function(*args, **kwargs)

        return wrapper

    with _capturing:
        originals = {name: getattr(torch._C, name) for name in _BREAK_A_CAPTURE if hasattr(torch._C, name)}
        vars(torch._C).update({name: waiting(function) for name, function in originals.items()})
        try:
            yield
        finally:
            vars(torch._C).update(originals)
