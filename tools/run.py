"""Sets up .venv in this checkout, then runs something in it. Needs only Python 3.10 or later.

usage: python tools/run.py test [PYTEST ARGUMENTS]     ruff, mypy and pytest
       python tools/run.py COMMAND [ARGUMENTS]         any trt-ext command, such as demo
"""

from __future__ import annotations

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")


def install(extra: str) -> None:
    """Does nothing where the same requirements were installed before."""
    constraints, stamp = ROOT / "tools" / "constraints.txt", VENV / f"installed-{extra}"
    wanted = (ROOT / "pyproject.toml").read_bytes() + constraints.read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True)
    pip = [str(PYTHON), "-m", "pip", "install", "--quiet", "--constraint", str(constraints)]
    steps = [["--editable", f".[{extra}]"]]
    if extra == "test":  # the tests need none of its architectures that want torchvision, which would move torch
        steps.append(["--no-deps", "spandrel"])
    print(f"Installing into {VENV}; the first time takes a few minutes.", file=sys.stderr)
    if any(subprocess.call([*pip, *step], cwd=ROOT, stdout=sys.stderr) for step in steps):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_bytes(wanted)


def main(words: list[str]) -> int:
    if words[:1] != ["test"]:
        install("standalone")
        return subprocess.call([str(PYTHON), "-m", "trt_ext", *words])
    install("test")
    for check in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["pytest", *words[1:]]):
        if status := subprocess.call([str(PYTHON), "-m", *check], cwd=ROOT):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
