"""What stands between this Python and a working TensorRT."""

from __future__ import annotations

import os
import platform
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from .. import __version__
from .commands import installed_version, onnx_command, remove_onnx_command, shown, tensorrt_command
from .copies import Copy, find_copy
from .gpu import Gpu, driver_error, gpu, gpus
from .libraries import other_copy
from .overrides import FOLDER_VARIABLE, PRODUCT_VARIABLE, changed_settings
from .predecessor import enabled_copies
from .probe import probe
from .problems import LoadError, Problem
from .wheels import OLDEST_CUDA, OLDEST_GPU, OLDEST_ONNX, numbers

_PACKAGES = ("torch", "numpy", "protobuf", "onnx", "gradio")
replaced_in_use: set[Path] = set()  # The installer notes here each TensorRT that it replaces under this process.


@dataclass(frozen=True)
class Diagnosis:
    ok: bool
    problems: tuple[Problem, ...]
    product: str  # "TensorRT for RTX" or "Classic TensorRT"; empty if an override is wrong
    tensorrt: str  # the release; empty unless it loaded, so it also says that importing TensorRT is safe
    bindings: str
    libraries: tuple[str, ...]
    gpus: tuple[Gpu, ...]
    packages: dict[str, str]  # versions; empty for what is not installed
    overrides: dict[str, str]
    python: str
    executable: str
    system: str
    extension: str
    files: tuple[str, ...]  # those of onnx and its dependencies that were imported
    warnings: tuple[Problem, ...] = ()  # worth mending, but engines run in spite of them

    @property
    def unmended(self) -> tuple[Problem, ...]:
        """The problems after which a repair has not succeeded. A missing GPU is none: engines build without one."""
        return tuple(problem for problem in self.problems if problem.code != "no_gpu")

    def facts(self) -> list[tuple[str, str]]:
        """Labels and values, to show in rows."""
        cards = [
            ("GPU", "{}, SM {}.{}, driver {}, CUDA {}.{}".format(card.name, *card.capability, card.driver, *card.cuda))
            for card in self.gpus
        ]
        return [
            ("trt-ext", self.extension),
            ("System", self.system),
            ("Python", f"{self.python}, {self.executable}"),
            *(cards or [("GPU", "none")]),
            ("TensorRT", f"{self.product} {self.tensorrt or '(not loaded)'}".strip()),
            ("Bindings", self.bindings or "not found"),
            ("Libraries", str(Path(self.libraries[0]).parent) if self.libraries else "not found"),
            *((name, version or "not installed") for name, version in self.packages.items()),
            *self.overrides.items(),
        ]

    def __str__(self) -> str:
        facts = "\n".join(f"{label}: {value}" for label, value in self.facts())
        problems = [f"[{problem.code}] {problem}" for problem in self.problems]
        warnings = [f"[{warning.code}] Warning: {warning}" for warning in self.warnings]
        return "\n\n".join([facts, *(problems + warnings or ["No problems found."])])

    def bug_report(self) -> str:
        """Text to paste in public: without the name of the home folder, or commands, which name the user's mirror."""
        text = str(replace(self, problems=tuple(replace(problem, command="") for problem in self.problems)))
        home = os.path.expanduser("~")  # noqa: PTH111 (Path.home() raises where there is none)
        return without_home(text, home)


@dataclass(frozen=True)
class Evidence:
    """What the checks judge."""

    gpu: Gpu | None
    copy: Copy | None
    tensorrt: dict[str, str]  # the probes' facts
    onnx: dict[str, str]


def diagnose() -> Diagnosis:
    """Takes about a second, and loads neither TensorRT nor onnx into this process."""
    try:
        copy = find_copy()
    except LoadError:  # the probe meets it too, and reports it
        copy = None
    evidence = Evidence(gpu(), copy, probe("tensorrt"), probe("onnx"))
    problems = tuple(problem for check in CHECKS for problem in check(evidence))
    return Diagnosis(
        ok=not problems,
        problems=problems,
        product=copy.product.title if copy else "",
        tensorrt=evidence.tensorrt.get("version", ""),
        bindings=str(copy.bindings or "") if copy else "",
        libraries=tuple(map(str, copy.libraries)) if copy else (),
        gpus=gpus(),
        packages={name: installed_version(name) for name in _PACKAGES},
        overrides={name: os.environ[name] for name in (PRODUCT_VARIABLE, FOLDER_VARIABLE) if os.environ.get(name)},
        python=platform.python_version(),
        executable=sys.executable,
        system=platform.platform(),
        extension=__version__,
        files=tuple(filter(None, evidence.onnx.get("files", "").split(os.pathsep))),
        warnings=tuple(_warnings()),
    )


def _warnings() -> Iterator[Problem]:
    if changed := changed_settings():
        yield Problem.of("restart_needed", "\n".join(changed))
    for copy in enabled_copies(Path(__file__).parents[2]):
        yield Problem.of("nvidia_extension", str(copy))


def without_home(text: str, home: str) -> str:
    """Also in another case or with doubled backslashes, as in the PATH that TensorRT's error quotes."""
    parts = re.split(r"[\\/]", home.rstrip("\\/"))
    pattern = r"[\\/]{1,2}".join(map(re.escape, parts)) + r"(?!\w)"
    return re.sub(pattern, "~", text, flags=re.IGNORECASE) if len(parts) > 1 else text


def _check_gpu(evidence: Evidence) -> Iterator[Problem]:
    card, refusal = evidence.gpu, evidence.tensorrt.get("refusal", "")
    if card is None:
        yield Problem.of("no_gpu", driver_error())
        return
    detail = "{} is SM {}.{}; driver {} runs CUDA {}.{}.".format(card.name, *card.capability, card.driver, *card.cuda)
    detail = f"{detail} {refusal}".strip()
    if card.capability < OLDEST_GPU:
        yield Problem.of("old_gpu", detail)
    elif card.cuda < OLDEST_CUDA or "driver version is insufficient" in refusal:
        yield Problem.of("old_driver", detail)
    elif "out of memory" in refusal:
        yield Problem.of("gpu_full", detail)
    elif refusal:
        yield Problem.of("gpu_refused", detail)


def _check_tensorrt(evidence: Evidence) -> Iterator[Problem]:
    facts, copy = evidence.tensorrt, evidence.copy
    if "code" in facts:
        # The child cannot see a --uv on the host's command line, so the command is made here.
        command = shown(tensorrt_command(copy)) if copy and facts["command"] else ""
        yield Problem.of(facts["code"], facts["error"], command)
    elif "crash" in facts:
        file = None if "version" in facts else facts.get("loading")
        detail = f"{file} was being loaded.\n{facts['crash']}" if file else facts["crash"]
        if copy and copy.archive and file and Path(file) in copy.libraries:
            yield Problem.of("damaged_folder", detail)
        else:
            yield Problem.of("load_crashed", detail, shown(tensorrt_command(copy)) if copy else "")


def _check_this_process(evidence: Evidence) -> Iterator[Problem]:
    version = evidence.tensorrt.get("version")
    if evidence.copy and version and (detail := other_copy(evidence.copy.product, version)):
        yield Problem.of("other_copy", detail)
    elif replaced_in_use:
        yield Problem.of("restart_needed", f"{min(replaced_in_use)} was installed again while it was in use.")


def _check_onnx(evidence: Evidence) -> Iterator[Problem]:
    facts = evidence.onnx
    error = facts.get("error") or facts.get("crash")
    if not error and numbers(facts["version"]) < numbers(OLDEST_ONNX):
        error = f"onnx {facts['version']} is older than {OLDEST_ONNX}."
    if error and installed_version("onnx"):
        yield Problem.of("broken_onnx", error, shown(remove_onnx_command(), onnx_command()))
    elif error:
        yield Problem.of("no_onnx", error, shown(onnx_command()))


# A new check is a function here and a row in problems.MESSAGES.
CHECKS: tuple[Callable[[Evidence], Iterator[Problem]], ...] = (
    _check_gpu,
    _check_tensorrt,
    _check_this_process,
    _check_onnx,
)
