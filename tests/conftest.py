import gc
import itertools
import json

import pytest
import shortcuts
import torch

from trt_ext.cli import main
from trt_ext.engines import jobs
from trt_ext.hosts.parts import UNetParts
from trt_ext.runtime import diagnosis

GPU = pytest.mark.gpu
torch.set_num_threads(1)  # the models are tiny, and spinning threads would starve the builds
# These fixtures download, install or start something large, so the tests that use one of them share a worker.
_COSTLY_FIXTURES = ("wheel_mirror", "browser", "started")
_REAL_SIZE_BYTES = 16 * 2**30


def pytest_xdist_auto_num_workers():
    """With a GPU the tests run one at a time, unless a number is given, since some need the whole card."""
    return 0 if torch.cuda.is_available() else None


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in the same hook
def pytest_collection_modifyitems(items):
    for item in items:
        if fixture := next((name for name in _COSTLY_FIXTURES if name in item.fixturenames), None):
            item.add_marker(pytest.mark.xdist_group(fixture))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
    if torch.cuda.is_available():
        at_once = max(torch.cuda.get_device_properties(0).total_memory // _REAL_SIZE_BYTES, 1)
        large = [item for item in items if item.get_closest_marker("real_size")]
        for item, group in zip(large, itertools.cycle(range(at_once))):
            item.add_marker(pytest.mark.xdist_group(f"real_size_{group}"))


def pytest_collection_finish():
    """Spares every later garbage collection the walk through the objects that importing has made."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _shortcuts(request, monkeypatch):
    if not request.node.get_closest_marker("child_process"):
        monkeypatch.setattr(jobs, "_supervise", shortcuts.supervise)
    monkeypatch.setattr(diagnosis, "probe", shortcuts.probe)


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


@pytest.fixture
def whole_only(monkeypatch):
    """No call runs block by block. A refused one then equals PyTorch's bit for bit, which shows it on any runner."""
    monkeypatch.setattr(UNetParts, "outline", lambda self, arguments: None)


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
