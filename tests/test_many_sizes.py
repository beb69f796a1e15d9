"""One engine serves every size, batch and prompt length, and is loaded once."""

from types import SimpleNamespace

import features
import pytest
import tiny
import torch

from trt_ext.cli.pytorch import Inputs, placement
from trt_ext.engines import memory, recipes, schedule
from trt_ext.engines.archive import EngineFile
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.capture import Pool
from trt_ext.engines.contest import Standings
from trt_ext.engines.profile import Shape
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.swap import execution
from trt_ext.swap.call import relative_error

SHAPES = [Shape(1 + index % 3, 8 + index, 27 - index, 77 * (1 + index % 2)) for index in range(20)]


@pytest.fixture
def loads(monkeypatch):
    files, load = [], execution.open_runner
    monkeypatch.setattr(execution, "open_runner", lambda file, *a, **k: files.append(file.path) or load(file, *a, **k))
    return files


def test_more_sizes_than_are_kept_ready_need_one_build_and_one_load(runner, tmp_path, loads):
    unet = tiny.unet(runner=runner)
    with tiny.swapped(unet, tmp_path, runner, build=True) as swap:
        results = [tiny.assert_on_engine(swap, unet, runner, shape) for shape in (*SHAPES, SHAPES[0])]
    assert loads == [entry.path for entry in EngineCache(tmp_path).entries()]
    assert (len(loads), torch.equal(results[0], results[-1])) == (1, True)


@pytest.mark.parametrize("tensorrt_only", [False, True], ids=["fastest kernels", "TensorRT's"])
@pytest.mark.parametrize("feature", ["plain", "freeu", "tiling"])
def test_a_size_gives_the_same_result_after_others_have_used_its_contexts(feature, tensorrt_only, runner, common_cache):
    """A Resize and FreeU compute with a map's sides, which a CUDA graph reads from the context when it is replayed."""
    unet = tiny.unet(runner=runner)
    if feature == "freeu":
        unet.enable_freeu(0.6, 0.2, 1.3, 1.5)
    elif feature == "tiling":
        features.tile(unet)
    with Acceleration(unet, EngineCache(common_cache), runner, False, True, True, tensorrt_only=tensorrt_only) as swap:
        results = [tiny.assert_on_engine(swap, unet, runner, shape) for shape in SHAPES[10::-5] * 3]
        (engine,) = swap._swap._execution.engines.values()
        assert runner != "tensorrt" or list(engine.runner.restorable.values()) == [True]
    assert all(map(torch.equal, results, results[3:]))


@pytest.mark.gpu
def test_where_restoring_does_not_mend_a_graph_each_is_captured_again(common_cache, monkeypatch):
    """The second size is the smaller, so the graph that is not restored stays within its memory."""
    unet, shapes = tiny.unet(runner="tensorrt"), [Shape(2, 18, 17, 77), Shape(2, 10, 9, 77)]
    with tiny.swapped(unet, common_cache, "tensorrt", build=True) as swap:
        monkeypatch.setattr(schedule.Schedule, "restore", lambda self: None)
        for shape in shapes * 3:
            tiny.assert_on_engine(swap, unet, "tensorrt", shape)
        (engine,) = swap._swap._execution.engines.values()
        assert list(engine.runner.restorable.values()) == [False]


@pytest.mark.gpu
def test_a_workspace_that_moves_at_each_call_is_not_captured_each_time(common_cache, monkeypatch):
    unet, captures, own = tiny.unet(runner="tensorrt"), [], Pool.capture
    workspace, taken, counts = memory.workspace(unet.device), [], []
    with tiny.swapped(unet, common_cache, "tensorrt", build=True) as swap:
        inputs = Inputs.random(unet, tiny.SHAPE)
        first = tiny.assert_on_engine(swap, unet, "tensorrt", inputs=inputs)
        monkeypatch.setattr(Pool, "capture", lambda pool, work: captures.append(work) or own(pool, work))
        for moves in (False, True, True, True, False, False, True):
            if moves:
                taken.append(workspace.block(0))
                workspace.release()
            assert torch.equal(tiny.assert_on_engine(swap, unet, "tensorrt", inputs=inputs), first)
            counts.append(len(captures))
    assert counts == [0, 1, 1, 1, 2, 2, 3]


def test_the_vae_needs_one_engine_for_each_half(runner, tmp_path, loads):
    device, dtype = placement(runner, "This test")
    vae = tiny.vae((8,) * 4, norm_num_groups=2).requires_grad_(False).to(device, dtype)
    with tiny.swapped(SimpleNamespace(unet=tiny.unet(), vae=vae), tmp_path, runner, build=True, vae=True) as swap:
        for height, width in ((3, 4), (7, 2), (12, 9)):
            for half, sizes in ((vae.decoder, (4, height, width)), (vae.encoder, (3, 8 * height, 8 * width))):
                x = torch.randn(1, *sizes).to(device, dtype)
                assert relative_error(half(x), type(half).forward(half, x)) < tiny.TOLERANCE[runner]
    assert (swap.vae_decoder.engine_calls, swap.vae_encoder.engine_calls) == (3, 3)
    assert len(loads) == len(EngineCache(tmp_path).entries()) == 2


@pytest.mark.parametrize("is_damaged", [False, True], ids=["intact", "damaged"])
def test_a_feature_builds_only_the_pieces_that_no_intact_engine_has(is_damaged, reference, tmp_path, monkeypatch):
    unet, built, compile_piece = tiny.unet(), [], recipes.GraphRecipe._compile
    plain = tiny.engine_for(unet, tmp_path, tiny.Profile.default("unet"))
    there = set(EngineFile(plain.path).program.piece_ids)
    if is_damaged:
        data = plain.path.read_bytes()
        plain.path.write_bytes(data[:100] + bytes([data[100] ^ 1]) + data[101:])
    monkeypatch.setattr(recipes.GraphRecipe, "_compile", lambda *given: built.append(1) or compile_piece(*given))
    unet.enable_freeu(0.6, 0.2, 1.3, 1.5)
    with tiny.swapped(unet, tmp_path, "onnxruntime", build=True) as swap:
        tiny.assert_on_engine(swap, unet, "onnxruntime", inputs=Inputs.random(unet, tiny.SHAPE))
    needed = set(EngineFile(EngineCache(tmp_path).entries()[1].path).program.piece_ids)
    assert 0 < len(needed - there) < len(needed) / 10
    assert len(built) == len(needed if is_damaged else needed - there)


@pytest.mark.gpu
def test_a_vae_runs_after_a_restart_with_only_the_pieces_that_won(tmp_path, monkeypatch):
    """None of those asks for scratch memory, and a Resize needs some all the same."""
    vae, x = tiny.vae((64,) * 4).requires_grad_(False).half().cuda(), torch.randn(1, 4, 6, 5).half().cuda()
    monkeypatch.setattr(schedule, "compete", lambda works, *_, **__: Standings(list(works), False))
    for _ in range(2):
        with tiny.swapped(SimpleNamespace(unet=tiny.unet(), vae=vae), tmp_path, "tensorrt", True, vae=True) as swap:
            assert relative_error(vae.decoder(x), type(vae.decoder).forward(vae.decoder, x)) < 0.015
        assert swap.vae_decoder.reason is None
