"""GPU memory for engines, all of it from torch's allocator, so that the host sees it and can reuse it."""

from __future__ import annotations

import functools
import threading
from collections.abc import Mapping
from typing import Any

import torch

from .binding import ALIGNMENT


class Workspace:
    """One stream and one block of temporary memory for all the engines on a device. They run one at a time."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        self.lock = threading.RLock()
        self._block: torch.Tensor | None = None
        self._owner = self.stream  # the stream on which torch will hand the block out again

    def address(self, size: int) -> int:
        """The start of at least `size` bytes. What an earlier call left in them is void."""
        if self._block is None or len(self._block) < size:
            self.release()
            self._block = torch.empty(max(size, ALIGNMENT), dtype=torch.uint8, device=self.device)
            self._owner = torch.cuda.current_stream(self.device)
        return self._block.data_ptr()

    def release(self) -> None:
        with self.lock:
            if self._block is not None:
                self._owner.wait_stream(self.stream)
                self._block = None


@functools.cache
def workspace(device: torch.device) -> Workspace:
    return Workspace(device)


def lay_out(sizes: Mapping[str, int], lifetimes: Mapping[str, tuple[int, int]]) -> tuple[dict[str, int], int]:
    """An offset for each buffer, and the total. Buffers overlap only where their spans of steps do not."""
    placed: dict[str, tuple[int, int]] = {}
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        first, last = lifetimes[name]
        size, offset = -(-sizes[name] // ALIGNMENT) * ALIGNMENT, 0
        rivals = [
            span for other, span in placed.items() if lifetimes[other][0] <= last and first <= lifetimes[other][1]
        ]
        for start, end in sorted(rivals):
            if offset + size <= start:
                break
            offset = max(offset, end)
        placed[name] = (offset, offset + size)
    return {name: start for name, (start, _) in placed.items()}, max((end for _, end in placed.values()), default=0)


def free_bytes(device: torch.device) -> int:
    """What could be allocated now, counting what torch has cached."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


@functools.cache  # TensorRT calls it until its last object is gone, so it is never dropped
def allocator(trt: Any, device: torch.device) -> Any:
    """What TensorRT allocates by itself: chiefly the weights of a baked engine."""

    class Allocator(trt.IGpuAsyncAllocator):
        def __init__(self) -> None:
            trt.IGpuAsyncAllocator.__init__(self)
            self.blocks: dict[int, torch.Tensor] = {}

        def allocate_async(self, size: int, alignment: int, flags: int, stream: int) -> int | None:
            try:
                block = torch.empty(size, dtype=torch.uint8, device=device)
            except torch.cuda.OutOfMemoryError:
                return None
            # torch may hand out a block that work on its stream still uses; TensorRT fills it on another.
            torch.cuda.current_stream(device).synchronize()
            self.blocks[block.data_ptr()] = block
            return block.data_ptr() or None

        def deallocate_async(self, address: int, stream: int) -> bool:
            self.blocks.pop(address, None)
            return True

    return Allocator()
