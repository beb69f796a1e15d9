"""The command line for FILE.onnx."""

import argparse
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx_models import assert_near, dense, expected, node, noise, save

from trt_ext.cli import main
from trt_ext.cli.onnx_file import arguments
from trt_ext.cli.onnx_file.verify import _compare
from trt_ext.files import sealed, unsealed
from trt_ext.onnx_import.source import digest

SHAPE = ["--shape", "x:1x8:2x8:4x8"]
VECTOR = ("float32", [4])


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("a=1.npy", noise(3, 8))
    return dense(tmp_path / "模型 [1].ONNX")


def test_build_list_verify_run_bench_remove(runner, model, cli):
    _, built = cli("build", model, *SHAPE)
    assert (built["built"], built["runner"], built["profiles"]) == (True, runner, [{"x": [[1, 8], [2, 8], [4, 8]]}])
    assert not cli("build", model, *SHAPE)[1]["built"]
    assert [row["id"] for row in cli("list")[1]] == [row["id"] for row in cli("list", model)[1]] == [built["id"]]
    status, verified = cli("verify", model)
    assert (status, [check["shape"] for check in verified["checks"]]) == (0, ["x 1x8", "x 2x8", "x 4x8"])
    assert cli("run", model, "--input", "x=a=1.npy", "-o", "out.npz")[1]["engine"] == built["id"]
    assert_near(np.load("out.npz")["y"], expected(model, {"x": noise(3, 8)})["y"])
    _, timed = cli("bench", model, "--steps", 2)
    assert [(row["runner"], "step_ms" in row) for row in timed["rows"]] == [(runner, True), ("onnxruntime", True)]
    assert cli("remove", built["id"])[0] == 0
    assert cli("list")[1] == []
    _, ran = cli("run", model, "--input", "x=a=1.npy", "-o", "out.npz")  # builds for the one shape that it is given
    assert ran["outputs"] == [{"name": "y", "dtype": "float32", "shape": [3, 3]}]


def test_verify_sees_the_rounding_of_fp16(runner, model, cli):
    words = ["verify", model, "--fp16", "--input", "x=a=1.npy"]
    assert [cli(*words)[0], cli(*words, "--tolerance", 1e-6)[0]] == [0, 1]


def test_the_comparison_allows_only_small_errors_and_the_same_nans():
    wanted = np.array([100, np.nan, np.inf], "f4")
    assert _compare(wanted + 0.5, wanted, 0.01) == (0.005, True)
    assert _compare(wanted + 2, wanted, 0.01) == (0.02, False)
    assert _compare(np.nan_to_num(wanted), wanted, 0.01) == (None, False)
    assert _compare(np.array([1001]), np.array([1000]), 0.01) == (0.001, False)


def test_inspect(model, cli, capsys):
    _, data = cli("inspect", model)
    assert data["inputs"] == [{"name": "x", "dtype": "float32", "shape": [-1, 8], "bytes": None}]
    assert (data["parameters"], data["operators"]) == (27, {"MatMul": 1, "Add": 1})
    assert main(["inspect", str(model), *SHAPE]) == 0
    assert "output y float32 ?x3 48" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("texts", "profiles"),
    [
        (["input:0:1x8:2x8:4x8"], [{"input:0": ((1, 8), (2, 8), (4, 8))}]),
        (["图\uff1a\uff11\u00d78\uff1a2X8\uff1a 4 x 8"], [{"图": ((1, 8), (2, 8), (4, 8))}]),
        (
            ["x:1", "t:0:3", "x:4:5:6"],
            [{"x": ((1,),) * 3, "t:0": ((3,),) * 3}, {"x": ((4,), (5,), (6,)), "t:0": ((3,),) * 3}],
        ),
    ],
)
def test_shapes_as_people_type_them(texts, profiles):
    parser = argparse.ArgumentParser()
    arguments.add_model(parser)
    assert arguments.ranges(parser.parse_args(["m.onnx", *(f"--shape={text}" for text in texts)])) == profiles


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["build", "MODEL", "--shape", "x:1x8:2x8"], 2, "neither NAME:MIN:OPT:MAX nor NAME:SHAPE"),
        (["build", "MODEL", "--height", "512"], 2, "unrecognized arguments"),
        (["build", "absent.onnx"], 3, "does not exist"),
        (["inspect", "net.caffemodel"], 3, "TensorRT 10 dropped its Caffe parser. Convert"),
        (["run", "MODEL", "--input", "x=unknown.onnx", "-o", "o.npz"], 3, "not a .npy file"),
        (["build", "unknown.onnx"], 4, "no operator acme.Frobnicate, which the node second needs"),
        (["build", "MODEL"], 5, "x (-1, 8) is dynamic"),
        (["build", "clashing.onnx", "--shape", "a:2", "--shape", "b:3"], 6, "could not build"),
        (["build", "MODEL", *SHAPE, "--cache", __file__], 7, "cannot be written"),
        (["run", "MODEL", "--input", "x=a=1.npy", "-o", "a=1.npy"], 7, "Name a .npz file"),
        (["run", "MODEL", "--input", "z=a=1.npy", "-o", "o.npz"], 9, "no input 'z'"),
        (["run", "unknown.onnx", "--input", "x=a=1.npy", "-o", "o.npz"], 9, "has shape 3x8. Give it 4."),
    ],
)
def test_each_stage_fails_with_its_own_status(words, status, message, model, cli):
    nodes = [node("Relu", ["x"], ["h"], name="first"), node("Frobnicate", ["h"], ["y"], name="second", domain="acme")]
    save("unknown.onnx", nodes, {"x": VECTOR}, {"y": VECTOR})
    inputs = {"a": ("float32", ["n"]), "b": ("float32", ["m"])}
    save("clashing.onnx", [node("Add", ["a", "b"], ["y"])], inputs, {"y": ("float32", None)})
    result, data = cli(*(model if word == "MODEL" else word for word in words))
    assert (result, message in data["error"]) == (status, True), data


def test_the_load_and_the_run_fail_with_theirs(reference, model, cli):
    inputs = {"x": ("float32", [3, 8]), "i": ("int64", [])}
    save("pick.onnx", [node("Gather", ["x", "i"], ["file"])], inputs, {"file": ("float32", [8])})
    words = ["run", "pick.onnx", "--input", "x=a=1.npy", "--input", "i=i.npy", "-o", "o.npz"]
    np.save("i.npy", 2)
    assert cli(*words)[0] == 0
    np.save("i.npy", 3)
    assert cli(*words)[1]["stage"] == "run"
    assert_near(np.load("o.npz")["file"], noise(3, 8)[2], 0)
    (plan,) = Path("cache").glob("*.plan")
    metadata = plan.with_suffix(".source")
    zipfile.ZipFile(plan, "w").close()  # a fault that the cache's checksum does not show
    metadata.write_text(json.dumps(sealed(unsealed(json.loads(metadata.read_bytes())) | {"checksum": digest([plan])})))
    assert cli(*words)[0] == 8
