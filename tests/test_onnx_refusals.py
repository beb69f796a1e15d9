"""What the real TensorRT for RTX refuses: `inspect` tells it beforehand, and a build in plain words."""

import logging
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx_models import dense, expected, node, noise, save
from onnxruntime import quantization

from trt_ext.cli import main
from trt_ext.engines.plans import parse
from trt_ext.engines.toolchain import REFERENCE, TENSORRT, Toolchain
from trt_ext.errors import BuildError
from trt_ext.onnx_import.recipe import OnnxRecipe, Options, read_for_build
from trt_ext.onnx_import.revision import revision
from trt_ext.onnx_import.source import read_source
from trt_ext.runtime.flavours import flavour
from trt_ext.runtime.gpu import gpu
from trt_ext.runtime.messages import plain

INTERNALS = re.compile(r"Myelin|DLA|Error Code|Assertion|\.cpp|cudaError|&&")
X, Y = {"x": ("float32", [2, 8])}, {"y": ("float32", None)}


@pytest.fixture
def path(tmp_path):
    if flavour().has_plugins:
        pytest.skip("needs TensorRT for RTX")
    return tmp_path / "m.onnx"


def refusal(path, ranges=None, **options):
    """Builds in this process, and returns the error."""
    recipe = OnnxRecipe(path, read_for_build(path, ranges)[1], TENSORRT, Options(**options))
    with pytest.raises(BuildError) as caught:
        recipe.write(path.with_suffix(".plan"), lambda *_: None)
    assert not INTERNALS.search(str(caught.value))
    return str(caught.value)


def quantised(path):
    """As ONNX Runtime's own tool makes a model_quantized.onnx."""
    plain_file = save(path.with_name("plain.onnx"), [node("MatMul", ["x", "w"], ["y"])], X, Y, {"w": noise(8, 3)})
    quantization.quantize_dynamic(plain_file, path)
    return path


def rounded(path, zero_point):
    names, weights = ["scale"] if zero_point is None else ["scale", "zero"], {"scale": np.float32(1)}
    nodes = [node("QuantizeLinear", ["x", *names], ["q"], name="round"), node("DequantizeLinear", ["q", *names], ["y"])]
    return save(path, nodes, X, Y, weights | ({} if zero_point is None else {"zero": zero_point}))


def several(path):
    """The parser names neither the NonZero after another fault, nor anything in a branch."""
    result = [onnx.helper.make_tensor_value_info("d", onnx.TensorProto.FLOAT, None)]
    branch = onnx.helper.make_graph([node("Det", ["x"], ["d"], name="inner")], "branch", [], result)
    nodes = [
        node("Unique", ["x"], ["u"]),
        *(node("NonZero", ["u"], [name]) for name in "ab"),
        node("If", ["flag"], ["y"], then_branch=branch, else_branch=branch),
    ]
    return save(path, nodes, {"x": ("float32", [2, 2]), "flag": ("bool", [])}, Y)


def fused(path):
    nodes = [node("Attention", ["x", "w", "b"], ["y"], domain="com.microsoft", num_heads=2)]
    return save(path, nodes, {"x": ("float32", [1, 4, 16])}, Y, {"w": noise(16, 48), "b": noise(48)})


def four_bits(path):
    nodes = [node("MatMulNBits", ["x", "w", "s"], ["y"], domain="com.microsoft", K=32, N=16, bits=4, block_size=32)]
    weights = {"w": np.ones((16, 1, 16), "u1"), "s": np.ones(16, "f2")}
    return save(path, nodes, {"x": ("float16", [2, 32])}, {"y": ("float16", None)}, weights)


def speech(path):
    return save(path, [node("NonZero", ["x"], ["y"], name="istft")], X, {"y": ("int64", None)})


def bytes_within(path):
    nodes = [node("Cast", ["x"], ["h"], to=2), node("Transpose", ["h"], ["g"]), node("Cast", ["g"], ["y"], to=1)]
    return save(path, nodes, X, Y)


def antialiased(path):
    nodes = [node("Resize", ["x", "", "scales"], ["y"], mode="linear", antialias=1)]
    return save(path, nodes, X, Y, {"scales": np.array([1, 0.5], "f4")})


@pytest.mark.parametrize(
    ("make", "lacking", "words"),
    [
        (quantised, {"DynamicQuantizeLinear": 1, "MatMulInteger": 1}, "Use its unquantised file"),
        (four_bits, {"com.microsoft.MatMulNBits": 1}, "Use its unquantised file"),
        (fused, {"com.microsoft.Attention": 1}, "optimised for ONNX Runtime"),
        (speech, {"NonZero": 1}, "which the node istft needs. Use classic TensorRT"),
        (several, {"Unique": 1, "NonZero": 2, "Det": 2}, "no operator Det, which the node inner and 1 more need"),
        (lambda path: rounded(path, np.int8(3)), {}, "only symmetric quantisation is supported). Use the model's"),
        (lambda path: rounded(path, np.uint8(128)), {}, "cannot quantise to uint8, as the node round"),
        (bytes_within, {}, "operator Cast: uint8 is supported only for a model's inputs and outputs"),
        (antialiased, {}, "operator Resize: Antialiasing is not supported"),
    ],
)
def test_inspect_tells_what_the_build_then_says(make, lacking, words, path, cli):
    status, data = cli("inspect", make(path))
    assert (status, data["lacking"]) == (0, lacking)
    assert words in data["refusal"]
    assert data["refusal"] == refusal(path)


def test_a_model_that_builds_lacks_nothing_not_even_its_own_functions(path, cli, capsys):
    model = onnx.load(save(path, [node("Twice", ["x"], ["y"], domain="own")], X, Y))
    body = [node("Add", ["a", "a"], ["b"])]
    model.functions.append(onnx.helper.make_function("own", "Twice", ["a"], ["b"], body, model.opset_import[:1]))
    onnx.save(model, path)
    data = cli("inspect", path)[1]
    assert (data["lacking"], data["refusal"]) == ({}, None)
    main(["inspect", str(dense(path))])
    assert re.search(r"ranges, for example: --shape n:1:1:8\n.*has every operator", capsys.readouterr().out, re.DOTALL)


def test_inspect_without_tensorrt_says_that_it_has_not_checked(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TRT_EXT_TENSORRT_DIR", str(tmp_path))
    done = subprocess.run([sys.executable, "-m", "trt_ext", "inspect", speech(path)], capture_output=True, text=True)
    assert done.returncode == 0
    assert "operators: 1 NonZero\nThe operators are not checked. The TensorRT folder" in done.stdout


@pytest.mark.parametrize("zero_point", [np.uint8(0), None], ids=["given", "by default"])
def test_uint8_is_refused_where_tensorrt_would_take_it_for_int8(zero_point, path):
    assert expected(rounded(path, zero_point), {"x": np.full((2, 8), 200, "f4")})["y"].max() == 200
    _builder, network, _parser = parse(path.read_bytes())
    (layer,) = (each for each in map(network.get_layer, range(network.num_layers)) if each.type.name == "QUANTIZE")
    assert layer.get_output(0).dtype.name == "INT8"
    assert "cannot quantise to uint8" in refusal(path)
    assert [revision(read_source(path), False, Toolchain(runner)) for runner in (TENSORRT, REFERENCE)] == [3, 1]


@pytest.mark.parametrize("dtype", ["int16", "uint16", "uint32", "uint64", "complex64"])
def test_an_input_of_a_type_that_tensorrt_lacks_is_named(dtype, path, cli):
    save(path, [node("Identity", ["pitch"], ["y"])], {"pitch": (dtype, [2])}, {"y": (dtype, [2])})
    with pytest.raises(BuildError):
        parse(path.read_bytes())
    assert re.search(f"pitch is of type {dtype}.* Export the model with", cli("inspect", path)[1]["refusal"])


def test_a_size_that_tensorrt_works_out_on_a_gpu_says_so_where_there_is_no_driver(path):
    if gpu():
        pytest.skip("needs a machine without a GPU")
    save(path, [node("Range", list("abc"), ["y"])], dict.fromkeys("abc", ("float32", [])), Y)
    assert "Range: the size of its result can only be worked out on a GPU). Build it where" in refusal(path)


def test_symmetric_int8_is_taken(path, cli):
    assert cli("inspect", rounded(path, np.int8(0)))[1]["refusal"] is None
    assert revision(read_source(path), False, Toolchain(TENSORRT)) == 1


def test_a_failed_build_gives_the_cause_and_its_own_next_step(path, caplog):
    caplog.set_level(logging.ERROR, "trt_ext.tensorrt")
    save(path, [node("Add", ["a", "b"], ["y"], name="sum")], {name: ("float32", [name * 2]) for name in "ab"}, Y)
    assert refusal(path, {"aa": 2, "bb": 3}).endswith(
        "sum: broadcast dimensions must be conformable). Check that the inputs' ranges suit the model and each other."
    )
    assert refusal(dense(path), {"n": (1, 2, 4)}, workspace=2**20) == (
        "TensorRT could not build the engine (no kernel fits within the workspace limit). "
        "Raise the workspace limit, or try smaller ranges."
    )
    assert "Myelin" in caplog.text
    inputs = {name: ("float32", [1, 2, 4, 8]) for name in "qkv"}
    assert "no kernel for an Attention" in refusal(
        save(path, [node("Attention", list("qkv"), ["y"])], inputs, Y, opset=23)
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("A::b: Error Code 1: Myelin ([x.cpp:1: f] No cubin found. In g at /_src/y.cpp:2)", "No cubin found"),
        (
            "A::b: Error Code 1: Myelin ([x.h:1: f] MyelinCheckException: y.cpp:2: CHECK(a()) failed. )",
            "an internal error",
        ),
        ("[x.cpp::f::1] Error Code 2: OutOfMemory (Requested size was 9 bytes.)", "out of memory"),
        (
            "Error Code 10: Internal Error (Could not find any implementation for node {ForeignNode[a...b]}.)",
            "there is no kernel for a...b",
        ),
        ("Some new kind of error.", "Some new kind of error"),
    ],
)
def test_made_up_errors_in_tensorrts_forms_keep_their_cause(text, cause):
    assert plain(text) == cause
