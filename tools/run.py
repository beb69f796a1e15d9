"""Sets up .venv in this checkout, then runs something in it. Needs only Python 3.10 or later.

usage: python tools/run.py test [PYTEST ARGUMENTS]     ruff, mypy and pytest
       python3.10 tools/run.py oldest [ARGUMENTS]      the core's tests under the oldest host's pins, in .venv-oldest
       python tools/run.py COMMAND [ARGUMENTS]         any trt-ext command, such as demo
"""

from __future__ import annotations

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
_CORE = "accelerate cache changes_in_a_pass engine fp8 graph onnx_engine patched_code presumption recognise router"
CORE = [f"tests/test_{name}.py" for name in (*_CORE.split(), "step_caching", "vae")]
PYTEST = ["pytest", "--numprocesses=logical", "--maxprocesses=8"]  # a later -n0 gives one process, for a debugger


def install(extra: str, folder: str = ".venv", pins: str = "constraints.txt") -> str:
    """Returns its Python. Does nothing where the same requirements were installed before."""
    constraints, stamp = ROOT / "tools" / pins, ROOT / folder / f"installed-{extra}"
    python = ROOT / folder / ("Scripts/python.exe" if sys.platform == "win32" else "bin/python")
    wanted = (ROOT / "pyproject.toml").read_bytes() + constraints.read_bytes()
    if stamp.exists() and stamp.read_bytes() == wanted:
        return str(python)
    if not python.exists():
        venv.create(ROOT / folder, with_pip=True)
    pip = [str(python), "-m", "pip", "install", "--quiet", "--constraint", str(constraints)]
    steps = [["--editable", f".[{extra}]"]]
    if extra == "test":  # the tests need none of its architectures that want torchvision, which would move torch
        steps.append(["--no-deps", "spandrel"])
    print(f"Installing into {ROOT / folder}; the first time takes a few minutes.", file=sys.stderr)
    if any(subprocess.call([*pip, *step], cwd=ROOT, stdout=sys.stderr) for step in steps):
        sys.exit("The installation failed; pip's message is above.")
    stamp.write_bytes(wanted)
    return str(python)


def main(words: list[str]) -> int:
    if words[:1] == ["oldest"]:
        if sys.version_info[:2] != (3, 10):
            sys.exit("The oldest pins have wheels only for Python 3.10. Run this with that Python.")
        python = install("test-core", ".venv-oldest", "oldest.txt")
        return subprocess.call([python, "-m", *PYTEST, *CORE, *words[1:]], cwd=ROOT)
    if words[:1] != ["test"]:
        return subprocess.call([install("standalone"), "-m", "trt_ext", *words])
    python = install("test")
    for check in (["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], [*PYTEST, *words[1:]]):
        if status := subprocess.call([python, "-m", *check], cwd=ROOT):
            return status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
