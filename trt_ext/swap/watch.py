"""Notices, at every call, whatever has been done to a network's modules and weights since the last."""

from __future__ import annotations

from collections.abc import Callable, Collection
from itertools import chain
from typing import Any, NamedTuple

from torch import nn
from torch.nn import Module
from torch.nn.modules import module as torch_modules

from ..errors import ModelError
from ..models.architecture import Architecture, with_features
from ..models.features import Features
from ..models.live_pictures import Live
from ..models.unet.live import recognise_module
from .reasons import Reason, Why
from .weights import Derivation, Network


class Rules(NamedTuple):
    """What a host knows about its own modules. The swap knows hooks, overridden methods and convolutions by itself."""

    objection: Callable[[Module], str | None]  # what, on this module, the engine would ignore
    foreign_code: Callable[[Any], str | None]  # who, if not the host, put this method on a class
    watched: Collection[str] = ()  # the attributes that `objection` reads
    harmless: Callable[[Module, str, Any], bool] = lambda module, name, function: False  # a hook or an override
    trims_after_conv: bool = False  # see `Architecture`
    aside: Callable[[str], object] = lambda name: False  # a module or parameter that the adapter sees to itself
    # How to get a layer's "weight" or "bias" as PyTorch would compute with it, where that is not the stored one.
    derivation: Callable[[Module, str], Derivation | None] = lambda layer, leaf: None
    dials: Collection[str] = ()  # the dictionaries whose values a derivation reads
    recognise: Callable[[Module], Live] | None = None  # for a network that is no UNet or ControlNet
    pads_downsampling: bool = True  # a VAE pads before that convolution, not in it


# All that a UNet takes from torch.
TORCH_LAYERS = (
    *(nn.Conv2d, nn.Linear, nn.GroupNorm, nn.LayerNorm, nn.SiLU),
    *(nn.Dropout, nn.Identity, nn.ModuleList, nn.Sequential),
)
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_METHODS = ("forward", "_forward", "_conv_forward")
_GEOMETRY = ("padding_mode", "padding", "dilation", "stride")
_DOWNSAMPLERS = (".op", ".downsample.conv", ".downsamplers.0.conv")
_ACTIVATIONS = (
    *("nonlinearity", "conv_act", ".act", ".swish"),
    *("in_layers.1", "emb_layers.0", "out_layers.1", "time_embed.1", "label_emb.0.1"),
)
_GLOBAL_HOOKS = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)


class Watch:
    """Holds the modules' own dictionaries, never a weight, so the host stays free to move or drop them.

    The full inspection takes tens of milliseconds. It is repeated only when a snapshot, which takes a
    fraction of one, has changed.
    """

    def __init__(self, unet: Module, rules: Rules) -> None:
        self._unet, self._rules = unet, rules
        self._seen: object = None
        self._inspect()

    def look(self) -> Network | Reason:
        """The network as it is now, or why the engine must not run."""
        if self._snapshot() != self._seen:
            self._inspect()
        if self._objection:
            return self._objection
        weights: dict[str, Any] = dict(zip(self._keys, map(dict.get, self._holders, self._leaves), strict=True))
        if set(map(type, weights.values())) != self._weight_types:  # one was removed, or quantised
            self._inspect()
            return self.look()
        return Network(self._architecture, weights, self._derivations, self._blocks, self._inspection)

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the UNet that carries us needs a watch of its own."""

    def _snapshot(self) -> object:
        return (
            list(map(len, self._containers)),
            list(map(type, self._modules)),
            [getattr(kind, name) for kind, name in self._methods],
            list(map(id, chain.from_iterable(map(dict.values, self._children)))),
            list(map(id, map(dict.get, self._watched_in, self._watched))),
            list(chain.from_iterable(filter(None, self._hooks))),
            list(chain.from_iterable(map(dict.values, self._dials))),
        )

    def _inspect(self) -> None:
        named = dict(self._unet.named_modules(remove_duplicate=False))
        self._modules = list(named.values())
        self._children = [module._modules for module in self._modules if module._modules]
        self._hooks = [*_GLOBAL_HOOKS, *(getattr(module, kind) for module in self._modules[1:] for kind in _HOOKS)]
        self._methods = [
            (kind, name) for kind in set(map(type, self._modules)) for name in _METHODS if hasattr(kind, name)
        ]
        names = {*_GEOMETRY, *self._rules.watched}
        watched = [(vars(m), name) for m in self._modules for name in (names & vars(m).keys()) | set(_overrides(m))]
        watched = [(holder, name) for holder, name in watched if name != "forward" or holder is not vars(self._unet)]
        self._watched_in, self._watched = [holder for holder, _ in watched], [name for _, name in watched]
        self._pinned = [holder[name] for holder, name in watched]  # alive, so that no new value can take their ids
        self._containers = [*map(vars, self._modules), *(v for v in self._pinned if isinstance(v, dict | list))]
        self._dials = [vars(m)[name] for m in self._modules for name in self._rules.dials if name in vars(m)]
        self._seen, self._inspection = self._snapshot(), object()
        self._objection = self._first_objection(named) or self._bind(named)

    def _bind(self, named: dict[str, Module]) -> Reason | None:
        rules = self._rules
        try:
            design, names = (
                rules.recognise(self._unet)
                if rules.recognise
                else recognise_module(self._unet, rules.trims_after_conv, rules.aside)
            )
        except ModelError as error:
            return Reason(Why.MODIFIED, str(error))
        places = [name.rpartition(".") for name in names.values()]
        paddings = {str(layer.padding_mode) for owner, _, _ in places if _pads(layer := named[owner])}
        if paddings not in ({"zeros"}, {"circular"}):
            return Reason(Why.MODIFIED, f"Its convolutions pad with {' and '.join(sorted(paddings))}.")
        self._architecture = with_features(design, Features(circular="circular" in paddings))
        self._keys = list(names)
        derivations = (
            self._rules.derivation(named[owner.removesuffix(".base_layer")], leaf) for owner, _, leaf in places
        )
        self._derivations = {key: derive for key, derive in zip(self._keys, derivations, strict=True) if derive}
        self._blocks = {
            key: named[names[f"{key}.norm1.weight"].rpartition(".norm1.")[0]]
            for key in (design.transformer_blocks if isinstance(design, Architecture) else ())
        }
        self._holders = [named[owner]._parameters for owner, _, _ in places]
        self._leaves = [leaf for _, _, leaf in places]
        self._weight_types = set(map(type, map(dict.get, self._holders, self._leaves)))
        if odd := [kind.__name__ for kind in self._weight_types if kind.__module__.partition(".")[0] != "torch"]:
            return Reason(Why.MODIFIED, f"Some weights are of type {odd[0]}.")
        return None

    def _first_objection(self, named: dict[str, Module]) -> Reason | None:
        if any(_GLOBAL_HOOKS):
            return Reason(Why.MODIFIED, "There is a hook on every module.")
        for name, module in named.items():
            rules = self._rules
            what = None if rules.aside(name) else rules.objection(module) or _odd_arithmetic(name, module, rules)
            if what := what or self._patch_on(module):
                return Reason(Why.MODIFIED, f"{name or 'The network'} has {what}.")
        for kind, name in self._methods:
            if origin := self._rules.foreign_code(getattr(kind, name)):
                return Reason(Why.MODIFIED, f"{kind.__name__}.{name} is replaced by {origin}.")
        return None

    def _patch_on(self, module: Module) -> str | None:
        patches = [(name, vars(module)[name]) for name in _overrides(module)]
        if module is self._unet:  # its hooks run around us, and its forward is ours
            patches = [(name, function) for name, function in patches if name != "forward"]
        else:
            patches += [("hook", hook) for kind in _HOOKS for hook in getattr(module, kind).values()]
        for name, function in patches:
            if not (is_original(module, name, function) or self._rules.harmless(module, name, function)):
                origin = getattr(function, "__module__", None) or type(function).__name__
                return f"a hook from {origin}" if name == "hook" else f"its {name} replaced by {origin}"
        return None


def _pads(layer: Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.kernel_size[0] > 1


def _odd_arithmetic(name: str, module: Module, rules: Rules) -> str | None:
    """Settings that leave no trace in the weights."""
    if isinstance(module, nn.Conv2d):
        halves = name.removesuffix(".base_layer").endswith(_DOWNSAMPLERS)
        padding = module.kernel_size[0] // 2 if rules.pads_downsampling or not halves else 0
        usual = {"padding": padding, "dilation": 1, "stride": 1 + halves}
        for setting, size in usual.items():
            if (actual := getattr(module, setting)) not in (size, (size, size)):
                return f"{setting} {actual}"
    elif name.endswith(_ACTIVATIONS) and not isinstance(module, nn.SiLU):
        return f"{type(module).__name__} in place of SiLU"
    return None


def _overrides(module: Module) -> list[str]:
    """The methods of its class that this one module has replaced."""
    return [name for name, value in vars(module).items() if callable(value) and hasattr(type(module), name)]


def is_original(module: Module, name: str, function: Any) -> bool:
    """Extensions undo a patch by assigning the old method, which stays behind as an attribute."""
    own = getattr(type(module), name, None)
    return getattr(function, "__self__", None) is module and getattr(function, "__func__", None) is own
