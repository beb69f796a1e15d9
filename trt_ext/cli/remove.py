"""`remove`: deletes an engine from the cache."""

from __future__ import annotations

import argparse

from ..engines.store import Store
from .report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="as `list` shows it")


def run(args: argparse.Namespace) -> Report:
    engine_id = args.id.strip().lower()
    Store(args.cache).remove(engine_id)
    return Report({"removed": engine_id}, f"Removed {engine_id}.")
