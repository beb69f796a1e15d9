"""Runs a batch that has more rows than its engine takes."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Feed = dict[str, Tensor]


def batches(feed: Feed, most: int) -> list[Feed]:
    """Of `most` rows or fewer. They are as equal as can be, so that they share one CUDA graph."""
    if (rows := max(value.shape[0] for value in feed.values())) <= most:
        return [feed]
    groups = zip(*(value.tensor_split(-(-rows // most)) for value in feed.values()), strict=True)
    return [dict(zip(feed, each, strict=True)) for each in groups]


def run_by_rows(run: Callable[[Feed], list[Tensor]], feed: Feed, most: int) -> list[Tensor]:
    outputs = list(map(run, batches(feed, most)))
    return outputs[0] if len(outputs) == 1 else list(map(torch.cat, zip(*outputs, strict=True)))
