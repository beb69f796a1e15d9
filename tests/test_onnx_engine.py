"""`Engine` on other people's ONNX models. Those without `runner` build on the real TensorRT, which needs no GPU."""

import logging
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from onnx_models import DENSE_RANGES, assert_near, dense, expected, node, noise, save

from trt_ext.errors import BindError, BuildError, ParseError, ProfileError, ReadError, UnavailableError
from trt_ext.runtime.flavours import flavour
from trt_ext.utilities import Engine

X = {"x": noise(2, 8, seed=9)}
TWO_PROFILES = [DENSE_RANGES, {"x": [(16, 8), (32, 8), (64, 8)]}]


@pytest.fixture
def model(tmp_path):
    return dense(tmp_path / "模型 [1].onnx", external=True)


def test_it_is_called_with_arrays_or_tensors_under_any_profile(runner, model):
    engine = Engine.from_onnx(model, TWO_PROFILES)
    assert engine.inputs == [("x", "float32", (-1, 8), 64 * 8 * 4)]
    assert engine.outputs == [("y", "float32", (-1, 3), 64 * 3 * 4)]
    for rows in (1, 64, 4, 16, 64):
        x = noise(rows, 8)
        wanted = expected(model, {"x": x})["y"]
        assert_near(engine({"x": x})["y"], wanted)
        assert_near(engine({"x": torch.tensor(x)})["y"].cpu().numpy(), wanted)
        assert_near(engine({"x": x.astype(">f8")[::-1]})["y"], wanted[::-1])
    assert "profile 1:\n  input  x: float32 min=(16, 8)" in str(engine)
    with pytest.raises(ProfileError, match=r"\(9, 8\); this engine covers \(1, 8\) to \(4, 8\) or \(16, 8\) to"):
        engine({"x": noise(9, 8)})
    with pytest.raises(BindError, match="no array of numbers"):
        engine({"x": np.array(["a"])})


def test_it_is_built_again_only_when_something_changed(model, monkeypatch):
    def build(ranges=DENSE_RANGES, **options):
        path = Engine.from_onnx(model, ranges, **options).engine_path
        return path, path.stat().st_ino

    first = build()
    os.utime(model)
    assert build() == first
    first[0].write_bytes(first[0].read_bytes()[:-1])
    repaired = build()
    assert repaired[0] == first[0]
    assert repaired != first
    others = [build(TWO_PROFILES), build(workspace=2**30), build(fp16=True)]
    graph = model.read_bytes()
    assert dense(model, seed=5, external=True).read_bytes() == graph
    others.append(build())
    monkeypatch.setattr(flavour(), "version", "1.7.1.116")
    others.append(build())
    assert len({path for path, _ in (first, *others)}) == 6
    with pytest.raises(BuildError, match=r"within the workspace limit.* Raise the workspace limit"):
        build(workspace=2**20)


def test_fp16_keeps_the_types_outside(runner, model):
    engine, wanted = Engine.from_onnx(model, DENSE_RANGES, fp16=True), expected(model, X)["y"]
    result = engine(X)["y"]
    assert_near(result, wanted)
    assert np.abs(result - wanted).max() > 1e-5


def test_a_script_for_nvidias_engine_with_its_refit(runner, model, tmp_path):
    """The calls of its exporter.py and scripts/trt.py, in their order."""
    device, path = "cuda" if runner == "tensorrt" else "cpu", str(tmp_path / "m.trt")
    options = {"enable_refit": True, "enable_preview": True, "timing_cache": str(tmp_path / "timings")}
    assert not Engine(path).build(str(model), True, input_profile=[DENSE_RANGES], **options)
    engine = Engine(path)

    def activate():
        engine.load()
        needed = engine.engine.device_memory_size
        engine.activate(True)
        return needed

    def forward():
        feed = {"x": torch.tensor(X["x"], device=device)}
        scratch = torch.empty(needed, dtype=torch.uint8, device=device)
        engine.context.device_memory = scratch.data_ptr()
        engine.allocate_buffers(feed)
        stream = torch.cuda.current_stream().cuda_stream if runner == "tensorrt" else 0
        return engine.infer(feed, stream)["y"].cpu().numpy()

    needed, original = activate(), expected(model, X)["y"]
    for _ in range(2):  # the second replays a CUDA graph, which the refit must reach
        assert_near(forward(), original)
    other = {"w": torch.tensor(noise(8, 3, seed=5)), "b": noise(3, seed=6)}
    for wrong, message in [({"bias": other["b"]}, "no weight 'bias'"), ({"w": other["w"].T}, r"Give it \(8, 3\)")]:
        with pytest.raises(BindError, match=message):
            engine.refit_from_dict({"b": other["b"]} | wrong, is_fp16=True)
    assert_near(forward(), original)
    engine.refit_from_dict(other, is_fp16=True)
    assert_near(forward(), expected(dense(tmp_path / "other.onnx", seed=5), X)["y"])
    engine.reset(path)
    activate()
    assert_near(forward(), original)
    assert [info.name for info in engine.inputs] == ["x"]


def test_tensorrt_builds_a_refittable_engine_whose_sizes_stay_constant(tmp_path):
    nodes = [
        node("Conv", ["x", "w", "b"], ["h"]),
        node("Concat", ["ones", "twos"], ["scales"], axis=0),
        node("Resize", ["h", "", "scales"], ["y"]),
    ]
    weights = {"w": noise(4, 3, 3, 3), "b": noise(4), "ones": np.ones(2, "f4"), "twos": np.full(2, 2, "f4")}
    path = save(tmp_path / "m.onnx", nodes, {"x": ("float32", [1, 3, 8, 8])}, {"y": ("float32", None)}, weights)
    engine = Engine.from_onnx(path, enable_refit=True)
    assert (engine.inputs, engine.outputs[0].shape) == ([("x", "float32", (1, 3, 8, 8), 768)], (1, 4, 12, 12))


def test_other_outputs_and_no_refit(runner, model, tmp_path):
    engine = Engine(tmp_path / "m.trt")
    engine.build(model, False, DENSE_RANGES, update_output_names=["product"])
    assert_near(engine(X)["product"], X["x"] @ noise(8, 3))
    with pytest.raises(BindError, match="enable_refit=True"):
        engine.refit_from_dict({"b": noise(3)})


def reshaping(path):
    nodes = [node("Reshape", ["x", "to"], ["y"]), node("Shape", ["y"], ["shape"])]
    inputs = {"x": ("float32", [2, 8]), "to": ("int64", [2])}
    return save(path, nodes, inputs, {"y": ("float32", None), "shape": ("int64", [2])})


def test_shapes_as_inputs_and_outputs(runner, tmp_path):
    engine = Engine.from_onnx(reshaping(tmp_path / "m.onnx"), {"to": [(2, 2), (4, 4), (8, 8)]})
    for shape in ((4, 4), (8, 2), (2, 8)):
        results = engine(X | {"to": np.array(shape)})
        assert_near(results["y"], X["x"].reshape(shape), 0)
        assert tuple(results["shape"]) == shape
    with pytest.raises(BindError, match="to takes int64, not"):
        engine(X | {"to": np.array([4.5, 4])})


def test_tensorrt_builds_for_a_shape_as_input_given_its_values(tmp_path):
    nodes, inputs = [node("Expand", ["x", "to"], ["y"])], {"x": ("float32", [1]), "to": ("int64", [2])}
    path = save(tmp_path / "m.onnx", nodes, inputs, {"y": ("float32", None)})
    assert Engine.from_onnx(path, {"to": [(2, 2), (4, 4), (8, 8)]}).outputs == [("y", "float32", (-1, -1), None)]
    with pytest.raises(ProfileError, match="to holds a shape"):
        Engine.from_onnx(path)


def detector(path):
    inputs = {"boxes": ("float32", [1, 3, 4]), "scores": ("float32", [1, 1, 3])}
    limits = {"most": np.array([3]), "overlap": np.array([0.5], "f4"), "least": np.array([0.5], "f4")}
    nodes = [node("NonMaxSuppression", [*inputs, *limits], ["kept"], name="nms")]
    return save(path, nodes, inputs, {"kept": ("int64", ["found", 3])}, limits)


def test_outputs_whose_size_depends_on_the_data(runner, tmp_path):
    if runner == "tensorrt" and not flavour().has_plugins:
        pytest.skip("needs classic TensorRT")
    engine = Engine.from_onnx(path := detector(tmp_path / "m.onnx"))
    boxes = np.array([[[0, 0, 1, 1], [0, 0, 1, 1.1], [5, 5, 6, 6]]], "f4")
    for scores, found in (([0.9, 0.8, 0.7], 2), ([0.1, 0.1, 0.1], 0), ([0.1, 0.8, 0.1], 1)):
        feed = {"boxes": boxes, "scores": np.array([[scores]], "f4")}
        assert engine(feed)["kept"].shape == (found, 3)
        np.testing.assert_array_equal(engine(feed)["kept"], expected(path, feed)["kept"])


def test_what_tensorrt_for_rtx_lacks_is_named(model, tmp_path):
    if flavour().has_plugins:
        pytest.skip("needs TensorRT for RTX")
    with pytest.raises(ParseError, match="no operator NonMaxSuppression, which the node nms needs"):
        Engine.from_onnx(detector(tmp_path / "m.onnx"))
    with pytest.raises(ReadError, match="holds no plugin library"):
        Engine.from_onnx(model, DENSE_RANGES, plugins=tmp_path)
    for name in ("plugin.so", "plugin.dll"):
        (tmp_path / name).touch()
    with pytest.raises(UnavailableError, match="has no plugin layers"):
        Engine.from_onnx(model, DENSE_RANGES, plugins=tmp_path)


def test_tensorrt_is_heard_at_the_level_of_its_logger(model, caplog):
    caplog.set_level(logging.INFO, "trt_ext.tensorrt")
    caplog.handler.setLevel(logging.DEBUG)
    Engine.from_onnx(model, DENSE_RANGES)
    levels = {record.levelno for record in caplog.records if record.name == "trt_ext.tensorrt"}
    assert min(levels) == logging.INFO


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(b""), "it is empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "cut short, or of another format"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda path: path.with_name("weights.bin").unlink(), "weights.bin, which is missing"),
        (lambda path: os.truncate(path.with_name("weights.bin"), 100), "cut short: it lacks the weight b"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"weights.bin", b"../ghts.bin")), "outside its own"),
    ],
)
def test_a_damaged_model_is_explained(damage, message, model):
    damage(model)
    with pytest.raises(ReadError, match=message):
        Engine.from_onnx(model, DENSE_RANGES)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(1, 8), (2, 8)], "not three shapes"),
        ([(1, 8), (2.5, 8), (4, 8)], "not three shapes"),
        ([(1, 8), (2,), (4, 8)], "number of axes"),
        ([(1, 8), (5, 8), (4, 8)], r"axis 0 has \(1, 5, 4\)"),
        ([(1, 8), (2, 8), (4, 9)], r"the model declares \(-1, 8\)"),
    ],
)
def test_bad_ranges_are_explained(shapes, message, model):
    with pytest.raises(ProfileError, match=message):
        Engine.from_onnx(model, {"x": shapes})


def test_weights_that_are_also_listed_as_inputs_are_not_asked_for(reference, tmp_path):
    model = onnx.load(dense(path := tmp_path / "m.onnx"))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [8, 3]))
    onnx.save(model, path)
    assert_near(Engine.from_onnx(path, DENSE_RANGES, fp16=True, enable_refit=True)(X)["y"], expected(path, X)["y"])


@pytest.mark.gpu
def test_polygraphy_runs_our_engine(model):
    path = Engine.from_onnx(model, DENSE_RANGES).engine_path
    alias = f"sys.modules['tensorrt'] = __import__({flavour().name.replace('-', '_')!r})"  # `inspect` knows no other
    environment = os.environ | {"POLYGRAPHY_USE_TENSORRT_RTX": str(int(flavour().name == "tensorrt-rtx"))}
    for first, words in (("", ["run", path, "--trt"]), (alias, ["inspect", "model", path])):
        tool = f"import sys\n{first}\nfrom polygraphy.tools import main\nsys.exit(main())"
        command = [sys.executable, "-c", tool, *words, "--model-type", "engine"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "y [dtype=float32" in done.stdout, done.stderr
