"""Keeps the watches of the host's networks from pass to pass, which spares each pass an inspection."""

from __future__ import annotations

import weakref
from collections.abc import Collection

from torch.nn import Module

from ..swap.translator import Translator
from ..swap.watch import Watch

_ATTRIBUTE = "_trt_ext_watch"  # a watch lies on its network, so that it goes when the host drops that


class Watches:
    """A watch and its network refer to each other, which delays the end of both. So few are kept."""

    def __init__(self) -> None:
        self._watched: weakref.WeakSet[Module] = weakref.WeakSet()

    def __contains__(self, module: object) -> bool:
        return module in self._watched

    def of(self, translator: Translator) -> Watch:
        attributes = vars(translator.module)
        attributes[_ATTRIBUTE] = attributes.get(_ATTRIBUTE) or translator.new_watch()
        self._watched.add(translator.module)
        return attributes[_ATTRIBUTE]

    def keep_only(self, modules: Collection[Module]) -> None:
        for module in set(self._watched) - set(modules):
            vars(module).pop(_ATTRIBUTE, None)
            self._watched.discard(module)

    def drop_useless(self, keeping: Module | None) -> None:
        """Drops those of networks that no engine can run. A Control-LoRA's VRAM must go with its one pass."""
        self.keep_only([each for each in self._watched if each is keeping or vars(each)[_ATTRIBUTE].was_accepted])
