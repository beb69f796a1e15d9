"""`inspect`: what UNet or transformer a model has."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..models.dit.files import Found, transformer_in
from ..models.table import FAMILIES, TRANSFORMERS
from ..models.unet.checkpoint import Checkpoint, open_checkpoint
from ..models.unet.recognise import family
from . import options
from .report import Report

add_arguments = options.add_model


def run(args: argparse.Namespace) -> Report:
    try:
        data = _of_unet(open_checkpoint(args.model))
    except ModelError:
        if (found := transformer_in(args.model, FAMILIES)) is None:
            raise
        data = _of_transformer(found)
    lines = [
        f"{name.replace('_', ' '):20}{value:{'' if isinstance(value, str) else ','}}" for name, value in data.items()
    ]
    return Report(data, "\n".join(lines))


def refuse_transformer(path: Path) -> None:
    """For the commands that take only a UNet."""
    if found := transformer_in(path, FAMILIES):
        title = TRANSFORMERS[found.design.network].title
        raise ModelError(
            f"{path} is a model of {title}, and this command takes only UNets. "
            "Use it in a WebUI or with trt_ext.accelerate, which build its engine."
        )


def _of_transformer(found: Found) -> dict[str, Any]:
    design = found.design
    sizes = {"width": design.width, "mlp_width": design.hidden, "tensors": found.tensors}
    return {"family": family(design), **sizes, "architecture": design.id}


def _of_unet(checkpoint: Checkpoint) -> dict[str, Any]:
    architecture = checkpoint.architecture
    return {
        "family": family(architecture),
        "in_channels": architecture.in_channels,
        "parameters": checkpoint.parameters,
        "tensors": len(checkpoint.shapes),
        "transformer_blocks": sum(layer.depth for layer in architecture.layers),
        "context_channels": architecture.context_channels,
        "y_channels": architecture.y_channels,
        "prediction": checkpoint.prediction.kind if checkpoint.prediction else "unmarked",
        "architecture": architecture.id,
    }
