"""What checks have found, kept beside each engine. A stored pass is only for the tab to show.

ID.verdicts has the errors and times, and ID.precise the checkpoints that need kernels which accumulate in fp32.
"""

from __future__ import annotations

import json
import logging
from typing import NamedTuple

import torch

from ..engines.cache import Entry
from ..engines.profile import Shape
from ..engines.torch_kernels import products_accumulate_in_fp16
from ..files import MALFORMED, read_json, replacing, sealed, unsealed
from ..runtime.gpu import gpu

_MOST_PRECISE = 200  # Each set of merged LoRAs counts as a checkpoint.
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


def conditions(device: torch.device, attention: str) -> str:
    """Names all that a stored time holds for."""
    card = gpu(device.index or 0) if device.type == "cuda" else None
    machine = f"{card.name}, driver {card.driver}" if card else "CPU"
    machine += ", cudaMallocAsync" if card and torch.cuda.get_allocator_backend() != "native" else ""
    machine += ", fp16 accumulation" if products_accumulate_in_fp16() else ""
    return f"{machine}, torch {torch.__version__}, {attention}"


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
    _write(entry, ".verdicts", rows)


def needing_precision(entry: Entry) -> list[str]:
    try:
        return list(map(str, unsealed(read_json(entry.path.with_suffix(".precise")))["checkpoints"]))
    except (OSError, *MALFORMED):
        return []


def note_need_of_precision(entry: Entry, checkpoint: str) -> None:
    _write(entry, ".precise", sealed({"checkpoints": [*needing_precision(entry), checkpoint][-_MOST_PRECISE:]}))


def _write(entry: Entry, suffix: str, data: object) -> None:
    try:
        with replacing(entry.path.with_suffix(suffix)) as draft:
            draft.write_text(json.dumps(data), encoding="utf-8")
    except OSError as error:
        _log.warning("The check of engine %s cannot be saved (%s), so it will be repeated.", entry.id, error)
