"""TensorRT's and PyTorch's kernels for attention and products: either gives the result, and the choice is kept."""

import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import memory, torch_kernels
from trt_ext.swap.call import relative_error

RUNNER = "tensorrt"


def test_a_large_attention_is_made_by_rows_in_the_given_memory(monkeypatch):
    q, k, v = (torch.randn(3, length, 16) for length in (5, 7, 7))
    whole = torch_kernels.run("attention 2", out := torch.zeros_like(q), q, k, v)
    monkeypatch.setattr(torch_kernels, "_LARGEST_RESULT", 0)
    assert torch_kernels.run("attention 2", out, q, k, v) is out is not whole
    torch.testing.assert_close(out, whole)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True], ids=["fp16", "fp8"])
def test_either_kernel_gives_the_result(fp8, common_cache, monkeypatch):
    unet, ran, run, errors = tiny.unet(runner=RUNNER), set(), torch_kernels.run, []
    inputs = Inputs.random(unet, tiny.SHAPE)
    monkeypatch.setattr(torch_kernels, "run", lambda kernel, *given: ran.add(kernel.split()[0]) or run(kernel, *given))
    for on_torch in (False, True):
        monkeypatch.setattr(torch_kernels.Choices, "prefers_torch", lambda *given, on_torch=on_torch: on_torch)
        with tiny.swapped(unet, common_cache, RUNNER, build=True, fp8=fp8) as swap:
            errors.append(relative_error(inputs.through(unet), tiny.on_pytorch(unet, inputs)))
        assert (swap.runner, swap.fp8_reason) == (RUNNER, None)
        assert ran == ({"attention", "product", *["fp8-product"] * fp8} if on_torch else set())
    assert max(errors) < (0.06 if fp8 else tiny.TOLERANCE[RUNNER])


@pytest.mark.gpu
def test_a_second_start_times_nothing_and_gives_the_same_bits(tmp_path, monkeypatch):
    unet, timed, milliseconds, starts = tiny.unet(runner=RUNNER), [], torch_kernels._milliseconds, []
    inputs = Inputs.random(unet, tiny.SHAPE)
    monkeypatch.setattr(torch_kernels, "_milliseconds", lambda *given: timed.append(1) or milliseconds(*given))
    for _ in range(2):
        with tiny.swapped(unet, tmp_path, RUNNER, build=True):
            starts.append((inputs.through(unet), len(timed)))
    assert torch.equal(starts[0][0], starts[1][0])
    assert starts[0][1] == starts[1][1] > 0


@pytest.mark.gpu
@pytest.mark.whole_card
def test_a_choice_forced_by_a_full_card_is_not_kept(tmp_path):
    def short_of_memory():
        torch.empty(2**50, dtype=torch.uint8, device="cuda")

    choices, pool = (
        torch_kernels.Choices(tmp_path / "a.engine", "card"),
        memory.workspace(torch.device("cuda", 0)).pool(),
    )
    large = torch.ones(4096, 4096, device="cuda")
    assert not choices.prefers_torch("case", large.clone, short_of_memory, pool)
    assert choices.prefers_torch("case", large.exp, large[0].exp, pool)
