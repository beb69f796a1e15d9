"""An instance `forward` on a module, which can be taken off again whatever others have done since."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from .translator import Arguments, Forward

# diffusers' model offloading wraps `forward` in a step that brings the weights in, and calls the second of these.
_SLOTS = ("forward", "_old_forward")
_LINKS = ("forward", "original_forward")  # What one of diffusers' hooks calls. One that brings a forward has both.


class Hook:
    def __init__(
        self, module: Module, handler: Callable[[Forward, Arguments], Any], owner: Any, innermost: bool = False
    ) -> None:
        """With `innermost` it also sits within diffusers' own hooks, such as those that offload or cache."""
        self.owner, self._module = owner, module
        self._handler: Callable[[Forward, Arguments], Any] | None = handler
        self._holder, slot = vars(module), _SLOTS[hasattr(module, "_hf_hook") and "_old_forward" in vars(module)]
        if innermost and (links := getattr(vars(module).get("_diffusers_hook"), "_fn_refs", None)):
            self._holder, slot = vars(links[0]), _LINKS[links[0].original_forward is not None]
        self._replaced: Forward | None = self._holder.get(slot)
        self._holder[slot] = self
        self._reached_through: object = self

    @property
    def __wrapped__(self) -> Forward:
        """What would run without the hook. The class's forward is looked up each time, since it may be patched."""
        return self._replaced or type(self._module).forward.__get__(self._module)

    @property
    def is_reached(self) -> bool:
        """Whether calls get here. Only a call can show that a forward which was put in its place wraps the hook."""
        return hook_on(self._module) is self or vars(self._module).get("forward") is self._reached_through

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        handler = self._handler
        if handler is None or (hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()):
            return self.__wrapped__(*args, **kwargs)
        self._reached_through = vars(self._module).get("forward", self)
        return handler(self.__wrapped__, Arguments(args, kwargs))

    def remove(self) -> None:
        self._handler = self.owner = None  # where someone has wrapped the hook since, it passes their calls on
        attributes = self._holder
        for slot in {*_SLOTS, *_LINKS}:
            if attributes.get(slot) is self:
                if self._replaced or slot != "forward":
                    attributes[slot] = self.__wrapped__
                else:
                    del attributes[slot]

    def __deepcopy__(self, memo: dict[int, Any]) -> Forward:
        """A copy of the module gets its own forward. With the hook, it would run on the first one's weights."""
        return copy.deepcopy(self.__wrapped__, memo)


def hook_on(module: Module) -> Hook | None:
    """The hook that is at work on the module, unless someone has wrapped it."""
    return next((hook for hook in map(vars(module).get, _SLOTS) if isinstance(hook, Hook) and hook.owner), None)
