"""Writing files so that nobody ever reads half of one, and reading JSON that may be damaged."""

from __future__ import annotations

import json
import re
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

JSON_LIMIT = 16 * 2**20  # bytes
# Taking apart a document raises one of these where it is not laid out as expected.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_DRAFT = re.compile(r"\.trt-ext-[0-9a-f]{8}\.part")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a hidden draft to write to, which becomes `path` if the block succeeds and is deleted if not.

    A lock beside the draft shows that its writer is alive. Drafts that stopped writers left in the folder go first.
    """
    clear_drafts(path.parent)
    draft = path.with_name(f".trt-ext-{secrets.token_hex(4)}.part")
    lock = draft.with_suffix(".lock")
    lock.touch()  # This names the cause where the folder cannot be written, which the lock's timeout would not.
    try:
        with FileLock(lock, timeout=0):
            try:
                draft.touch()
                yield draft
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
    finally:
        with suppress(OSError):  # Windows refuses while another process is trying the lock.
            lock.unlink()


def clear_drafts(folder: Path) -> None:
    """Deletes the drafts of `replacing` whose writer has gone. It never raises."""
    with suppress(OSError):
        for draft in [file for file in folder.iterdir() if _DRAFT.fullmatch(file.name)]:
            with suppress(OSError):  # A lock's timeout is one.
                with FileLock(draft.with_suffix(".lock"), timeout=0):
                    draft.unlink(missing_ok=True)
                draft.with_suffix(".lock").unlink()


def read_json(path: Path) -> Any:
    """Raises `OSError` or `ValueError`."""
    if path.stat().st_size > JSON_LIMIT:
        raise ValueError(f"it is larger than the limit of {JSON_LIMIT // 2**20} MiB")
    try:
        return json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def sealed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Adds a checksum of the values: JSON in which a digit has changed is still JSON."""
    return {**record, "crc": zlib.crc32(json.dumps(record, sort_keys=True).encode())}


def unsealed(record: Mapping[str, Any]) -> dict[str, Any]:
    """Raises `ValueError` if the record's checksum is wrong or missing."""
    values = {name: value for name, value in record.items() if name != "crc"}
    if record.get("crc") != sealed(values)["crc"]:
        raise ValueError("its checksum is wrong")
    return values
