"""`list`: the engines in the cache."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from typing import Any

from ..engines.cache import EngineCache, Entry, Weights
from ..engines.profile import Profile, shown
from ..engines.toolchain import REFERENCE
from ..networks.checkpoint import open_checkpoint
from . import options
from .report import Report, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", type=options.path, metavar="MODEL", help="list only the engines for it")


def run(args: argparse.Namespace) -> Report:
    cache = EngineCache(args.cache)
    if args.model:
        checkpoint = open_checkpoint(args.model)
        entries = cache.serving(checkpoint.architecture, Weights.of(checkpoint))
    else:
        entries = cache.entries()
    data = [describe(entry) for entry in entries]
    rows = [
        [entry.id, entry.family, entry.kind, str(entry.profile), f"{entry.bytes / 2**20:.0f} MiB", _note(entry, row)]
        for entry, row in zip(entries, data, strict=True)
    ]
    text = table(["id", "family", "kind", "covers", "size", ""], rows) if rows else f"No engines in {cache.folder}."
    return Report(data, text)


def describe(entry: Entry) -> dict[str, Any]:
    return {
        "id": entry.id,
        "path": str(entry.path),
        "bytes": entry.bytes,
        "kind": entry.kind,
        "family": entry.family,
        "architecture": entry.architecture,
        "checkpoint": entry.checkpoint,
        "profile": describe_profile(entry.profile),
        "runner": entry.toolchain.runner,
        "stale": entry.toolchain.staleness(),
        "build_seconds": entry.build_seconds,
    }


def describe_profile(profile: Profile) -> dict[str, list[int]]:
    return {axis: [shown(axis, size) for size in sizes] for axis, sizes in asdict(profile).items()}


def _note(entry: Entry, described: dict[str, Any]) -> str:
    notes = [
        entry.checkpoint and f"from {entry.checkpoint}",
        entry.toolchain.runner == REFERENCE and entry.toolchain.label,
        described["stale"] and f"stale: {described['stale']}",
    ]
    return "; ".join(note for note in notes if note)
