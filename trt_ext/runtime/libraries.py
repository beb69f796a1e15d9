"""Loads TensorRT's libraries by their full paths, then imports its bindings. PATH is never changed."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import re
import sys
import threading
from pathlib import Path
from types import ModuleType

from .commands import shown, tensorrt_command
from .copies import WINDOWS, Copy, find_copy, linked_name, missing_libraries
from .problems import LoadError
from .wheels import Product, numbers

_loading = threading.Lock()


@functools.cache
def import_tensorrt() -> ModuleType:
    """The bindings of the TensorRT that suits this GPU, or of the one that the user chose.

    A damaged library can kill the process that loads it. Where that matters, call diagnose() first.
    """
    with _loading:
        return _load(find_copy())


def other_copy(product: Product, version: str) -> str:
    """Describes a different release that this process has loaded, to which ours would be linked. Loads nothing."""
    module = _imported(product)
    if module and not _same(module.__version__, version):
        return f"{module.__name__} {module.__version__} was imported from {module.__file__}, in place of {version}."
    name = linked_name(product, numbers(version), WINDOWS)
    if _is_loaded(name) and not _same(loaded := _library_version(ctypes.CDLL(name)), version):
        return f"{name} of release {loaded} is loaded, in place of {version}."
    return ""


def is_in_use(product: Product) -> bool:
    """Whether this process has loaded it, and so keeps what it has even if the files are replaced."""
    return _imported(product) is not None


def _load(copy: Copy) -> ModuleType:
    product = copy.product
    if copy.bindings is None:
        raise _fault(copy, "no_wheel", f"No module named '{product.package}' in {sys.executable}.")
    version = _bindings_version(copy.bindings)
    if version and not product.accepts(version):
        detail = f"{copy.bindings} is release {version}. The tested one is {product.pin}."
        raise _fault(copy, "unsupported_version", detail)
    if version and (detail := other_copy(product, version)):
        raise LoadError("other_copy", detail)
    try:
        _preload(copy, version)
        module = _imported(product) or _import(copy.bindings)
        library = ctypes.CDLL(linked_name(product, numbers(module.__version__), WINDOWS))
    except LoadError:
        raise
    except Exception as error:  # a half-written package can raise anything
        if copy.archive and (missing := missing_libraries(copy)):  # Windows' own error does not name them.
            raise LoadError("damaged_folder", f"{copy.libraries[0].parent} lacks {', '.join(missing)}.") from error
        code = "load_failed" if copy.libraries else "no_libraries"
        raise _fault(copy, code, f"{copy.bindings}: {type(error).__name__}: {error}") from error
    _check_release(copy, module.__version__, library)  # the system's loader may have found a library itself
    return module


def _preload(copy: Copy, version: str) -> None:
    if not copy.libraries:
        return
    main, *others = copy.libraries
    library = _open(copy, main)
    if version:
        _check_release(copy, version, library)
    for path in others:
        _open(copy, path)
    # The bindings import this package to have the libraries loaded. The real one hides the loader's errors, misses
    # paths with [ ] and may belong to another release; without any, they search PATH on Windows, and give up.
    stand_in = ModuleType(f"{copy.product.package}_libs")
    stand_in.__file__, stand_in.__path__ = str(main.parent / "__init__.py"), [str(main.parent)]
    stand_in.__spec__ = importlib.util.spec_from_loader(stand_in.__name__, None)
    sys.modules.setdefault(stand_in.__name__, stand_in)


def _open(copy: Copy, path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:  # Windows' message does not always name the file
        detail = str(error) if str(path) in str(error) else f"{path}: {error}"
        raise LoadError("damaged_folder", detail) if copy.archive else _fault(copy, "load_failed", detail) from error


def _check_release(copy: Copy, version: str, library: ctypes.CDLL) -> None:
    """On Linux, bindings link to another release's library without complaint."""
    if not _same(found := _library_version(library), version):
        raise _fault(copy, "mixed_versions", f"{copy.bindings} is release {version}, but {library._name} is {found}.")


def _import(package: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(package.name, package / "__init__.py")
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def _imported(product: Product) -> ModuleType | None:
    modules = (sys.modules.get(name) for name in (f"{product.package}_bindings", product.package))
    return next((module for module in modules if hasattr(module, "__version__")), None)


def _fault(copy: Copy, code: str, detail: str) -> LoadError:
    if copy.archive and not copy.archive_wheels and code in ("no_wheel", "mixed_versions"):
        return LoadError("bad_folder", f"{detail} {copy.archive} has no wheel in a folder named python.")
    return LoadError(code, detail, shown(tensorrt_command(copy)))


def _bindings_version(package: Path) -> str:
    """Read, not imported: an unsuitable release cannot be unloaded again."""
    match = re.search(rb"""^__version__ = ["'](\d+\.\d[\w.]*)""", (package / "__init__.py").read_bytes(), re.MULTILINE)
    return match[1].decode() if match else ""


def _library_version(library: ctypes.CDLL) -> str:
    number = library.getInferLibVersion()
    return f"{number // 10000}.{number // 100 % 100}.{number % 100}"


def _same(one: str, other: str) -> bool:
    return numbers(one)[:3] == numbers(other)[:3]


def _is_loaded(name: str) -> bool:
    if sys.platform == "win32":
        find = ctypes.WinDLL("kernel32").GetModuleHandleW
        find.restype = ctypes.c_void_p
        return bool(find(name))
    try:
        ctypes.CDLL(name, mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return True
