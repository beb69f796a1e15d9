"""The tensors that a shared engine reads in place, for the length of one call."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from operator import attrgetter

from torch import Tensor

ALIGNMENT = 256  # of every tensor given to TensorRT


class Binding(Mapping[str, Tensor]):
    """Made anew for each call and then dropped, so that the host can free or move its weights at any time."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors

    @cached_property
    def layout(self) -> tuple[object, ...]:
        """Equal between two calls exactly when a CUDA graph from the first is right for the second."""
        tensors = self._tensors.values()
        return (
            list(self._tensors),
            list(map(Tensor.data_ptr, tensors)),
            list(map(attrgetter("dtype"), tensors)),
            list(map(Tensor.is_contiguous, tensors)),
        )

    def tensors(self) -> Iterable[Tensor]:
        """As `values`, without a lookup in Python for each."""
        return self._tensors.values()

    def __getitem__(self, key: str) -> Tensor:
        return self._tensors[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


class Overlay(Binding):
    """`base`, with the tensors of `top` in place of its own or beside them. Making one reads neither."""

    def __init__(self, base: Binding, top: Binding) -> None:
        super().__init__(ChainMap(top, base))  # type: ignore[arg-type]
        self.layout = base.layout, top.layout


def is_plain(tensor: Tensor, dtype: object) -> bool:
    """Whether TensorRT can read it where it lies."""
    return tensor.dtype == dtype and tensor.is_contiguous() and tensor.data_ptr() % ALIGNMENT == 0
