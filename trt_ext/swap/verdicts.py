"""The results of checks, kept beside each engine as ID.verdicts. Only the times are used again; the tab shows all."""

from __future__ import annotations

import json
import logging
from typing import NamedTuple

from ..engines.cache import Entry
from ..engines.profile import Shape
from ..files import MALFORMED, read_json, replacing, sealed, unsealed

_log = logging.getLogger("trt_ext")


class Verdict(NamedTuple):
    error: float
    engine_ms: float
    pytorch_ms: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


# By the conditions of the check (GPU, driver, torch, attention backend), then by shape.
Verdicts = dict[str, dict[Shape, Verdict]]


def load(entry: Entry) -> Verdicts:
    """Empty where the file is missing or damaged: the checks are then made again."""
    verdicts: Verdicts = {}
    try:
        for row in map(unsealed, read_json(entry.path.with_suffix(".verdicts"))):
            verdict = Verdict(*(float(row[name]) for name in Verdict._fields))
            verdicts.setdefault(str(row["conditions"]), {})[Shape(*map(int, row["shape"]))] = verdict
    except (OSError, *MALFORMED):
        return {}
    return verdicts


def store(entry: Entry, conditions: str, shape: Shape, verdict: Verdict) -> None:
    verdicts = load(entry)
    verdicts.setdefault(conditions, {})[shape] = verdict
    rows = [
        sealed({"conditions": conditions, "shape": shape, **verdict._asdict()})
        for conditions, by_shape in verdicts.items()
        for shape, verdict in by_shape.items()
    ]
    try:
        with replacing(entry.path.with_suffix(".verdicts")) as draft:
            draft.write_text(json.dumps(rows), encoding="utf-8")
    except OSError as error:
        _log.warning("The check of engine %s cannot be saved (%s), so it will be repeated.", entry.id, error)
