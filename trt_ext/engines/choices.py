"""The kernels that have won on one model of GPU, kept beside an engine so that a seed keeps its pixels."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from . import archive
from .program import Sizes

TENSORRT = "TensorRT"
_SUFFIX = ".choices"

Ranking = list[str]  # the names of the kernels that gave the right result, the fastest first


def size_class(size: int) -> int:
    """Each class spans a factor of 4, and no power of two lies near its ends."""
    return round(math.log2(size)) // 2


def largest_of_class(size: int) -> int:
    return int(2 ** (2 * size_class(size) + 1.5))


def case_of(kernel: str, inputs: Sequence[Sizes], weight: Sizes, conditions: Iterable[str]) -> str:
    """Names a class of shapes. `inputs` have their channels last, and `conditions` are all else that speed needs."""
    classes = (f"{size_class(math.prod(shape[:-1]))}:{shape[-1]}" for shape in inputs)
    return "; ".join([kernel, " ".join(classes), "x".join(map(str, weight)), *conditions])


class Choices:
    def __init__(self, engine_path: Path, gpu_name: str) -> None:
        self._path = archive.kernels_path(engine_path, gpu_name).with_suffix(_SUFFIX)
        self._known, self._unsaved = _read(self._path), dict[str, Ranking]()

    def get(self, case: str) -> Ranking | None:
        if case not in self._known:
            self._known = _read(self._path) | self._known  # Another ControlNet or WebUI may have timed it by now.
        return self._known.get(case)

    def put(self, case: str, ranking: Ranking, for_good: bool) -> None:
        """A choice that is not for good holds only until the engine is unloaded."""
        self._known[case] = ranking
        if for_good:
            self._unsaved[case] = ranking

    def save(self) -> None:
        if self._unsaved:
            archive.write_kernels(self._path, json.dumps(self._unsaved | _read(self._path)).encode())
            self._unsaved = {}


def winners(folder: Path) -> list[tuple[str, str]]:
    """For the diagnosis: each kind of kernel, with the number of cases that each candidate has won in this cache."""
    wins: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for path in sorted(folder.glob(f"*{_SUFFIX}")):
        for case, ranking in _read(path).items():
            wins[case.split()[0].rstrip(";")].update(ranking[:1])
    return [
        (f"Fastest {kind}", "; ".join(f"{name}: {count}" for name, count in wins[kind].most_common()))
        for kind in sorted(wins)
    ]


def _read(path: Path) -> dict[str, Ranking]:
    return json.loads(archive.read_kernels(path) or b"{}")
