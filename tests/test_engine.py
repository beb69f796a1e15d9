"""`Engine`, on the reference runner and, with a GPU, on TensorRT."""

import gc
import shutil
import subprocess
import sys
import weakref

import onnx
import pytest
import tiny
import torch
from onnx import TensorProto, helper

from trt_ext.cli.pytorch import Inputs, fp32_result, weights_of
from trt_ext.engines.profile import Shape
from trt_ext.errors import BuildError, EngineError, ProfileError, UnavailableError
from trt_ext.swap.call import relative_error
from trt_ext.utilities import Engine

RANGES = {"x": [(1, 4), (2, 4), (8, 4)]}


@pytest.fixture
def unet(runner):
    return tiny.unet(runner=runner)


@pytest.fixture
def engine(unet, runner, common_cache):
    engine = Engine(tiny.engine_for(unet, common_cache, runner=runner).path)
    yield engine
    engine.reset()


@pytest.fixture
def scaling_model(tmp_path):
    tensors = [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name, shape in SCALING.items()]
    graph = helper.make_graph([helper.make_node("Mul", ["x", "gain"], ["z"])], "scaling", tensors[:2], tensors[2:])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


SCALING = {"x": ["n", 4], "gain": [4], "z": ["n", 4]}


def test_shapes_may_change_at_any_call(engine, unet, runner):
    shapes = [*tiny.DYNAMIC.corners, *(Shape(3, side, 9, 78) for side in range(5, 10))]
    for shape in [*shapes, *shapes[:2]]:
        for seed in range(2):
            inputs = Inputs.random(unet, shape, seed)
            result = engine.infer(inputs.feed(unet) | weights_of(unet))["latent"]
            assert relative_error(result, fp32_result(unet, inputs)) < tiny.TOLERANCE[runner]


def test_a_result_is_not_overwritten_by_the_next_step(engine, unet):
    feeds = [Inputs.random(unet, tiny.SHAPE, seed).feed(unet) for seed in (0, 1, 0, 1)]
    with torch.inference_mode():
        results = [engine.infer(feed, weights=weights_of(unet))["latent"] for feed in feeds[:3]]
    results.append(engine.infer(feeds[3], weights=weights_of(unet), use_cuda_graph=False)["latent"])
    assert torch.equal(results[0], results[2])
    assert torch.equal(results[1], results[3])
    assert not torch.equal(results[0], results[1])


def test_weights_are_followed_and_never_kept(engine, unet, runner):
    inputs = Inputs.random(unet, tiny.SHAPE)
    other = tiny.unet(seed=1, runner=runner)
    first = engine.infer(inputs.feed(unet), weights=weights_of(unet))["latent"]
    weights = {key: value.clone() for key, value in weights_of(other).items()}
    second = engine.infer(inputs.feed(unet), weights=weights)["latent"]
    assert relative_error(second, fp32_result(other, inputs)) < tiny.TOLERANCE[runner]
    alive = weakref.ref(weights["out.2.weight"])
    del weights
    gc.collect()
    assert alive() is None
    assert torch.equal(engine.infer(inputs.feed(unet), weights=weights_of(unet))["latent"], first)


def test_a_baked_engine_needs_no_weights(unet, runner, tmp_path):
    engine, inputs = (
        Engine(tiny.engine_for(unet, tmp_path, runner=runner, baked=True).path),
        Inputs.random(unet, tiny.SHAPE),
    )
    assert relative_error(engine.infer(inputs.feed(unet))["latent"], fp32_result(unet, inputs)) < tiny.TOLERANCE[runner]
    with pytest.raises(EngineError, match=r"takes no weight .* baked"):
        engine.infer(inputs.feed(unet), weights=weights_of(unet))


def test_bad_tensors_are_refused_by_name(engine, unet):
    feed = Inputs.random(unet, tiny.SHAPE).feed(unet) | weights_of(unet)
    for change, error, message in [
        ({"sample": feed["sample"].repeat(1, 1, 3, 1)}, ProfileError, r"sample has shape \(2, 4, 24, 8\).*16, 16"),
        ({"timesteps": feed["timesteps"][:1]}, ProfileError, "timesteps has batch 1, but sample has 2"),
        ({"y": None}, EngineError, "input y is missing"),
        ({"smaple": feed["sample"]}, EngineError, "no tensor 'smaple'"),
        ({"out.2.bias": None}, EngineError, "weight out.2.bias is missing"),
        ({"out.2.bias": feed["out.0.bias"]}, EngineError, r"out.2.bias has shape \(32,\), not \(4,\)"),
    ]:
        with pytest.raises(error, match=message):
            engine.infer({name: value for name, value in (feed | change).items() if value is not None})
    assert engine.infer(feed)["latent"].isfinite().all()


def test_it_prints_every_tensor_with_its_ranges(engine):
    lines = [" ".join(line.split()).replace("float16", "float32") for line in str(engine).splitlines()]
    assert "input sample: float32 min=(1, 4, 4, 4) opt=(2, 4, 8, 8) max=(3, 4, 16, 16)" in lines
    assert "output latent: float32 min=(1, 4, 4, 4) opt=(2, 4, 8, 8) max=(3, 4, 16, 16)" in lines
    assert "weight out.2.bias: float32 (4,)" in lines


def test_the_calls_of_nvidias_extension(runner, scaling_model, tmp_path):
    engine = Engine(str(tmp_path / "m.trt"))
    assert "not loaded" in str(engine)
    assert engine.build(str(scaling_model), True, input_profile=[RANGES], timing_cache=str(tmp_path / "timings")) == 0
    engine.load()
    engine.activate(True)
    assert "x: float32 min=(1, 4) opt=(2, 4) max=(8, 4)" in str(engine)
    assert "gain: float32 (4,)" in str(engine)
    assert "z: float32 (-1, 4)" in str(engine)
    engine.allocate_buffers()
    assert engine.tensors["x"].shape == (2, 4)
    device = engine.tensors["x"].device
    stream = torch.cuda.current_stream().cuda_stream if runner == "tensorrt" else 0
    for rows in (5, 5, 1):
        feed = {"x": torch.randn(rows, 4, device=device), "gain": torch.arange(4.0, device=device)}
        engine.allocate_buffers(feed)
        torch.testing.assert_close(engine.infer(feed, stream, False)["z"], feed["x"] * feed["gain"])
        torch.testing.assert_close(engine.infer(feed, stream, True)["z"], feed["x"] * feed["gain"])
    engine.reset()
    assert engine.tensors == {}


def test_tensorrt_builds_a_plan_from_an_onnx_file(scaling_model, tmp_path):
    Engine(tmp_path / "out" / "m.trt").build(scaling_model, False, RANGES)
    assert (tmp_path / "out" / "m.trt").read_bytes()[:4] == b"vtrt"


@pytest.mark.parametrize(
    ("ranges", "error", "message"),
    [
        (None, ProfileError, "x .* is dynamic"),
        ({"x": [(8, 4), (2, 4), (1, 4)]}, ProfileError, "refused the ranges"),
        (RANGES | {"w": [(1,)] * 3}, ProfileError, "no input 'w'"),
        (b"<html>", BuildError, "cannot read the ONNX model"),
    ],
)
def test_a_failed_build_leaves_the_old_engine(ranges, error, message, scaling_model, tmp_path):
    if isinstance(ranges, bytes):
        scaling_model.write_bytes(ranges)
    (tmp_path / "m.trt").write_bytes(b"old")
    with pytest.raises(error, match=message):
        Engine(tmp_path / "m.trt").build(scaling_model, False, None if isinstance(ranges, bytes) else ranges)
    assert {path.name for path in tmp_path.iterdir()} == {"m.onnx", "m.trt"}
    assert (tmp_path / "m.trt").read_bytes() == b"old"


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:99] + bytes([b[99] ^ 1]) + b[100:]])
def test_a_damaged_engine_is_not_loaded(damage, engine, tmp_path):
    copy = shutil.copy(engine.engine_path, tmp_path / "copy.engine")
    copy.write_bytes(damage(copy.read_bytes()))
    with pytest.raises(EngineError, match="is damaged"):
        Engine(copy).load()


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_a_tensorrt_engine_is_never_run_on_something_else(common_cache):
    with pytest.raises(UnavailableError, match="needs an NVIDIA GPU"):
        Engine(tiny.engine_for(tiny.unet(), common_cache, runner="tensorrt").path).load()


def test_importing_loads_no_tensorrt_gradio_or_diffusers():
    code = "import sys, trt_ext; assert 'torch' not in sys.modules; import trt_ext.utilities; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "trt_ext.utilities" in loaded
    assert not [name for name in loaded if name.startswith(("tensorrt", "gradio", "diffusers", "onnx"))]
