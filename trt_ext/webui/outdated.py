"""Rebuilds the engines that an earlier release built, each from a checkpoint that it serves. Imports onnx."""

from __future__ import annotations

from contextlib import suppress

from ..engines.cache import Entry
from ..errors import ModelError
from ..models.table import UNET
from . import catalogue
from .catalogue import Listed
from .host import Host
from .library import Library
from .refusals import Refusal, Refused
from .schemas import Left, Rebuilds


def rebuild_outdated(host: Host, library: Library, ids: list[str] | None) -> Rebuilds:
    """Without `ids`, all of them. One that cannot be rebuilt does not hold up the others."""
    outdated = {entry.id: entry for entry in library.entries() if not entry.is_current}
    if not outdated.keys() >= set(ids or ()):
        raise Refused(Refusal.NO_ENGINE)
    answer = Rebuilds(builds=[], left=[])
    for engine_id in outdated if ids is None else ids:
        try:
            answer.builds.append(library.rebuild(engine_id, _checkpoint_for(outdated[engine_id], host, library)))
        except Refused as refusal:
            answer.left.append(Left(engine=engine_id, reason=str(refusal)))
    return answer


def _checkpoint_for(entry: Entry, host: Host, library: Library) -> Listed:
    """Matching a baked engine reads a whole file, so only the selected checkpoint and those of its name are tried."""
    if entry.network != UNET.name:
        raise Refused(Refusal.COMES_BY_ITSELF)
    others = catalogue.listed(host)
    if entry.kind == "baked":
        others = [checkpoint for checkpoint in others if entry.checkpoint in (checkpoint.name, checkpoint.path.name)]
    for checkpoint in filter(None, (catalogue.selected(host), *others)):
        with suppress(ModelError):
            if library.serves(entry, checkpoint):
                return checkpoint
    raise Refused(Refusal.NO_SOURCE)
