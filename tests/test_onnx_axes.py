"""Dynamic axes as exporters name them, and the ways to give their ranges."""

import ast
import re
import shlex

import numpy as np
import onnx
import pytest
import torch
from onnx_models import assert_near, dense, expected, node, noise, save

from trt_ext.errors import ProfileError, TrtExtError
from trt_ext.onnx_import.axes import declare_axes
from trt_ext.onnx_import.recipe import OnnxRecipe, Options, read_for_build
from trt_ext.utilities import Engine

PICTURES = {"x": [(1, 3, 8, 16), (2, 3, 16, 32), (4, 3, 32, 64)]}
SQUARES = {"x": [(1, 3, 8, 8), (2, 3, 16, 16), (4, 3, 32, 32)]}
# The shapes of a convolution's input and output.
DECLARED = {
    **{repr(name): ([name, 3, name, name], [name, 4, name, name]) for name in ("?", "None", "*", "", -1, 0, None)},
    "one name for both sides": (["n", 3, "size", "size"], ["n", 4, "size", "size"]),
    "the input's names on the output": (["n", 3, "h", "w"], ["n", 4, "h", "w"]),
    "an output left fixed": (["n", 3, "h", "w"], [1, 4, 4, 8]),
    "no shape": (None, None),
}


def convolution(path, given, result=None):
    nodes = [node("Conv", ["x", "w"], ["y"], strides=[2, 2])]
    return save(path, nodes, {"x": ("float32", given)}, {"y": ("float32", result)}, {"w": noise(4, 3, 2, 2)})


def joined(path, first=("batch", "length"), second=("batch", "length")):
    inputs = {"a": ("float32", first), "b": ("float32", second)}
    return save(path, [node("Concat", ["a", "b"], ["y"], axis=1)], inputs, {"y": ("float32", first)})


def decoder(path):
    """Its axes are named as Optimum names a language model's."""
    inputs = {
        "tokens": ("float32", ["batch_size", "sequence_length"]),
        "past": ("float32", ["batch_size", "past_sequence_length"]),
        "mask": ("float32", ["batch_size", "past_sequence_length + sequence_length"]),
    }
    nodes = [node("Concat", ["past", "tokens"], ["all"], axis=1), node("Mul", ["all", "mask"], ["y"])]
    return save(path, nodes, inputs, {"y": ("float32", None)})


def expanding(path):
    nodes = [node("Mul", ["half", "two"], ["to"]), node("Expand", ["x", "to"], ["h"]), node("Add", ["h", "t"], ["y"])]
    inputs = {"x": ("int64", [1]), "half": ("int64", [2]), "t": ("int64", [1])}
    return save(path, nodes, inputs, {"y": ("int64", None)}, {"two": np.int64(2)})


def on_tensorrt(path, ranges=None, samples=None):
    """Builds in this process, and returns the profiles."""
    recipe = OnnxRecipe(path, read_for_build(path, ranges, samples)[1], "tensorrt", Options())
    return recipe.write(path.with_suffix(".plan"), lambda *_: None)["profiles"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("shapes", DECLARED.values(), ids=DECLARED)
def test_tensorrt_builds_however_the_axes_are_declared(shapes, path):
    assert on_tensorrt(convolution(path, *shapes), PICTURES) == ({"x": tuple(PICTURES["x"])},)


@pytest.mark.parametrize("shapes", DECLARED.values(), ids=DECLARED)
def test_sides_with_one_range_need_not_be_equal(shapes, runner, path):
    feed = {"x": noise(3, 3, 10, 24)}
    wanted = expected(convolution(path, [None, 3, None, None]), feed)["y"]
    assert_near(Engine.from_onnx(convolution(path, *shapes), SQUARES)(feed)["y"], wanted)


def test_one_name_for_axes_of_different_ranges_ties_nothing(runner, path):
    ranges, feed = {"a": [(1, 1), (2, 4), (4, 8)], "b": [(1, 1), (2, 5), (4, 8)]}, {"a": noise(2, 3), "b": noise(2, 7)}
    assert on_tensorrt(joined(path), ranges)
    assert_near(Engine.from_onnx(path, ranges)(feed)["y"], expected(path, feed)["y"])


def test_a_name_that_the_ranges_bear_out_is_kept_and_checked(runner, path):
    ranges = {"batch": (1, 2, 4), "length": (1, 4, 8)}
    source, (profile,) = read_for_build(joined(path), ranges)
    declare_axes(source.model, source.inputs, [profile.shapes])
    assert source.model.graph.input == onnx.load(path).graph.input
    engine, feed = Engine.from_onnx(path, ranges), {"a": noise(2, 3), "b": noise(2, 7)}
    with pytest.raises(ProfileError, match="b has length 7, but a has 3"):
        engine(feed)
    with pytest.raises(TrtExtError, match=r"b has length 7|do not fit together"):  # TensorRT's bare plan has no names
        Engine(engine.engine_path)(feed)


def test_a_formula_follows_from_the_axes_in_it_unless_it_is_given(runner, path):
    ranges = {"batch_size": 2, "sequence_length": (1, 1, 8), "past_sequence_length": (0, 16, 32)}
    assert on_tensorrt(decoder(path), ranges)[0]["mask"] == ((2, 1), (2, 17), (2, 40))
    feed = {"tokens": noise(2, 3), "past": noise(2, 5), "mask": noise(2, 8)}
    assert_near(Engine.from_onnx(path, ranges)(feed)["y"], expected(path, feed)["y"])
    (profile,) = read_for_build(path, ranges | {"past_sequence_length + sequence_length": (1, 17, 33)})[1]
    assert profile.shapes["mask"][2] == (2, 33)


@pytest.mark.parametrize(
    "name",
    ["n ** 9 ** 9", "n // 0", "exit()", "n +", "n\0", "(" * 300 + "n", "-" * 10000 + "n", "'n' * 2"],
    ids=lambda name: ascii(name[:12]),
)
def test_a_name_that_is_no_sum_or_product_is_only_a_name(name, path):
    joined(path, ["n", 2], ["n", name])
    with pytest.raises(ProfileError, match=r"b \(-1, -1\) is dynamic"):
        read_for_build(path, {"n": 2})
    assert read_for_build(path, {"n": 2, name: 3})[1][0].shapes["b"] == ((2, 3),) * 3


def test_every_way_to_give_one_profile_gives_one_engine(reference, path, cli, tmp_path):
    np.save(tmp_path / "x.npy", noise(3, 8))
    first = Engine.from_onnx(dense(path), {"x": [(1, 8), (2, 8), (4, 8)]}).engine_path
    assert Engine.from_onnx(path, {"n": (1, 2, 4)}).engine_path == first
    assert Engine.from_onnx(path, samples=[{"x": torch.ones(rows, 8)} for rows in (2, 4, 1)]).engine_path == first
    assert Engine.from_onnx(path, {"n": [1, 2, 4]}, samples={"x": [[0] * 8]}).engine_path == first
    assert cli("build", path, "--shape", "n:1:2:4")[1]["id"] == first.stem
    assert cli("build", path, "--input", f"x={tmp_path / 'x.npy'}")[1]["profiles"] == [{"x": [[3, 8]] * 3}]


def test_samples_fill_what_the_profile_leaves_out(path):
    ranges = [{"length": (1, 4, 8), "b": [(2, 9)] * 3}, {"length": 64}]
    first, second = on_tensorrt(joined(path), ranges, {"a": noise(2, 3), "b": noise(2, 3)})
    assert first == {"a": ((2, 1), (2, 4), (2, 8)), "b": ((2, 9),) * 3}
    assert second == {"a": ((2, 64),) * 3, "b": ((2, 64),) * 3}


def test_samples_give_the_values_only_of_an_input_that_holds_a_shape(path):
    samples = [{"x": [7], "half": half, "t": [5]} for half in ([2, 3], [1, 4])]
    assert read_for_build(expanding(path), None, samples)[1][0].values == {"half": ((1, 3), (2, 3), (2, 4))}
    assert on_tensorrt(path, samples=samples)


def test_run_builds_again_for_a_shape_outside_the_cached_values(runner, path, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("one.npy", [1])
    words = ["run", expanding(path), "--input", "x=one.npy", "--input", "t=one.npy", "--input", "half=half.npy"]
    runs = []
    for half in ([1, 2], [3, 2], [1, 2]):
        np.save("half.npy", half)
        runs.append(cli(*words, "-o", "out.npz")[1])
    assert [run["outputs"][0]["shape"] for run in runs] == [[2, 4], [6, 4], [2, 4]]
    assert runs[0]["engine"] == runs[2]["engine"] != runs[1]["engine"]


@pytest.mark.parametrize(
    ("make", "names"),
    [
        (decoder, ["batch_size", "sequence_length", "past_sequence_length"]),
        (
            lambda path: convolution(path, ["batch", "channels", "the height", "宽"]),
            ["batch", "channels", "the height", "宽"],
        ),
        (lambda path: convolution(path, ["?", 3, "?", "?"]), ["x"]),
        (lambda path: convolution(path, ["n", 3, "size", "size"]), ["x"]),
        (lambda path: convolution(path, None), ["x"]),
        (lambda path: joined(path, ["n", 2], ["n", None]), ["n", "b"]),
        (expanding, ["half"]),
    ],
)
def test_the_example_in_the_error_builds(make, names, path, cli, monkeypatch):
    with pytest.raises(ProfileError) as caught:
        on_tensorrt(make(path))
    profile, options = re.search(r"input_profile=(\{.*\}) or (--shape .*?)\.( |$)", str(caught.value)).groups()[:2]
    assert list(ast.literal_eval(profile)) == names
    assert on_tensorrt(path, ast.literal_eval(profile))
    monkeypatch.setenv("TRT_EXT_RUNNER", "onnxruntime")
    built = cli("build", path, *shlex.split(options))[1]
    assert built["id"] == Engine.from_onnx(path, ast.literal_eval(profile)).engine_path.stem


@pytest.mark.parametrize(
    ("ranges", "samples", "message"),
    [
        ({"batch": 2}, None, "no input 'batch', and no axis of that name. Its inputs are x, and its axes n."),
        ({"n": (1, 4)}, None, "an axis takes one whole number, or three"),
        ({"n": 2.5}, None, "an axis takes one whole number, or three"),
        ({"n": "many"}, None, "an axis takes one whole number, or three"),
        ({"n": (4, 2, 1)}, None, "they must rise"),
        (None, noise(2, 8), "samples are not by name"),
        (None, {"z": noise(2, 8)}, "no input 'z', as a sample has"),
        (None, [{"x": noise(2, 8)}, {"x": noise(2, 9)}], "A sample of x has shape (2, 9). Give it (-1, 8)"),
        (None, {"x": "text"}, "no array of numbers"),
    ],
)
def test_a_wrong_axis_or_sample_is_explained(ranges, samples, message, path):
    with pytest.raises(ProfileError, match=re.escape(message)):
        Engine.from_onnx(dense(path), ranges, samples=samples)
