"""Checksums that lie beside files which must keep TensorRT's own format: bare plans and timing caches."""

from __future__ import annotations

import hashlib
from pathlib import Path

from ..files import replacing

_SIGNATURE = b"# Written by trt-ext.\n"  # `sha256sum` skips a comment.


def path_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.sha256")


def write(file: Path) -> None:
    """Records the file's checksum in the format of `sha256sum`."""
    total = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            total.update(block)
    with replacing(path_of(file)) as draft:
        draft.write_bytes(f"{total.hexdigest()}  {file.name}\n".encode(errors="replace") + _SIGNATURE)


def recorded(file: Path) -> str | None:
    """The checksum that lies beside the file, or None if there is none."""
    try:
        return path_of(file).read_bytes()[:64].decode(errors="replace").lower()
    except FileNotFoundError:
        return None


def is_ours(file: Path) -> bool:
    """Whether we wrote the checksum beside the file. Downloaded models often come with one of the same name."""
    return path_of(file).is_file() and path_of(file).read_bytes().endswith(_SIGNATURE)


def of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
