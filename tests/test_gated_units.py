"""Gated units agree with ONNX Runtime in every form, with constant weights and with weights as inputs."""

import itertools

import numpy as np
import onnx
import pytest
from gated_units import gated_unit
from onnx_models import assert_near, expected, node, noise, save

from trt_ext.engines.plans import build_plan
from trt_ext.onnx_import.refit import lift_weights
from trt_ext.onnx_import.rewrites import rewrite
from trt_ext.utilities import Engine

FORMS = list(itertools.product(["Gemm", "MatMul", "batched MatMul"], ["Split", "Slice", "two products"]))
# Each pair of a type, a kind of shape and a kind of weights comes up once.
SETTINGS = [("float32", False, True), ("float16", True, True), ("float16", False, False), ("float32", True, False)]


def rewritten(path):
    rewrite(model := onnx.load(path), path)
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, result := path.with_name("rewritten.onnx"))
    return result


@pytest.mark.parametrize(("product", "cut"), FORMS)
def test_the_rewrite_changes_no_result(product, cut, tmp_path):
    shape, _ = gated_unit(path := tmp_path / "m.onnx", product, cut, dynamic=True)
    feed = {"x": noise(*shape)}
    assert_near(expected(rewritten(path), feed)["y"], expected(path, feed)["y"], 1e-5)


@pytest.mark.parametrize("opset", [9, 17])
def test_the_rewrite_keeps_every_setting_of_a_gemm(opset, tmp_path):
    nodes = [
        node("Gemm", ["x", "v", "row"], ["value"], alpha=0.5, beta=3.0, transA=1),
        node("Gemm", ["x", "g", "column"], ["gate"], transA=1, transB=1),
        node("Sigmoid", ["gate"], ["opened"]),
        node("Mul", ["opened", "value"], ["y"]),
    ]
    weights = {"v": noise(4, 6), "g": noise(6, 4), "row": noise(6), "column": noise(3, 1)}
    path = save(tmp_path / "m.onnx", nodes, {"x": ("float32", [4, 3])}, {"y": ("float32", [3, 6])}, weights, opset)
    result, feed = rewritten(path), {"x": noise(4, 3)}
    assert [each.op_type for each in onnx.load(result).graph.node].count("Gather") == 2
    assert_near(expected(result, feed)["y"], expected(path, feed)["y"], 1e-5)
    assert build_plan(result.read_bytes(), [], None)


@pytest.mark.parametrize(
    ("product", "cut", "rows", "refit"),
    [
        ("Gemm", "two products", 64, True),
        ("Gemm", "two products", 1, True),
        ("Gemm", "Split", 64, True),
        ("Gemm", "Slice", 64, False),
        ("MatMul", "two products", 64, True),
        ("batched MatMul", "two products", 64, False),
    ],
)
def test_tensorrt_fuses_nothing_into_the_products(product, cut, rows, refit, tmp_path):
    """A plan of TensorRT for RTX lists its kernels as text."""

    def fuses(path):
        model = onnx.load(path)
        if refit:
            lift_weights(model, path)
        return b"runtime_fusion={" in build_plan(model.SerializeToString(), [], None)

    gated_unit(path := tmp_path / "m.onnx", product, cut, "float16", rows=rows)
    assert (fuses(path), fuses(rewritten(path))) == (True, False)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "dynamic", "refit"), SETTINGS)
@pytest.mark.parametrize(("product", "cut"), [*FORMS, ("Gemm", "no gate")])
def test_it_agrees_with_onnx_runtime(product, cut, dtype, dynamic, refit, tmp_path):
    shape, ranges = gated_unit(path := tmp_path / "m.onnx", product, cut, dynamic=dynamic)
    engine = Engine.from_onnx(path, ranges, fp16=dtype == "float16", enable_refit=refit)
    for size in ranges["x"] if ranges else [shape]:
        feed = {"x": noise(*size, seed=99)}
        assert_near(engine(feed)["y"], expected(path, feed)["y"])
    if refit:
        gated_unit(other := tmp_path / "other.onnx", product, cut, dynamic=dynamic, seed=20)
        weights = {each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(other).graph.initializer}
        engine.refit_from_dict({name: value for name, value in weights.items() if value.dtype == np.float32})
        assert_near(engine(feed)["y"], expected(other, feed)["y"])
