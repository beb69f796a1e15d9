"""Each diagnosis, on an install that really has the fault."""

import argparse
import json
import os
import shutil

import pytest

from trt_ext.runtime.wheels import RTX


def only(host, code, before=""):
    problems = host.problems(before)
    assert list(problems) == [code], problems
    return problems[code]


def test_a_good_install_lacks_only_a_gpu_and_nothing_stays_loaded(scratch_host):
    loaded = "[name for name in sys.modules if name.startswith(('tensorrt', 'onnx', 'numpy'))]"
    diagnosis, modules = scratch_host.add_rtx().evaluate(f"[diagnose(), {loaded}]")
    assert [problem["code"] for problem in diagnosis["problems"]] == ["no_gpu"]
    assert (diagnosis["ok"], diagnosis["product"], diagnosis["tensorrt"]) == (False, "TensorRT for RTX", RTX.pin)
    assert modules == []


def test_no_wheel(scratch_host):
    problem = only(scratch_host, "no_wheel")
    assert str(scratch_host.python) in problem["command"]
    assert problem["command"] in scratch_host.evaluate("failure()")


def test_wheel_without_libraries(scratch_host):
    scratch_host.add("tensorrt_rtx_cu13_bindings-1.6")
    error = "libtensorrt_rtx.so.1: cannot open shared object file"
    assert error in only(scratch_host, "no_libraries")["detail"]
    assert error in scratch_host.evaluate("failure()")


def test_classic_wheel_without_libraries(scratch_host):
    scratch_host.add_rtx().add("tensorrt_cu12_bindings").env["TRT_EXT_TENSORRT"] = "classic"
    assert "libnvonnxparser.so.10: cannot open shared object file" in only(scratch_host, "no_libraries")["detail"]


@pytest.mark.parametrize(("libs", "bindings"), [("1.6", "1.7"), ("1.7", "1.6")])
def test_mixed_versions(scratch_host, libs, bindings):
    detail = only(scratch_host.add_rtx(libs, bindings), "mixed_versions")["detail"]
    assert f"is release {bindings}" in detail
    assert f"libtensorrt_rtx.so.1 is {libs}" in detail


def test_unsupported_version(scratch_host):
    assert "1.5.0.114" in only(scratch_host.add_rtx(bindings="1.5"), "unsupported_version")["detail"]


@pytest.mark.parametrize(
    ("size", "code", "said"), [(10, "load_failed", "file too short"), (1 << 20, "load_crashed", "Bus error")]
)
def test_a_library_cut_short(scratch_host, size, code, said):
    scratch_host.add_rtx().truncate(scratch_host.site / "tensorrt_rtx_libs/libtensorrt_rtx.so.1", size)
    detail = only(scratch_host, code)["detail"]
    assert said in detail
    assert str(scratch_host.site / "tensorrt_rtx_libs/libtensorrt_rtx.so.1") in detail
    assert scratch_host.evaluate("diagnose().tensorrt") == ""


def test_another_library_loaded_first(scratch_host):
    other = scratch_host.add_rtx().unpack_archive("1.7") / "lib/libtensorrt_rtx.so.1"
    load = f"import ctypes; ctypes.CDLL({str(other)!r})"
    assert "release 1.7.1 is loaded" in only(scratch_host, "other_copy", load)["detail"]
    assert "Another copy of TensorRT was loaded first" in scratch_host.evaluate("failure()", load)


@pytest.mark.parametrize("release", ["1.6", "1.7"])
def test_other_bindings_imported_first_matter_only_if_they_differ(scratch_host, tmp_path, release):
    scratch_host.add_rtx(into=scratch_host.own / "rtx").add_rtx(release, release, into=tmp_path / "other")
    load = f"sys.path.append({str(tmp_path / 'other')!r}); import tensorrt_rtx_bindings"
    if release == "1.6":
        assert scratch_host.evaluate("import_tensorrt() is tensorrt_rtx_bindings", load)
    else:
        assert str(tmp_path / "other") in only(scratch_host, "other_copy", load)["detail"]


def test_a_package_on_pythonpath_without_metadata(scratch_host):
    site = scratch_host.folder / "elsewhere"
    scratch_host.add_rtx(into=site).env["PYTHONPATH"] = str(site)
    for info in site.glob("*.dist-info"):
        shutil.rmtree(info)
    (site / "tensorrt_rtx").mkdir()
    (site / "tensorrt_rtx/__init__.py").write_text("from tensorrt_rtx_bindings import *")
    assert scratch_host.problems() == {}
    assert scratch_host.evaluate("import_tensorrt().Builder is __import__('tensorrt_rtx').Builder")


@pytest.mark.parametrize(("variable", "folder"), [("PATH", "lib"), ("PATH", "bin"), ("LD_LIBRARY_PATH", "lib")])
def test_an_unpacked_archive_on_a_search_path(scratch_host, variable, folder):
    archive = scratch_host.add("tensorrt_rtx_cu13_bindings-1.6").unpack_archive()
    scratch_host.env[variable] = f"/gone:{archive / folder}:{os.defpath}"
    version, path = scratch_host.evaluate("[import_tensorrt().__version__, os.environ['PATH']]")
    assert (version, path) == (RTX.pin, scratch_host.env["PATH"])


@pytest.mark.parametrize("part", ["", "lib", "bin", ".."])
def test_the_named_folder_wins_over_the_wheels_libraries(scratch_host, part):
    archive = scratch_host.add_rtx(libs="1.7").unpack_archive("1.6")
    scratch_host.env["TRT_EXT_TENSORRT_DIR"] = os.path.normpath(archive / part)
    maps = scratch_host.evaluate("import_tensorrt() and open('/proc/self/maps').read()")
    assert str(archive / "lib/libtensorrt_rtx.so.1") in maps
    assert "tensorrt_rtx_libs" not in maps


@pytest.mark.parametrize(("name", "said"), [("missing", "is not a folder"), ("venv", "holds no libraries")])
def test_a_wrong_folder(scratch_host, name, said):
    scratch_host.add_rtx().env["TRT_EXT_TENSORRT_DIR"] = str(scratch_host.folder / name)
    assert f"{scratch_host.folder / name} {said}" in only(scratch_host, "bad_folder")["detail"]


def test_a_folder_without_bindings(scratch_host):
    scratch_host.env["TRT_EXT_TENSORRT_DIR"] = str(scratch_host.unpack_archive(wheel=False))
    assert "has no wheel" in only(scratch_host, "bad_folder")["detail"]


def test_a_wrong_choice(scratch_host):
    scratch_host.add_rtx().env["TRT_EXT_TENSORRT"] = "newest"
    assert only(scratch_host, "bad_choice")["detail"] == "TRT_EXT_TENSORRT=newest"


@pytest.mark.parametrize(
    ("driver", "code", "said"),
    [
        ({"status": 100}, "no_gpu", "error 100: no CUDA-capable device"),
        ({"sm": 61}, "old_gpu", "Test GPU is SM 6.1"),
        ({"cuda": 11080}, "old_driver", "runs CUDA 11.8"),
        ({"cuda": 12080}, "old_driver", "driver version is insufficient"),  # the wheels are cu13
        ({}, "gpu_refused", "Error Code"),
    ],
)
def test_gpu_and_driver(scratch_host, driver, code, said):
    scratch_host.add_rtx().add_driver(**driver)
    (problem,) = scratch_host.evaluate("diagnose().problems")
    assert problem["code"] == code, problem
    assert said in problem["detail"]


def test_no_onnx(bare_host):
    problem = only(bare_host.add_rtx(), "no_onnx")
    assert "No module named 'onnx'" in problem["detail"]
    assert "onnx>=1.12" in problem["command"]


def test_onnx_that_cannot_be_imported(scratch_host):
    (scratch_host.add_rtx().site / "google").unlink()
    assert "No module named 'google'" in only(scratch_host, "broken_onnx")["detail"]


def test_the_bug_report_has_the_facts_but_neither_home_nor_mirror(scratch_host):
    report = scratch_host.add("tensorrt_rtx_cu13_bindings-1.6").evaluate("diagnose().bug_report()")
    for fact in ("protobuf: 4.25.9", "[no_libraries]", "cannot open shared object file", "~/绘世 webui [v4.9]/venv"):
        assert fact in report
    assert scratch_host.env["HOME"] not in report
    assert scratch_host.mirror.url not in report


def test_doctor_gives_the_same_diagnosis_as_data_and_text(monkeypatch, tmp_path):
    from trt_ext.cli import doctor

    monkeypatch.setenv("TRT_EXT_TENSORRT_DIR", str(tmp_path))
    parser = argparse.ArgumentParser()
    doctor.add_arguments(parser)
    report = doctor.run(parser.parse_args([]))
    data = json.loads(json.dumps(report.data))
    assert report.ok is data["ok"] is False
    (problem,) = (problem for problem in data["problems"] if problem["code"] == "bad_folder")
    assert all(problem[part] in report.text for part in ("summary", "detail", "fix"))


@pytest.mark.gpu
def test_a_real_gpu_runs_an_engine():
    from trt_ext.runtime.diagnosis import diagnose

    diagnosis = diagnose()
    if not diagnosis.gpus:
        pytest.skip("no GPU")
    assert diagnosis.problems == ()


@pytest.mark.gpu
def test_the_probe_notices_an_engine_that_loads_and_gives_a_wrong_result(monkeypatch):
    from trt_ext.runtime import probe

    on_gpu = probe._on_gpu
    monkeypatch.setattr(probe, "_on_gpu", lambda *values: on_gpu(*(-value for value in values)))
    with pytest.raises(RuntimeError, match=r"gave \(1.0, 0.0, 3.0, 0.0\)"):
        probe._run_an_engine(probe.flavour(), probe.gpu())
