"""A build's progress in the terminal."""

from __future__ import annotations

from typing import Any

from tqdm import tqdm

from .jobs import Control

_PHASES = {
    "weights": "Reading the weights",
    "graph": "Writing the graph",
    "build": "Building the engine",
    "kernels": "Compiling its kernels",
    "export": "Exporting",
}


class ProgressBar(Control):
    """One bar for each phase, on stderr. Use it in a `with`."""

    def __init__(self) -> None:
        self._phase = ""
        self._bar: Any = None

    def progress(self, phase: str, done: float) -> None:
        if self._bar is None or phase != self._phase:
            if self._bar is not None:
                self._bar.update(100 - self._bar.n)
                self._bar.close()
            layout = "{desc:22} {percentage:3.0f}%|{bar}| {elapsed}"
            self._phase, self._bar = phase, tqdm(desc=_PHASES[phase], total=100, bar_format=layout)
        self._bar.update(int(100 * done) - self._bar.n)

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *error: Any) -> None:
        if self._bar is not None:
            self._bar.close()
