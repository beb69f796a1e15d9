"""One UNet call, as a host's adapter hands it over."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..engines.profile import Shape
from ..networks.architecture import Architecture


class Call(NamedTuple):
    sample: Tensor
    timesteps: Tensor  # one for each row
    context: Tensor
    y: Tensor | None
    pytorch: Callable[[Tensor, Tensor], Tensor]  # the host's own forward, for this or another sample and timesteps

    @property
    def shape(self) -> Shape:
        return Shape(len(self.sample), self.sample.shape[2], self.sample.shape[3], self.context.shape[1])

    @property
    def inputs(self) -> dict[str, Tensor]:
        inputs = {"sample": self.sample, "timesteps": self.timesteps, "encoder_hidden_states": self.context}
        return inputs if self.y is None else {**inputs, "y": self.y}

    def on_pytorch(self) -> Tensor:
        return self.pytorch(self.sample, self.timesteps)

    def fits(self, architecture: Architecture) -> bool:
        """Whether the tensors are those that the graph takes. PyTorch may broadcast the others, or refuse them."""
        if self.sample.ndim != 4 or self.context.ndim != 3 or 0 in self.shape:
            return False
        batch, height, width, tokens = self.shape
        return (
            self.sample.shape == (batch, architecture.in_channels, height, width)
            and self.timesteps.shape == (batch,)
            and self.context.shape == (batch, tokens, architecture.context_channels)
            and (
                self.y.shape == (batch, architecture.y_channels) if self.y is not None else not architecture.y_channels
            )
        )
