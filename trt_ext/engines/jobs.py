"""Runs a build in a child process, where a crash or a cancellation cannot harm the caller."""

from __future__ import annotations

import json
import logging
import os
import pickle
import secrets
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, Protocol

import numpy as np

from .. import errors
from ..errors import BuildCancelled, BuildError, SaveError
from ..files import move, remedy

WORK_PREFIX = ".building-"  # A build's folder is named with this and the start of its engine's name.
STALL_SECONDS = 4 * 3600  # somebody's ONNX model is one step, which classic TensorRT can take hours over
_TICK_SECONDS = 0.2
# The search path travels as arguments: a portable Python ignores PYTHONPATH, and A1111 takes us off sys.path.
_CHILD = (
    "import sys, pathlib; sys.path[:] = sys.argv[2:]; "
    "from trt_ext.engines.worker import main; main(pathlib.Path(sys.argv[1]))"
)
_log, _tensorrt_log = logging.getLogger("trt_ext"), logging.getLogger("trt_ext.tensorrt")

Progress = Callable[[str, float], None]  # the phase, and the fraction of it that is done


class Recipe(Protocol):
    """What a build makes. It is sent to the child process, which calls `write`."""

    def write(self, path: Path, progress: Progress) -> Any:
        """Writes the engine to `path`. The return value goes back to the caller as JSON."""


class Control:
    """The caller's side of a build. Subclass it to watch, cancel or hold one; each method is called often."""

    low_priority = False

    def progress(self, phase: str, done: float) -> None:
        """`phase` is weights, graph, build or kernels, and `done` the fraction of it that is finished."""

    def cancelled(self) -> bool:
        return False

    def stop_if_cancelled(self) -> None:
        if self.cancelled():
            raise BuildCancelled("The build was cancelled.")


def run_build(
    recipe: Recipe,
    destination: Path,
    control: Control,
    device: int = 0,
    weights: Callable[[Progress], Iterable[tuple[str, np.ndarray]]] | None = None,
    similar: Path | None = None,
) -> Any:
    """Builds in a folder of its own, so that `destination` is either whole or untouched. Returns what `write` did.

    The kernels that were compiled for the engine `similar` are not compiled again.
    """
    try:
        destination.parent.mkdir(parents=True, exist_ok=True)
        with _work_folder(destination) as folder:
            (folder / "recipe").write_bytes(pickle.dumps(recipe))
            levels = {_log.name: _log.getEffectiveLevel(), _tensorrt_log.name: _tensorrt_log.level}
            (folder / "levels").write_text(json.dumps(levels))
            for key, value in weights(control.progress) if weights else ():
                control.stop_if_cancelled()
                np.save(folder / f"{key}.npy", value)
            for kernels in similar.parent.glob(f"{similar.stem}.*.kernels") if similar else ():
                with suppress(OSError):  # that engine is being removed
                    shutil.copyfile(kernels, folder / f"{destination.stem}{''.join(kernels.suffixes)}")
            result = _supervise(folder / f"{destination.stem}.engine", control, device)
            for kernels in folder.glob("*.kernels"):
                move(kernels, destination.with_name(kernels.name))
            move(folder / f"{destination.stem}.engine", destination)
            return result
    except OSError as error:
        raise SaveError(
            f"The engine cannot be written to {destination.parent} ({error.strerror or error}). {remedy(error)}"
        ) from error


@contextmanager
def _work_folder(destination: Path) -> Iterator[Path]:
    """In a denied folder on Windows, `tempfile` would try two billion names: https://bugs.python.org/issue22107."""
    folder = destination.parent.absolute() / f"{WORK_PREFIX}{destination.stem[:12]}-{secrets.token_hex(4)}"
    folder.mkdir(mode=0o700)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # A file that a scanner still holds must not fail a finished build.


def _supervise(path: Path, control: Control, device: int) -> Any:
    """Has a child process build `path` from the recipe beside it, and returns the recipe's result."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": str(device) if visible is None else visible.split(",")[device]}
    command = [sys.executable, "-c", _CHILD, str(path), str(Path(__file__).parents[2]), *sys.path]
    flags = 0
    if sys.platform == "win32":
        flags = subprocess.CREATE_NO_WINDOW | (subprocess.BELOW_NORMAL_PRIORITY_CLASS if control.low_priority else 0)
    with (
        path.with_name("log").open("wb") as log,
        subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=log, env=environment, creationflags=flags
        ) as child,
    ):
        lines: SimpleQueue[bytes] = SimpleQueue()
        reader = threading.Thread(target=_pump, args=(child.stdout, lines), name="trt-ext builder", daemon=True)
        reader.start()
        try:
            if sys.platform != "win32" and control.low_priority:
                os.setpriority(os.PRIO_PROCESS, child.pid, 19)
            if last := _follow(lines, control):
                child.wait()
                return last["result"]
            status = child.wait()
        finally:
            child.kill()
            child.wait()
            reader.join()
    last_words = " ".join(path.with_name("log").read_text(errors="replace").strip().splitlines()[-1:])
    raise BuildError(
        f"The builder stopped with status {status}{f' ({last_words})' if last_words else ''}. "
        "Free some memory and try again, or run `trt-ext doctor`."
    )


def _pump(pipe: Iterable[bytes], lines: SimpleQueue[bytes]) -> None:
    """Queues the pipe's lines and then an empty one, because Windows cannot read a pipe with a timeout."""
    for line in pipe:
        lines.put(line)
    lines.put(b"")


def _follow(lines: SimpleQueue[bytes], control: Control) -> dict[str, Any] | None:
    """Passes on the child's messages, and returns the one with its result, or None if it died first."""
    stalled = 0.0
    while stalled < STALL_SECONDS:
        control.stop_if_cancelled()
        began = time.monotonic()
        try:
            line = lines.get(timeout=_TICK_SECONDS)
        except Empty:
            continue
        finally:
            stalled += min(time.monotonic() - began, _TICK_SECONDS)  # the time that a PC sleeps does not count
        if not line.endswith(b"\n"):
            return None
        if not line.startswith(b"{"):
            continue  # printed while Python started, before the child took the channel for itself
        message = json.loads(line)
        if "phase" in message:
            stalled = 0
            control.progress(message["phase"], message["done"])
        elif "log" in message:
            logging.getLogger(message["log"]).log(message["level"], message["text"])
        elif "error" in message:
            raise getattr(errors, message["kind"])(message["error"])
        elif "result" in message:
            return message
    raise BuildError(
        f"The builder made no progress for {STALL_SECONDS / 3600:g} hours, and was stopped. "
        "Try again with smaller ranges, or run `trt-ext doctor`."
    )
