"""Notices what has been done to one block of a transformer."""

from __future__ import annotations

from typing import Any

from torch.nn import Module

from ...errors import ModelError
from ...models.dit.family import Block
from ...models.dit.pieces import LAYER_NORM_EPSILON
from ...models.table import Model
from ..network import Inspection
from ..reach import Reach
from ..watch import Rules, Watch

_SETTINGS: dict[str, dict[str, Any]] = {"LayerNorm": {"eps": LAYER_NORM_EPSILON}, "RMSNorm": {"add": False}}


class BlockWatch(Watch):
    """The linear layers are called as they are, so their classes and their code may be anybody's.

    A hook on one still counts as a patch. It may count its calls, as an LLLite does, and a comparison makes two.
    """

    def __init__(self, key: str, kind: Block, module: Module, model: Model, rules: Rules) -> None:
        super().__init__(module, model, rules, key)
        self.key, self.kind, self.module = key, kind, module
        self.token = object()  # It stands for this block among the comparisons, and keeps no weight alive.
        self._layers = tuple(f"{key}.{path}." for path in kind.layers)

    def _is_aside(self, name: str) -> bool:
        return f"{name}.".startswith(self._layers)

    def _follow_code(self, named: dict[str, Module]) -> Reach:
        return super()._follow_code({name: module for name, module in named.items() if not self._is_aside(name)})

    def _bind(self, named: dict[str, Module]) -> Inspection:
        """The inspection's `blocks` are the layers and the norms, by their paths."""
        paths = {name.removeprefix(self.key).lstrip("."): module for name, module in named.items()}
        if missing := [path for path in (*self.kind.layers, *self.kind.norms) if path not in paths]:
            raise ModelError(f"{self.key} has no {missing[0]}.")
        computed = {name: module for name, module in named.items() if not self._is_aside(name)}
        for name, module in computed.items():
            self._require_known(name, module, is_norm=name.removeprefix(f"{self.key}.") in self.kind.norms)
        self._keys, self._leaves, self._holders = [], [], []
        form = tuple(type(module).__name__ for module in computed.values())
        modules = {path: paths[path] for path in (*self.kind.layers, *self.kind.norms)}
        return Inspection(self._model, None, {}, modules, hash((frozenset(self._reach.code), form)))

    def _require_known(self, name: str, module: Module, is_norm: bool) -> None:
        kind, weights = type(module).__name__, sum(each is not None for each in module._parameters.values())
        classes = (self.kind.norm_class,) if is_norm else self.kind.classes
        if kind not in classes or weights != (self.kind.own_weights if module is self.module else is_norm):
            raise ModelError(f"{name} is a {kind} that {self._model.title} does not have there.")
        processor = getattr(module, "processor", None)
        if processor is not None and type(processor).__name__ != self.kind.processor:
            raise ModelError(f"{name} has the attention processor {type(processor).__name__}.")
        if getattr(module, "p", 0) and module.training:
            raise ModelError(f"{name} drops values out. Call eval().")
        for setting, usual in {**_SETTINGS.get(kind, {}), **self.kind.settings.get(kind, {})}.items():
            if (actual := getattr(module, setting, usual)) != usual:
                raise ModelError(f"{name} has {setting} = {actual}, where {usual} is usual.")
