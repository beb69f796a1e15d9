"""`inspect`: what UNet a model has."""

from __future__ import annotations

import argparse

from ..models.unet.checkpoint import open_checkpoint
from ..models.unet.recognise import family
from . import options
from .report import Report

add_arguments = options.add_model


def run(args: argparse.Namespace) -> Report:
    checkpoint = open_checkpoint(args.model)
    architecture = checkpoint.architecture
    data = {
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
    lines = [
        f"{name.replace('_', ' '):20}{value:{'' if isinstance(value, str) else ','}}" for name, value in data.items()
    ]
    return Report(data, "\n".join(lines))
