"""Which runner is in use, and what an engine built with it depends on."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass

from ..errors import UnavailableError
from ..runtime.flavours import flavour
from ..runtime.gpu import gpu, gpus

TENSORRT = "tensorrt"
REFERENCE = "onnxruntime"


def chosen_runner() -> str:
    runner = os.environ.get("TRT_EXT_RUNNER", "").strip().lower() or TENSORRT
    if runner not in (TENSORRT, REFERENCE):
        raise UnavailableError(f"TRT_EXT_RUNNER is {runner!r}. Unset it, or set it to {TENSORRT} or {REFERENCE}.")
    return runner


@dataclass(frozen=True)
class Toolchain:
    """An engine runs only under an equal toolchain."""

    runner: str
    library: str = ""  # such as "tensorrt-rtx 1.6.1.120"
    target: str = ""  # the GPUs that run it
    platform: str = ""

    @classmethod
    def current(cls, runner: str | None = None, device: int = 0) -> Toolchain:
        if (runner or chosen_runner()) == REFERENCE:
            return cls(REFERENCE)
        tensorrt = flavour()
        return cls(TENSORRT, f"{tensorrt.name} {tensorrt.version}", tensorrt.target(gpu(device)), sys.platform)

    @property
    def dtype(self) -> str:
        return "float32" if self.runner == REFERENCE else "float16"

    @property
    def label(self) -> str:
        return "ONNX Runtime (reference)" if self.runner == REFERENCE else "TensorRT"

    def staleness(self) -> str | None:
        """Why no GPU of this machine runs an engine from this toolchain. None also where that cannot be told."""
        try:
            here = [Toolchain.current(self.runner, device) for device in range(max(len(gpus()), 1))]
        except UnavailableError:
            return None  # a broken install may be mended, and must not condemn the engines
        if self in here:
            return None
        changed = next(
            name for name in ("library", "platform", "target") if getattr(self, name) != getattr(here[0], name)
        )
        return f"built for {getattr(self, changed)}, but this machine has {getattr(here[0], changed)}"
