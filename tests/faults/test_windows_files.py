"""A denied folder and a held file, as Windows reports them.

The locks are the Windows class of the filelock releases that the WebUIs have. Only `msvcrt` is a stand-in.
"""

import errno
import importlib.util
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
from harm import permissions
from onnx_models import DENSE_RANGES, assert_near, dense, expected, noise

from trt_ext import files
from trt_ext.engines.jobs import Control
from trt_ext.engines.toolchain import Toolchain
from trt_ext.errors import SaveError
from trt_ext.migration.leftovers import read_leftovers
from trt_ext.onnx_import.cache import OnnxCache
from trt_ext.onnx_import.recipe import Options, read_for_build
from trt_ext.utilities import Engine

fcntl = pytest.importorskip("fcntl", reason="the stand-in for msvcrt needs it")
pytestmark = pytest.mark.usefixtures("reference", "pauses")
X = {"x": noise(2, 8)}


def _locking(descriptor, mode, length):
    try:
        fcntl.flock(descriptor, mode)
    except BlockingIOError:
        raise PermissionError(errno.EACCES, "Permission denied") from None


@pytest.fixture(scope="module", params=["3.13.1", "3.20.0"])
def release(request, tmp_path_factory):
    """That release of filelock, imported as on Windows."""
    folder, name = tmp_path_factory.mktemp("filelock"), f"filelock_{request.param.replace('.', '_')}"
    install = ["install", "-q", "--no-deps", "--target", folder, f"filelock=={request.param}"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    msvcrt = SimpleNamespace(locking=_locking, LK_NBLCK=fcntl.LOCK_EX | fcntl.LOCK_NB, LK_UNLCK=fcntl.LOCK_UN)
    spec = importlib.util.spec_from_file_location(name, folder / "filelock" / "__init__.py")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        patch.setitem(sys.modules, "msvcrt", msvcrt)
        spec.loader.exec_module(module)
    assert module.FileLock is module.WindowsFileLock
    return module


@pytest.fixture
def filelock(release, monkeypatch):
    for module in [module for name, module in sys.modules.items() if name.startswith("trt_ext")]:
        for name in {"FileLock", "Timeout"} & vars(module).keys():
            monkeypatch.setattr(module, name, getattr(release, name))
    return release


@pytest.fixture
def pauses(monkeypatch):
    """The waits for a held file, which take no time here."""
    made = []
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=made.append))
    return made


@pytest.fixture
def model(tmp_path):
    return dense(tmp_path / "m.onnx")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "engines").mkdir()
    return tmp_path / "engines"


def build(model, folder, control):
    return OnnxCache(folder).build(*read_for_build(model, DENSE_RANGES), Options(), Toolchain.current(), control)


def scan(monkeypatch, refusals, held=lambda path: True):
    """A scanner holds each file for so many tries to rename or delete it. Returns the tries by file."""
    tries = {}

    def guarded(real):
        def call(path, *arguments, **options):
            if Path(path).suffix != ".lock" and held(Path(path)):
                tries[path] = tries.get(path, 0) + 1
                if tries[path] <= refusals:
                    raise PermissionError(errno.EACCES, "The file is being used by another process")
            return real(path, *arguments, **options)

        return call

    for owner, name in ((Path, "replace"), (Path, "unlink"), (os, "unlink")):
        monkeypatch.setattr(owner, name, guarded(getattr(owner, name)))
    return tries


def test_a_denied_folder_is_not_waited_for(filelock, model, folder):
    control, answers = Control(), iter([False] * 3 + [True])
    control.cancelled = answers.__next__
    with permissions(folder, 0o555):
        with pytest.raises(filelock.Timeout):
            filelock.FileLock(folder / "any.lock").acquire(timeout=0)
        with pytest.raises(SaveError, match=r"Permission denied\)\. Check the folder's permissions"):
            build(model, folder, control)


def test_a_lock_that_is_really_held_is_waited_for(filelock, model, folder, tmp_path):
    name = build(model, tmp_path / "other", Control())[0].id
    control, waited, rounds = Control(), Event(), iter(range(1000))
    control.cancelled = lambda: next(rounds) == 2 and waited.set()
    with ThreadPoolExecutor() as pool:
        with filelock.FileLock(folder / f"{name}.lock"):
            waiting = pool.submit(build, model, folder, control)
            assert waited.wait(120)
            assert [path.suffix for path in folder.iterdir()] == [".lock"]
        assert waiting.result()[0].id == name


def test_a_scanner_on_a_new_lock_file_fails_no_write(filelock, folder, monkeypatch):
    real, refusals = os.open, [PermissionError(errno.EACCES, "Permission denied")] * 2

    def held(path, flags, *arguments):
        if flags & os.O_RDWR and refusals:
            raise refusals.pop()
        return real(path, flags, *arguments)

    monkeypatch.setattr(os, "open", held)
    with files.replacing(folder / "record") as draft:
        draft.write_text("whole")
    assert (refusals, (folder / "record").read_text()) == ([], "whole")


def test_a_build_into_a_denied_folder_of_ones_own_is_not_tried_for_ever(model, folder, monkeypatch):
    # Windows' os.access sees no access lists, so tempfile takes each refusal for a name that is taken.
    monkeypatch.setattr(tempfile, "_os", SimpleNamespace(**vars(os) | {"name": "nt", "access": lambda *_: True}))
    monkeypatch.setattr(tempfile, "TMP_MAX", 100)
    with permissions(folder, 0o555), pytest.raises(SaveError, match=r"Permission denied\)\. Check the folder's"):
        Engine(folder / "m.trt").build(model, input_profile=DENSE_RANGES)


def test_files_that_are_held_briefly_are_written_and_removed(model, folder, monkeypatch):
    tries = scan(monkeypatch, 3)
    engine = Engine.from_onnx(model, DENSE_RANGES, cache=folder)
    assert {Path(path).suffix for path, count in tries.items() if count > 3} == {".engine", ".part"}
    assert_near(engine(X)["y"], expected(model, X)["y"])
    OnnxCache(folder).remove(engine.engine_path.stem)
    assert not [*folder.glob("*.plan"), *folder.glob("*.source")]


def test_nvidias_files_that_are_held_briefly_are_deleted(tmp_path, monkeypatch):
    (old := tmp_path / "Unet-onnx").mkdir()
    (old / "model.onnx").touch()
    (tmp_path / "Unet-trt").mkdir()
    leftovers = replace(read_leftovers(tmp_path / "Unet-trt"), files={old / "model.onnx": 0})
    scan(monkeypatch, 3)
    leftovers.delete()
    assert not list(old.iterdir())


def test_a_held_work_file_fails_no_build_and_is_swept_later(model, folder, monkeypatch):
    with monkeypatch.context() as patch:
        scan(patch, 10**6, lambda path: path.name == "recipe")
        engine = Engine.from_onnx(model, DENSE_RANGES, cache=folder)
    assert len(list(folder.glob(".building-*"))) == 1
    engine.engine_path.with_suffix(".lock").touch()
    OnnxCache(folder).sweep()
    assert not list(folder.glob(".building-*"))


@pytest.mark.parametrize("suffix", [".engine", ".part"])
def test_a_file_that_stays_held_is_not_blamed_on_the_disk(suffix, model, folder, monkeypatch):
    scan(monkeypatch, 10**6, lambda path: path.suffix == suffix)
    with pytest.raises(SaveError, match=r"used by another process.* virus scanner") as caught:
        Engine.from_onnx(model, DENSE_RANGES, cache=folder)
    assert "space" not in str(caught.value)
    assert not list(folder.glob("*.plan"))


def test_a_large_file_is_given_the_time_to_be_scanned(folder, pauses, monkeypatch):
    (folder / "old").write_text("old")
    (folder / "new").touch()
    os.truncate(folder / "new", 2**30)
    scan(monkeypatch, 10**6)
    with pytest.raises(PermissionError):
        files.move(folder / "new", folder / "old")
    assert 20 < sum(pauses) < 30
    assert (folder / "old").read_text() == "old"
