"""`migrate`: engines of ours in place of those of NVIDIA's extension."""

from __future__ import annotations

import argparse
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..engines.cache import EngineCache, Entry
from ..engines.progress_bar import ProgressBar
from ..engines.toolchain import Toolchain
from ..errors import MigrationError, UnavailableError
from ..migration.leftovers import ENGINES_FOLDER, INDEX, Leftovers, read_leftovers
from ..migration.offers import Offer, make_offers
from ..models.unet.checkpoint import open_checkpoint
from ..models.unet.recognise import family
from ..runtime.overrides import saved_settings, unquote
from ..webui import settings
from . import options
from .listing import describe_profile
from .report import Report, UsageError, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=options.path, metavar="FOLDER", help=f"the one with {INDEX}: models/Unet-trt")
    parser.add_argument("--apply", action="store_true", help="build the engines; without it, nothing is changed")
    parser.add_argument("--delete", action="store_true", help="with --apply: then delete NVIDIA's files")
    parser.add_argument("--host", choices=("a1111", "forge"), help="what will run them; by default, FOLDER's WebUI")


def run(args: argparse.Namespace) -> Report:
    if args.delete and not args.apply:
        raise UsageError("--delete goes with --apply, so that nothing is deleted before its replacement is built.")
    found = _read(args.folder.parent if args.folder.name == INDEX and args.folder.is_file() else args.folder)
    models = found.folder.parent
    webui = models.parent if (models.parent / "modules" / "sd_unet.py").is_file() else None
    host = args.host or ("a1111" if webui and not (webui / "modules_forge").is_dir() else "forge")
    cache = EngineCache(args.cache or (webui and _cache_of(webui, models)))
    offers, unmatched = make_offers(
        found.engines, _checkpoints(models), lambda path: open_checkpoint(path).architecture, host == "a1111"
    )
    if args.delete and unmatched:
        raise MigrationError(f"No engine of ours replaces {unmatched[0].file}. Leave --delete out, or remove it first.")
    rows = [_settle(offer, cache, args.apply) for offer in offers]
    if args.delete:
        # The builds take minutes, in which an earlier replacement may have gone.
        if not all(offer.met_by(cache.entries(), Toolchain.current(), cache.is_intact) for offer in offers):
            raise MigrationError(f"An engine in {cache.folder} is gone or damaged. Nothing was deleted; try again.")
        found.delete()
    data = {
        "folder": str(found.folder),
        "cache": str(cache.folder),
        "host": host,
        "offers": rows,
        "unmatched": [engine.file for engine in unmatched],
        "missing": found.missing,
        "files": [{"path": str(file), "bytes": size} for file, size in found.files.items()],
        "bytes": found.bytes,
        "unknown_bytes": sum(found.unknown.values()),
        "deleted": args.delete,
    }
    return Report(data, _text(data, offers))


def _read(folder: Path) -> Leftovers:
    found = read_leftovers(folder)
    if not (found.files or (found.folder / INDEX).is_file()):
        cause = f"has neither {INDEX} nor engines of NVIDIA's extension" if folder.is_dir() else "is not a folder"
        raise MigrationError(f"{folder} {cause}. Name the WebUI's models/{ENGINES_FOLDER}.")
    return found


def _cache_of(webui: Path, models: Path) -> Path:
    """Returns the folder in which that WebUI looks for engines."""
    named = unquote(saved_settings(webui / "extensions" / "trt-ext").get(settings.CACHE) or "")
    if named:
        return webui / options.path(named)
    return options.path(unquote(os.environ.get("TRT_EXT_CACHE", "")) or str(models / "TensorRT"))


def _checkpoints(models: Path) -> dict[str, Path]:
    home = models / "Stable-diffusion"
    files = (file for suffix in ("ckpt", "safetensors") for file in home.rglob(f"*.{suffix}"))
    return {str(file.relative_to(home)): file for file in files}


def _settle(offer: Offer, cache: EngineCache, apply: bool) -> dict[str, Any]:
    entry: Entry | None = None
    with suppress(UnavailableError):  # a report needs no TensorRT
        entries = cache.entries()
        entry = offer.met_by(entries, Toolchain.current(), cache.is_intact) if entries else None
    built = apply and entry is None
    if built:
        with ProgressBar() as bar:
            entry = cache.build(offer.architecture, offer.profile, Toolchain.current(), control=bar)
    return {
        "family": family(offer.architecture),
        "in_channels": offer.architecture.in_channels,
        "profile": describe_profile(offer.profile),
        "checkpoints": offer.checkpoints,
        "replaces": [engine.file for engine in offer.replaces],
        "engine": entry and entry.id,
        "built": built,
    }


def _text(data: dict[str, Any], offers: list[Offer]) -> str:
    rows = [
        [row["family"], str(offer.profile), row["engine"] or "not built", ", ".join(offer.checkpoints)]
        for offer, row in zip(offers, data["offers"], strict=True)
    ]
    lines = [table(["family", "covers", "our engine", "checkpoints"], rows) if rows else "No engine needs replacing."]
    for key, heading in (("missing", f"In {INDEX}, but missing"), ("unmatched", "For a model that we do not know")):
        if data[key]:
            lines += ["", f"{heading}:", *(f"  {name}" for name in data[key])]
    files = f"{len(data['files'])} files of NVIDIA's extension"
    size = _size(data["bytes"])
    lines += ["", f"Deleted {files}, which took {size}." if data["deleted"] else f"{files} take {size}."]
    if data["unknown_bytes"]:
        lines.append(f"Other files in its folders take {_size(data['unknown_bytes'])}, and are never deleted.")
    if not all(row["engine"] for row in data["offers"]):
        lines.append(f"Add --apply to build ours into {data['cache']}.")
    elif rows:
        lines.append(f"Ours are in {data['cache']}.")
    if data["files"] and not data["deleted"]:
        lines.append("Nothing was deleted; --apply --delete does that.")
    return "\n".join(lines)


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
