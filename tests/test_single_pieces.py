"""What runs a transformer's pieces and attentions on a GPU, here on bare addresses of the CPU."""

import functools
import random

import pytest
import torch
from cpu_pieces import CpuPieces, Stopwatch
from torch.nn import functional

from trt_ext.engines import memory
from trt_ext.engines.archive import EngineFile
from trt_ext.engines.attention import attend_fastest
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.choices import Choices
from trt_ext.engines.profile import Profile
from trt_ext.engines.single_pieces import Lanes, launches
from trt_ext.engines.toolchain import Toolchain
from trt_ext.engines.torch_kernels import HostAttention, by_head
from trt_ext.models.architecture import Dit

WIDTH = 128


class Bench:
    def __init__(self, file):
        self.program, self.made = file.program, []
        scratch = functools.cache(lambda size: memory.scratch(size, CpuPieces.device))
        self.lanes = Lanes(lambda: self.made.append(CpuPieces(file)) or self.made[-1], scratch)

    def run(self, name, *operands, out):
        for launch in launches(self.program, name, operands, out):
            self.lanes.run(self.program.steps[self.program.made_at[name]], launch)
        return out

    def add(self, length):
        x, y, gate = torch.randn(2, length, WIDTH), torch.randn(2, length, WIDTH), torch.randn(2, 1, WIDTH)
        torch.testing.assert_close(self.run("add", x, y, gate, out=torch.empty_like(x)), x + y * gate)

    @property
    def changes(self):
        return sum(lane.changes for lane in self.made)


@pytest.fixture
def bench(common_cache):
    torch.manual_seed(0)
    design, toolchain = Dit("flux", WIDTH, 2 * WIDTH), Toolchain.current("onnxruntime")
    return Bench(EngineFile(EngineCache(common_cache).build(design, Profile.default("flux"), toolchain).path))


def test_operands_may_be_strided_misaligned_or_shared_by_the_rows(bench):
    x, vectors = torch.randn(3, WIDTH, 5).transpose(1, 2), torch.randn(1, 1, 2 * WIDTH + 1)
    shift, scale = vectors[..., 1:].chunk(2, dim=2)
    joint = torch.zeros(3, 9, WIDTH)
    bench.run("modulate", x, shift, scale, out=joint[:, 2:7])
    expected = functional.layer_norm(x, (WIDTH,), eps=1e-6) * (1 + scale) + shift
    torch.testing.assert_close(joint, functional.pad(expected, (0, 0, 2, 2)), rtol=1e-4, atol=1e-4)


def test_the_lengths_of_a_pass_keep_their_contexts_and_the_next_pass_takes_them_over(bench):
    for number, lengths in enumerate([(3, 8, 11), (4, 9, 13), (5, 6, 11)], start=1):
        for length in lengths * 3:
            bench.add(length)
        assert (len(bench.made), bench.changes) == (3, 3 * number)
        bench.lanes.end_pass()


def test_any_order_of_lengths_is_right_with_few_contexts(bench):
    choose = random.Random(0)
    for _ in range(120):
        bench.add(choose.randint(1, 14))
        if choose.random() < 0.03:
            bench.lanes.end_pass()
    assert len(bench.made) == 8


def sdpa(q, k, v, heads):
    return by_head(functional.scaled_dot_product_attention, q, k, v, heads)


@pytest.mark.parametrize(("factor", "is_used"), [(1.01, True), (2, False)])
def test_the_hosts_attention_runs_where_it_is_fastest_and_right(tmp_path, factor, is_used):
    host = HostAttention("sage", lambda *given: factor * sdpa(*given))
    stopwatch, timed = Stopwatch(lambda index: 1 / (1 + index)), []
    for length in (12, 13):  # The second is of the same class, and comes after a restart.
        qkv = torch.randn(3, 2, length, 2 * WIDTH).unbind()
        result = attend_fastest(Choices(tmp_path / "a.engine", "a GPU"), stopwatch, host, 2, *qkv)
        torch.testing.assert_close(result, (factor if is_used else 1) * sdpa(*qkv, 2))
        timed.append(stopwatch.timed)
    assert timed[0] == timed[1] > 1


def test_an_attention_that_refuses_a_size_gives_way_to_the_next(tmp_path):
    def fussy(q, *more):
        assert q.shape[1] == 12
        return sdpa(q, *more)

    choices, stopwatch = Choices(tmp_path / "a.engine", "a GPU"), Stopwatch(lambda index: 1 / (1 + index))
    for length in (12, 13):
        qkv = torch.randn(3, 2, length, 2 * WIDTH).unbind()
        result = attend_fastest(choices, stopwatch, HostAttention("fussy", fussy), 2, *qkv)
        torch.testing.assert_close(result, sdpa(*qkv, 2))
