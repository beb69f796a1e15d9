"""Finds all the code that a network's forward can reach, by reading its bytecode. Nothing is run."""

from __future__ import annotations

import dis
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial, partialmethod
from itertools import chain
from operator import attrgetter, is_
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from .trust import Owner, Trust, source_of

_ENTRIES = {"forward", "__call__", "_call_impl"}
_OPERATORS = {f"__{side}{name}__" for side in ("", "i", "r") for name in ("add", "sub", "mul", "truediv", "matmul")}
# A name such as `to` in a forward means a tensor's method, not the module's.
_NOT_METHODS = {*dir(Module), *dir(torch.Tensor)} - _ENTRIES
_FUNCTION_STATE = attrgetter("__code__", "__defaults__", "__kwdefaults__")
_TORCH_LAYERS = ("torch.nn.modules.", "torch.nn.functional")  # the part of torch whose bytecode is read too


class Reach:
    """It follows methods, globals and their attributes, decorators and other wrappers.

    It notes each name under which it found code, so that `current` shows a later patch at little cost.
    """

    def __init__(self, trust: Trust) -> None:
        self.names: set[str] = set(_ENTRIES)  # every attribute that the code may read
        self.foreign: str | None = None  # a sentence about the first code that is not trusted
        self.extension = ""  # the one that this code belongs to
        self.code: set[object] = set()  # equal sets mean the same code with the same default arguments
        self.classes: set[type] = set()  # a method that is added to one may hide another
        self._trust = trust
        self._followed: dict[tuple[int, bool], Any] = {}  # it keeps each value alive, so that its id stays its own
        self._functions: list[FunctionType] = []
        self._methods: set[tuple[type, str]] = set()
        self._in_dicts: tuple[list[dict[str, Any]], list[str]] = [], []
        self._in_classes: tuple[list[Any], list[str]] = [], []
        self._noted: set[tuple[int, str]] = set()

    def current(self) -> list[object]:
        """What each of the names stands for now."""
        return [
            *map(dict.get, *self._in_dicts),
            *map(MappingProxyType.get, *self._in_classes),
            *chain.from_iterable(map(_FUNCTION_STATE, self._functions)),
        ]

    def follow_methods(self, classes: Iterable[type]) -> None:
        """Follows those that the code found so far may call, in every base class, since `super` reaches them."""
        bases = {base: None for kind in classes for base in kind.__mro__[:-1]}
        methods = {name for base in bases for name, value in vars(base).items() if _is_code(value)}
        wanted = [(base, name) for name in sorted(self.names & methods - _NOT_METHODS) for base in bases]
        wanted += [(torch.Tensor, name) for name in sorted((self.names | _OPERATORS) & set(dir(torch.Tensor)))]
        self.classes |= {*bases, torch.Tensor}
        for base, name in wanted:
            if name in vars(base) and (base, name) not in self._methods:
                self._methods.add((base, name))
                self._follow_name(base, name, vars(base)[name], f"{base.__name__}.{name}", libraries=False)

    def follow(self, value: Any, where: str, libraries: bool = False) -> None:
        """`where` names the place of `value` in a message. With `libraries`, it may be one that the host imports."""
        if not _is_code(value) or (id(value), libraries) in self._followed:
            return
        self._followed[id(value), libraries] = value
        inner: list[Any]
        if isinstance(value, MethodType):
            inner = [value.__func__, value.__self__ if isinstance(value.__self__, type) else None]
        elif isinstance(value, Module):
            inner = [type(value), type(value).forward]
        elif isinstance(value, staticmethod | classmethod):
            inner = [value.__func__]
        elif isinstance(value, property):
            inner = [value.fget]
        elif isinstance(value, partial | partialmethod):
            inner = [value.func, *value.args, *value.keywords.values()]
            self.code.add(_settings(inner))
            # The hosts give arguments of their own to a library's function, never to their own or to torch's.
            if _settings(inner) and self._trust.owner(source_of(value.func)) in (Owner.HOST, Owner.TORCH):
                self._refuse(where, "a functools.partial")
        else:
            inner = list(self._judge(value, where, libraries))
        for each in inner:
            self.follow(each, where, libraries)

    def _judge(self, value: Any, where: str, libraries: bool) -> Iterator[Any]:
        """Yields what a trusted function or callable object wraps."""
        source = source_of(value)
        owner = self._trust.owner(source)
        self.code.add(source.__code__ if isinstance(source, FunctionType) else f"{source.__module__} {source.__name__}")
        if owner is Owner.OTHER:
            if not (libraries and self._trust.is_library(source)):
                self._refuse(where, self._trust.culprit(source), self._trust.extension_of(source))
        elif isinstance(value, FunctionType):
            self._functions.append(value)
            self.code.add(
                (value.__code__, _settings([*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]))
            )
            if owner is Owner.HOST or _is_torch_layer(value):
                self._read(value, libraries=owner is Owner.HOST)
            for cell in value.__closure__ or ():
                with suppress(ValueError):  # the cell is empty
                    yield cell.cell_contents
            yield vars(value).get("__wrapped__")
        elif source is not value:
            yield inspect.getattr_static(source, "__call__", None)
            if owner is Owner.HOST:
                self._note(source, "__call__")
            for name, held in list(getattr(value, "__dict__", {}).items()):
                if _is_code(held):
                    self._note(value, name)
                    yield held

    def _read(self, function: FunctionType, libraries: bool) -> None:
        names, chains = _names_in(function.__code__)
        self.names |= names
        for path in chains:
            owner: Any = function.__globals__
            for length, name in enumerate(path, start=1):
                value = owner.get(name) if length == 1 else inspect.getattr_static(owner, name, None)
                if value is None or isinstance(value, property) or _is_standard(value):
                    break
                if isinstance(value, ModuleType) and not libraries and not _is_torch(value):
                    break  # torch uses other packages only to check arguments
                if _is_code(value) and not (isinstance(value, Module) and length < len(path)):
                    where = f"{_home(owner)}.{name}"
                    self._follow_name(owner, name, value, where, libraries and not _is_torch(owner))
                elif length < len(path):
                    self._note(owner, name)
                owner = value

    def _follow_name(self, owner: Any, name: str, value: Any, where: str, libraries: bool) -> None:
        self._note(owner, name)
        self.follow(value, where, libraries)

    def _note(self, owner: Any, name: str) -> None:
        if (id(owner), name) in self._noted:
            return
        self._noted.add((id(owner), name))
        holder = owner if isinstance(owner, dict) else getattr(owner, "__dict__", {})
        holders, names = self._in_classes if isinstance(owner, type) else self._in_dicts
        holders.append(holder)
        names.append(name)
        if name not in holder and not isinstance(owner, type | dict):
            self._note(type(owner), name)

    def _refuse(self, where: str, culprit: str, extension: str = "") -> None:
        if self.foreign is None:
            self.foreign, self.extension = f"{where} is replaced by {culprit}.", extension


class Reaches:
    """Those of some classes or functions. Each is followed again only once its code has changed."""

    def __init__(self, follow: Callable[[Any], Reach]) -> None:
        self._follow, self._known = follow, dict[object, tuple[Reach, list[object]]]()

    def of(self, code: object) -> Reach:
        known = self._known.get(code)
        if known is None or not all(map(is_, known[0].current(), known[1])):
            reach = self._follow(code)
            known = self._known[code] = reach, reach.current()
        return known[0]


def _settings(values: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(value for value in values if isinstance(value, bool | int | float | str))


def _is_code(value: Any) -> bool:
    return callable(value) or isinstance(value, property | classmethod | partialmethod)


def _is_torch(owner: Any) -> bool:
    return _home(owner).partition(".")[0] == "torch"


def _is_torch_layer(function: FunctionType) -> bool:
    home = _home(function.__globals__)
    return home.startswith(_TORCH_LAYERS) and home != Module.__module__


def _is_standard(value: Any) -> bool:
    """Logging and warnings get patched too, and change no picture."""
    if _is_code(value):
        return False
    home = value.__name__ if isinstance(value, ModuleType) else type(value).__module__
    return home.partition(".")[0] in sys.stdlib_module_names


def _home(owner: Any) -> str:
    if isinstance(owner, dict):
        return str(owner.get("__name__"))
    if isinstance(owner, ModuleType):
        return owner.__name__
    kind = owner if isinstance(owner, type) else type(owner)
    return f"{kind.__module__}.{kind.__name__}"


class _Names(NamedTuple):
    attributes: frozenset[str]
    chains: tuple[tuple[str, ...], ...]  # each is a global, followed by the attributes that are read from it in a row


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> _Names:
    """Inner functions count too, and so do strings, which `getattr` may be given."""
    attributes = {*code.co_names, *(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())}
    chains: list[tuple[str, ...]] = []
    is_open = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            chains.append((instruction.argval,))
            is_open = True
        elif is_open and instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            chains[-1] += (instruction.argval,)
        elif instruction.opname != "EXTENDED_ARG":
            is_open = False
    for inner in (_names_in(each) for each in code.co_consts if isinstance(each, CodeType)):
        attributes |= inner.attributes
        chains += inner.chains
    return _Names(frozenset(attributes), tuple(dict.fromkeys(chains)))
