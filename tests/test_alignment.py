"""Memory that TensorRT asks for lies where it demands. Like `cudaMallocAsync`, the CPU's allocator aligns to less."""

from types import SimpleNamespace

import pytest
import torch

from trt_ext.engines import memory
from trt_ext.onnx_import.runner import _output_allocator
from trt_ext.runtime.flavours import flavour

CPU, SIZES = torch.device("cpu"), range(1, 4000, 97)


@pytest.fixture(autouse=True)
def misaligned(monkeypatch):
    """Every block begins 256 bytes past a multiple of 512."""
    own = torch.empty

    def empty(size, **options):
        block = own(size + 512, **options)
        return block[(256 - block.data_ptr()) % 512 :][:size]

    monkeypatch.setattr(torch, "empty", empty)


def test_what_tensorrt_allocates_for_itself(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(synchronize=lambda: None))
    allocator = memory.allocator(flavour().trt, CPU)
    for size in SIZES:
        address = allocator.allocate_async(size, 512, 0, 0)
        assert (address % 512, len(allocator.blocks[address])) == (0, size)
        assert allocator.deallocate_async(address, 0)
    assert allocator.allocate_async(0, 512, 0, 0) is None
    assert not allocator.blocks


def test_an_output_whose_size_depends_on_the_data():
    allocator = _output_allocator(flavour().trt, CPU)
    for size in (0, *SIZES):
        address = allocator.reallocate_output_async("kept", 0, size, 512, 0)
        block = allocator.blocks["kept"]
        assert address == block.data_ptr() != 0
        assert address % 512 == 0 and len(block) >= size
