"""The child process of a build. It reports to `jobs` in lines of JSON, and ends when nobody listens."""

from __future__ import annotations

import json
import logging
import os
import pickle
import shutil
import sys
import threading
import time
from pathlib import Path
from typing import Any

from ..errors import EngineError, TrtExtError
from ..files import remedy
from ..runtime.gpu import gpu
from .archive import EngineFile
from .compiling import compile_kernels
from .jobs import Recipe
from .toolchain import REFERENCE

_HEARTBEAT_SECONDS = 0.2
_log = logging.getLogger("trt_ext")


def main(path: Path) -> None:
    """Builds the engine `path` from the recipe beside it."""
    channel = os.dup(1)
    os.dup2(2, 1)  # what libraries print must not get into the channel
    lock = threading.Lock()

    def send(**message: Any) -> None:
        try:
            with lock:
                os.write(channel, json.dumps(message).encode() + b"\n")
        except OSError:  # the parent was killed
            shutil.rmtree(path.parent, ignore_errors=True)
            os._exit(1)

    def beat() -> None:
        while True:
            send()
            time.sleep(_HEARTBEAT_SECONDS)

    def progress(phase: str, done: float) -> None:
        send(phase=phase, done=done)

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            send(log=record.name, level=record.levelno, text=record.getMessage())

    _log.addHandler(Forwarder())
    threading.Thread(target=beat, daemon=True).start()
    try:
        for name, level in json.loads(path.with_name("levels").read_bytes()).items():
            logging.getLogger(name).setLevel(level)
        recipe: Recipe = pickle.loads(path.with_name("recipe").read_bytes())
        result = recipe.write(path, progress)
        if card := gpu():
            try:
                file = EngineFile(path)
                if not (file.program and file.program.runner == REFERENCE):
                    compile_kernels(file, card, progress)
            except EngineError as error:  # the engine is whole; its first use compiles them, or says why not
                _log.warning("The kernels were not compiled ahead of use. %s", error)
    except TrtExtError as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == TrtExtError.__module__)
        send(error=str(error), kind=kind.__name__)
    except OSError as error:
        send(error=f"The build cannot read or write its files ({error}). {remedy(error)}", kind="SaveError")
    else:
        send(result=result)
    sys.stderr.flush()
    os._exit(0)  # TensorRT's teardown takes time and gains nothing
