"""A value reaches an engine as it was given, or rounded to the nearest float, or not at all."""

import itertools
import math

import numpy as np
import pytest
import torch
from onnx_models import DENSE_RANGES, assert_near, dense, expected, node, noise, save

from trt_ext.errors import BindError
from trt_ext.utilities import Engine

TYPES = ["bool", "uint8", "int8", "int32", "int64", "float16", "float32"]
EDGES = [0, 1, -1, 2, 0.5, -0.9, 127, 128, 255, 256, -129, 65504, 70000, 2**31 - 1, 2**31, 2**32 + 5, 2**63, 1e39]


def identities(path, types):
    nodes = [node("Identity", [name], [f"{name}_out"]) for name in types]
    return save(path, nodes, {name: (name, [1]) for name in types}, {f"{name}_out": (name, [1]) for name in types})


def holds(dtype, number):
    if dtype.startswith("float"):
        return not math.isfinite(number) or abs(number) <= float(np.finfo(dtype).max)
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low <= number <= high and number == int(number)


def test_infer_takes_exactly_the_values_that_fit(reference, tmp_path):
    engine = Engine.from_onnx(identities(tmp_path / "m.onnx", TYPES))
    zeros = {name: np.zeros(1, name) for name in TYPES}
    for name, given, number in itertools.product(TYPES, [*TYPES, "uint64", "float64"], [*EDGES, math.inf, math.nan]):
        if not holds(given, number):
            continue
        value = np.array([number], given)
        if holds(name, value.item()):
            np.testing.assert_array_equal(engine.infer(zeros | {name: value})[f"{name}_out"], value.astype(name))
        else:
            with pytest.raises(BindError, match=f"The input {name} takes {name}, which cannot hold"):
                engine.infer(zeros | {name: value})


def test_a_call_names_the_value_that_does_not_fit(runner, tmp_path):
    engine = Engine.from_onnx(identities(tmp_path / "m.onnx", ["int32", "float16"]))
    device = "cuda" if runner == "tensorrt" else "cpu"
    right = {"int32": torch.tensor([2**31 - 1], device=device), "float16": torch.tensor([65504.0], device=device)}
    for wrong, message in [
        ({"int32": np.array([2**32 + 5])}, "cannot hold 4294967301. Give whole numbers from -2147483648 to"),
        ({"int32": torch.tensor([2**31], device=device)}, "cannot hold 2147483648"),
        ({"float16": torch.tensor([2.0**17], dtype=torch.bfloat16, device=device)}, "cannot hold 131072.0"),
        ({"float16": np.array([1j])}, "not complex numbers"),
    ]:
        with pytest.raises(BindError, match=message):
            engine(right | wrong)
    assert [value.item() for value in engine(right).values()] == [2**31 - 1, 65504]


def test_a_refit_that_overflows_changes_no_weight(runner, tmp_path):
    path, feed = dense(tmp_path / "m.onnx"), {"x": noise(2, 8)}
    engine = Engine.from_onnx(path, DENSE_RANGES, fp16=True, enable_refit=True)
    with pytest.raises(BindError, match="The weight w takes float16, which cannot hold 100000"):
        engine.refit_from_dict({"b": np.zeros(3), "w": np.full((8, 3), 1e5)})
    assert_near(engine(feed)["y"], expected(path, feed)["y"])


@pytest.mark.parametrize("command", ["run", "verify", "bench"])
def test_a_command_refuses_it_before_any_build(command, reference, cli, tmp_path):
    path, output = identities(tmp_path / "m.onnx", ["int32"]), ["-o", tmp_path / "y.npz"] if command == "run" else []
    np.save(tmp_path / "x.npy", [2**32 + 5])
    status, report = cli(command, path, "--input", f"int32={tmp_path / 'x.npy'}", *output)
    assert status == 9
    assert "cannot hold 4294967301" in str(report)
    assert not list(tmp_path.glob("cache/*.plan"))
