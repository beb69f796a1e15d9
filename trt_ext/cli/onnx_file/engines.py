"""Finding or building the engine that a command asks for, and feeding it."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np

from ...engines.program import Sizes, TensorInfo
from ...engines.progress_bar import ProgressBar
from ...engines.toolchain import Toolchain
from ...errors import BindError, ProfileError
from ...onnx_import.cache import OnnxCache, OnnxEntry
from ...onnx_import.ranges import fits
from ...onnx_import.recipe import Options
from ...onnx_import.signature import check_types, profiles_for
from ...onnx_import.source import Source
from ..report import table
from . import arguments

if TYPE_CHECKING:
    from ...utilities import Engine

Feed = dict[str, np.ndarray]


def build(args: argparse.Namespace, source: Source, feed: Feed | None = None) -> tuple[OnnxEntry, bool]:
    """An axis that no --shape covers gets the one size that it has in `feed`."""
    check_types(source)
    profiles = profiles_for(source, arguments.ranges(args), feed)
    with ProgressBar() as bar:
        return OnnxCache(args.cache).build(source, profiles, _options(args), Toolchain.current(), bar)


def find(args: argparse.Namespace, source: Source, feed: Feed) -> list[OnnxEntry]:
    """Without --shape, the model's cached engines that take `feed`. Otherwise, or if there is none, one is built."""
    if feed:
        _check_feed(source, feed)
    cached = [] if args.shape else OnnxCache(args.cache).serving(source, _options(args), Toolchain.current())
    return [entry for entry in cached if not feed or _takes(entry, feed)] or [build(args, source, feed)[0]]


def open_engine(args: argparse.Namespace, entry: OnnxEntry) -> Engine:
    from ...utilities import Engine  # imports torch, which a build does not need

    return Engine(entry.path, plugins=args.plugins)


def random_feed(source: Source, entry: OnnxEntry, profile: int, corner: int) -> Feed:
    """Returns seeded random inputs. Whole numbers are 0 or 1, which suit indices and masks alike."""
    random, feed = np.random.default_rng(0), {}
    for name, spec in source.inputs.items():
        shape: Sizes = entry.program.profiles[profile][name][corner]
        if name in entry.values[profile]:
            values = np.reshape(entry.values[profile][name][corner], shape)
        else:
            values = random.standard_normal(shape) if "float" in spec.dtype else random.integers(0, 2, shape)
        feed[name] = np.asarray(values, spec.dtype if hasattr(np, spec.dtype) or spec.dtype == "bool" else "float32")
    return feed


def shown(feed: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {shape_text(value.shape)}" for name, value in feed.items())


def shape_text(shape: Sizes) -> str:
    return "x".join("?" if size < 0 else str(size) for size in shape) or "scalar"


def tensor_table(inputs: list[TensorInfo], outputs: list[TensorInfo]) -> str:
    rows = [
        [role, info.name, info.dtype, shape_text(info.shape), "?" if info.bytes is None else f"{info.bytes:,}"]
        for role, infos in (("input", inputs), ("output", outputs))
        for info in infos
    ]
    return table(["", "name", "type", "shape", "bytes at most"], rows)


def _options(args: argparse.Namespace) -> Options:
    if args.log:
        logging.getLogger("trt_ext.tensorrt").setLevel(args.log.upper())
    workspace = args.workspace and args.workspace * 2**20
    return Options(args.fp16, workspace, args.refit, args.plugins and args.plugins.absolute())


def _check_feed(source: Source, feed: Feed) -> None:
    """Refuses a wrong input before a build, which may take minutes."""
    import torch  # A build without inputs does not need it.

    from ...engines.values import as_tensor, check_fits

    check_types(source)
    inputs = source.inputs
    if unknown := [name for name in feed if name not in inputs]:
        raise BindError(f"The model has no input {unknown[0]!r}. Its inputs are {', '.join(inputs)}.")
    for name, spec in inputs.items():
        if name not in feed:
            raise BindError(f"The input {name} is missing. Give --input {name}=FILE.npy.")
        value = feed[name]
        if value.dtype.kind not in ("biuf" if "float" in spec.dtype else "biu"):
            raise BindError(f"The input {name} takes {spec.dtype}, not {value.dtype}. Convert it first.")
        if name not in source.shapeless and not fits(value.shape, spec.opt):
            raise BindError(f"The input {name} has shape {shape_text(value.shape)}. Give it {shape_text(spec.opt)}.")
        check_fits(f"The input {name}", as_tensor(name, value), getattr(torch, spec.dtype))


def _takes(entry: OnnxEntry, feed: Feed) -> bool:
    with suppress(ProfileError):
        values = entry.values[entry.program.check_shapes({name: value.shape for name, value in feed.items()})]
        return all(np.all((low <= feed[name]) & (feed[name] <= high)) for name, (low, _, high) in values.items())
    return False
