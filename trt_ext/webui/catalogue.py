"""The host's checkpoints under ids, so that no request ever names a file."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import NamedTuple

from .host import Host
from .refusals import Refusal, Refused


class Listed(NamedTuple):
    name: str
    path: Path

    @property
    def id(self) -> str:
        return hashlib.sha256(self.name.encode(errors="replace")).hexdigest()[:12]


def listed(host: Host) -> list[Listed]:
    return sorted(map(Listed._make, host.checkpoints().items()), key=lambda checkpoint: checkpoint.name.casefold())


def selected(host: Host) -> Listed | None:
    name = host.selected_checkpoint() or ""
    return Listed(name, path) if (path := host.checkpoints().get(name)) else None


def find(host: Host, checkpoint_id: str | None) -> Listed:
    """Without an id, the selected one."""
    if checkpoint_id is None:
        found, refusal = selected(host), Refusal.NO_SELECTION
    else:
        found, refusal = next((c for c in listed(host) if c.id == checkpoint_id), None), Refusal.NO_CHECKPOINT
    if found is None:
        raise Refused(refusal)
    return found
