"""Compiles a new engine's kernels for this card, so that its first use need not. Needs no torch."""

from __future__ import annotations

import os
import subprocess
import sys
import threading
from collections.abc import Collection
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from ..graph.nodes import GROUP_NORM
from ..runtime.gpu import Gpu, free_memory, gpu
from .archive import EngineFile
from .jobs import Progress
from .plans import Loader
from .program import SHARDS

_HELPER = f"import sys; sys.path[:] = sys.argv[4:]; from {__name__} import help_out; help_out(*sys.argv[1:4])"
_PATIENCE_SECONDS = 300  # for a helper, once the build's own share is compiled
_BYTES_FOR_A_JOB, _BYTES_A_PROCESS = 3 * 2**30, 2**30  # of RAM, and as much of VRAM for its CUDA context


def compile_kernels(file: EngineFile, card: Gpu, progress: Progress) -> None:
    """What a helper fails to compile is compiled at the engine's first use."""
    progress("kernels", 0)
    shards = sorted(set(file.program.shards if file.program else [0]))
    free = min(free_memory() or 0, psutil.virtual_memory().available)
    count = min(processes(os.cpu_count() or 1, free), len(shards))
    with ExitStack() as helpers:
        for index in range(1, count):
            arguments = str(file.path), "".join(map(str, shards[index::count])), str(os.getpid())
            with suppress(OSError):  # A virus scanner, or a small paging file, may refuse another process.
                command = [sys.executable, "-c", _HELPER, *arguments, *sys.path]
                helpers.callback(_await, subprocess.Popen(command, stdin=subprocess.DEVNULL))
        _compile(file, card, shards[::count], progress)


def processes(threads: int, free_bytes: int) -> int:
    """As many as leave half of the CPU's threads, and enough memory, to a picture that is being made."""
    return max(min(SHARDS, threads // 2, (free_bytes - _BYTES_FOR_A_JOB) // _BYTES_A_PROCESS), 1)


def _await(helper: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        helper.wait(_PATIENCE_SECONDS)
    helper.kill()


def help_out(path: str, shards: str, build: str) -> None:
    """A helper's process. It ends with the process `build`."""

    def end_with_the_build() -> None:
        with suppress(psutil.NoSuchProcess):  # On Windows, a wait on a pipe could block the loading of a DLL.
            psutil.Process(int(build)).wait()
        os._exit(1)

    threading.Thread(target=end_with_the_build, daemon=True).start()
    if card := gpu():
        _compile(EngineFile(Path(path)), card, list(map(int, shards)), lambda phase, done: None)
    os._exit(0)  # TensorRT's teardown takes time and gains nothing


def _compile(file: EngineFile, card: Gpu, shards: Collection[int], progress: Progress) -> None:
    """The group norms are left out. They are the slowest to compile, and run only where ours cannot."""
    program, loader = file.program, Loader(file, card)
    unused = {step.piece for step in program.steps if step.kernel.startswith(GROUP_NORM)} if program else set()
    for piece, serialised in enumerate(file.pieces()):
        if piece not in unused and (program.shards[piece] if program else 0) in shards:
            loader.create_context(loader.load(serialised), piece)  # It goes at once, so one piece is in VRAM at a time.
        progress("kernels", (piece + 1) / (program.pieces if program else 1))
    loader.save_kernels()
