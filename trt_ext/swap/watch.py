"""Notices, at every call, whatever has been done to a network's modules, attributes and code since the last."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.modules import module as torch_modules
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from ..errors import ModelError
from ..models.architecture import trimming_after_conv, with_features
from ..models.features import Features
from ..models.live import Aside, Expected, Live
from ..models.table import Model
from .network import Derivation, Inspection, Network
from .reach import Reach
from .reasons import Reason, Refused, Why
from .trust import Owner, Trust, author_of

_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_GLOBAL_HOOKS = (torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks)
_BOOKKEEPING = vars(Module()).keys() - {"training"}
_SETTINGS = (bool, int, float, str, type(None))
_log = logging.getLogger("trt_ext")


class Rules(NamedTuple):
    """What a host knows about its own modules."""

    trust: Trust
    objection: Callable[[Module], str | None] = lambda module: None  # what the engine would ignore on this module
    watched: Collection[str] = ()  # the attributes that `objection` and `derivation` read
    harmless: Callable[[Module, str, Any], bool] = lambda module, name, function: False  # for a hook or an override
    held_code: Callable[[Module], Iterable[Any]] = lambda module: ()  # what the module runs from its lists
    aside: Aside = lambda name: False
    derivation: Callable[[Module, str], Derivation | None] = lambda layer, leaf: None  # of its "weight" or "bias"
    trims_after_conv: bool = False  # see `Architecture`
    features: Collection[str] = ()  # those objections that are a feature's name on the page


class Watch:
    """It holds the modules' own dictionaries and never a weight, so the host stays free to move or drop them.

    The full inspection takes tens of milliseconds. It is repeated only when a snapshot, which takes about one, has
    changed.
    """

    def __init__(self, module: Module, model: Model, rules: Rules, path: str = "") -> None:
        """`path` is the module's name within its network, where it is a part of one."""
        self.parts: dict[str, Watch] = {}  # those of the network's parts, which last as long as this one
        self._root, self._model, self._rules, self._path = module, model, rules, path
        self._found: Inspection | Reason | None = None
        self._patched: str | None = None  # the name of a module that was last seen with a patch

    @property
    def was_accepted(self) -> bool:
        """Whether the latest look found a network that an engine may stand in for, or a part of one."""
        return isinstance(self._found, Inspection) or any(part.was_accepted for part in self.parts.values())

    @property
    def names(self) -> Collection[str]:
        """Every attribute and key that the code of the last accepted look may read."""
        return self._reach.names

    def look(self) -> Network:
        """The network as it is now. Raises `Refused` where no engine may stand in for it."""
        if self._patched is not None and (objection := self._standing_objection(self._patched)):
            raise Refused(objection)
        if self._found is None or self._has_changed():
            self._found = self._inspect()
        if isinstance(self._found, Reason):
            raise Refused(self._found)
        self._refuse_modes()
        return Network(self._found, self.weights())

    def weights(self) -> dict[str, Any]:
        """Those that the modules of the last accepted look hold now. One that has been removed is None."""
        return dict(zip(self._keys, map(dict.get, self._holders, self._leaves), strict=True))

    def __deepcopy__(self, memo: object) -> None:
        """A copy of the module that carries this watch needs one of its own."""

    def _has_changed(self) -> bool:
        return self._numbers() != self._seen_numbers or not all(map(is_, self._members(), self._seen_members))

    def _numbers(self) -> list[object]:
        """The identities are those of attributes that are tensors, which must not be kept alive.

        Counting a namespace's names would miss one that has come as another has gone.
        """
        tensors = map(id, map(dict.get, *self._tensor_places))
        return [*map(tuple, self._namespaces), *map(len, self._containers), *tensors]

    def _members(self) -> chain[object]:
        return chain(
            map(type, self._modules),
            chain.from_iterable(map(dict.values, self._children)),
            map(type, chain.from_iterable(map(dict.values, filter(None, self._parameters)))),
            map(dict.get, self._watched_in, self._watched),
            chain.from_iterable(map(dict.values, filter(None, self._hooks))),
            self._reach.current(),
        )

    def _inspect(self) -> Inspection | Reason:
        self._found = self._patched = None
        named = dict(self._root.named_modules(prefix=self._path, remove_duplicate=False))
        why = Why[self._model.reason]
        try:
            self._take_snapshot(named)
        except Exception as error:  # an extension can put any object anywhere
            _log.debug("The network cannot be inspected.", exc_info=True)
            raise Refused(Reason(why, f"It cannot be inspected ({error!r}).")) from None
        if any(_GLOBAL_HOOKS):
            return Reason(why, "There is a hook on every module.")
        for name, module in named.items():
            if objection := self._objection(name, module):
                self._patched = name
                raise Refused(objection)
        try:
            return Reason(why, self._reach.foreign, self._reach.extension) if self._reach.foreign else self._bind(named)
        except ModelError as error:
            return Reason(why, str(error))

    def _standing_objection(self, name: str) -> Reason | None:
        """Some extensions patch anew at each step. While one module shows that, no inspection is needed."""
        with suppress(Exception):  # The inspection says what is wrong.
            return self._objection(name, self._root.get_submodule(name.removeprefix(self._path).removeprefix(".")))
        return None

    def _take_snapshot(self, named: dict[str, Module]) -> None:
        self._modules = list(named.values())
        self._children = [module._modules for module in self._modules if module._modules]
        self._parameters = [module._parameters for module in self._modules]
        self._hooks = [*_GLOBAL_HOOKS, *(getattr(module, kind) for module in self._modules[1:] for kind in _HOOKS)]
        self._reach = self._follow_code(named)
        names = {*self._reach.names, *self._rules.watched, "padding_mode"} - _BOOKKEEPING
        watched = [(vars(m), name) for m in self._modules for name in names.intersection(vars(m)) | _overrides(m)]
        watched = [(holder, name) for holder, name in watched if name != "forward" or holder is not vars(self._root)]
        tensors = [(holder, name) for holder, name in watched if isinstance(holder[name], torch.Tensor)]
        self._tensor_places = [holder for holder, _ in tensors], [name for _, name in tensors]
        watched = [(holder, name) for holder, name in watched if not isinstance(holder[name], torch.Tensor)]
        self._watched_in, self._watched = [holder for holder, _ in watched], [name for _, name in watched]
        values = (holder[name] for holder, name in watched)
        self._namespaces = [*map(vars, (*self._modules, *self._reach.classes)), *self._children, *self._parameters]
        self._containers = [value for value in values if isinstance(value, dict | list)]
        self._seen_numbers, self._seen_members = self._numbers(), list(self._members())

    def _follow_code(self, named: dict[str, Module]) -> Reach:
        """Code names attributes, which may hold more code, such as an attention processor."""
        reach, known = Reach(self._rules.trust), 0
        classes = list(dict.fromkeys(map(type, named.values())))
        held = [
            (path, name, value)
            for path, module in named.items()
            for name, value in vars(module).items()
            if callable(value) and not hasattr(type(module), name)
        ]
        for path, module in named.items():
            for function in self._rules.held_code(module):
                reach.follow(function, f"A function of {path}")
        while known < len(reach.names):
            known = len(reach.names)
            reach.follow_methods(classes)
            for path, name, value in held:
                if name in reach.names:
                    reach.follow(value, f"{path}.{name}".lstrip("."))
        return reach

    def _objection(self, name: str, module: Module) -> Reason | None:
        trust, is_aside = self._rules.trust, self._is_aside(name)
        if what := None if is_aside else self._rules.objection(module):
            culprit = what if what in self._rules.features else ""
        elif not is_aside and self._is_foreign(kind := type(module)):
            author = author_of(kind)
            what, culprit = f"the class {kind.__name__} from {trust.culprit(author)}", trust.extension_of(author)
        elif patch := self._patch_on(module):
            slot, author = patch[0], author_of(patch[1])
            what = f"{'a hook from' if slot == 'hook' else f'its {slot} replaced by'} {trust.culprit(author)}"
            culprit = trust.extension_of(author)
        else:
            return None
        return Reason(Why[self._model.reason], f"{name or 'The network'} has {what}.", culprit)

    def _is_aside(self, name: str) -> object:
        return self._model.aside(name) or self._rules.aside(name)

    def _is_foreign(self, kind: type) -> bool:
        owner = self._rules.trust.owner(kind)
        return not (owner is Owner.HOST or (owner is Owner.TORCH and kind.__name__ in self._model.layers))

    def _patch_on(self, module: Module) -> tuple[str, Any] | None:
        patches = [(name, vars(module)[name]) for name in sorted(_overrides(module))]
        if module is self._root:  # its hooks run around the call, and its forward is the pass's
            patches = [(name, function) for name, function in patches if name != "forward"]
        else:
            patches += [("hook", hook) for kind in _HOOKS for hook in getattr(module, kind).values()]
        for name, function in patches:
            if not (is_original(module, name, function) or self._rules.harmless(module, name, function)):
                return name, function
        return None

    def _bind(self, named: dict[str, Module]) -> Inspection:
        """Raises `ModelError`."""
        live = self._recognise()
        for expected in self._model.expected(live, {name: m for name, m in named.items() if not self._is_aside(name)}):
            _require(expected, named[expected.module])
        places = [name.rpartition(".") for name in live.names.values()]
        self._keys, self._leaves = list(live.names), [leaf for _, _, leaf in places]
        self._holders = [named[owner]._parameters for owner, _, _ in places]
        kinds = set(map(type, map(dict.get, self._holders, self._leaves)))
        if odd := [kind.__name__ for kind in kinds if kind.__module__.partition(".")[0] != "torch"]:
            raise ModelError(f"Some weights are of type {odd[0]}.")
        derived = (self._rules.derivation(named[owner.removesuffix(".base_layer")], leaf) for owner, _, leaf in places)
        derivations = {key: each for key, each in zip(self._keys, derived, strict=True) if each}
        blocks = {key: named[name] for key, name in live.blocks.items()}
        return Inspection(self._model, self._design(live, named), derivations, blocks, self._revision(), live.view)

    def _recognise(self) -> Live[Any]:
        return self._model.recognise(self._root, self._is_aside)

    def _design(self, live: Live[Any], named: dict[str, Module]) -> Any:
        return design_of(live, named, self._rules)

    def _revision(self) -> int:
        """A setting that no rule knows still leads to another comparison with PyTorch."""
        values = map(dict.get, self._watched_in, self._watched)
        settings = tuple(pair for pair in zip(self._watched, values, strict=True) if isinstance(pair[1], _SETTINGS))
        return hash((frozenset(self._reach.code), tuple(kind.__name__ for kind in map(type, self._modules)), settings))

    def _refuse_modes(self) -> None:
        """A mode sees every operation of torch's, and may change any."""
        for mode in (*torch.overrides._get_current_function_mode_stack(), *_get_current_dispatch_mode_stack()):
            if type(mode).__name__ != "DeviceContext":  # `torch.set_default_device` is such a mode
                raise Refused(Reason(Why[self._model.reason], f"It runs under the mode {type(mode).__name__}."))


def design_of(live: Live[Any], named: Mapping[str, Module], rules: Rules) -> Any:
    """The architecture as this host computes it. Raises `ModelError`."""
    paddings = paddings_of(live, named)
    if paddings not in ({"zeros"}, {"circular"}):
        raise ModelError(f"Its convolutions pad with {' and '.join(sorted(paddings))}.")
    design = trimming_after_conv(live.architecture) if rules.trims_after_conv else live.architecture
    return with_features(design, Features(circular="circular" in paddings))


def paddings_of(live: Live[Any], named: Mapping[str, Module]) -> set[str]:
    layers = (named[live.layer_name(key)] for key in live.names)
    return {str(each.padding_mode) for each in layers if isinstance(each, torch.nn.Conv2d) and each.kernel_size[0] > 1}


def _require(expected: Expected, module: Module) -> None:
    """Raises `ModelError` for a setting that the graph does not have."""
    if expected.kind and all(kind.__name__ != expected.kind for kind in type(module).__mro__):
        raise ModelError(f"{expected.module} has {type(module).__name__} in place of {expected.kind}.")
    for name, usual in expected.values.items():
        actual = getattr(module, name, None)
        is_near = isinstance(usual, float) and isinstance(actual, float) and math.isclose(actual, usual)
        if not (is_near or (isinstance(actual, (*_SETTINGS, tuple)) and usual in (actual, (actual, actual)))):
            raise ModelError(f"{expected.module or 'The network'} has {name} = {actual}, where {usual} is usual.")


def _overrides(module: Module) -> set[str]:
    """The methods of its class that this one module has replaced."""
    return {name for name, value in vars(module).items() if callable(value) and hasattr(type(module), name)}


def is_original(module: Module, name: str, function: Any) -> bool:
    """Extensions undo a patch by assigning the old method, which stays behind as an attribute."""
    own = getattr(type(module), name, None)
    return getattr(function, "__self__", None) is module and getattr(function, "__func__", None) is own
