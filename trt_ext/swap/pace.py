"""Times real steps, without waiting for the GPU, to notice when a speed verdict no longer holds."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_WINDOW = 40
_FACTOR = 1.5
_REST_SECONDS = 600  # a card whose speed keeps changing is not measured again and again


class Pace:
    def __init__(self, expected_ms: float, just_measured: bool) -> None:
        self._expected_ms = expected_ms
        self._rest_until = time.monotonic() + (_REST_SECONDS if just_measured else 0)
        self._steps: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def timing(self, device: torch.device) -> Iterator[None]:
        if len(self._steps) >= _WINDOW or time.monotonic() < self._rest_until:
            yield
            return
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record(torch.cuda.current_stream(device))
        yield
        end.record(torch.cuda.current_stream(device))
        self._steps.append((start, end))

    def has_changed(self) -> bool:
        if len(self._steps) < _WINDOW or not self._steps[-1][1].query():
            return False
        median = statistics.median(start.elapsed_time(end) for start, end in self._steps)
        self._steps.clear()
        return not 1 / _FACTOR <= median / self._expected_ms <= _FACTOR
