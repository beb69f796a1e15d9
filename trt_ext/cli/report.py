"""What a command answers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import TrtExtError


class UsageError(TrtExtError):
    """The command line is wrong."""


class Report(NamedTuple):
    data: Any  # printed under --json
    text: str  # printed otherwise
    ok: bool = True


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows))
