"""What a host supplies for a diffusion transformer."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from ...engines.torch_kernels import HostAttention
from ..call import tensors_in
from ..network import Network
from ..reasons import unusable
from ..translator import Arguments, Forward, Run, Translator, parameters_of


class LowRank(NamedTuple):
    """An unmerged LoRA, which adds `scale * up @ down` to a weight from its row `start` on."""

    down: Tensor
    up: Tensor
    scale: float
    start: int = 0


class Linear(NamedTuple):
    """All that one of the host's linear layers computes with, wherever it lies."""

    weight: Tensor  # in 16 or 32 bits, or in fp8
    scale: Tensor | None  # The weight is stored divided by it.
    bias: Tensor | None
    loras: Sequence[LowRank]
    code: Sequence[Any] = ()  # The objects whose methods would merge those LoRAs.


class BlockTranslator(Translator):
    """Its rules are for the blocks. The rest of the network is the host's business."""

    def sample(self, arguments: Arguments) -> Tensor | None:
        """The network's first argument, which for diffusers' Z-Image is a list of them."""
        names = parameters_of(type(self.module).forward)
        return next(tensors_in(arguments.by_name(names).get(names[0])), None) if names else None

    def is_idle(self, name: str, value: Any, names: Collection[str]) -> bool:
        """Whether a block whose code may read `names` computes the same without this further argument."""
        return value is None or (isinstance(value, dict) and not value)

    def drop_caches(self) -> None:
        """Empties the host's caches of blocks' results, since a step that has filled them is made again."""

    @abstractmethod
    def attention(self, block: Module) -> HostAttention:
        """That which the block would use. Raises `Refused` where it is more than an attention."""

    @abstractmethod
    def linear(self, layer: Module) -> Linear | None:
        """None where only the layer itself can make its product, as with GGUF, int8 or a LoRA of another kind."""

    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        raise unusable("a transformer, which no engine runs whole")
