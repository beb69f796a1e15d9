"""What a host supplies for each network: the translation between its own calls and a `Call`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from ..models.table import Model
from .call import Call, Result
from .network import Network
from .watch import Rules, Watch, is_original

Forward = Callable[..., Any]
Run = Callable[[Call], Result]  # gives the call's result, from an engine or from PyTorch


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Change(Enum):
    """What the host knows to have happened since the last call."""

    NONE = auto()
    WEIGHTS = auto()
    NEW_PROMPT = auto()  # it may be another picture, or the next step of a loop that makes its prompt anew
    NEW_PASS = auto()  # for a host that does not say where its passes begin


class Translator(ABC):
    is_one_call_a_pass = False  # the memory then goes back after each call

    def __init__(self, module: Any, model: Model, rules: Rules) -> None:
        self.module, self.model, self.rules = module, model, rules

    def new_watch(self) -> Watch:
        return Watch(self.module, self.model, self.rules)

    def knows_forward(self, forward: Forward) -> bool:
        """Whether `call` can work through this forward of the module's."""
        return is_original(self.module, "forward", forward)

    def begin_call(self, arguments: Arguments) -> Change:
        """It comes before the look at the network, and may raise `Refused`."""
        return Change.NONE

    @abstractmethod
    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        """What `forward` would return. Raises `Refused`, before anything has run, where only `forward` can make it."""
