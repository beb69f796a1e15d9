"""We delete only what is ours or NVIDIA's, and only once its replacement is sound."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
from harm import contents, room_for
from old_extension import STATIC, leave
from onnx_models import DENSE_RANGES, dense

from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile, Shape
from trt_ext.errors import CacheError, TrtExtError
from trt_ext.files import replacing
from trt_ext.models.unet import export
from trt_ext.utilities import Engine
from trt_ext.webui import catalogue, settings
from trt_ext.webui.service import Service

RELEASED = Path(__file__).parents[1] / "released" / "0.1.0" / "cache"
NETWORK, ONNX = "b98f6b50680a", "5dade7f7d6f4"
# This runs a command, and holds it at its first report of progress until the test kills it.
HELD = """
import sys
from trt_ext.cli import main
from trt_ext.engines.progress_bar import ProgressBar

def hold(bar, phase, done):
    if done:
        print(file=sys.__stdout__, flush=True)
        sys.stdin.read()

ProgressBar.progress = hold
main(sys.argv[1:])
"""


@contextmanager
def killed_afterwards(*words):
    command = [sys.executable, "-c", HELD, *words]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield
        finally:
            process.kill()


def hidden(folder):
    return set(folder.rglob(".*"))


def plant(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")
    return [folder / name for name in names]


def users_files(folder, engine_id):
    endings = (".engine.bak", ".notes.txt", ".png", ".old.json", ".mine.kernels", ".json.orig", "0.json")
    return plant(folder, *(f"{engine_id}{ending}" for ending in endings))


def ask(webui, width=64):
    """Builds, by hand, the engine that a job of this width would get by itself."""
    library = Service(webui.extension).library()
    return library.build(catalogue.selected(webui), Profile.any_prompt(Shape(2, 8, width // 8, 77)), baked=False)


def rebuild(webui, entry):
    return Service(webui.extension).library().rebuild(entry.id, catalogue.selected(webui))


def widths(webui):
    webui.finished_builds()
    entries = EngineCache(webui.cache).entries()
    return [8 * entry.profile.width.opt for entry in entries if entry.profile.has_one_size]


@pytest.mark.parametrize("engine_id", [NETWORK, ONNX])
@pytest.mark.parametrize("state", ["whole", "record cut short", "engine gone", "newer"])
def test_remove_takes_all_of_an_engine_and_nothing_else(engine_id, state, tmp_path, cli):
    folder = shutil.copytree(RELEASED, tmp_path / "cache")
    engine, record = (
        folder / f"{engine_id}{s}" for s in ((".plan", ".source"), (".engine", ".json"))[engine_id == NETWORK]
    )
    plant(folder, f"{engine_id}.0123abcd.kernels", f"{engine_id}.0123abcd.twins")
    ours = {file.name for file in folder.glob(f"{engine_id}.*")}
    users_files(folder, engine_id)
    plant(folder, f"{ONNX}.json", f"{NETWORK}.plan")
    wanted = {name: content for name, content in contents(folder).items() if name not in ours}
    if state == "engine gone":
        engine.unlink()
    elif state != "whole":
        record.write_bytes(b'{"format": 2}' if state == "newer" else record.read_bytes()[:40])
    assert cli("remove", engine_id) == (0, {"removed": engine_id})
    assert contents(folder) == wanted
    assert not (folder / f"{engine_id}.verdicts").exists()


def test_remove_leaves_another_tools_engine_whose_name_looks_like_an_id(tmp_path, cli):
    plant(tmp_path / "cache", *(f"202401311200.{suffix}" for suffix in ("engine", "plan", "source", "png")))
    (tmp_path / "cache" / "202401311200.json").write_text('{"layers": []}')
    before = contents(tmp_path / "cache")
    status, data = cli("remove", "202401311200")
    assert (status, "has no engine" in data["error"], contents(tmp_path / "cache")) == (1, True, before)


def test_a_rebuild_keeps_its_engine_until_the_new_one_is_there(start, cache, entry):
    webui, mine = start(), users_files(cache.folder, entry.id)
    assert entry.id in webui.runner()
    before = contents(cache.folder)
    webui.queue.pause(True)
    build = rebuild(webui, entry)
    assert entry.id in start().runner()  # A restart forgets the queue.
    webui.queue.cancel(build.id)
    webui.queue.pause(False)
    with room_for(10_000):
        rebuild(webui, entry)
        assert [build.state for build in webui.finished_builds()] == ["cancelled", "failed"]
    assert contents(cache.folder) == before
    rebuild(webui, entry)
    new = webui.finished_builds()[-1].entry
    assert (new.id, new.created > entry.created) == (entry.id, True)
    assert not entry.path.with_suffix(".verdicts").exists()
    assert entry.id in webui.runner()
    assert all(map(Path.exists, mine))


def test_a_build_that_fails_keeps_an_engine_whose_record_is_lost(start, cache, entry):
    entry.path.with_suffix(".json").unlink()
    before = contents(cache.folder)
    with room_for(10_000):
        assert start(settings.WAIT).runner() == "PyTorch (failed)"
    assert contents(cache.folder) == before


def test_the_budget_deletes_nothing_and_stops_no_engine_that_a_job_needs(start):
    webui = start(settings.WAIT)
    ask(webui, 72)
    (asked,) = webui.finished_builds()
    webui.options[settings.BUDGET] = 1e-9
    assert "PyTorch" not in webui.runner()
    assert asked.entry.path.exists()


@pytest.mark.parametrize("newer", ["record", "record, sealed in another way", "file, with no record"])
@pytest.mark.parametrize("kind", ["network", "onnx"])
def test_a_newer_releases_engine_is_never_overwritten(kind, newer, reference, tmp_path):
    folder, model = shutil.copytree(RELEASED, tmp_path / "cache"), dense(tmp_path / "m.onnx")
    network = tiny.engine_for(tiny.unet(), folder).id
    names = (f"{ONNX}.plan", f"{ONNX}.source") if kind == "onnx" else (f"{network}.engine", f"{network}.json")
    engine, record = (folder / name for name in names)
    if newer.startswith("record"):
        record.write_text(json.dumps({"format": 2} | ({"crc": "sha256:0"} if "sealed" in newer else {})))
    else:
        record.unlink()
        with zipfile.ZipFile(engine, "w") as file:
            file.writestr("program.json", json.dumps({"format": 2}))
    before = contents(folder)
    with pytest.raises(CacheError, match=f"newer release.* `trt-ext remove {engine.stem}`"):
        Engine.from_onnx(model, DENSE_RANGES) if kind == "onnx" else tiny.engine_for(tiny.unet(), folder)
    assert contents(folder) == before


def test_a_stopped_bake_and_export_are_cleared_at_the_next_start_and_running_ones_are_not(start, cache, models):
    model, exports = models / "a.safetensors", cache.folder / "onnx" / "a-0123456789ab"
    plant(cache.folder, ".building-site-20240131/plan", ".0123abcd.part", "onnx/mine/.0123abcd.part")
    plant(exports, ".notes.part", ".89abcdef.part")  # The second may be an older release's, which is still writing.
    mine = hidden(cache.folder)
    for file in mine - {exports / ".89abcdef.part"}:
        os.utime(file, (0, 0))
    with (
        killed_afterwards("build", model, "--baked", "--cache", cache.folder),
        killed_afterwards("export", model, "-o", exports / "unet.onnx"),
    ):
        running = hidden(cache.folder) - mine
        assert {file.parent for file in running} == {cache.folder, exports}
        for file in running:
            os.utime(file, (0, 0))
        start()
        assert hidden(cache.folder) == mine | running
    os.utime(*plant(exports, ".0123abcd.part"), (0, 0))
    start()
    assert hidden(cache.folder) == mine


def test_a_command_clears_the_stopped_export_in_its_folder(models, tmp_path, cli):
    mine = plant(tmp_path, ".0123abcd.part")
    with killed_afterwards("export", models / "a.safetensors", "-o", tmp_path / "first.onnx"):
        assert hidden(tmp_path) > set(mine)
    assert cli("export", models / "a.safetensors", "-o", tmp_path / "second.onnx")[0] == 0
    assert hidden(tmp_path) == set(mine)


def test_a_build_that_has_nothing_to_do_clears_a_stopped_one(cache, originals):
    plant(cache.folder, ".building-0123456789ab-k3_x9q0z/weight.npy", "0123456789ab.lock")
    assert tiny.engine_for(tiny.unet(), cache.folder).created == originals[1].created
    assert hidden(cache.folder) == set()


def test_two_drafts_of_one_process_leave_each_other_alone(tmp_path):
    with replacing(tmp_path / "a") as first:
        first.write_text("first")
        with replacing(tmp_path / "b") as second:
            second.write_text("second")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"a": "first", "b": "second"}


def test_an_export_replaces_its_own_weights_but_not_those_of_a_renamed_model(models, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(export, "_INLINE_LIMIT", 1000)
    for name in ("a", "b"):
        assert cli("export", models / f"{name}.safetensors", "-o", tmp_path / "m.onnx")[0] == 0
    (tmp_path / "m.onnx").rename(tmp_path / "kept.onnx")
    before = contents(tmp_path)
    _, data = cli("export", models / "a.safetensors", "-o", tmp_path / "m.onnx")
    assert "m.onnx.data may hold another model's weights" in data["error"]
    assert contents(tmp_path) == before


def test_generate_does_not_overwrite_a_picture_that_appeared_while_it_ran(reference, tmp_path, cli, monkeypatch):
    from trt_ext.cli import generate

    tiny.pipeline(tmp_path / "words").save_pretrained(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    load = generate.load_pipeline
    monkeypatch.setattr(generate, "load_pipeline", lambda *a, **k: plant(tmp_path, "picture-1.png") and load(*a, **k))
    assert cli("generate", "model", "--prompt", "a", "--steps", 1)[1]["path"] == "picture-2.png"
    assert (tmp_path / "picture-1.png").read_text() == "mine"


@pytest.mark.parametrize("name", ["Lora", "Unet-trt"])
@pytest.mark.parametrize("index", [None, {}])
def test_migrate_deletes_nothing_where_nvidia_has_no_engine(name, index, tmp_path, cli):
    plant(tmp_path / name, "my-style.lora", "notes_weights_map.json")
    if index is not None:
        (tmp_path / name / "model.json").write_text(json.dumps(index))
    before = contents(tmp_path / name)
    cli("migrate", tmp_path / name, "--apply", "--delete")
    assert contents(tmp_path / name) == before


@pytest.fixture
def nvidias(models, tmp_path):
    folder = leave(tmp_path, [("a", STATIC, 768)])
    (tmp_path / "Stable-diffusion").mkdir()
    shutil.copy(models / "a.safetensors", tmp_path / "Stable-diffusion")
    return folder


def test_migrate_mends_our_engine_first_and_takes_only_nvidias_names(nvidias, reference, tmp_path, cli):
    theirs = plant(tmp_path, "Unet-trt/a_weights_map.json", "Unet-trt/style.lora", "Unet-onnx/a_f4744654.onnx")
    mine = plant(tmp_path, "Unet-trt/notes_weights_map.json", "Unet-trt/listed.ckpt", "Unet-onnx/a_20240131.onnx")
    index = json.loads((nvidias / "model.json").read_bytes())
    index["cc89"]["listed"] = [{"filepath": "listed.ckpt", "config": {"lora": True}}]
    (nvidias / "model.json").write_text(json.dumps(index))
    cli("migrate", nvidias, "--apply")
    (ours,) = EngineCache().entries()
    ours.path.write_bytes(b"")
    assert cli("migrate", nvidias)[1]["offers"][0]["engine"] is None
    with room_for(10_000):
        assert cli("migrate", nvidias, "--apply", "--delete")[0] == 1
    assert all(map(Path.exists, theirs))
    assert cli("migrate", nvidias, "--apply", "--delete")[1]["offers"][0]["built"]
    assert zipfile.ZipFile(ours.path).testzip() is None
    assert set(tmp_path.glob("Unet-*/*")) == {nvidias / "model.json", *mine}


def test_migrate_in_a_copy_of_the_folder_leaves_the_exports_beside_it(nvidias, cli):
    plant(copy := shutil.copytree(nvidias, nvidias.with_name("backup")), "mine.lora")
    assert [Path(file["path"]) for file in cli("migrate", copy)[1]["files"]] == list(copy.glob("*.trt"))


def test_the_tab_deletes_nvidias_files_only_once_ours_is_mended(start, cache):
    webui, folder = start(), leave(cache.folder.parent, [("a", STATIC, 768)])
    service = Service(webui.extension)
    service.migration().build()
    ours = webui.finished_builds()[0].entry
    ours.path.write_bytes(ours.path.read_bytes()[:-100])
    with pytest.raises(TrtExtError, match="Not all of its engines have a replacement"):
        service.migration().delete()
    assert list(folder.glob("*.trt"))
    service.migration().build()
    webui.finished_builds()
    assert len(service.migration().delete()) == 2
