"""Tells, at each call, whether something that was derived from the host's tensors is still right.

Torch counts a tensor's in-place edits, but not those through `.data`, and none on a tensor made in inference mode. So
values are compared too: all of a small tensor's, and of a large one's a sample with some of every row and column.
Reading gigabytes in full would cost a good part of each step.
"""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, filterfalse
from operator import attrgetter, is_
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

_SMALL = 2**14  # elements
_GOLDEN = 0.618
_PLAIN = (int, float, str)


class Stamp:
    """The state of `sources` and of some weights at one moment. It keeps the sources alive, but not the weights."""

    def __init__(self, sources: object, weights: Sequence[Tensor] = ()) -> None:
        """`sources` are tensors and plain values within any lists, tuples, dictionaries, modules and other objects."""
        self._sources = sources
        self._lists: list[list[Any]] = []
        self._dicts: list[dict[Any, Any]] = []
        self._tensors: list[Tensor] = []
        self._collect(sources, set())
        self._members = list(self._current_members())
        tensors = [*self._tensors, *weights]
        self._marks, self._samples = _marks(tensors), _samples(tensors)

    def holds(self, weights: Sequence[Tensor] = ()) -> bool:
        """Waits for the GPU."""
        members = list(self._current_members())
        if len(members) != len(self._members):
            return False
        if not all(map(is_, members, self._members)) and not all(map(_is_same, members, self._members)):
            return False
        tensors = [*self._tensors, *weights]
        return _marks(tensors) == self._marks and all(map(torch.equal, _samples(tensors), self._samples))

    def _current_members(self) -> Iterator[Any]:
        return chain.from_iterable(chain(self._lists, self._dicts, map(dict.values, self._dicts)))

    def _collect(self, value: Any, seen: set[int]) -> None:
        if id(value) in seen or isinstance(value, type | ModuleType | FunctionType | MethodType):
            return
        seen.add(id(value))
        inner: Iterable[Any] = ()
        if isinstance(value, Tensor):
            self._tensors.append(value)
        elif isinstance(value, dict):
            self._dicts.append(value)
            inner = value.values()
        elif isinstance(value, list):
            self._lists.append(inner := value)
        elif isinstance(value, tuple):
            inner = value
        elif isinstance(value, Module):
            inner = filter(None, (value._parameters, value._buffers, value._modules))
        elif hasattr(value, "__dict__"):
            inner = [vars(value)]
        for each in inner:
            self._collect(each, seen)


def versions(tensors: Iterable[Tensor]) -> list[int]:
    """How often each has been edited in place, for those of which torch keeps count."""
    return list(map(attrgetter("_version"), filterfalse(Tensor.is_inference, tensors)))


def digest(tensors: Iterable[Tensor]) -> str:
    """A checksum of the sampled values, wherever they lie. A full card offloads other layers for each picture."""
    crc, tensors = 0, [each for each in tensors if not each.is_meta]
    if len({each.device for each in tensors}) > 1:
        tensors = [_sampled(each.detach()).cpu() for each in tensors]
    for part in _samples(tensors):
        crc = zlib.crc32(part.cpu().numpy().data, crc)
    return f"{crc:08x}"


def _samples(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The sampled values as bytes, in one tensor for each device and type."""
    groups: defaultdict[object, list[Tensor]] = defaultdict(list)
    with torch.no_grad():
        for tensor in tensors:
            if not tensor.is_meta:
                groups[tensor.device, tensor.dtype].append(_sampled(tensor))
        return [_joined(parts).view(torch.uint8) for parts in groups.values()]


def _joined(parts: list[Tensor]) -> Tensor:
    """Older releases of torch cannot join tensors of an 8-bit float type."""
    return torch.cat([part.view(torch.uint8) for part in parts] if parts[0].element_size() == 1 else parts)


def _sampled(tensor: Tensor) -> Tensor:
    if tensor.ndim == 1:
        return tensor
    count, stride = _spacing(tensor.shape)
    if tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor.as_strided((count,), (stride,))
    return tensor.flatten()[::stride]


@lru_cache(maxsize=1024)
def _spacing(shape: torch.Size) -> tuple[int, int]:
    """The number of samples and their distance, which shares no factor with a row's length and so meets each column.

    The golden ratio spreads them over the matrix. Near a whole row's length, they would lie on one diagonal.
    """
    size = math.prod(shape)
    if size <= _SMALL:
        return size, 1
    columns = size // shape[0]
    stride = next(
        each for each in range(math.ceil(_GOLDEN * min(shape[0], columns)), 0, -1) if math.gcd(each, columns) == 1
    )
    return -(-size // stride), stride


def _marks(tensors: Sequence[Tensor]) -> tuple[list[int], list[int]]:
    return versions(tensors), list(map(Tensor.data_ptr, tensors))


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, _PLAIN) and isinstance(other, _PLAIN) and one == other)
