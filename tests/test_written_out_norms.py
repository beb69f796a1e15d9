"""Norms that exporters write out survive fp16.

ONNX Runtime computes fp16 in fp32 on the CPU and hides an overflow, so ONNX's own evaluator runs the graphs.
"""

import numpy as np
import onnx
import pytest
import torch
from diffusers.models.normalization import GlobalResponseNorm
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_near, expected, export, node, noise, save
from torch import nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

from trt_ext.engines.archive import EngineFile
from trt_ext.engines.plans import build_plan
from trt_ext.onnx_import.half import to_half
from trt_ext.onnx_import.rewrites import rewrite
from trt_ext.utilities import Engine

SHAPE = (2, 4, 8, 32)


class After(nn.Module):
    """A norm between two products, as in a network."""

    def __init__(self, norm):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(32, 32, bias=False), norm, nn.Linear(32, 32, bias=False)
        for parameter in norm.parameters() if isinstance(norm, nn.Module) else ():
            nn.init.normal_(parameter)

    def forward(self, x):
        return self.last(self.norm(self.first(x)))


def by_moments(x):
    """Flax takes the variance in this way."""
    mean = x.sum(-1, keepdim=True) / 32
    variance = ((x * x).sum(-1, keepdim=True) / 32 - mean * mean).clamp(min=0)
    return (x - mean) * torch.rsqrt(variance + 1e-6)


def as_tensorflow(x):
    mean = x.mean(-1, keepdim=True)
    centred = x - mean
    factor = torch.rsqrt((centred * centred).mean(-1, keepdim=True) + 1e-12) * torch.linspace(1, 2, 32)
    return x * factor + (0.5 - mean * factor)


NORMS = {
    "LayerNorm": lambda: nn.LayerNorm(32, 1e-12),
    "T5": lambda: T5LayerNorm(32),
    "Llama": lambda: LlamaRMSNorm(32),
    "ConvNeXt's GRN": lambda: GlobalResponseNorm(32),
    "normalize": lambda: lambda x: F.normalize(x, dim=-1),
    "CLIP's features": lambda: lambda x: x / x.norm(dim=-1, keepdim=True),
    "std": lambda: lambda x: (x - x.mean((1, 2, 3), keepdim=True)) / x.std((1, 2, 3), keepdim=True),
    "cosine": lambda: lambda x: F.cosine_similarity(x, x + x.flip(0), -1)[..., None].expand_as(x),
    "squares in rows": lambda: lambda x: x / (x.square().flatten(2) / 256).sum(-1).sqrt()[..., None, None],
    "LocalResponseNorm": lambda: nn.LocalResponseNorm(3),
    "moments": lambda: by_moments,
    "TensorFlow": lambda: as_tensorflow,
}


def converted(path):
    rewrite(model := to_half(onnx.load(path), path), path)
    onnx.checker.check_model(model, full_check=True)
    return model


def evaluated(model, feed):
    with np.errstate(over="ignore"):
        return ReferenceEvaluator(model).run(None, feed)[0]


def types_read_by(model, operator):
    values = onnx.shape_inference.infer_shapes(model).graph.value_info
    types = {each.name: each.type.tensor_type.elem_type for each in values}
    return {types[each.input[0]] for each in model.graph.node if each.op_type == operator}


def exported(name, path):
    return export(path, After(NORMS[name]()), torch.ones(SHAPE), {0: "n"}, opset=14)


@pytest.mark.parametrize("name", NORMS)
def test_a_converted_norm_takes_large_values(name, tmp_path):
    model = converted(path := exported(name, tmp_path / "m.onnx"))
    feed = {"x": 600 * noise(*SHAPE)}
    assert_near(evaluated(model, feed), expected(path, feed)["y"])
    assert TensorProto.FLOAT16 not in types_read_by(model, "ReduceL2")  # The evaluator hides its overflow too.
    assert {each.data_type for each in model.graph.initializer if list(each.dims) == [32, 32]} == {TensorProto.FLOAT16}
    assert build_plan(model.SerializeToString(), [{"x": [SHAPE] * 3}], None)


@pytest.mark.parametrize("name", ["LayerNorm", "TensorFlow"])
def test_a_converted_norm_keeps_its_epsilon(name, tmp_path):
    path, feed = exported(name, tmp_path / "m.onnx"), {"x": 3e-4 * noise(*SHAPE)}
    assert_near(evaluated(converted(path), feed), expected(path, feed)["y"])


def test_a_norm_that_was_exported_in_fp16(tmp_path):
    module, x = After(lambda x: x / x.std(-1, keepdim=True)).half(), torch.tensor(600 * noise(*SHAPE)).half()
    rewrite(model := onnx.load(path := export(tmp_path / "m.onnx", module, x, {}, opset=14)), path)
    assert_near(evaluated(model, {"x": x.numpy()}), module(x).detach().numpy())


def rms(x, y):
    two = onnx.numpy_helper.from_array(np.array(2, np.float32))
    return [
        node("Constant", [], [f"{y}.two"], value=two),
        node("Pow", [x, f"{y}.two"], [f"{y}.squares"]),
        node("ReduceMean", [f"{y}.squares"], [f"{y}.mean"], axes=[-1]),
        node("Sqrt", [f"{y}.mean"], [f"{y}.root"]),
        node("Div", [x, f"{y}.root"], [y]),
    ]


def after_a_product(path, nodes, opset=17):
    nodes, tensor = [node("MatMul", ["x", "w"], ["h"]), *nodes], ("float32", SHAPE)
    return save(path, nodes, {"x": tensor}, {"y": tensor}, {"w": noise(32, 32) / 6, "yes": True}, opset)


def test_a_norm_in_a_branch(tmp_path):
    branches = {
        name: helper.make_graph(rms("h", name), name, [], [helper.make_tensor_value_info(name, 1, SHAPE)])
        for name in ("then_branch", "else_branch")
    }
    path, feed = after_a_product(tmp_path / "m.onnx", [node("If", ["yes"], ["y"], **branches)]), 600 * noise(*SHAPE)
    assert_near(evaluated(converted(path), {"x": feed}), expected(path, {"x": feed})["y"])


@pytest.mark.parametrize(("operator", "axes"), [("LpNormalization", {}), ("MeanVarianceNormalization", {"axes": [3]})])
def test_a_norm_that_the_parser_writes_out(operator, axes, tmp_path):
    model = converted(after_a_product(tmp_path / "m.onnx", [node(operator, ["h"], ["y"], **axes)]))
    assert types_read_by(model, operator) == {TensorProto.FLOAT}


def test_a_norm_in_a_function(reference, tmp_path):
    path = after_a_product(tmp_path / "m.onnx", [node("Norm", ["h"], ["y"], domain="own")])
    model, feed = onnx.load(path), {"x": 600 * noise(*SHAPE)}
    model.functions.append(helper.make_function("own", "Norm", ["a"], ["b"], rms("a", "b"), model.opset_import[:1]))
    onnx.save(model, path)
    (piece,) = EngineFile(Engine.from_onnx(path, fp16=True).engine_path).pieces()
    assert_near(evaluated(onnx.load_from_string(piece), feed), expected(path, feed)["y"])


def test_a_gelu_with_a_cube_is_no_norm(tmp_path):
    def gelu(x):
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x**3))) - x.mean(-1, keepdim=True)

    model = converted(export(tmp_path / "m.onnx", After(gelu), torch.ones(SHAPE), {}))
    assert [each.op_type for each in model.graph.node].count("Cast") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("name", NORMS)
def test_the_engine_takes_large_values(name, tmp_path):
    path, feed = exported(name, tmp_path / "m.onnx"), {"x": 600 * noise(*SHAPE)}
    engine = Engine.from_onnx(path, {"x": [(1, *SHAPE[1:]), SHAPE, SHAPE]}, fp16=True)
    assert_near(engine(feed)["y"], expected(path, feed)["y"])
