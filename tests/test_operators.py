"""Operators that broke in other converters, against PyTorch. One model holds all the cases of each."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx_models import assert_near, export, node, noise, save
from torch import nn
from torch.nn import functional as F

from trt_ext.onnx_import.rewrites import rewrite
from trt_ext.utilities import Engine

CORNERS = [(1, 12, 2, 3), (2, 12, 8, 8), (4, 12, 33, 64)]
AXES = ["n", 12, "h", "w"]
GROUPS = (1, 3, 12)
GAIN, BIAS = noise(12, seed=1), noise(12, seed=2)


def isnan(path, dtype):
    nodes = [node("IsNaN", ["x"], ["y"]), node("Sub", ["x", "x"], ["zero"]), node("IsNaN", ["zero"], ["not_finite"])]
    save(path, nodes, {"x": (dtype, AXES)}, dict.fromkeys(("y", "not_finite"), ("bool", AXES)))
    for shape in CORNERS:
        x = np.random.default_rng(0).choice([np.nan, -np.nan, np.inf, -np.inf, 0, 65504, 1e-7], shape).astype(dtype)
        yield {"x": x}, {"y": torch.tensor(x).isnan(), "not_finite": ~torch.tensor(x).isfinite()}


def far_from_zero(dtype):
    """fp16 has too few digits for a larger mean, but its squares and sums overflow at this one."""
    for shape, mean in itertools.product(CORNERS, (0, 300 if dtype == "float16" else 1000)):
        yield (noise(*shape) + mean).astype(dtype)


def normalised(x, groups, affine):
    parameters = [torch.tensor(value.astype(x.dtype)).double() for value in (GAIN, BIAS)] if affine else []
    return F.group_norm(torch.tensor(x).double(), groups, *parameters)


def group_norm(path, dtype):
    weights = {"gain": GAIN, "bias": BIAS, "ones": np.ones(12), "zeros": np.zeros(12)}
    cases = {f"y{groups}{affine}": (groups, affine) for groups in GROUPS for affine in (True, False)}
    nodes = [
        node("GroupNormalization", ["x", *(("gain", "bias") if affine else ("ones", "zeros"))], [y], num_groups=groups)
        for y, (groups, affine) in cases.items()
    ]
    stored = {name: value.astype(dtype) for name, value in weights.items()}
    save(path, nodes, {"x": (dtype, AXES)}, dict.fromkeys(cases, (dtype, AXES)), stored)
    for x in far_from_zero(dtype):
        yield {"x": x}, {y: normalised(x, *case) for y, case in cases.items()}


def group_norm_as_torch_exports_it(path, dtype):
    cases = list(itertools.product(GROUPS, (True, False)))
    gain, bias = (torch.tensor(value.astype(dtype)) for value in (GAIN, BIAS))

    class Norms(nn.Module):
        def forward(self, x):
            return torch.stack([F.group_norm(x, groups, *((gain, bias) if affine else ())) for groups, affine in cases])

    export(path, Norms(), torch.tensor(noise(*CORNERS[1]).astype(dtype)), {0: "n", 2: "h", 3: "w"})
    for x in far_from_zero(dtype):
        yield {"x": x}, {"y": torch.stack([normalised(x, *case) for case in cases])}


def take_along_axis(path, dtype):
    cases = {f"{kind}_{axis}": (kind, axis) for kind in ("int32", "int64") for axis in (-1, -3, 0, 2)}
    nodes = [node("GatherElements", ["x", name], [f"y_{name}"], axis=axis) for name, (_, axis) in cases.items()]
    inputs = {"x": (dtype, AXES)} | {name: (kind, AXES) for name, (kind, _) in cases.items()}
    save(path, nodes, inputs, {f"y_{name}": (dtype, AXES) for name in cases})
    for shape in CORNERS:
        feed, wanted = {"x": noise(*shape).astype(dtype)}, {}
        for name, (kind, axis) in cases.items():
            feed[name] = np.random.default_rng(0).integers(-shape[axis], shape[axis], shape, kind)
            indices = torch.tensor(feed[name]).long() % shape[axis]
            wanted[f"y_{name}"] = torch.take_along_dim(torch.tensor(feed["x"]), indices, axis)
        yield feed, wanted


@pytest.fixture(params=[isnan, group_norm, group_norm_as_torch_exports_it, take_along_axis])
def operator(request):
    return request.param


@pytest.fixture(params=["float32", "float16"])
def dtype(request):
    return request.param


@pytest.fixture
def case(operator, dtype, tmp_path):
    """The model, its ranges, and pairs of inputs and PyTorch's outputs."""
    pairs = list(operator(tmp_path / "m.onnx", dtype))
    return tmp_path / "m.onnx", dict.fromkeys(pairs[0][0], CORNERS), pairs


def test_tensorrt_builds_it(case):
    path, ranges, pairs = case
    engine = Engine.from_onnx(path, ranges)
    assert engine.engine_path.read_bytes()[1:4] == b"trt"
    assert [info.name for info in engine.outputs] == list(pairs[0][1])


def test_it_agrees_with_pytorch(runner, case, operator, dtype):
    path, ranges, pairs = case
    engine = Engine.from_onnx(path, ranges)
    tolerance = 0 if operator in (isnan, take_along_axis) else {"float32": 1e-4, "float16": 3e-3}[dtype]
    for feed, wanted in pairs:
        for name, result in engine(feed).items():
            assert result.dtype == ("bool" if operator is isnan else dtype)
            assert_near(result.astype(np.float64), wanted[name].double().numpy(), tolerance)


@pytest.mark.parametrize("epsilon", [1e-8, 1e-3])
def test_a_group_norm_of_fixed_shape_keeps_its_epsilon(runner, epsilon, tmp_path):
    module, x = nn.GroupNorm(4, 64, epsilon), torch.tensor(noise(1, 64, 32, 32)) / 300
    engine = Engine.from_onnx(export(tmp_path / "m.onnx", module, x, {}))
    assert_near(engine({"x": x.numpy()})["y"], module(x).detach().numpy(), 1e-4)


class Geglu(nn.Module):
    def __init__(self, cut):
        super().__init__()
        torch.manual_seed(0)
        self.cut, self.proj, self.out = cut, nn.Linear(32, 256), nn.Linear(128, 32)
        nn.init.normal_(self.proj.bias)

    def forward(self, x):
        value, gate = self.cut(self.proj(x))
        return self.out(value * F.gelu(gate))


GATES = {
    "chunk": (lambda x: x.chunk(2, -1), (2, 64, 32), 17),
    "split": (lambda x: x.split(128, 2), (2, 64, 32), 20),
    "slices of a Gemm": (lambda x: (x[:, :128], x[:, 128:]), (64, 32), 20),
}


@pytest.mark.parametrize("form", GATES)
def test_a_gated_unit_gets_its_bias_after_the_split(form, tmp_path):
    cut, shape, opset = GATES[form]
    path = export(tmp_path / "m.onnx", Geglu(cut), torch.zeros(shape), {0: "n"}, opset)

    def cuts_a_biased_product(model):
        makers = {name: each for each in model.graph.node for name in each.output}
        sources = [makers[each.input[0]] for each in model.graph.node if each.op_type in ("Slice", "Split")]
        return any(each.op_type == "Add" or len(each.input) == 3 for each in sources)

    model = onnx.load(path)
    assert cuts_a_biased_product(model)
    rewrite(model, path)
    assert not cuts_a_biased_product(model)
    onnx.checker.check_model(model, full_check=True)
    x, session = noise(*shape), onnxruntime.InferenceSession(model.SerializeToString())
    assert_near(session.run(None, {"x": x})[0], Geglu(cut)(torch.tensor(x)).detach().numpy(), 1e-5)


@pytest.mark.parametrize("form", ["chunk", pytest.param("split", marks=pytest.mark.gpu)])
def test_a_gated_unit_keeps_its_bias_in_fp16(runner, form, tmp_path):
    cut, shape, opset = GATES[form]
    module, x = Geglu(cut), torch.tensor(noise(*shape))
    engine = Engine.from_onnx(export(tmp_path / "m.onnx", module, x, {}, opset), fp16=True)
    assert_near(engine({"x": x.numpy()})["y"], module(x).detach().numpy())
