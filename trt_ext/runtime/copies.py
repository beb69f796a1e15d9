"""Which of this machine's copies of TensorRT to use. Looks at files, and loads none."""

from __future__ import annotations

import os
import re
import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .gpu import gpu
from .overrides import chosen_folder, chosen_product, unquote
from .problems import LoadError
from .wheels import PRODUCTS, RTX, Product, Version, product_for

WINDOWS = sys.platform == "win32"
# TensorRT's releases and CUDA variants all unpack into the same folders, so ours are kept apart from the rest.
OWN_WHEELS = Path(sysconfig.get_path("purelib")) / "trt_ext_wheels"


@dataclass(frozen=True)
class Copy:
    product: Product
    bindings: Path | None  # the folder of the Python package
    libraries: tuple[Path, ...]  # in loading order; empty where only the system's loader may know of any
    target: Path  # where the installer puts what is missing
    archive: Path | None = None  # the folder that the user named
    archive_wheels: Path | None = None  # the folder in it that holds NVIDIA's bindings


def find_copy() -> Copy:
    """The named folder, else our own wheels, else the environment's, with libraries from PATH as the last resort."""
    if archive := chosen_folder():
        return _unpacked_copy(archive)
    device = gpu()
    product = chosen_product() or product_for(device.capability if device else None)
    target = OWN_WHEELS / product.name
    sites = [target, *python_path()]
    folders = [site / f"{product.package}_libs" for site in sites]
    for entry in path_entries(os.environ.get("PATH", ""), WINDOWS):
        folders += [Path(entry), Path(entry).parent / "lib"]  # the archive's bin/ is what people add
    return Copy(product, _bindings(product, sites), _libraries(product, folders), target)


def _unpacked_copy(archive: Path) -> Copy:
    chosen = chosen_product()
    # People name the archive's root, its lib/ or bin/, or the folder that Explorer's "Extract all" puts around it.
    roots = [archive.parent if archive.name in ("lib", "bin") else archive]
    roots += [archive / name for name in _listing(archive) if name.lower().startswith("tensorrt")]
    for product in [chosen] if chosen else PRODUCTS.values():
        for root in roots:
            if libraries := _libraries(product, [root / "lib", root / "bin", root]):
                target = OWN_WHEELS / f"{product.name}-archive"
                bindings = _bindings(product, [target, OWN_WHEELS / product.name, *python_path()])
                return Copy(product, bindings, libraries, target, archive, _wheel_folder(product, root))
    wanted = chosen.title if chosen else "TensorRT for RTX or of TensorRT 10 or later"
    reason = f"holds no libraries of {wanted}" if os.path.isdir(archive) else "is not a folder"  # noqa: PTH112
    raise LoadError("bad_folder", f"{archive} {reason}.")


def python_path() -> list[Path]:
    return [Path(entry).absolute() for entry in sys.path]


def path_entries(path: str, windows: bool) -> list[str]:
    return [entry for entry in map(unquote, path.split(";" if windows else ":")) if entry]


def library_files(product: Product, names: Iterable[str], windows: bool) -> list[str]:
    """Those of a folder's files that must be loaded, in order. None unless the main library is among them."""
    release = r"1(_\d+)?" if product is RTX else r"1\d"
    patterns = [rf"{stem}_{release}\.dll" if windows else rf"lib{stem}\.so\.{release}" for stem in product.libraries]
    if windows:  # classic TensorRT opens these by bare name, which finds only what is loaded or on PATH
        patterns.append(rf"{product.libraries[0]}_builder_resource\w*\.dll")
    groups = [sorted(name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)) for pattern in patterns]
    return [name for group in groups for name in group] if groups[0] else []


def missing_libraries(copy: Copy) -> list[str]:
    """Names, without version and extension, the libraries that a whole TensorRT has and this copy lacks."""
    found = {re.sub(r"^lib|(_\d+)*\.(dll|so).*", "", path.name.lower()) for path in copy.libraries}
    return [stem for stem in copy.product.libraries if stem not in found]


def linked_name(product: Product, version: Version, windows: bool) -> str:
    """The name under which the bindings of a release ask the system for the main library."""
    stem = product.libraries[0]
    if not windows:
        return f"lib{stem}.so.{version[0]}"
    return f"{stem}_{version[0]}_{version[1]}.dll" if product is RTX else f"{stem}_{version[0]}.dll"


def _libraries(product: Product, folders: list[Path]) -> tuple[Path, ...]:
    for folder in folders:
        if names := library_files(product, _listing(folder), WINDOWS):
            return tuple(folder / name for name in names)
    return ()


def _bindings(product: Product, sites: list[Path]) -> Path | None:
    """The -bindings wheel's package, or the plain one that comes in NVIDIA's archives."""
    packages = (site / name for site in sites for name in (f"{product.package}_bindings", product.package))
    return next((package for package in packages if "__init__.py" in _listing(package)), None)


def _wheel_folder(product: Product, root: Path) -> Path | None:
    for folder in (root / "python", root):
        if any(re.fullmatch(rf"{product.package}-.*\.whl", name) for name in _listing(folder)):
            return folder
    return None


def _listing(folder: Path) -> list[str]:
    """Not a glob, to which [ ] in a path mean something."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except OSError:  # PATH is full of folders that are gone or closed to us
        return []
