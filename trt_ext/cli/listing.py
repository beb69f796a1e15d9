"""`list`: the engines in the cache."""

from __future__ import annotations

import argparse
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..engines.cache import EngineCache, Entry, Weights
from ..engines.profile import Profile, shown
from ..engines.program import Corners
from ..engines.store import NETWORK
from ..engines.toolchain import REFERENCE, Toolchain
from ..engines.unlisted import unlisted
from ..models.unet.checkpoint import open_checkpoint
from ..onnx_import.cache import OnnxCache, OnnxEntry
from ..onnx_import.source import read_source
from . import options
from .report import Report, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", type=options.path, metavar="MODEL", help="list only the engines for it")


def run(args: argparse.Namespace) -> Report:
    cache = EngineCache(args.cache)
    others = [] if args.model else OnnxCache(args.cache).entries()
    if args.model and options.names_onnx(args.model.name):
        content, entries = read_source(args.model).digest(), []
        others = [entry for entry in OnnxCache(args.cache).entries() if entry.digest == content]
    elif args.model:
        checkpoint = open_checkpoint(args.model)
        entries = cache.serving(checkpoint.architecture, Weights.of(checkpoint))
    else:
        entries = cache.entries()
    data = [*map(describe, entries), *map(describe_onnx, others)]
    covered = [*(str(entry.profile) for entry in entries), *map(_covered, others)]
    for each in [] if args.model else unlisted(cache, (entry.id for entry in entries)):
        path = str(cache.folder / f"{each.id}{NETWORK}")
        data.append({"id": each.id, "path": path, "bytes": each.bytes, "kind": "unusable", "stale": each.lack.value})
        covered.append("")
    rows = [
        [row["id"], row.get("family") or "", row["kind"], covers, f"{row['bytes'] / 2**20:.0f} MiB", _note(row)]
        for row, covers in zip(data, covered, strict=True)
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
        "outdated": not entry.is_current,
        "build_seconds": entry.build_seconds,
    }


def describe_profile(profile: Profile) -> dict[str, list[int]]:
    return {axis: [shown(axis, size) for size in sizes] for axis, sizes in asdict(profile).items()}


def describe_onnx(entry: OnnxEntry) -> dict[str, Any]:
    return {
        "id": entry.id,
        "path": str(entry.path),
        "bytes": entry.path.stat().st_size,
        "kind": "onnx",
        "family": None,
        "model": entry.model,
        "inputs": [info._asdict() for info in entry.program.listed("input")],
        "outputs": [info._asdict() for info in entry.program.listed("output")],
        "profiles": entry.program.profiles,
        **{option: entry.options[option] for option in ("fp16", "workspace", "refit")},
        "runner": entry.toolchain.runner,
        "stale": entry.toolchain.staleness(),
        "build_seconds": entry.build_seconds,
    }


def _covered(entry: OnnxEntry) -> str:
    def span(name: str, corners: Corners) -> str:
        sizes = zip(corners[0], corners[2], strict=True)
        return f"{name} {' x '.join(str(low) if low == high else f'{low}-{high}' for low, high in sizes)}".strip()

    return "; ".join(", ".join(map(span, profile, profile.values())) for profile in entry.program.profiles)


def _note(described: dict[str, Any]) -> str:
    if described["kind"] == "unusable":
        return str(described["stale"])
    source = Path(described["model"]).name if "model" in described else described["checkpoint"]
    notes = [
        source and f"from {source}",
        described.get("fp16") and "fp16",
        described["runner"] == REFERENCE and Toolchain(REFERENCE).label,
        described.get("outdated") and "from an earlier release",
        described["stale"] and f"stale: {described['stale']}",
    ]
    return "; ".join(note for note in notes if note)
