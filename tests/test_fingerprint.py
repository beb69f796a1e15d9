"""A fingerprint depends on every value and its place, and on nothing else."""

from itertools import combinations

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from trt_ext.cli.pytorch import Inputs
from trt_ext.engines import fingerprint as module
from trt_ext.engines.fingerprint import fingerprint
from trt_ext.swap.call import relative_error

SHAPES = [(5,), (4, 1), (2, 3), (2, 6), (3, 8), (2, 4, 3, 3)]


def of(*tensors, dtype="float16"):
    return fingerprint(range(len(tensors)), tensors.__getitem__, dtype)


def seeded(*shapes):
    return [torch.randn(shape, generator=torch.Generator().manual_seed(seed)) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_any_two_values_that_trade_places_or_signs_give_another(dtype):
    shapes = [torch.Size(shape) for shape in SHAPES[:-1]]
    sizes = [shape.numel() for shape in shapes]
    values = torch.arange(1.0, sum(sizes) + 1)
    variants = [values]
    for pair in map(list, combinations(range(len(values)), 2)):
        traded, negated = values.clone(), values.clone()
        traded[pair], negated[pair] = values[pair[::-1]], -values[pair]
        variants += [traded, negated]
    prints = {of(*map(torch.Tensor.view, each.split(sizes), shapes), dtype=dtype) for each in variants}
    assert len(prints) == len(variants)


def test_channels_rows_and_tensors_in_another_order_give_another():
    a, b = seeded((8, 8, 3, 3), (8, 8, 3, 3))
    others = [a.roll(4, 1), a.flip(1), a.roll(1, 0), a.flip(2), a.transpose(0, 1), a.transpose(2, 3)]
    prints = [of(a, b), of(b, a), of(torch.cat([a, b])), *(of(other, b) for other in others)]
    assert len(set(prints)) == len(prints)


def test_it_ignores_how_the_values_lie_in_memory_and_changes_none(monkeypatch):
    weights = [weight.half() for weight in seeded(*SHAPES, (8, 4, 1, 1), ())]
    before, wanted = [weight.clone() for weight in weights], of(*weights)
    shifted = [torch.cat([w.new_zeros(1), w.flatten()])[1:].view(w.shape) for w in weights]
    turned = [w.transpose(0, 1).contiguous().transpose(0, 1) if w.ndim > 1 else w for w in weights]
    assert of(*shifted) == of(*turned) == of(*(weight.float() for weight in weights)) == wanted
    monkeypatch.setattr(module, "_WORDS_AT_ONCE", 5)
    assert of(*weights) == wanted
    assert all(map(torch.equal, weights, before))


def test_stored_engines_can_rely_on_it_with_any_torch():
    weights = [torch.arange(torch.Size(shape).numel()).view(shape) / 8 - 1 for shape in SHAPES]
    assert of(*weights) == "9e7e8cdeac89f0e57824d7fa4d8e9be3"


def test_it_takes_few_kernels_for_each_tensor_and_no_large_temporary():
    class Counted(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if not operator.is_view:
                sizes.append(result.numel() * result.element_size())
            return result

    counts = []
    for weights in (
        [torch.ones(64, 64).half()] * 10,
        [torch.ones(64, 64).half()] * 110,
        [torch.ones(5120, 5120).half()],
    ):
        sizes = []
        with Counted():
            of(*weights)
        counts.append(len(sizes))
    assert counts[1] - counts[0] == 3 * 100
    assert max(sizes) <= 32 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_gpu_gives_the_same(dtype):
    weights = seeded(*SHAPES, (1280, 2560, 3, 3))
    assert of(*(weight.cuda() for weight in weights), dtype=dtype) == of(*weights, dtype=dtype)


def test_a_baked_engine_does_not_run_for_reordered_channels(runner, tmp_path):
    unet = tiny.unet(runner=runner)
    tiny.engine_for(unet, tmp_path, runner=runner, baked=True)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        tiny.assert_on_engine(swap, unet, runner)
    unet.conv_out.weight.copy_(unet.conv_out.weight.roll(4, 1))
    inputs = Inputs.random(unet, tiny.SHAPE)
    with tiny.swapped(unet, tmp_path, runner) as swap:
        assert relative_error(inputs.through(unet), tiny.on_pytorch(unet, inputs)) < tiny.TOLERANCE[runner]
        assert swap.runner == "pytorch"
