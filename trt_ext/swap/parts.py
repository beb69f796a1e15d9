"""Finds the parts of a host's network, however that is patched, and watches each as a network of its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from torch.nn import Module

from ..errors import ModelError
from ..models.architecture import Design
from ..models.live import Live
from ..models.parts import Part
from ..models.table import Model
from .network import Inspection, Network
from .watch import Rules, Watch, design_of, paddings_of

# The errors of a network's parts add up, so each is held to half of what the whole may have.
_SHARE_OF_TOLERANCE = 0.5


class PartWatch(Watch):
    """It takes nothing on trust from the time when the part was found, but the design that its engine has."""

    def __init__(self, part: Part, module: Module, design: Design, model: Model, rules: Rules) -> None:
        super().__init__(module, replace(model, tolerance=model.tolerance * _SHARE_OF_TOLERANCE), rules, part.module)
        self.part, self.key, self.module, self.design = part, part.key, module, design

    def _recognise(self) -> Live[Any]:
        assert self._model.division
        return self._model.division.recognise(self.part, self.design, self.module, self._is_aside)

    def _design(self, live: Live[Any], named: Mapping[str, Module]) -> Any:
        if paddings_of(live, named) - {"circular" if self.design.features.circular else "zeros"}:
            raise ModelError("It pads otherwise than the rest.")
        return self.design


class Parts(NamedTuple):
    """They are found once a pass."""

    network: Network  # It has the design, and no weights.
    outer: list[Part]
    watches: Mapping[str, PartWatch]  # of the inner parts too
    layers: list[tuple[Module, str]]  # each weight's layer, and its name there
    holders: list[dict[str, Any]]  # the attributes of each module that has a part within it

    @classmethod
    def of(cls, module: Module, model: Model, rules: Rules, kept: dict[str, Any]) -> Parts:
        """`kept` holds the watches from pass to pass. Raises `ModelError` for a network of an unknown kind."""
        assert model.division
        named = dict(module.named_modules(remove_duplicate=False))
        live = model.recognise(module, lambda name: model.aside(name) or rules.aside(name))
        design, outer = design_of(live, named, rules), model.division.parts(live)
        watches: dict[str, PartWatch] = {}
        for part in (*outer, *(inner for each in outer for inner in each.inner)):
            watch, own = kept.get(part.key), named[part.module]
            if watch is None or (watch.part, watch.module, watch.design.id) != (part, own, design.id):
                watch = PartWatch(part, own, design, model, rules)
            watches[part.key] = watch
        kept.clear()
        kept.update(watches)
        layers = [(named[live.layer_name(key)], name.rpartition(".")[2]) for key, name in live.names.items()]
        paths = [watch.part.module for watch in watches.values()]
        around = {path.rsplit(".", up + 1)[0] for path in paths for up in range(path.count("."))}
        holders = [vars(named[name]) for name in around]
        return cls(Network(Inspection(model, design, {}, {}, 0), {}), outer, watches, layers, holders)

    @property
    def lie_in_compiled_code(self) -> bool:
        """torch.compile would then meet our hooks, and fail on them or compile again at each call."""
        return any(
            own.get("_compiled_call_impl") or hasattr(own.get("forward"), "_torchdynamo_orig_callable")
            for own in self.holders
        )

    def weights(self) -> list[Any]:
        return [weight for layer, name in self.layers if (weight := layer._parameters.get(name)) is not None]
