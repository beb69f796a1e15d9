"""What we take of VRAM is back before the host decodes, since that is where an offloading host has its peak."""

import gc

import accelerate
import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import memory
from trt_ext.swap.call import relative_error
from trt_ext.swap.stamp import digest

pytestmark = [pytest.mark.gpu, pytest.mark.whole_card]
RUNNER = "tensorrt"
TRIFLE = 2**17  # A loaded engine keeps 64 KiB, and torch a little from its first capture on.


def held():
    """It always counts the host's own scratch memory for cuBLAS, which may have been freed with ours."""
    x = torch.ones(64, 64, dtype=torch.float16, device="cuda")
    torch.nn.functional.linear(x @ x, x, x[0])
    gc.collect()
    return torch.cuda.memory_allocated()


def assert_nothing_is_held(before):
    assert -TRIFLE < held() - before < TRIFLE
    torch.cuda.empty_cache()
    if torch.cuda.get_allocator_backend() == "native":
        assert not [each for each in torch.cuda.memory_snapshot() if any(each["segment_pool_id"])]


@pytest.fixture
def unet(common_cache):
    unet = tiny.unet(runner=RUNNER)
    tiny.engine_for(unet, common_cache, runner=RUNNER)
    memory.workspace(unet.device).vacate()  # What an earlier test has left would hide what this one does.
    return unet


@pytest.mark.parametrize("offloaded", ["mid_block.resnets.0.conv1", ""], ids=["one layer", "all layers"])
def test_after_a_pass_on_offloaded_weights_nothing_is_held(offloaded, unet, common_cache):
    inputs, device = Inputs.random(unet, tiny.SHAPE), unet.device
    accelerate.cpu_offload(unet.get_submodule(offloaded), execution_device=device)
    expected = inputs.through(unet).cpu()
    before = held()
    with tiny.swapped(unet, common_cache, RUNNER) as swap:
        for _ in range(2):
            for _ in range(3):
                assert relative_error(inputs.through(unet).cpu(), expected) < tiny.TOLERANCE[RUNNER]
            swap.release_memory()
            assert swap.share > 0.8
            assert_nothing_is_held(before)


def test_switching_off_gives_everything_back(unet, common_cache):
    inputs = Inputs.random(unet, tiny.SHAPE)
    inputs.through(unet)
    before = held()
    with tiny.swapped(unet, common_cache, RUNNER) as swap:
        for _ in range(3):
            tiny.assert_on_engine(swap, unet, RUNNER, inputs=inputs)
    assert_nothing_is_held(before)


def test_comparing_two_maps_takes_less_than_one_of_them():
    expected = torch.randn(2, 640, 128, 128, dtype=torch.float16, device="cuda")
    result = (1.25 * expected).contiguous(memory_format=torch.channels_last)
    torch.cuda.reset_peak_memory_stats()
    assert relative_error(result, expected) == pytest.approx(0.25, abs=1e-4)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < expected.nbytes


def test_a_checkpoint_stays_the_same_one_whichever_layers_are_offloaded():
    weights = list(tiny.unet(runner=RUNNER).parameters())
    placed = ([each.cpu() if index % step else each for index, each in enumerate(weights)] for step in (1, 2, 3))
    assert {digest(each) for each in placed} == {digest(each.cpu() for each in weights)} != {digest(weights[1:])}
