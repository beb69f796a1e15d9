"""GPU memory for engines, all of it from torch's allocator, so that the host sees it and can reuse it."""

from __future__ import annotations

import functools
import math
import threading
import weakref
from bisect import insort
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from ..runtime.gpu import free_memory, trim_graph_memory
from .capture import BrokenCapture, Pool
from .program import Sizes

_ALIGNMENT = 512  # TensorRT demands it of scratch memory, which may lie at any buffer's place in a workspace.
_DRIVER_BYTES = 2**30
_NEARLY_FULL_BYTES = 2 * 2**30
_SPILLING_BYTES = 256 * 2**20
_IDLE_BYTES = 512 * 2**20  # So much of a desktop's and a browser's VRAM, Windows can take from them at no cost to us.


class _PoolUser(Protocol):
    def drop_graph(self) -> None:
        """Frees this shape's CUDA graph and its hold on the memory pool."""


class Workspace:
    """One block of temporary memory for all the engines on a device, whose users take turns on it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.lock = threading.RLock()
        self._block: torch.Tensor | None = None
        self._last_caller = self.stream  # It follows all work of the engines so far.
        self._owner = self.stream  # the stream on which torch will hand the block out again
        self._capturing, self._beside = torch.cuda.Stream(device), torch.cuda.Stream(device)
        self._pool: Pool | None = None
        # The views into the block that each session has made. They must go with it.
        self.views: weakref.WeakKeyDictionary[Any, dict[str, torch.Tensor]] = weakref.WeakKeyDictionary()
        self.pool_users: weakref.WeakSet[_PoolUser] = weakref.WeakSet()

    @property
    def address(self) -> int | None:
        return None if self._block is None else self._block.data_ptr()

    @property
    def has_pool(self) -> bool:
        return self._pool is not None

    def join(self) -> None:
        """Puts the current stream in line with all earlier work of the engines. Hold the lock.

        A stream that also came last is in line already, so a steady step starts without a wait.
        """
        if current_stream(self.device) != self._last_caller.cuda_stream:
            caller = torch.cuda.current_stream(self.device)
            caller.wait_stream(self._last_caller)
            self._last_caller = caller

    @contextmanager
    def own_stream(self) -> Iterator[None]:
        """Makes the workspace's stream the current one, between the joined caller's earlier and later work."""
        self.stream.wait_stream(self._last_caller)
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            self._last_caller.wait_stream(self.stream)

    def synchronize(self) -> None:
        self._last_caller.synchronize()

    def beside(self) -> torch.cuda.Stream:
        """A stream that follows the caller's work so far, and runs beside an engine that is started afterwards."""
        self._beside.wait_stream(torch.cuda.current_stream(self.device))
        return self._beside

    def pool(self) -> Pool:
        with self.lock:
            try:
                self._pool = self._pool or Pool(self._capturing)
            except BrokenCapture:
                self._pool = Pool(self._capturing)
            return self._pool

    def block(self, size: int) -> torch.Tensor:
        """At least `size` bytes. What an earlier call left in them is void."""
        if self._block is None or self._block.numel() < size:
            self.release()
            self._block = scratch(max(size, _ALIGNMENT), self.device)
            self._owner = torch.cuda.current_stream(self.device)
        return self._block

    def release(self) -> None:
        with self.lock:
            if self._block is not None:
                self._owner.wait_stream(self._last_caller)
                self._block = None
                self.views.clear()

    def vacate(self) -> None:
        """Also gives back all that graphs have taken. Hosts count an idle pool as free, though nothing fits there."""
        with self.lock:
            self.synchronize()
            while self.pool_users:
                self.pool_users.pop().drop_graph()
            self.release()
            # cuBLAS's scratch memory lies in the pool. It would stay there, and serve the graphs of the next pool.
            torch._C._cuda_clearCublasWorkspaces()
            self._pool = None
            torch.cuda.empty_cache()
            trim_graph_memory(self.device.index or 0)


@functools.cache
def workspace(device: torch.device) -> Workspace:
    return Workspace(device)


def current_stream(device: torch.device) -> int:
    """Its handle. Making a `torch.cuda.Stream` of it takes longer than launching a kernel."""
    return torch._C._cuda_getCurrentRawStream(torch.cuda.current_device() if device.index is None else device.index)


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def lay_out(sizes: Mapping[str, int], lifetimes: Mapping[str, tuple[int, int]]) -> tuple[dict[str, int], int]:
    """An offset for each buffer, and the total. Buffers overlap only where their spans of steps do not."""
    offsets: dict[str, int] = {}
    in_use: dict[tuple[int, int], int] = {}  # for each span of bytes, a bit for each step
    spans: list[tuple[int, int]] = []  # the same, in order. They are few, since most buffers take an earlier one's.
    for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
        (first, last), size, offset = lifetimes[name], aligned(sizes[name]), 0
        steps = (2 << last) - (1 << first)
        for span in spans:
            if offset + size <= span[0]:
                break
            if span[1] > offset and in_use[span] & steps:
                offset = span[1]
        offsets[name], span = offset, (offset, offset + size)
        if span not in in_use:
            insort(spans, span)
        in_use[span] = in_use.get(span, 0) | steps
    return offsets, max((end for _, end in spans), default=0)


def typed_view(block: torch.Tensor, dtype: torch.dtype, shape: Sizes, offset: int = 0) -> torch.Tensor:
    """A part of a block of bytes."""
    return block[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def free_bytes(device: torch.device) -> int:
    """What could be allocated now, counting what torch has cached."""
    return unclaimed_bytes(device) + _cached_bytes(device)


def unclaimed_bytes(device: torch.device) -> int:
    """What no program holds. On Windows, CUDA counts as free what it could push out of VRAM, and NVML does not."""
    by_cuda, by_nvml = torch.cuda.mem_get_info(device)[0], free_memory(device.index or 0)
    return by_cuda if by_nvml is None else min(by_cuda, by_nvml)


def may_spill(device: torch.device) -> bool:
    """Whether Windows may be keeping tensors in RAM, so that no timing can be believed."""
    return device.type == "cuda" and free_bytes(device) < _SPILLING_BYTES


def allocate(size: int, device: torch.device) -> torch.Tensor:
    """Raises `OutOfMemoryError` also on Windows, whose driver would give slow RAM instead."""
    if device.type == "cuda" and _cached_bytes(device) < size and (free := free_bytes(device)) + _IDLE_BYTES < size:
        raise torch.cuda.OutOfMemoryError(f"{size >> 20} MiB of VRAM are needed, and {free >> 20} MiB are free.")
    return torch.empty(size, dtype=torch.uint8, device=device)


def scratch(size: int, device: torch.device) -> torch.Tensor:
    """Bytes that are aligned as `cudaMalloc`'s, the most that TensorRT demands. `cudaMallocAsync` gives only 256."""
    block = allocate(size + _ALIGNMENT, device)
    return block[-block.data_ptr() % _ALIGNMENT :][:size]


def _cached_bytes(device: torch.device) -> int:
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    return stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"] if stats else 0


def vacate_if_short(device: torch.device, host_offloads: bool) -> None:
    """Each CUDA graph is then captured anew, as it is anyway when a host that is short of memory moves its weights."""
    has_pool = device.type == "cuda" and workspace(device).has_pool
    if has_pool and (host_offloads or free_bytes(device) < _NEARLY_FULL_BYTES):
        workspace(device).vacate()


def leave_room_for_driver(device: torch.device) -> None:
    """Kernels and CUDA graphs get their memory from the driver, which cannot take it out of torch's cache."""
    if unclaimed_bytes(device) < _DRIVER_BYTES:
        with workspace(device).lock:  # not during another thread's capture
            torch.cuda.empty_cache()


@functools.cache  # TensorRT calls it until its last object is gone, so it is never dropped
def allocator(trt: Any, device: torch.device) -> Any:
    """What TensorRT allocates by itself: chiefly the weights of a baked engine."""

    class Allocator(trt.IGpuAsyncAllocator):
        def __init__(self) -> None:
            trt.IGpuAsyncAllocator.__init__(self)
            self.blocks: dict[int, torch.Tensor] = {}

        def allocate_async(self, size: int, alignment: int, flags: int, stream: int) -> int | None:
            if not size:
                return None
            try:
                block = scratch(size, device)
            except torch.cuda.OutOfMemoryError:
                return None
            # torch may hand out a block that work on its stream still uses; TensorRT fills it on another.
            torch.cuda.current_stream(device).synchronize()
            self.blocks[block.data_ptr()] = block
            return block.data_ptr()

        def deallocate_async(self, address: int, stream: int) -> bool:
            self.blocks.pop(address, None)
            return True

    return Allocator()
