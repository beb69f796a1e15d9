"""An instance `forward` on a UNet, which can be taken off again whatever others have done since."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module


class Hook:
    """`slot` is `forward`, or `_old_forward` to sit inside the wrapper of diffusers' model offloading."""

    def __init__(self, unet: Module, handler: Callable[[Any, Any], Any], slot: str = "forward") -> None:
        self.original: Callable[..., Any] = getattr(unet, slot)
        self.__wrapped__ = self.original  # for inspect.signature
        self.handler: Callable[[Any, Any], Any] | None = handler
        self._attributes, self._had_own = vars(unet), slot in vars(unet)
        self._attributes[slot] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.handler is None or (hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()):
            return self.original(*args, **kwargs)
        return self.handler(args, kwargs)

    def remove(self) -> None:
        self.handler = None  # where someone has wrapped us since, we stay in their chain and pass calls on
        for slot in ("forward", "_old_forward"):
            if self._attributes.get(slot) is self:
                if self._had_own or slot != "forward":
                    self._attributes[slot] = self.original
                else:
                    del self._attributes[slot]

    def __deepcopy__(self, memo: dict[int, Any]) -> Callable[..., Any]:
        """A copy of the UNet gets its own forward. With ours, it would run on the first one's weights."""
        return copy.deepcopy(self.original, memo)
