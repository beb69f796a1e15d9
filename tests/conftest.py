import gc
import json

import pytest
import torch

from trt_ext.cli import main

GPU = pytest.mark.gpu
torch.set_num_threads(1)  # the models are tiny, and spinning threads would starve the builds


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch, tmp_path):
    monkeypatch.setenv("TRT_EXT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("TRT_EXT_RUNNER", raising=False)


@pytest.fixture(autouse=True)
def _no_leftover_vram():
    """A model that has had the swap refers to itself, so the last test's may still be there."""
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture(params=["onnxruntime", pytest.param("tensorrt", marks=GPU)])
def runner(request, monkeypatch):
    """The test runs on the reference runner and, where there is a GPU, on TensorRT."""
    monkeypatch.setenv("TRT_EXT_RUNNER", request.param)
    return request.param


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("TRT_EXT_RUNNER", "onnxruntime")


@pytest.fixture(scope="session")
def common_cache(tmp_path_factory):
    """For tests that only need some engine to exist."""
    return tmp_path_factory.mktemp("common")


@pytest.fixture
def cli(capsys):
    """Runs a command with --json, and gives its status and its document."""

    def run(*words):
        capsys.readouterr()
        status = main([*map(str, words), "--json"])
        return status, json.loads(capsys.readouterr().out)

    return run
