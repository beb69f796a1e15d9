"""install.py and repair(), with real wheels in scratch environments."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from trt_ext.runtime.wheels import CLASSIC, RTX

BUILD = """
def build():
    trt = import_tensorrt()
    builder = trt.Builder(trt.Logger())
    network = builder.create_network(0)
    layer = network.add_activation(network.add_input("x", trt.float32, (1, 8)), trt.ActivationType.RELU)
    network.mark_output(layer.get_output(0))
    return builder.build_serialized_network(network, builder.create_builder_config()).nbytes
"""
OLD = pytest.mark.skipif(sys.version_info >= (3, 13), reason="numpy 1.26 has no wheel for this Python")
NEW = pytest.mark.skipif(sys.version_info < (3, 11), reason="needs Python 3.11")


@pytest.mark.parametrize(
    ("torch", "cuda", "gradio", "numpy", "protobuf", "variant"),
    [
        pytest.param("2.1.2+cu121", "12.1", "3.41.2", "1.26.2", "3.20.0", "cu12", id="A1111", marks=OLD),
        pytest.param("2.3.1+cu121", "12.1", "4.40.0", "1.26.2", "3.20.0", "cu12", id="Forge", marks=OLD),
        pytest.param("2.9.0+cu128", "12.8", "3.41.2", "1.26.4", "3.20.0", "cu12", id="reForge", marks=OLD),
        pytest.param("2.11.0+cu130", "13.0", "4.40.0", "2.3.5", "4.25.9", "cu13", id="Neo", marks=NEW),
    ],
)
def test_first_start_installs_and_moves_nothing(bare_host, torch, cuda, gradio, numpy, protobuf, variant):
    host = bare_host.add(f"numpy-{numpy}", f"protobuf-{protobuf}", "typing_extensions")
    host.add_torch(torch, cuda)
    host.add_record("gradio", gradio)
    before = host.files()

    host.start()

    assert host.problems() == {}
    assert host.evaluate("build()", BUILD) > 0
    assert before.items() <= host.files().items()
    added = {file.relative_to(host.site).parts[0].partition("-")[0] for file in host.files().keys() - before.keys()}
    assert added <= {"onnx", "ml_dtypes"}
    assert {info.name for info in (host.own / "rtx").glob("*.dist-info")} == {
        f"tensorrt_rtx_{variant}_{part}-{RTX.pin}.dist-info" for part in ("libs", "bindings")
    }
    assert host.start() == ""


def test_a_start_with_nothing_changed_starts_no_process_and_loads_no_library(scratch_host):
    scratch_host.add_rtx().start()
    watch = "events = []; sys.addaudithook(lambda event, args: events.append((event, args[:1])))"
    start = f"__import__('runpy').run_path({str(scratch_host.extension / 'install.py')!r}, run_name='__main__')"
    seen = f"{start} and [str(e) for e in events if e[0] in ('subprocess.Popen', 'ctypes.dlopen') and e[1][0]]"
    assert scratch_host.evaluate(seen, watch) == []


def test_a_working_newer_release_is_used_as_it_is(scratch_host):
    assert "pip" not in scratch_host.add_rtx("1.7", "1.7").start()
    assert scratch_host.evaluate("import_tensorrt().__version__") == "1.7.1.116"


def test_other_copies_stay_untouched(scratch_host):
    host = scratch_host.add("tensorrt_rtx_cu13_bindings-1.5", "tensorrt_rtx_cu13_libs-1.7", "tensorrt_cu12_bindings")
    before = host.files()
    host.start()
    assert host.evaluate("import_tensorrt().__version__") == RTX.pin
    assert host.files() == before


@pytest.mark.parametrize("damage", ["library deleted", "library cut short"])
def test_a_half_finished_install_is_repaired_at_the_next_start(scratch_host, damage):
    own = scratch_host.own / "rtx"
    assert "pip" not in scratch_host.add_rtx(into=own).start()
    library = own / "tensorrt_rtx_libs/libtensorrt_rtx.so.1"
    if damage == "library deleted":
        library.unlink()
    else:
        scratch_host.truncate(library, 1 << 20)
    scratch_host.start()
    assert scratch_host.problems() == {}


def test_a_half_written_onnx_is_written_again(scratch_host):
    before = scratch_host.add_rtx().evaluate("diagnose().packages")
    (scratch_host.detach("onnx") / "helper.py").unlink()
    scratch_host.start()
    assert scratch_host.problems() == {}
    assert scratch_host.evaluate("diagnose().packages") == before


@OLD
def test_an_onnx_that_does_not_fit_is_left_to_the_user_with_commands_that_work(bare_host):
    host = bare_host.add_rtx().add("numpy-1.26.4", "protobuf-3.20.0", "onnx-1.22", "typing_extensions")
    host.detach("onnx")  # it lacks ml_dtypes, and asks for a newer protobuf
    before = host.files()
    assert "onnx is too old or cannot be imported" in host.start()
    assert host.files() == before

    host.run("sh", "-ec", "{ " + host.problems()["broken_onnx"]["command"] + "\n} <<END\ny\nEND")
    assert host.problems() == {}
    assert host.evaluate("diagnose().packages")["protobuf"] == "3.20.0"


def test_the_command_shown_installs_everything(bare_host):
    bare_host.add("protobuf-4", "numpy-2" if sys.version_info >= (3, 11) else "numpy-1.26.4")
    bare_host.run("sh", "-ec", bare_host.evaluate("install_command()"))
    assert bare_host.problems() == {}


def test_repair_works_in_a_process_that_failed_to_import(scratch_host):
    steps = "[failure(), repair(lines.append).tensorrt, lines, import_tensorrt().__version__]"
    failure, repaired, lines, imported = scratch_host.evaluate(steps, "lines = []")
    assert "TensorRT is not installed" in failure
    assert repaired == imported == RTX.pin
    assert lines[-1].startswith("Successfully installed")


def test_the_hosts_mirror_is_used_and_a_failure_is_explained(scratch_host, tmp_path):
    scratch_host.env["INDEX_URL"] = (tmp_path / "empty").as_uri()
    problems = scratch_host.evaluate("repair(print).problems")
    assert [problem["code"] for problem in problems] == ["install_failed", "no_gpu", "no_wheel"]
    assert "No matching distribution found for tensorrt-rtx-cu13-libs" in problems[0]["detail"]
    assert "The installation failed." in scratch_host.start()


def test_a_mirrors_password_is_not_shown(scratch_host):
    scratch_host.env["INDEX_URL"] = "https://me:secret@mirror.invalid/simple"
    command = scratch_host.evaluate("install_command()")
    assert "mirror.invalid/simple" in command
    assert "secret" not in command


@pytest.mark.parametrize("why", ["flag", "no pip"])
def test_uv_installs_from_pips_mirror(bare_host, why):
    host = bare_host.add("protobuf-4", "numpy-2" if sys.version_info >= (3, 11) else "numpy-1.26.4")
    (uv,) = host.mirror.unpacked("uv-").glob("*.data/scripts/uv")
    uv.chmod(0o755)
    host.env |= {"PATH": f"{uv.parent}:{os.defpath}", "UV_NO_CONFIG": "1", "UV_CACHE_DIR": str(host.folder / "cache")}
    if why == "flag":
        host.env["COMMANDLINE_ARGS"] = "--api --uv-symlink"
    else:
        (host.site / "pip").unlink()
    for info in host.site.glob("*.dist-info"):  # From 0.14, uv adds this mark to an installed package that is named.
        (info / "REQUESTED").touch()
        record = (info / "RECORD").read_text()
        (info / "RECORD").unlink()
        (info / "RECORD").write_text(f"{record}{info.name}/REQUESTED,,\n")
    before = host.files()
    host.start()
    assert host.problems() == {}
    assert before.items() <= host.files().items()
    infos = [*host.own.glob("rtx/*.dist-info"), *host.site.glob("onnx-*.dist-info")]
    assert [(info / "INSTALLER").read_text().strip() for info in infos] == ["uv"] * 3


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Linux reads ._pth files from Python 3.11")
def test_a_portable_python_that_ignores_pythonpath(scratch_host):
    home = scratch_host.folder / "venv"
    (home / "pyvenv.cfg").unlink()
    scratch_host.python = Path(shutil.copy(Path(sys.executable).resolve(), home / "python"))
    library = sysconfig.get_path("stdlib")
    (home / "python._pth").write_text(f"{library}\n{library}/lib-dynload\n{scratch_host.site.relative_to(home)}\n")
    assert scratch_host.evaluate("[sys.flags.isolated, sys.prefix == sys.base_prefix]") == [1, True]
    scratch_host.start()
    assert scratch_host.problems() == {}
    assert (scratch_host.own / "rtx").is_dir()


def test_the_folder_setting_installs_the_archives_own_bindings_offline(scratch_host, tmp_path):
    archive = scratch_host.add_rtx().unpack_archive("1.7")
    scratch_host.start()
    settings = json.dumps({"trt_ext_tensorrt_dir": f'"{archive.parent}"'}, ensure_ascii=False)
    (scratch_host.folder / "config.json").write_text(settings, encoding="utf-8")
    scratch_host.env["PIP_INDEX_URL"] = (tmp_path / "empty").as_uri()
    scratch_host.start()

    assert scratch_host.evaluate("diagnose().tensorrt") == RTX.pin
    scratch_host.env["TRT_EXT_TENSORRT_DIR"] = str(archive)
    assert scratch_host.evaluate("[diagnose().tensorrt, build() > 0]", BUILD) == ["1.7.1.116", True]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("tensorrt_rtx", 10),
        ("tensorrt_rtx", 1 << 20),
        ("tensorrt_onnxparser_rtx", 1 << 18),
        ("tensorrt_onnxparser_rtx", None),
    ],
)
def test_repair_names_a_damaged_file_of_the_named_folder_and_leaves_it(scratch_host, name, size):
    archive = scratch_host.env["TRT_EXT_TENSORRT_DIR"] = scratch_host.unpack_archive()
    library = archive / f"lib/lib{name}.so.1"
    whole = library.rename(archive / "whole")
    if size:
        os.link(whole, library)
        scratch_host.truncate(library, size)
    assert "is ready" not in scratch_host.start()  # It installs the folder's bindings.

    (problem,), lines = scratch_host.evaluate("[repair(lines.append).unmended, lines]", "lines = []")
    assert (problem["code"], problem["command"], lines) == ("damaged_folder", "", [])
    assert (str(library) if size else f"{library.parent} lacks {name}.") in problem["detail"]
    whole.replace(library)
    assert scratch_host.evaluate("repair(print).unmended") == []


def test_repair_mends_the_damaged_bindings_of_a_named_folder(scratch_host):
    scratch_host.env["TRT_EXT_TENSORRT_DIR"] = scratch_host.unpack_archive()
    scratch_host.start()
    (bindings,) = scratch_host.own.glob("rtx-archive/tensorrt_rtx/*.so")
    scratch_host.truncate(bindings, 1 << 18)
    assert str(bindings) in scratch_host.problems()["load_crashed"]["detail"]
    assert scratch_host.evaluate("repair(print).unmended") == []


def test_a_setting_changed_since_the_start_asks_for_a_restart(scratch_host):
    folder = str(scratch_host.add_rtx().folder / "gone")
    start = f"from trt_ext.runtime.overrides import *; apply_settings(live := {{'trt_ext_tensorrt_dir': {folder!r}}})"
    before, _, after = scratch_host.evaluate("[diagnose(), live.update(trt_ext_tensorrt_dir=''), repair(print)]", start)
    assert before["warnings"] == []
    assert "bad_folder" in [problem["code"] for problem in after["problems"]]
    ((code, detail),) = ((warning["code"], warning["detail"]) for warning in after["warnings"])
    assert (code, detail) == ("restart_needed", f"trt_ext_tensorrt_dir: {folder} -> (default)")


@pytest.mark.parametrize("loaded", [True, False])
def test_replacing_a_loaded_tensorrt_of_the_same_release_asks_for_a_restart(scratch_host, loaded):
    scratch_host.add_rtx(into=scratch_host.own / "rtx").add_driver(cuda=12040)
    steps = f"[{loaded} and failure(), repair(print).unmended, diagnose().unmended][1:]"
    for problems in scratch_host.evaluate(steps):
        assert ("restart_needed" in [problem["code"] for problem in problems]) is loaded


def test_the_classic_setting_asks_for_classic(scratch_host):
    (scratch_host.folder / "config.json").write_text('{"trt_ext_tensorrt": "Classic TensorRT"}')
    assert f"tensorrt-cu13-libs=={CLASSIC.pin}" in scratch_host.add_rtx().start()


@pytest.mark.parametrize(
    ("sm", "cuda", "wheel"),
    [(86, 12080, "tensorrt-rtx-cu12-libs"), (120, 13000, "tensorrt-rtx-cu13-libs"), (100, 13000, "tensorrt-cu13-libs")],
)
def test_the_wheels_follow_the_gpu_and_the_driver(scratch_host, sm, cuda, wheel):
    scratch_host.add_torch("2.11.0+cu130", "13.0")
    scratch_host.add_driver(sm, cuda)
    assert f" {wheel}==" in scratch_host.evaluate("install_command()")


def test_nothing_is_fetched_for_a_gpu_that_is_too_old(scratch_host):
    scratch_host.add_driver(sm=61)
    said = scratch_host.start()
    assert "This GPU is too old" in said
    assert not scratch_host.own.exists()


def test_cu13_on_a_cuda_12_driver_is_replaced_once(scratch_host):
    scratch_host.add_rtx(into=scratch_host.own / "rtx").add_driver(cuda=12040)
    assert "Successfully installed tensorrt-rtx-cu12" in scratch_host.start().replace("_", "-")
    again = scratch_host.start()  # the test's driver runs no engine, so a problem remains
    assert "one-layer engine" in again
    assert "pip" not in again


def test_a_broken_extension_does_not_fail_the_host(bare_host):
    (bare_host.extension / "trt_ext").unlink()
    assert "The installer failed" in bare_host.start()
