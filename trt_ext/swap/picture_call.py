"""One call of a network that takes a single map: a VAE's half, or an upscaler."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..engines.profile import PIXELS_PER_LATENT, Shape
from ..models.architecture import Design, Upscaler, Vae
from .call import TOLERANCE, relative_error
from .reasons import unusable

_BF16_TOLERANCE = 0.035  # bf16 has three bits fewer than the engine, so most of the difference is PyTorch's
_PIXEL_TOLERANCE = 2 / 255


class PictureCall(NamedTuple):
    design: Vae | Upscaler
    sample: Tensor  # one row
    pytorch: Callable[[Tensor], Tensor]  # the host's own forward
    before: Callable[[Tensor], Tensor] = lambda sample: sample  # the host's layers ahead of the graph
    after: Callable[[Tensor], Tensor] = lambda result: result  # and those behind it

    @property
    def shape(self) -> Shape:
        """In a UNet's units. There is no prompt."""
        return Shape(1, self.sample.shape[2] // self._unit, self.sample.shape[3] // self._unit, 1)

    @property
    def inputs(self) -> dict[str, Tensor]:
        with torch.no_grad():
            return {"sample": self.before(self.sample)}

    @property
    def tolerance(self) -> float:
        if isinstance(self.design, Upscaler):
            return _PIXEL_TOLERANCE
        return _BF16_TOLERANCE if self.sample.dtype == torch.bfloat16 else TOLERANCE

    def on_pytorch(self) -> Tensor:
        return self.pytorch(self.sample)

    def answer(self, outputs: list[Tensor]) -> Tensor:
        with torch.no_grad():
            return self.after(outputs[0])

    def fitted(self, design: Design) -> PictureCall:
        height, width = self.sample.shape[2:]
        if height % self._unit or width % self._unit or not height * width:
            raise unusable(f"a side that is no multiple of {self._unit} pixels")
        return self

    def probe(self) -> PictureCall:
        """With a latent of noise, or a picture of soft spots: a real one may be blank."""
        shape, generator = (1, self.sample.shape[1], *self.shape[1:3]), torch.Generator().manual_seed(0)
        noise = torch.randn(shape, generator=generator, device="cpu")
        if self._unit > 1:
            noise = torch.nn.functional.interpolate(noise.sigmoid(), scale_factor=self._unit, mode="bilinear")
        return self._replace(sample=noise.to(self.sample))

    def error(self, result: Tensor, expected: Tensor) -> float:
        """For an upscaler, the largest difference of a pixel."""
        if not (isinstance(self.design, Upscaler) and result.isfinite().all()):
            return relative_error(result, expected)
        return float((result.float().clamp(0, 1) - expected.float().clamp(0, 1)).abs().max())

    @property
    def _unit(self) -> int:
        return 1 if self.design.network == "vae-decoder" else PIXELS_PER_LATENT
