"""What is rewritten in a model's main graph is also rewritten within its branches and loops."""

import numpy as np
import onnx
import pytest
from gated_units import gated_unit
from onnx import TensorProto, helper
from onnx_models import assert_near, expected, node, noise, save

from trt_ext.engines.plans import build_plan
from trt_ext.engines.toolchain import TENSORRT, Toolchain
from trt_ext.onnx_import.revision import revision
from trt_ext.onnx_import.rewrites import rewrite
from trt_ext.onnx_import.source import nodes, read_source
from trt_ext.utilities import Engine

SHAPE = (2, 4, 8, 8)
STEPS = {
    "GroupNormalization": (["gain", "bias"], {"num_groups": 1}),
    "InstanceNormalization": (["gain", "bias"], {"epsilon": 0.5}),
    "GatherElements": (["places"], {"axis": 3}),
}
WEIGHTS = {"gain": noise(4), "bias": noise(4, seed=1), "places": np.full(SHAPE, -2), "yes": True, "turns": np.int64(2)}


def value(name, element=TensorProto.FLOAT, shape=SHAPE):
    return helper.make_tensor_value_info(name, element, shape)


def within(holder, operator, path):
    more, attributes = STEPS[operator]
    if holder == "If":
        steps = {"then_branch": node(operator, ["x", *more], ["a"], **attributes), "else_branch": node("Neg", "x", "b")}
        bodies = {name: helper.make_graph([step], name, [], [value(step.output[0])]) for name, step in steps.items()}
        outer = node("If", ["flag"], ["y"], **bodies)
    else:
        steps = [node("Identity", ["goes"], ["goes on"]), node(operator, ["h", *more], ["next"], **attributes)]
        inputs = [value("turn", TensorProto.INT64, ()), value("goes", TensorProto.BOOL, ()), value("h")]
        body = helper.make_graph(steps, "body", inputs, [value("goes on", TensorProto.BOOL, ()), value("next")])
        outer = node("Loop", ["turns", "yes", "x"], ["y"], body=body)
    tensor = ("float32", SHAPE)
    return save(path, [outer], {"x": tensor, "flag": ("bool", [])}, {"y": tensor}, WEIGHTS)


FEED = {"x": noise(*SHAPE), "flag": np.array(True)}
every_case = pytest.mark.parametrize(("holder", "operator"), [(a, b) for a in ("If", "Loop") for b in STEPS])


@every_case
def test_the_rewritten_body_computes_the_same(holder, operator, tmp_path):
    path = within(holder, operator, tmp_path / "m.onnx")
    rewrite(model := onnx.load(path), path)
    onnx.save(model, tmp_path / "rewritten.onnx")
    assert_near(expected(tmp_path / "rewritten.onnx", FEED)["y"], expected(path, FEED)["y"], 1e-4)
    for each in nodes(model):  # TensorRT is given none of the forms that it gets wrong.
        assert each.op_type != "GroupNormalization"
        assert "places" not in each.input or each.op_type == "Cast"
        assert "epsilon" not in [attribute.name for attribute in each.attribute]
    assert build_plan(model.SerializeToString(), [], None)
    assert revision(read_source(path), False, Toolchain(TENSORRT)) == 2


def test_a_gated_unit_in_a_branch(tmp_path):
    gated_unit(path := tmp_path / "m.onnx", "batched MatMul", "Split")
    graph = (model := onnx.load(path)).graph
    (given,), (result,) = graph.input, graph.output
    body = helper.make_graph(graph.node, "body", [], [result])
    del graph.node[:]
    graph.node.append(node("If", ["yes"], ["chosen"], then_branch=body, else_branch=body))
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), "yes"))
    result.name = "chosen"
    rewrite(model, path)
    onnx.save(model, tmp_path / "rewritten.onnx")
    feed = {given.name: noise(*(dim.dim_value or 2 for dim in given.type.tensor_type.shape.dim))}
    (wanted,) = expected(path, feed).values()
    assert_near(expected(tmp_path / "rewritten.onnx", feed)["chosen"], wanted, 1e-4)


@pytest.mark.gpu
@every_case
def test_the_engine_computes_the_same(holder, operator, tmp_path):
    path = within(holder, operator, tmp_path / "m.onnx")
    assert_near(Engine.from_onnx(path)(FEED)["y"], expected(path, FEED)["y"])
