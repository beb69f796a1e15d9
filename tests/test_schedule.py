"""The memory plan and the libraries' kernels that a GPU runs, on the CPU and against diffusers."""

import cpu_pieces
import features
import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs, weights_of
from trt_ext.engines import choices, memory, torch_kernels
from trt_ext.engines.archive import EngineFile
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile, Shape
from trt_ext.engines.schedule import Schedule
from trt_ext.engines.shallow import parts_of
from trt_ext.engines.toolchain import Toolchain
from trt_ext.engines.torch_kernels import HostAttention, KernelOptions
from trt_ext.hosts.diffusers.rules import rules_for
from trt_ext.hosts.pictures import PictureTranslator
from trt_ext.models.table import MODELS
from trt_ext.models.unet.graph import deep_features_join
from trt_ext.models.unet.live import recognise_module
from trt_ext.swap.call import relative_error

KINDS = {"attention", "convolution", "product"}
# TensorRT's piece is always timed last.
FIRST_WINS, LAST_WINS = (lambda index: 1 + index), (lambda index: 1 / (1 + index))
ANY_KERNEL = KernelOptions()


@pytest.fixture(autouse=True)
def _cudnn():
    with cpu_pieces.cudnn_on_the_cpu():
        yield


class Card:
    """One start of one engine."""

    def __init__(self, entry, folder, times=FIRST_WINS):
        file = EngineFile(entry.path)
        self.program, self.pieces, self.stopwatch = (
            file.program,
            cpu_pieces.CpuPieces(file),
            cpu_pieces.Stopwatch(times),
        )
        self.choices = choices.Choices(folder / entry.path.name, "card")

    def plan(self, feed, options=ANY_KERNEL, part=None):
        program = part or self.program
        shapes = {name: tuple(feed[name].shape) for name in program.inputs}
        return Schedule(program, self.pieces, shapes, self.choices, options, holds_ends=True), program

    def run(self, feed, weights, options=ANY_KERNEL, part=None, planned=None):
        schedule, program = planned or self.plan(feed, options, part)
        block = memory.scratch(schedule.bytes, torch.device("cpu")).fill_(0xFF)
        ends = schedule.ends_in(block)
        for name in program.inputs:
            ends[name].copy_(feed[name])
        for rehearses in (not schedule.has_contests, False):  # The second run is the one that a GPU captures.
            self.pieces.kernels_run.clear()
            schedule.run(block, {**weights, **ends}, self.stopwatch, rehearses)
        self.choices.save()
        return [ends[name].clone() for name in program.outputs]


@pytest.fixture(scope="module")
def unet():
    return tiny.unet()


@pytest.fixture
def entry(unet, common_cache):
    return tiny.engine_for(unet, common_cache)


def assert_right(card, unet, shape=tiny.SHAPE, options=ANY_KERNEL):
    inputs = Inputs.random(unet, shape)
    (result,) = card.run(inputs.feed(unet), weights_of(unet), options)
    assert relative_error(result, inputs.through(unet)) < 1e-4
    return result


@pytest.mark.parametrize(("times", "on_tensorrt"), [(FIRST_WINS, set()), (LAST_WINS, KINDS)], ids=["torch", "pieces"])
@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_a_unet_is_right_whichever_kernels_win(family, times, on_tensorrt, tmp_path):
    unet = tiny.unet(tiny.FAMILIES[family])
    card = Card(tiny.engine_for(unet, tmp_path), tmp_path, times)
    assert_right(card, unet, Shape(3, 11, 9, 154))
    assert card.pieces.kernels_run == on_tensorrt


def test_tiling_is_right_on_the_libraries_kernels(tmp_path):
    unet = tiny.unet()
    features.tile(unet)
    with tiny.swapped(unet, tmp_path, "onnxruntime", build=True):
        Inputs.random(unet, tiny.SHAPE).through(unet)
    assert_right(Card(EngineCache(tmp_path).entries()[0], tmp_path), unet, Shape(1, 7, 9, 77))


@pytest.mark.parametrize(("half", "sizes"), [("decoder", (1, 4, 3, 2)), ("encoder", (1, 3, 24, 16))])
def test_a_vae_is_right_on_the_libraries_kernels(half, sizes, tmp_path):
    module = getattr(tiny.vae((8, 16, 16, 16), norm_num_groups=2).requires_grad_(False), half)
    translator = PictureTranslator(module, MODELS[f"vae-{half}"], rules_for([1]))
    call = translator.call_for(translator.new_watch().look(), module.forward, torch.randn(sizes))
    card = Card(EngineCache(tmp_path).build(call.design, Profile.default("vae"), Toolchain("onnxruntime")), tmp_path)
    assert relative_error(call.answer(card.run(call.feed(), call.network)), call.on_pytorch()) < 1e-4
    assert card.pieces.kernels_run == set()


def test_a_size_that_was_planned_earlier_sets_the_shared_contexts_back(unet, entry, tmp_path):
    card, inputs = Card(entry, tmp_path, LAST_WINS), Inputs.random(unet, tiny.SHAPE)
    planned = card.plan(inputs.feed(unet))
    assert_right(card, unet, Shape(1, 5, 13, 154))
    (result,) = card.run(inputs.feed(unet), weights_of(unet), planned=planned)
    assert relative_error(result, inputs.through(unet)) < 1e-4


def test_before_a_replay_each_piece_that_had_other_shapes_runs_at_its_own_again(unet, entry, tmp_path):
    card, inputs = Card(entry, tmp_path), Inputs.random(unet, tiny.SHAPE)
    (schedule, _), weights = card.plan(inputs.feed(unet)), weights_of(unet)
    block = memory.scratch(schedule.bytes, torch.device("cpu")).zero_()
    ends = schedule.ends_in(block)
    ends["sample"].copy_(inputs.sample)
    schedule.run(block, weights | ends, card.stopwatch)
    captured = {piece: card.pieces.ran_with[piece] for piece in {s.piece for s in card.program.steps if not s.kernel}}
    assert_right(card, unet, tiny.SHAPE._replace(tokens=154))
    assert not schedule.is_displaced  # Only the libraries' kernels read the prompt.
    assert_right(card, unet, Shape(1, 5, 13, 77))
    card.plan(inputs.feed(unet))  # It sets the contexts back, and runs nothing.
    assert schedule.is_displaced
    schedule.restore()
    assert not schedule.is_displaced and captured.items() <= card.pieces.ran_with.items()
    assert torch.equal(ends["sample"], inputs.sample)


def test_a_piece_that_is_known_to_lose_is_never_loaded(unet, entry, tmp_path):
    assert_right(Card(entry, tmp_path), unet)
    assert_right(restarted := Card(entry, tmp_path), unet)
    kinds = {step.kernel.partition(" ")[0] for step in restarted.program.steps if step.piece in restarted.pieces.given}
    assert kinds == {"", "group-norm"}


def test_a_piece_that_was_left_out_steps_in_where_the_winner_refuses_a_size(unet, entry, tmp_path, monkeypatch):
    assert_right(Card(entry, tmp_path), unet)
    monkeypatch.setattr(torch_kernels, "_product", lambda *_: 1 / 0)
    assert_right(restarted := Card(entry, tmp_path), unet)
    assert (restarted.pieces.kernels_run, restarted.stopwatch.timed) == ({"product"}, 0)


def test_the_two_parts_of_step_caching_give_the_whole_step(unet, entry, tmp_path):
    card, inputs = Card(entry, tmp_path), Inputs.random(unet, tiny.SHAPE)
    parts, feed = parts_of(card.program, deep_features_join(recognise_module(unet).architecture)), inputs.feed(unet)
    whole, *deep = card.run(feed, weights_of(unet), part=parts.giving)
    (cached,) = card.run(feed | dict(zip(parts.deep, deep, strict=True)), weights_of(unet), part=parts.taking)
    assert torch.equal(cached, whole)
    assert relative_error(whole, inputs.through(unet)) < 1e-4


def test_kernels_are_timed_once_for_a_class_of_sizes_and_a_restart_keeps_them(unet, entry, tmp_path):
    first = Card(entry, tmp_path)
    result, timed = assert_right(first, unet, Shape(2, 16, 16, 77)), first.stopwatch.timed
    assert_right(first, unet, Shape(2, 14, 16, 77))
    assert first.stopwatch.timed == timed > 0
    second = Card(entry, tmp_path, LAST_WINS)
    assert (torch.equal(assert_right(second, unet, Shape(2, 16, 16, 77)), result), second.stopwatch.timed) == (True, 0)
    assert_right(second, unet, Shape(2, 4, 4, 77))
    assert second.stopwatch.timed > 0


def test_the_usual_sdxl_sizes_are_one_class_at_every_level():
    sides = [(1024, 1024), (832, 1216), (896, 1152), (768, 1344), (640, 1536)]
    for pixels in (8, 16, 32):
        assert len({choices.size_class(rows * w * h // pixels**2) for w, h in sides for rows in (1, 2)}) == 1


@pytest.mark.parametrize(
    "stopwatch",
    [lambda: cpu_pieces.Stopwatch(lambda _: [1, 2, 3]), lambda: cpu_pieces.Stopwatch(FIRST_WINS, is_reliable=False)],
    ids=["uneven times", "a full card"],
)
def test_a_disturbed_timing_holds_only_until_a_restart(stopwatch, unet, entry, tmp_path):
    first = Card(entry, tmp_path)
    first.stopwatch = stopwatch()
    assert_right(first, unet)
    timed = first.stopwatch.timed
    assert_right(first, unet)
    second = Card(entry, tmp_path)
    assert_right(second, unet)
    assert first.stopwatch.timed == second.stopwatch.timed == timed > 0


def test_the_diagnosis_counts_what_has_won(unet, entry, tmp_path):
    assert choices.winners(tmp_path) == []
    assert_right(Card(entry, tmp_path), unet)
    named = {kind: who.rpartition(":")[0] for kind, who in choices.winners(tmp_path)}
    assert named == {"Fastest attention": "SDPA", "Fastest convolution": "cuDNN", "Fastest product": "cuBLAS"}


def test_tensorrt_can_run_alone(unet, entry, tmp_path):
    card = Card(entry, tmp_path)
    assert_right(card, unet, options=KernelOptions(tensorrt_only=True))
    assert (card.pieces.kernels_run, card.stopwatch.timed) == (KINDS, 0)


def test_precise_kernels_leave_out_tensorrts_products_and_the_hosts_attention(unet, entry, tmp_path):
    card, calls = Card(entry, tmp_path, LAST_WINS), []
    assert_right(card, unet, options=KernelOptions(True, attention=HostAttention("sage", lambda *_: calls.append(1))))
    assert (card.pieces.kernels_run, calls) == ({"attention"}, [])


def host_attention(q, k, v, heads):
    q, k, v = (x.unflatten(2, (heads, -1)) for x in (q, k, v))
    weights = (torch.einsum("bqhc,bkhc->bhqk", q, k) / q.shape[-1] ** 0.5).softmax(-1)
    return torch.einsum("bhqk,bkhc->bqhc", weights, v).flatten(2)


def test_the_hosts_attention_runs_where_it_wins_and_gives_way_at_a_size_that_it_refuses(unet, entry, tmp_path):
    card, served = Card(entry, tmp_path), set()

    def attend(q, k, v, heads):
        assert q.shape[1] % 2 == 0, "its library takes only even lengths"
        served.add(q.shape[1])
        card.stopwatch.times = lambda index, now=card.stopwatch.timed: 0.5 if index == now else 1
        return host_attention(q, k, v, heads)

    for side in (8, 7 * 2):
        assert_right(card, unet, Shape(1, side, side, 77), KernelOptions(attention=HostAttention("sage", attend)))
    timed = card.stopwatch.timed
    assert dict(choices.winners(tmp_path))["Fastest attention"].startswith("sage: 2")
    assert_right(card, unet, Shape(1, 6, 10, 77), KernelOptions(attention=HostAttention("sage", attend)))
    assert (served, card.stopwatch.timed) == ({16}, timed)


def test_a_large_attention_is_made_by_rows_in_the_given_memory(monkeypatch):
    q, k, v = (torch.randn(3, length, 16) for length in (5, 7, 7))
    kernel = torch_kernels.candidates("attention 2", ANY_KERNEL, q.device, q.shape)["SDPA"]
    whole = kernel(out := torch.zeros_like(q), q, k, v)
    monkeypatch.setattr(torch_kernels, "_LARGEST_RESULT", 0)
    assert kernel(out, q, k, v) is out is not whole
    torch.testing.assert_close(out, whole)
    torch.testing.assert_close(out, host_attention(q, k, v, 2))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="this torch cannot accumulate in fp16")
def test_a_precise_product_accumulates_in_fp32_under_fast_fp16_and_leaves_the_switch_on(monkeypatch):
    matmul, seen, mm = torch.backends.cuda.matmul, [], torch.mm
    monkeypatch.setattr(
        torch, "mm", lambda *given, out: seen.append(matmul.allow_fp16_accumulation) or mm(*given, out=out)
    )
    matmul.allow_fp16_accumulation = True
    try:
        for precise in (True, False):
            for kernel in torch_kernels.candidates("product", KernelOptions(precise), torch.device("cpu"), ()).values():
                kernel(torch.empty(2, 3), torch.ones(2, 4), torch.ones(3, 4))
    finally:
        matmul.allow_fp16_accumulation = False
    assert seen == [False, False, True]  # Without `precise` both compete.
