"""The pins, the overrides, and Windows' names and paths, as pure functions."""

import os
import re
from pathlib import Path

import pytest

from trt_ext.runtime.commands import quoted
from trt_ext.runtime.copies import Copy, library_files, linked_name, missing_libraries, path_entries
from trt_ext.runtime.diagnosis import without_home
from trt_ext.runtime.overrides import apply_settings, saved_settings
from trt_ext.runtime.problems import MESSAGES
from trt_ext.runtime.wheels import CLASSIC, OLDEST_ONNX, RTX, cuda_for, onnx_arguments, product_for

ROOT = Path(__file__).parents[2]


def test_pyproject_has_the_tables_pins():
    text = (ROOT / "pyproject.toml").read_text()
    assert set(re.findall(r"tensorrt-rtx[\w-]*==([\d.]+)", text)) == {RTX.pin}
    assert f'"onnx>={OLDEST_ONNX}"' in text


def test_accepted_releases():
    assert [RTX.accepts(v) for v in ("1.5.0.114", RTX.pin, "1.7.1.116", "1.8.2.18")] == [False, True, True, False]
    releases = ("9.0.1.post11.dev4", "10.8.0.43", "10.9.0.34", CLASSIC.pin, "11.4.0.106")
    assert [CLASSIC.accepts(release) for release in releases] == [False, False, True, True, True]


def test_rtx_wherever_it_runs():
    assert {product_for(gpu) for gpu in (None, (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (12, 0), (12, 1))} == {RTX}
    assert {product_for(gpu) for gpu in ((8, 7), (10, 0), (10, 3))} == {CLASSIC}


@pytest.mark.parametrize(
    ("driver", "torch", "cuda"),
    [(13, 13, 13), (13, 12, 12), (12, 13, 12), (13, 11, 12), (14, None, 13), (None, 12, 12), (None, None, 13)],
)
def test_cuda_follows_the_driver_and_torch(driver, torch, cuda):
    assert cuda_for(driver, torch) == cuda


@pytest.mark.parametrize(
    ("protobuf", "python", "arguments"),
    [
        ("3.20.0", (3, 10), ["onnx==1.12.0", "protobuf==3.20.0"]),
        ("3.20.0", (3, 11), ["--no-deps", "onnx==1.16.1"]),
        ("3.20.3", (3, 10), ["onnx==1.16.1", "protobuf==3.20.3"]),
        ("4.25.9", (3, 13), ["onnx>=1.12", "protobuf==4.25.9"]),
    ],
)
def test_onnx_fits_protobuf(protobuf, python, arguments):
    assert onnx_arguments({"protobuf": protobuf}, python) == arguments


def test_windows_libraries_come_in_loading_order():
    rtx = ["tensorrt_onnxparser_rtx_1_6.dll", "tensorrt_rtx.exe", "tensorrt_rtx_1_6.lib", "TensorRT_RTX_1_6.DLL"]
    assert library_files(RTX, rtx, windows=True) == ["TensorRT_RTX_1_6.DLL", "tensorrt_onnxparser_rtx_1_6.dll"]
    needed = ["nvinfer_10.dll", "nvinfer_plugin_10.dll", "nvonnxparser_10.dll", "nvinfer_builder_resource_sm89_10.dll"]
    others = ["nvinfer_lean_10.dll", "nvinfer_vc_plugin_10.dll", "cudnn64_9.dll", *rtx]
    assert library_files(CLASSIC, sorted(needed + others), windows=True) == needed


def test_a_folder_without_a_usable_main_library_has_none():
    assert library_files(CLASSIC, ["nvinfer.dll", "nvonnxparser_10.dll"], windows=True) == []
    assert library_files(CLASSIC, ["libnvinfer.so.8", "libnvinfer.so"], windows=False) == []


def test_the_names_that_the_bindings_link_to():
    assert linked_name(RTX, (1, 7, 1), windows=True) == "tensorrt_rtx_1_7.dll"
    assert linked_name(CLASSIC, (10, 16, 1), windows=True) == "nvinfer_10.dll"
    assert linked_name(CLASSIC, (11, 4, 0), windows=False) == "libnvinfer.so.11"


def test_windows_path_entries():
    path = r'C:\Windows;;"D:\AI 绘画 [新]\TensorRT\lib"; E:\trt\bin\ ;'
    assert path_entries(path, windows=True) == [r"C:\Windows", r"D:\AI 绘画 [新]\TensorRT\lib", "E:\\trt\\bin\\"]


def test_windows_commands_quote_what_cmd_would_read():
    command = [r"D:\绘世 [v4]\python.exe", "-m", "pip", "onnx>=1.12", "numpy==1.26.2", r"C:\R&D", r"C:\plain"]
    expected = r'"D:\绘世 [v4]\python.exe" -m pip "onnx>=1.12" numpy==1.26.2 "C:\R&D" C:\plain'
    assert quoted(command, windows=True) == expected


def test_a_windows_home_is_hidden_however_it_is_spelt():
    text = r"c:\users\小明\webui, ['C:\\Users\\小明\\bin'], C:\Users\小明2"
    assert without_home(text, r"C:\Users\小明") == r"~\webui, ['~\\bin'], C:\Users\小明2"
    assert without_home("/usr/lib", "/") == "/usr/lib"


def test_settings_become_variables_unless_left_at_their_defaults(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TRT_EXT_TENSORRT": "rtx"})
    apply_settings({"trt_ext_tensorrt": "Automatic", "trt_ext_tensorrt_dir": " "})
    assert os.environ == {"TRT_EXT_TENSORRT": "rtx"}
    apply_settings({"trt_ext_tensorrt": "Classic TensorRT", "trt_ext_tensorrt_dir": r'"D:\张量 [1]"'})
    assert os.environ == {"TRT_EXT_TENSORRT": "classic", "TRT_EXT_TENSORRT_DIR": r"D:\张量 [1]"}


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["tensorrt_rtx_1_6.dll", "TensorRT_OnnxParser_RTX_1_6.DLL"], []),
        (["tensorrt_rtx_1_6.dll"], ["tensorrt_onnxparser_rtx"]),
    ],
)
def test_a_library_that_windows_would_not_name_is_missed_by_its_name(names, missing):
    assert missing_libraries(Copy(RTX, None, tuple(map(Path, names)), Path())) == missing


def test_the_settings_file_is_found_as_the_host_finds_it(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("COMMANDLINE_ARGS", raising=False)
    (tmp_path / "data").mkdir()
    for name in ("config.json", "data/config.json", "my settings.json"):
        (tmp_path / name).write_text(f'{{"from": "{name}"}}')
    assert saved_settings(tmp_path / "some/where") == {"from": "config.json"}
    assert saved_settings(tmp_path / "data/extensions/ours") == {"from": "data/config.json"}
    monkeypatch.setenv("COMMANDLINE_ARGS", '--api --ui-settings-file "my settings.json"')
    assert saved_settings(tmp_path / "data/extensions/ours") == {"from": "my settings.json"}
    (tmp_path / "my settings.json").write_text('{"cut')
    assert saved_settings(tmp_path) == {}


def test_the_manual_has_every_problem():
    manual = (ROOT / "docs/troubleshooting.md").read_text(encoding="utf-8")
    assert [code for code in MESSAGES if f"| `{code}` |" not in manual] == []
