"""`build`: an engine for a model."""

from __future__ import annotations

import argparse

from ..engines.cache import EngineCache, Entry, Weights
from ..engines.profile import Profile
from ..engines.progress_bar import ProgressBar
from ..engines.toolchain import Toolchain
from ..models.unet.checkpoint import Checkpoint, open_checkpoint
from ..models.unet.recognise import family
from . import options
from .listing import describe
from .report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_profile(parser)


def run(args: argparse.Namespace) -> Report:
    checkpoint, cache = open_checkpoint(args.model), EngineCache(args.cache)
    before = cache.entries()
    entry = build(cache, checkpoint, options.profile(args, family(checkpoint.architecture)), args.baked)
    built = entry not in before
    outcome = f"built in {entry.build_seconds} s" if built else "already built"
    text = f"{entry.toolchain.label} engine {entry.id} ({entry.kind}; {entry.profile}): {outcome}.\n{entry.path}"
    return Report({**describe(entry), "built": built}, text)


def build(cache: EngineCache, checkpoint: Checkpoint, profile: Profile, baked: bool) -> Entry:
    toolchain = Toolchain.current()
    with ProgressBar() as bar:
        bake = Weights.of(checkpoint) if baked else None
        return cache.build(checkpoint.architecture, profile, toolchain, bake, bar)
