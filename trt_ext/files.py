"""Writing files so that nobody reads half of one and no scanner gets in the way, and reading damaged JSON."""

from __future__ import annotations

import json
import re
import secrets
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

JSON_LIMIT = 16 * 2**20  # bytes
# Taking apart a document raises one of these where it is not laid out as expected.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
_DRAFT = re.compile(r"\.trt-ext-[0-9a-f]{8}\.part")
# On Windows, a file that a virus scanner or an indexer has open cannot be renamed, replaced or deleted. A scanner
# reads all of a new file, so a large one is given more time.
_HELD_SECONDS, _SCANNED_BYTES_PER_SECOND, _PAUSE_SECONDS = 2, 50 * 2**20, 0.1


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a hidden draft to write to, which becomes `path` if the block succeeds and is deleted if not.

    A lock beside the draft shows that its writer is alive. Drafts that stopped writers left in the folder go first.
    """
    clear_drafts(path.parent)
    draft = path.with_name(f".trt-ext-{secrets.token_hex(4)}.part")
    lock = draft.with_suffix(".lock")
    lock.touch()  # Where the folder cannot be written, this fails at once.
    try:
        with locked(lock):
            try:
                draft.touch()
                yield draft
                move(draft, path)
            finally:
                with suppress(OSError):  # The next writer clears a draft that is still held.
                    draft.unlink()
    finally:
        with suppress(OSError):  # Windows refuses while another process is trying the lock.
            lock.unlink()


@contextmanager
def locked(path: Path, while_waiting: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Holds the lock file `path`, after waiting for whoever has it. Raises `OSError` if it cannot be written."""
    lock = FileLock(path)
    while not lock.is_locked:
        while_waiting()
        try:
            lock.acquire(timeout=0.2)
        except Timeout:
            # On Windows, filelock 3 also times out where access is denied. A lock that is really held can be opened.
            _once_free(lambda: path.open("ab").close())
    try:
        yield
    finally:
        lock.release()


def move(source: Path, destination: Path) -> None:
    """Renames a file over another, and waits a little if a program holds either."""
    _once_free(lambda: source.replace(destination), source.stat().st_size)


def delete(path: Path) -> None:
    """Deletes a file if it is there, and waits a little if a program holds it."""
    _once_free(lambda: path.unlink(missing_ok=True))


def _once_free(action: Callable[[], object], size: int = 0) -> None:
    """Windows often gives the same error for a held file as for a denied one, so only waiting tells them apart."""
    for _ in range(round((_HELD_SECONDS + size / _SCANNED_BYTES_PER_SECOND) / _PAUSE_SECONDS)):
        with suppress(PermissionError):
            action()
            return
        time.sleep(_PAUSE_SECONDS)
    action()


def remedy(error: OSError) -> str:
    """Returns the sentence that ends a message about a failed write."""
    if isinstance(error, PermissionError):
        return "Check the folder's permissions, and that no other program, such as a virus scanner, holds the file."
    return "Free some space there, or choose another folder."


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
