"""The VAE's halves and the upscalers, which every host calls with a single map."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..models.table import Model
from ..models.wan_vae import takes_frames
from ..swap.call import SAMPLE, Call
from ..swap.network import Network
from ..swap.reasons import unusable
from ..swap.translator import Arguments, Forward, Run, Translator
from ..swap.watch import Rules
from .frames import call_one_frame


class PictureTranslator(Translator):
    def __init__(self, module: Any, model: Model, rules: Rules, is_one_call_a_pass: bool = False) -> None:
        """`rules` are the host's for its denoiser. The WebUIs take their upscalers from spandrel."""
        super().__init__(module, model, rules._replace(trust=rules.trust.including("spandrel")))
        self.is_one_call_a_pass = is_one_call_a_pass

    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        if takes_frames(self.module):
            return call_one_frame(self.module, forward, arguments, partial(self._by_rows, network, run))
        sample, *others = (*arguments.args, *arguments.kwargs.values()) if arguments.args else (None,)
        if not isinstance(sample, Tensor) or sample.ndim != 4 or any(value is not None for value in others):
            raise unusable("unusual arguments")
        return self._by_rows(network, run, forward, sample)

    def _by_rows(self, network: Network, run: Run, forward: Forward, sample: Tensor) -> Tensor:
        """Each row is a call of its own, so that one engine serves every batch."""
        rows: list[Any] = [run(self.call_for(network, forward, row)) for row in sample.split(1)]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def call_for(self, network: Network, forward: Forward, row: Tensor) -> Call:
        design = network.architecture
        before, after = (end and partial(end, self.module, design) for end in (self.model.before, self.model.after))
        return Call(network, design, {SAMPLE: row}, lambda inputs: forward(inputs[SAMPLE]), before, after)
