"""The pip or uv commands that install our packages into the running Python."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

from .copies import WINDOWS, Copy, find_copy, python_path
from .gpu import gpu
from .overrides import launcher_flags
from .problems import LoadError
from .wheels import ONNX_DEPENDENCIES, cuda_for, onnx_arguments

Command = list[str]


def install_command() -> str:
    """What to paste into a terminal to install TensorRT, with a second line for onnx if that is missing."""
    try:
        commands = [tensorrt_command(find_copy())]
    except LoadError:  # an override is wrong, which no command mends
        commands = []
    if not installed_version("onnx"):
        commands.append(onnx_command())
    return shown(*commands)


def tensorrt_command(copy: Copy) -> Command:
    """Writes only into our own folder. --no-deps keeps out the CUDA runtime that classic TensorRT asks for."""
    command = [*_installer("install"), "--no-deps", "--target", str(copy.target)]
    command.append("--reinstall" if _uv() else "--upgrade")  # or else what is in the folder is left as it is
    if copy.archive:
        wheels = copy.archive_wheels
        return [*command, "--no-index", "--find-links", str(wheels), copy.product.package] if wheels else []
    return [*command, *_mirror(), *(f"{name}=={copy.product.pin}" for name in wanted_wheels(copy))]


def wanted_wheels(copy: Copy) -> list[str]:
    device = gpu()
    return copy.product.wheels(cuda_for(device.cuda[0] if device else None, torch_cuda()))


def onnx_command() -> Command:
    held = {name: version for name in ONNX_DEPENDENCIES if (version := installed_version(name))}
    options = ["--only-binary", ":all:", *([] if _uv() else ["--no-warn-script-location"])]  # it advises editing PATH
    return [*_installer("install"), *options, *_mirror(), *onnx_arguments(held, sys.version_info[:2])]


def rewrite_onnx_command() -> Command:
    """Writes the files of the installed release again."""
    again = "--reinstall" if _uv() else "--ignore-installed"
    return [*_installer("install"), "--no-deps", again, *_mirror(), f"onnx=={installed_version('onnx')}"]


def remove_onnx_command() -> Command:
    """Only ever shown to the user, never run."""
    return [*_installer("uninstall"), "onnx"]


def shown(*commands: Command) -> str:
    """One command a line, without the password that a mirror's address may hold."""
    lines = "\n".join(quoted(command, WINDOWS) for command in commands if command)
    return re.sub(r"://[^/\s]*@", "://****@", lines)


def quoted(command: Command, windows: bool) -> str:
    """For cmd.exe, where subprocess.list2cmdline would leave the > of onnx>=1.12 to redirect, or a POSIX shell."""
    if not windows:
        return shlex.join(command)
    return " ".join(word if re.fullmatch(r"[\w.:\\/=-]+", word, re.ASCII) else f'"{word}"' for word in command)


def installed_version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution) or ""
    except importlib.metadata.PackageNotFoundError:
        return ""


def torch_cuda() -> int | None:
    """The major CUDA version that torch was built for, read without the seconds that importing it takes."""
    file = torch_version_file()
    match = file and re.search(r"""^cuda\b.*= ['"](\d+)\.""", file.read_text(encoding="utf-8"), re.MULTILINE)
    return int(match[1]) if match else None


def torch_version_file() -> Path | None:
    return next(filter(os.path.isfile, (site / "torch" / "version.py" for site in python_path())), None)


def _installer(verb: str) -> Command:
    uv = _uv()
    return [uv, "pip", verb, "--python", sys.executable] if uv else [sys.executable, "-m", "pip", verb]


def _uv() -> str | None:
    """uv, if the host was started with one of Forge Neo's --uv flags, or the environment has no pip."""
    asked = any(flag == "--uv" or flag.startswith("--uv-") for flag in (*launcher_flags(), *sys.argv))
    return shutil.which("uv") if asked or not importlib.util.find_spec("pip") else None


def _mirror() -> Command:
    """The hosts' own variable, or pip's, which launchers set: neither uv nor the user's terminal would know it."""
    if _uv() and (os.environ.get("UV_DEFAULT_INDEX") or os.environ.get("UV_INDEX_URL")):
        return []
    url = os.environ.get("INDEX_URL") or os.environ.get("PIP_INDEX_URL")
    return ["--index-url", url] if url else []
