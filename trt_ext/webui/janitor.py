"""Unloads a baked engine when the host offloads its own model. No host tells of that, or can evict an engine."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import torch
from torch.nn import Module

from ..models.table import denoiser_for
from ..swap.swap import Swap

_POLL_SECONDS = 1.0


class Janitor:
    """`lock` is held throughout a sampling pass."""

    def __init__(self, swap: Swap, denoiser: Callable[[], Module | None], lock: AbstractContextManager[object]) -> None:
        self._swap, self._denoiser, self._lock = swap, denoiser, lock
        self.thread: threading.Thread | None = None

    def start(self) -> None:
        """After a pass, under the lock."""
        if self._swap.holds_weights and self.thread is None:
            self.thread = threading.Thread(target=self._work, name="trt-ext idle", daemon=True)
            self.thread.start()

    def _work(self) -> None:
        while True:
            time.sleep(_POLL_SECONDS)
            with self._lock, suppress(RuntimeError):  # the host may be changing its model just now
                if not (self._swap.holds_weights and self._is_loaded(self._denoiser())):
                    self._swap.unload_baked()
                    self.thread = None
                    torch.cuda.empty_cache()
                    return

    def _is_loaded(self, denoiser: Module | None) -> bool:
        if denoiser is None or not denoiser_for(denoiser):
            return False
        return all(weight.device == self._swap.device for weight in denoiser.parameters())
