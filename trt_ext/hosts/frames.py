"""The calls of Wan's VAE, which takes a video in chunks of frames. An engine computes a picture, or a first frame.

Each chunk leaves its last frames in a *feature cache*, a list with a slot for each causal layer, where the next chunk
reads them. Forge Neo passes a cache only for a video. diffusers always does, so its call for a picture is the same as
that for a video's first frame.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..swap.reasons import unusable
from ..swap.translator import Arguments, Forward

Pictures = Callable[[Forward, Tensor], Tensor]  # runs a batch of pictures, given the host's forward for such a batch


def call_one_frame(half: Any, forward: Forward, arguments: Arguments, pictures: Pictures) -> Any:
    """What `forward` would return. Raises `Refused` unless the call is for one frame with none before it."""
    given = arguments.by_name(("x", "feat_cache", "feat_idx"))
    sample, cache, position = (given.pop(name, None) for name in ("x", "feat_cache", "feat_idx"))
    if not isinstance(sample, Tensor) or sample.ndim != 5 or len(arguments.args) > 3:
        raise unusable("unusual arguments")
    is_neos, gives_chunks = hasattr(half, "head"), hasattr(half, "run_up")
    if sample.shape[2] != 1 or (cache is not None and (is_neos or any(slot is not None for slot in cache))):
        raise unusable("the frames of a video")
    if given.keys() - {"first_chunk"} or (cache is not None and not (isinstance(cache, list) and position == [0])):
        raise unusable("unusual arguments")

    def forward_pictures(batch: Tensor) -> Tensor:
        result = forward(batch.unsqueeze(2), **given)
        if isinstance(result, list) != gives_chunks:  # the comparison with PyTorch meets this before an engine answers
            raise unusable("a result of an unusual form")
        return (result[0] if gives_chunks else result).squeeze(2)

    result = pictures(forward_pictures, sample.squeeze(2)).unsqueeze(2)
    if cache is not None:
        first = sample.clone()
        deferred = _Deferred(cache, lambda slots: forward(first, feat_cache=slots, feat_idx=[0], **given))
        cache[:] = deferred.stand_ins
    return [result] if gives_chunks else result


class _Deferred:
    """Has PyTorch fill a feature cache when a later chunk first reads it, by running the first frame again.

    Until then each slot holds a stand-in, so that this needs no hook and no reader can take the cache for an empty one.
    """

    def __init__(self, cache: list[Any], fill: Callable[[list[Any]], object]) -> None:
        self._cache, self._fill = cache, fill
        self.stand_ins = [_StandIn(self, index) for index in range(len(cache))]

    @cached_property
    def slots(self) -> list[Any]:
        slots: list[Any] = [None] * len(self.stand_ins)
        with torch.no_grad():
            self._fill(slots)
        for index, held in enumerate(self._cache):
            if held is self.stand_ins[index]:
                self._cache[index] = slots[index]
        return slots


class _StandIn:
    """It has the two operations with which the hosts begin to read a slot. Any other raises an error."""

    def __init__(self, deferred: _Deferred, index: int) -> None:
        self._deferred, self._index = deferred, index

    def __getitem__(self, key: Any) -> Any:
        return self._deferred.slots[self._index][key]

    def to(self, *args: Any, **kwargs: Any) -> Any:
        return self._deferred.slots[self._index].to(*args, **kwargs)
