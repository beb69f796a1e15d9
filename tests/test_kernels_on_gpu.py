"""Each library's kernel, inside a real CUDA graph."""

import os
import subprocess
import sys

import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import choices, schedule
from trt_ext.engines.contest import Standings
from trt_ext.engines.profile import Shape
from trt_ext.engines.tensorrt_session import GraphStopwatch
from trt_ext.swap.call import relative_error

pytestmark = pytest.mark.gpu
RUNNER = "tensorrt"


@pytest.mark.parametrize("fp8", [False, True], ids=["fp16", "fp8"])
@pytest.mark.parametrize(
    "winner", ["TensorRT", "cuDNN", "cuBLAS", "SDPA", "SDPA, efficient", "ours, by strips", "ours, by groups"]
)
def test_each_kernel_is_a_real_candidate_and_gives_the_result(winner, fp8, tmp_path, monkeypatch):
    unet, compete, left_out = tiny.unet(runner=RUNNER), schedule.compete, []

    def rigged(works, stopwatch, **more):
        ranking = compete(works, stopwatch, **more).ranking
        left_out.extend({winner} & works.keys() - {*ranking})
        return Standings(sorted(ranking, key=lambda name: name != winner), False)

    monkeypatch.setattr(schedule, "compete", rigged)
    inputs = Inputs.random(unet, Shape(2, 9, 11, 77))
    with tiny.swapped(unet, tmp_path, RUNNER, build=True, fp8=fp8) as swap:
        error = relative_error(inputs.through(unet), tiny.on_pytorch(unet, inputs))
    assert (swap.runner, swap.fp8_reason, left_out) == (RUNNER, None, [])
    assert any(who.startswith(f"{winner}:") for _, who in choices.winners(tmp_path))
    assert error < (0.06 if fp8 else tiny.TOLERANCE[RUNNER])


def test_a_second_start_times_nothing_and_gives_the_same_bits_with_and_without_a_check(tmp_path, monkeypatch):
    unet, timed, milliseconds, starts = tiny.unet(runner=RUNNER), [], GraphStopwatch.milliseconds, []
    inputs = Inputs.random(unet, tiny.SHAPE)

    def steady(*given):
        timed.append(1)
        times = milliseconds(*given)
        return [min(times)] * len(times)  # Other tests may be using the GPU.

    monkeypatch.setattr(GraphStopwatch, "milliseconds", steady)
    for _ in range(2):
        with tiny.swapped(unet, tmp_path, RUNNER, build=True):
            starts.extend((inputs.through(unet), len(timed)) for _ in range(2))
    assert all(torch.equal(result, starts[0][0]) and count == starts[0][1] > 0 for result, count in starts)


@pytest.mark.skipif("cudaMallocAsync" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", ""), reason="this is that run")
def test_captures_and_kernels_under_cuda_malloc(request):
    """The allocator is chosen when a process starts."""
    names = "kernels_on_gpu", "capture", "many_sizes", "presumption"
    files = [request.path.with_name(f"test_{name}.py") for name in names]
    command = [sys.executable, "-m", "pytest", "-m", "gpu and not whole_card", "-k", "not fp8", *files]
    subprocess.run(command, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}, check=True)
