"""`trt-ext migrate`, and the doctor's word on NVIDIA's extension."""

import json
from pathlib import Path

import pytest
import tiny
from old_extension import DEFAULT, STATIC, leave
from test_recognise import listing, needs_layouts

from trt_ext.cli import main
from trt_ext.engines.cache import EngineCache
from trt_ext.migration.stock import stock_architecture
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.models.unet.recognise import recognise
from trt_ext.runtime.predecessor import enabled_copies

REAL = Path(__file__).parents[2] / "shared" / "nvidia-extension"
SMALL_SD1 = {
    "block_out_channels": (320,),
    "down_block_types": (tiny.DOWN,),
    "up_block_types": (tiny.UP,),
    "layers_per_block": 1,
    "cross_attention_dim": 768,
}
USUAL = {"batch": [1, 2, 8], "height": [512, 512, 768], "width": [512, 512, 768], "tokens": [77, 77, 154]}


@pytest.fixture
def folder(tmp_path):
    narrower = [DEFAULT[1], DEFAULT[1], (4, 80, 80, 77)]
    engines = [("模型 [v1.5]", DEFAULT, 768), ("b", narrower, 768), ("b", STATIC, 768), ("xl_1.0", DEFAULT, 2048)]
    return leave(tmp_path / "models", engines)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def offered(data):
    return sorted((offer["family"], str(offer["profile"]), sorted(offer["checkpoints"])) for offer in data["offers"])


def test_a_report_joins_what_one_engine_covers_and_changes_nothing(folder, tmp_path, cli, capsys):
    (folder / "style.lora").write_bytes(bytes(10))
    (folder / "another extension's.trt").write_bytes(bytes(7))
    before = contents(tmp_path)
    status, data = cli("migrate", folder)
    static = {"batch": [2] * 3, "height": [64] * 3, "width": [96] * 3, "tokens": [77] * 3}
    assert offered(data) == [
        ("sd1", str(USUAL), ["b", "模型 [v1.5]"]),
        ("sd1", str(static), ["b"]),
        ("sdxl", str(USUAL), ["xl_1.0"]),
    ]
    assert (status, data["bytes"], data["unknown_bytes"], data["missing"]) == (0, 4310, 7, [])
    assert main(["migrate", str(folder / "model.json")]) == 0
    assert "512-768 x 512-768, batch 1-8, 77-154 tokens" in capsys.readouterr().out
    assert main(["migrate", str(folder), "--delete"]) == 2
    assert contents(tmp_path) == before
    assert not (tmp_path / "cache").exists()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_by_notepad_gives_the_same(encoding, folder, cli):
    clean, index = cli("migrate", folder), folder / "model.json"
    text = json.dumps(json.loads(index.read_bytes()), indent=4, ensure_ascii=False)
    index.write_text(text, encoding=encoding, newline="\r\n")
    assert cli("migrate", folder) == clean


def test_either_the_index_or_the_names_are_enough(folder, cli):
    _, whole = cli("migrate", folder)
    index = (folder / "model.json").rename(folder.parent / "kept")
    assert offered(cli("migrate", folder)[1]) == offered(whole)
    index.rename(folder / "model.json")
    names = {file.name for file in folder.glob("*.trt")}
    for name in names:
        (folder / name).unlink()
    status, data = cli("migrate", folder)
    assert (status, set(data["missing"]), offered(data)) == (0, names, offered(whole))


def test_a_lora_of_the_first_release_gets_no_engine(tmp_path, cli):
    folder = leave(tmp_path, [])
    entry = {"filepath": "style_0123abcd.trt", "base_model": "a", "config": {"profile": [[], [], []], "lora": True}}
    (folder / "model.json").write_text(json.dumps({"cc86": {"style": [entry]}}))
    for file in (folder / entry["filepath"], tmp_path / "Unet-onnx/style_0123abcd.onnx"):
        file.write_bytes(bytes(5))
    _, data = cli("migrate", folder)
    assert (data["offers"], data["bytes"]) == ([], 10)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "is empty"),
        (lambda text: text[:20], "is not valid JSON (Expecting property name enclosed in double quotes at line 3"),
        (lambda text: "[1]", "is not the index of NVIDIA's extension"),
        (lambda text: text.replace('"sample"', '"simple"'), "entry for 模型 [v1.5] (it lacks 'sample')"),
        (lambda text: text.replace(" 96", ' "96"'), "sample is not three shapes of 4 whole numbers"),
        (lambda text: text.replace(" 96", " 32"), "the minimum is above the maximum"),
    ],
)
def test_a_broken_index_is_explained(damage, message, folder, cli):
    (folder / "model.json").write_text(damage((folder / "model.json").read_text()))
    status, data = cli("migrate", folder, "--apply", "--delete")
    assert (status, len(list(folder.glob("*.trt")))) == (1, 4)
    assert message in data["error"]


def test_the_wrong_folder_is_refused(folder, cli):
    assert "has neither model.json nor engines" in cli("migrate", folder.parent)[1]["error"]
    assert "is not a folder" in cli("migrate", folder / "absent")[1]["error"]


def test_apply_builds_for_the_webuis_own_checkpoint_and_deletes_only_when_asked(tmp_path, cli, monkeypatch):
    monkeypatch.delenv("TRT_EXT_CACHE")
    models = tmp_path / "models"
    folder = leave(models, [("sub_small", STATIC, 768)])
    (models / "Stable-diffusion/sub").mkdir(parents=True)
    model = tiny.save_single_file(models / "Stable-diffusion/sub/small.safetensors", tiny.unet(SMALL_SD1))
    for other in (tmp_path / "modules/sd_unet.py", folder / "other.trt", models / "Unet-onnx/other.onnx"):
        other.parent.mkdir(exist_ok=True)
        other.touch()
    before = contents(folder)
    (offer,) = cli("migrate", folder, "--apply", "--host", "forge")[1]["offers"]
    (entry,) = EngineCache(models / "TensorRT").entries()
    assert (offer["engine"], offer["built"], entry.toolchain.runner) == (entry.id, True, "tensorrt")
    assert (entry.architecture, entry.profile.corners[1]) == (open_checkpoint(model).architecture.id, STATIC[0])
    assert contents(folder) == before
    _, data = cli("migrate", folder)  # A1111 has engines of its own
    assert (data["host"], data["offers"][0]["engine"]) == ("a1111", None)
    (tmp_path / "modules_forge").mkdir()
    (offer,) = cli("migrate", folder, "--apply", "--delete")[1]["offers"]
    assert (offer["engine"], offer["built"]) == (entry.id, False)
    assert {file.name for file in models.glob("Unet-*/*")} == {"model.json", "other.trt", "other.onnx"}


@pytest.mark.skipif(not REAL.is_dir(), reason="the real index is not here")
def test_a_real_index(cli):
    status, data = cli("migrate", REAL)
    ((family, profile, checkpoints),) = offered(data)
    assert (status, family, profile, len(checkpoints), len(data["missing"])) == (0, "sd1", str(USUAL), 4, 4)


@needs_layouts
@pytest.mark.parametrize("name", ["sd15_unet", "sd15_inpaint_unet", "sd2_unet", "sd2_depth_unet", "sdxl_base_unet"])
def test_the_stock_architectures_are_those_of_real_checkpoints(name):
    real = recognise({key.removeprefix("model.diffusion_model."): tuple(size) for key, size in listing(name).items()})
    assert stock_architecture(real.in_channels, real.context_channels) == real


def test_the_doctor_warns_while_that_extension_is_enabled(tmp_path, cli, monkeypatch):
    theirs, renamed = (tmp_path / "extensions" / name for name in ("Stable-Diffusion-WebUI-TensorRT", "trt"))
    for file in (theirs / "utilities.py", renamed / "ui_trt.py", renamed / "model_manager.py"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    ours = tmp_path / "extensions" / "ours"
    assert enabled_copies(ours) == [theirs, renamed]
    (tmp_path / "config.json").write_text(json.dumps({"disabled_extensions": ["trt"]}))
    monkeypatch.chdir(tmp_path)
    _, data = cli("doctor")
    assert [(warning["code"], warning["detail"]) for warning in data["warnings"]] == [("nvidia_extension", str(theirs))]
    assert "nvidia_extension" not in [problem["code"] for problem in data["problems"]]  # which would stop our engines
    (tmp_path / "config.json").write_text(json.dumps({"disable_all_extensions": "extra"}))
    assert enabled_copies(ours) == []
