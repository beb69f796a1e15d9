"""Writing files so that nobody ever reads half of one, and reading JSON that may be damaged."""

from __future__ import annotations

import json
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

JSON_LIMIT = 16 * 2**20  # bytes
# What taking apart a document raises where it is not laid out as expected.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write to, which becomes `path` if the block succeeds and is deleted if not."""
    draft = path.with_name(f".{secrets.token_hex(4)}.part")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read_json(path: Path) -> Any:
    """Raises `OSError` or `ValueError`."""
    if path.stat().st_size > JSON_LIMIT:
        raise ValueError(f"it is larger than the limit of {JSON_LIMIT // 2**20} MiB")
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def sealed(record: Mapping[str, Any]) -> dict[str, Any]:
    """With a checksum of its values: JSON in which a digit has changed is still JSON."""
    return {**record, "crc": zlib.crc32(json.dumps(record, sort_keys=True).encode())}


def unsealed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` if its checksum is wrong. A record without one passes."""
    values = {name: value for name, value in record.items() if name != "crc"}
    if "crc" in record and record["crc"] != sealed(values)["crc"]:
        raise ValueError("its checksum is wrong")
    return values
