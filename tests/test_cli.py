import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from PIL import Image

from trt_ext.cli import main
from trt_ext.swap import weights

SMALL_SHAPE = ["--height", "64", "--width", "64"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("模型 [v1.5]")
    tiny.pipeline(folder / "tokenizer").save_pretrained(folder)
    return folder


def test_the_demo_builds_on_tensorrt_and_says_what_ran(tmp_path, cli):
    command = [sys.executable, "-m", "trt_ext", "--json", "demo", "--cache", tmp_path / "demo"]
    data = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert data["ok"]
    assert data["ran_on_tensorrt"] is torch.cuda.is_available()
    assert ("Nothing ran on TensorRT" in data["summary"]) is not torch.cuda.is_available()
    _, listed = cli("--cache", tmp_path / "demo", "list")
    assert [(row["id"], row["runner"], row["stale"]) for row in listed] == [(data["engine"]["id"], "tensorrt", None)]


def test_build_list_verify_remove(runner, model, cli):
    ranges = ["--batch", "1:2:3", "--height", "32\uff1a64\uff1a96", "--width", "64"]
    _, built = cli("build", model, *ranges)
    assert built["built"]
    assert built["profile"] == {"batch": [1, 2, 3], "height": [32, 64, 96], "width": [64] * 3, "tokens": [77, 77, 1540]}
    assert not cli("build", model, *ranges)[1]["built"]
    _, (listed,) = cli("list", model)
    assert (listed["id"], listed["runner"]) == (built["id"], runner)
    assert Path(listed["path"]).stat().st_size == listed["bytes"]
    status, verified = cli("verify", model)
    assert (status, verified["ok"]) == (0, True)
    assert [check["engine"] for check in verified["checks"]] == [built["id"]] * 3
    assert cli("remove", built["id"])[0] == 0
    assert cli("list")[1] == []


def test_verify_fails_on_an_engine_for_other_arithmetic(reference, model, tmp_path, cli):
    _, right = cli("build", model, *SMALL_SHAPE, "--fixed")
    other = tiny.unet({key: value for key, value in tiny.SMALL.items() if key not in tiny.WITH_Y} | {"norm_eps": 0.1})
    tiny.engine_for(other, tmp_path / "other").path.replace(right["path"])
    status, verified = cli("verify", model)
    assert (status, verified["ok"]) == (1, False)


def test_bench_reports_every_contender(runner, model, cli):
    status, data = cli(
        "bench", model, *SMALL_SHAPE, "--steps", 2, "--engines", "fixed", "baked", "--peers", "cuda-graph"
    )
    assert status == 0
    expected = [("eager", "pytorch"), ("fixed", runner), ("baked", runner), ("cuda-graph", "pytorch")]
    assert [(row["name"], row["runner"]) for row in data["rows"]] == expected[: 4 if runner == "tensorrt" else 3]
    for row in data["rows"]:
        assert row["error"] < tiny.TOLERANCE[runner]
        assert min(row["step_ms"], row["cold_seconds"], row["warm_seconds"]) > 0


def test_generate_writes_a_png_and_overwrites_none(runner, model, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        _, data = cli("generate", model, "--prompt", "一只猫 cat", "--steps", 2, "--height", 72, "--width", 88)
        assert (data["path"], data["runner"], data["engine_calls"]) == (f"picture-{number}.png", runner, 2)
    with Image.open("picture-2.png") as picture:
        assert (picture.format, picture.size) == ("PNG", (88, 72))


def test_bench_times_fp8_or_fails_its_row(reference, model, cli, monkeypatch):
    words = ("bench", model, *SMALL_SHAPE, "--steps", 2, "--engines", "fp8")
    status, data = cli(*words)
    assert (status, data["rows"][1]["name"]) == (0, "fp8")
    assert tiny.TOLERANCE["onnxruntime"] < data["rows"][1]["error"] < 0.1
    monkeypatch.setattr(weights, "room_for", lambda size, device: False)
    status, data = cli(*words)
    assert (status, "step_ms" in data["rows"][1]) == (1, False)
    assert "Its FP8 weights take" in data["rows"][1]["failure"]


def test_generate_says_whether_fp8_ran(reference, model, tmp_path, capsys, monkeypatch):
    words = ["generate", str(model), "--prompt", "a", "--steps", "2", "--fp8", "--cache", str(tmp_path), *SMALL_SHAPE]
    monkeypatch.chdir(tmp_path)
    assert main(words) == 0
    assert capsys.readouterr().out.strip().endswith("(reference) in FP8.")
    monkeypatch.setattr(weights, "room_for", lambda size, device: False)
    assert main(words) == 0
    assert "(reference). FP8 was not used. There is not enough free VRAM" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["inspect", "absent.safetensors"], "does not exist"),
        (["inspect", "~model.safetensors"], "does not exist"),
        (["inspect", "x" * 300], "too long"),
        (["export", "MODEL", "-o", "other.safetensors"], "does not end in .onnx"),
        (["inspect", "."], "has no diffusion_pytorch_model"),
        (["build", "MODEL", "--height", "768:640:512"], "minimum is above the maximum"),
        (["build", "MODEL", "--batch", "1:9:4"], "optimum is outside"),
        (["build", "MODEL", "--width", "515"], "Try 512"),
        (["build", "MODEL", "--width", "80000"], "from 8 to 8192"),
        (["build", "MODEL", "--tokens", "1:2"], "neither one size nor MIN:OPT:MAX"),
        (["build", "MODEL", "--batch", "0"], "above 0"),
        (["build", "MODEL", "--cache", __file__], "is a file"),
        (["export", "MODEL", "-o", "."], "is a folder"),
        (["generate", "MODEL", "--prompt", "a", "-o", "absent/a.png"], "folder that exists"),
        (["generate", "MODEL", "--prompt", "a", "--fp8", "--baked"], "not allowed with"),
        (["remove", "0123456789ab"], "has no engine"),
        (["biuld"], "invalid choice"),
        ([], "COMMAND"),
    ],
)
def test_bad_input_gets_one_message(words, message, model, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert main([str(model) if word == "MODEL" else word for word in words]) != 0
    out, err = capsys.readouterr()
    assert out == ""
    assert len(err.splitlines()) == 1
    assert message in err


def test_broken_weights_give_no_black_picture_and_blame_no_engine(reference, tmp_path, cli):
    pipe = tiny.pipeline(tmp_path / "model" / "tokenizer")
    pipe.unet.conv_out.bias[0] = torch.nan
    pipe.save_pretrained(tmp_path / "model")
    _, data = cli("generate", tmp_path / "model", "--prompt", "a", "--steps", 1, "-o", tmp_path / "a.png")
    assert "would be black" in data["error"]
    assert not (tmp_path / "a.png").exists()
    assert "weights are broken" in cli("verify", tmp_path / "model")[1]["error"]


def test_an_unknown_runner_is_refused(model, cli, monkeypatch):
    monkeypatch.setenv("TRT_EXT_RUNNER", "cuda")
    status, data = cli("build", model)
    assert status == 1
    assert "TRT_EXT_RUNNER is 'cuda'" in data["error"]


def test_an_engine_without_its_metadata_is_listed_with_what_it_lacks_and_can_be_removed(reference, cli, capsys):
    entry = tiny.engine_for(tiny.unet(), None)
    entry.path.with_suffix(".json").unlink()
    (row,) = cli("list")[1]
    assert (row["id"], row["kind"], row["bytes"]) == (entry.id, "unusable", entry.bytes)
    assert (main(["list"]), "Its .json file is missing" in capsys.readouterr().out) == (0, True)
    assert (cli("remove", entry.id)[0], cli("list")[1]) == (0, [])
