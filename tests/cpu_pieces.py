"""What a `Schedule` needs of a GPU, on the CPU. TensorRT cannot run there, so ONNX Runtime runs the pieces."""

import ctypes
import math
from contextlib import contextmanager

import numpy as np
import onnxruntime
import torch

from trt_ext.engines.schedule import Shaped
from trt_ext.graph.nodes import GROUP_NORM

SCRATCH_BYTES = 1000


def array_at(address, shape):
    return np.ctypeslib.as_array((ctypes.c_float * math.prod(shape)).from_address(address)).reshape(shape)


class CpuPieces:
    """Like TensorRT's contexts, each holds one set of shapes, works on bare addresses and spoils its scratch memory."""

    device = torch.device("cpu")

    def __init__(self, file):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.sessions = [onnxruntime.InferenceSession(piece, options) for piece in file.pieces()]
        self.shapes, self.scratch, self.kernels_run, self.changes = {}, {}, set(), 0
        self.changed_at, self.given, self.ran_with = {}, {}, {}

    def reshape(self, step, inputs):
        session = self.sessions[step.piece]
        if self.given.get(step.piece) != inputs:
            self.given[step.piece] = inputs
            self.changes = self.changed_at[step.piece] = self.changes + 1
        shapes = self.shapes[step.piece] = {
            each.name: inputs.get(each.name, each.shape) for each in session.get_inputs()
        }
        results = session.run(None, {name: np.ones(shape, np.float32) for name, shape in shapes.items()})
        outputs = zip(session.get_outputs(), results, strict=True)
        return Shaped({each.name: (result.shape, "float32") for each, result in outputs}, SCRATCH_BYTES)

    def use_scratch(self, piece, address, size):
        assert address % 512 == 0  # TensorRT refuses any other, and keeps the memory that it had.
        self.scratch[piece] = address, size

    def run(self, step, address_of):
        session, (address, size) = self.sessions[step.piece], self.scratch[step.piece]
        assert size >= SCRATCH_BYTES
        self.ran_with[step.piece] = self.given[step.piece]
        ctypes.memset(address, 0xFF, size)
        feed = {name: array_at(address_of(step.names[name]), shape) for name, shape in self.shapes[step.piece].items()}
        for output, result in zip(session.get_outputs(), session.run(None, feed), strict=True):
            target = array_at(address_of(step.names[output.name]), result.shape)
            assert not any(np.shares_memory(target, each) for each in feed.values())
            target[...] = result
        self.kernels_run.update({*step.kernel.split()[:1]} - {GROUP_NORM})  # Ours needs a GPU.


class Stopwatch:
    """Replays by calling again. `times` gives the milliseconds of the nth kernel that is timed."""

    def __init__(self, times, is_reliable=True):
        self.times, self.timed, self.is_reliable = times, 0, lambda: is_reliable

    def record(self, work):
        work()
        return work

    def milliseconds(self, replay, count):
        for _ in range(count):
            replay()
        self.timed += 1
        return list(np.broadcast_to(self.times(self.timed - 1), count))


@contextmanager
def cudnn_on_the_cpu():
    """Gives torch's operator a CPU kernel, so that a call is still checked against its real schema."""

    def convolution(x, weight, padding, stride, dilation, groups, benchmark, deterministic, allow_tf32, *, out):
        result = torch.conv2d(x, weight, None, stride, padding, dilation, groups)
        assert (result.shape, out.is_contiguous(memory_format=torch.channels_last)) == (out.shape, True)
        return out.copy_(result)

    library = torch.library.Library("aten", "IMPL")
    library.impl("cudnn_convolution.out", convolution, "CPU")
    try:
        yield
    finally:
        del library
