"""What a host supplies for each network: the translation between its own calls and a `Call`."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor

from ..models.parts import Operands, Part
from ..models.table import Model
from .call import Call, Inputs, Result
from .network import Network
from .watch import Rules, Watch, is_original

Forward = Callable[..., Any]
Run = Callable[[Call], Result]  # gives the call's result, from an engine or from PyTorch


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def by_name(self, positional: Iterable[str]) -> dict[str, Any]:
        return dict(zip(positional, self.args, strict=False), **self.kwargs)


@lru_cache(maxsize=64)
def parameters_of(forward: Forward) -> list[str]:
    """The names of those that can be given by position, less `self`."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


class Change(Enum):
    """What the host knows to have happened since the last call."""

    NONE = auto()
    WEIGHTS = auto()
    NEW_PROMPT = auto()  # it may be another picture, or the next step of a loop that makes its prompt anew
    NEW_PASS = auto()  # for a host that does not say where its passes begin


class PartCall(NamedTuple):
    """A call of one part of a network."""

    operands: Operands
    forward: Callable[[Operands], Tensor]  # the host's own, for these operands or for other tensors
    wrap: Callable[[Tensor], Any]  # gives a result the form in which the host's forward returns it


class PartTranslator(ABC):
    """What a host supplies for running a network block by block."""

    rules: Rules  # Unlike the whole network's, they allow no patch that a feature's graph would compute.

    @abstractmethod
    def outline(self, arguments: Arguments) -> Inputs | None:
        """The sample and prompt of the network's call. None where the host must run every part."""

    def prepare(self, part: Part, module: Any) -> None:  # noqa: B027 (most hosts need none)
        """It comes before the look at a part, and may raise `Refused`."""

    @abstractmethod
    def call(self, part: Part, module: Any, forward: Forward, arguments: Arguments, names: Collection[str]) -> PartCall:
        """`names` are all that the part's code may read. Raises `Refused` where only `forward` can make the call."""


class Translator(ABC):
    is_one_call_a_pass = False  # the memory then goes back after each call
    parts: PartTranslator | None = None

    def __init__(self, module: Any, model: Model, rules: Rules) -> None:
        self.module, self.model, self.rules = module, model, rules

    def new_watch(self) -> Watch:
        return Watch(self.module, self.model, self.rules)

    def controlnets(self) -> Sequence[Translator]:
        """Those that steer a WebUI's denoiser in this pass. It is asked before the denoiser is hooked."""
        return []

    def knows_forward(self, forward: Forward) -> bool:
        """Whether `call` can work through this forward of the module's."""
        return is_original(self.module, "forward", forward)

    def weights_mark(self) -> object:
        """It changes when the host rewrites the weights within a pass."""
        return None

    def offloads(self) -> bool:
        """Whether the host keeps weights in RAM that CUDA graphs of ours may have read. It is asked after a pass."""
        return self.model.replays and not all(weight.is_cuda for weight in self.module.parameters())

    def begin_call(self, arguments: Arguments) -> Change:
        return Change.NONE

    def prepare(self, arguments: Arguments) -> None:  # noqa: B027 (most hosts need none)
        """It comes before the look at the network, and may raise `Refused`."""

    def forget(self) -> None:  # noqa: B027 (most hosts keep nothing)
        """Drops what was worked out for the pass."""

    def repeatable(self, forward: Forward, arguments: Arguments) -> Callable[[], Any]:
        """The host's own call, in a form that can be made a second time."""
        return lambda: forward(*arguments.args, **arguments.kwargs)

    @abstractmethod
    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        """What `forward` would return. Raises `Refused`, before anything has run, where only `forward` can make it."""
