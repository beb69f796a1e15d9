"""Whose code is this? Only the host's own and torch's are known to compute what the graph does."""

from __future__ import annotations

import linecache
import os
import re
import sys
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch


class Owner(Enum):
    HOST = auto()
    TORCH = auto()
    PYTHON = auto()  # the standard library, and our own wrappers
    OTHER = auto()


class Trust:
    """Code is judged by the file that it was compiled from. `functools.wraps` lends a patch every other name."""

    def __init__(self, places: Iterable[str | os.PathLike[str]], extensions: Path | None = None) -> None:
        """`places` are the folders and files of the host's own code. `extensions` only helps to name a culprit."""
        self._given, self._extensions = list(places), extensions
        self._places = [_resolved(str(place)) for place in self._given]
        self._owners: dict[str, Owner] = {}
        self._libraries: set[str] = set()
        self._wider: dict[tuple[Path, ...], Trust] = {}

    def including(self, *modules: str) -> Trust:
        """Also trusts these modules or packages, where they are loaded."""
        more = tuple(places_of(*modules))
        if more not in self._wider:  # it is asked for at each pass, and remembers what it has read
            self._wider[more] = Trust([*self._given, *more], self._extensions)
        return self._wider[more]

    def owner(self, code: Any) -> Owner:
        """`code` is a function, a builtin or a class."""
        file, package = _source(code)
        if file not in self._owners:
            self._owners[file] = self._owner_of_file(file)
        if self._owners[file] is not Owner.OTHER:
            return self._owners[file]
        if package == "torch" and not isinstance(code, FunctionType):  # its compiled parts have no file
            return Owner.TORCH
        return Owner.PYTHON if package in (*sys.stdlib_module_names, "trt_ext") else Owner.OTHER

    def is_library(self, code: Any) -> bool:
        """Whether it belongs to a package that the host's own source imports, such as einops or xformers."""
        if (package := _source(code)[1]) and package not in self._libraries:
            imports = re.compile(rf"^\s*(?:from|import) {re.escape(package)}\b", re.MULTILINE)
            loaded = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
            prefixes = tuple(map(str, (*self._given, *self._places)))
            files = (file for file in loaded if isinstance(file, str) and file.startswith(prefixes))
            if package not in self._own_packages() and any(imports.search(_text(file)) for file in files):
                self._libraries.add(package)
        return package in self._libraries

    def culprit(self, code: Any) -> str:
        """Names the source of foreign code as a user knows it."""
        file, package = _source(code)
        if extension := self.extension_of(code):
            return f"the extension {extension}"
        return package or Path(file).name or "unknown code"

    def extension_of(self, code: Any) -> str:
        """The folder of the extension that it belongs to, if any."""
        return _extension_of(file_of(code), self._extensions) if self._extensions else ""

    def _own_packages(self) -> set[str]:
        """An extension can add a module to a host's package that has no `__init__.py`."""
        return {place.name for place in self._places} | {"scripts"}

    def _owner_of_file(self, file: str) -> Owner:
        if not file or file.startswith("<"):
            return Owner.OTHER
        if any(map(_resolved(file).is_relative_to, self._places)):
            return Owner.HOST
        return Owner.TORCH if _resolved(file).is_relative_to(_resolved(torch.__file__).parent) else Owner.OTHER


def places_of(*modules: str) -> list[Path]:
    """The folder of each loaded package, and the file of each loaded module."""
    loaded = filter(None, map(sys.modules.get, modules))
    return [Path(place) for module in loaded for place in getattr(module, "__path__", None) or [module.__file__]]


def source_of(value: Any) -> Any:
    """The function or class whose file says who wrote this callable."""
    value = getattr(value, "__func__", value) if isinstance(value, MethodType) else value
    return value if isinstance(value, FunctionType | BuiltinFunctionType | type) else type(value)


def author_of(patch: Any) -> Any:
    """As `source_of`, but through partials and torch's decorators. It serves to name a patch, not to judge one."""
    while isinstance(patch, partial) or (_source(source_of(patch))[1] == "torch" and hasattr(patch, "__wrapped__")):
        patch = patch.func if isinstance(patch, partial) else patch.__wrapped__
    source = source_of(patch)
    if isinstance(source, type) and not file_of(source):  # A WebUI's scripts are no imported modules.
        return next((each for each in vars(source).values() if isinstance(each, FunctionType)), source)
    return source


def file_of(code: Any) -> str:
    return _source(code)[0]


def _source(code: Any) -> tuple[str, str]:
    """The file that defines it, and the package that this file is imported under. Either may be empty."""
    if isinstance(code, FunctionType):
        name, file = code.__globals__.get("__name__"), code.__code__.co_filename
        is_imported = getattr(sys.modules.get(str(name)), "__dict__", None) is code.__globals__
        return file, str(name).partition(".")[0] if is_imported else ""
    name = getattr(code, "__module__", None) or "builtins"
    return getattr(sys.modules.get(name), "__dict__", {}).get("__file__") or "", name.partition(".")[0]


@cache  # It is asked for each patched part at each step.
def _extension_of(file: str, extensions: Path) -> str:
    path, folder = Path(file).absolute(), extensions.absolute()
    return path.relative_to(folder).parts[0] if path.is_relative_to(folder) else ""


@cache
def _resolved(path: str) -> Path:
    return Path(path).resolve()


def _text(file: str) -> str:
    return "".join(linecache.getlines(file))
