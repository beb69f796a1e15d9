"""Every fault that the diagnosis can name.

The hosts translate whole strings, so the sentences here hold no values; those go into a problem's detail.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import UnavailableError

_REPAIR = "Press Install/Repair in the TensorRT tab, or close the WebUI and run the command shown."

# code: (summary, fix)
MESSAGES = {
    "no_wheel": ("TensorRT is not installed.", _REPAIR),
    "no_libraries": ("TensorRT's Python package is installed without its libraries.", _REPAIR),
    "mixed_versions": ("TensorRT's Python package and its libraries are from different releases.", _REPAIR),
    "unsupported_version": (
        "This release of TensorRT is not supported.",
        "Clear the TensorRT folder setting if it is set, then press Install/Repair or run the command shown.",
    ),
    "load_failed": (
        "TensorRT is installed, but cannot be loaded.",
        "Press Install/Repair or run the command shown. If that does not help, check your antivirus's quarantine.",
    ),
    "load_crashed": (
        "TensorRT crashed or hung while it was being checked.",
        "Press Install/Repair or run the command shown. If that does not help, reinstall the NVIDIA driver.",
    ),
    "other_copy": (
        "Another copy of TensorRT was loaded first.",
        "Close the WebUI and start it again. If this comes back, disable the other extension that uses TensorRT.",
    ),
    "bad_choice": (
        "The choice of TensorRT is not valid.",
        "Set the environment variable TRT_EXT_TENSORRT to rtx or classic, or remove it.",
    ),
    "bad_folder": (
        "The TensorRT folder does not hold a complete TensorRT.",
        "Name the folder into which NVIDIA's whole archive was unpacked, or clear the TensorRT folder setting.",
    ),
    "damaged_folder": (
        "A file in the TensorRT folder is missing or cannot be loaded.",
        "Install/Repair does not change that folder. "
        "Unpack NVIDIA's archive again, or clear the TensorRT folder setting and restart.",
    ),
    "restart_needed": (
        "A change to TensorRT takes effect only after a restart.",
        "Close the WebUI and start it again. Reload UI is not enough.",
    ),
    "no_gpu": (
        "No NVIDIA GPU was found.",
        "TensorRT needs an NVIDIA GPU. If this computer has one, install the newest NVIDIA driver and restart.",
    ),
    "old_gpu": (
        "This GPU is too old for TensorRT.",
        "TensorRT needs a GeForce GTX 16 or RTX 20 series card, or a newer one. Keep using PyTorch on this one.",
    ),
    "old_driver": (
        "The NVIDIA driver is too old for this TensorRT.",
        "Install the newest NVIDIA driver and restart the computer.",
    ),
    "gpu_refused": (
        "This release of TensorRT refuses this GPU.",
        "Press Install/Repair. If that does not help, update the driver or choose the other TensorRT in the settings.",
    ),
    "gpu_full": (
        "The GPU has too little free memory to check TensorRT.",
        "Close other programs that use the GPU, then check again.",
    ),
    "no_onnx": ("The package onnx is not installed.", _REPAIR),
    "broken_onnx": (
        "The package onnx is too old or cannot be imported.",
        "Close the WebUI and run the commands shown. They replace onnx and move no other package.",
    ),
    "install_failed": (
        "The installation failed.",
        "Check the network, the pip mirror and the free disk space, then close the WebUI and run the command shown.",
    ),
    "nvidia_extension": (
        "NVIDIA's TensorRT extension is enabled too.",
        "Disable it in the Extensions tab and restart. It takes over the checkpoints that it has engines for, "
        "and at each start its installer tries to replace TensorRT with release 9.",
    ),
}


@dataclass(frozen=True)
class Problem:
    code: str
    summary: str
    fix: str
    detail: str  # paths, versions and the loader's own error
    command: str = ""  # for the running Python; one command a line

    @classmethod
    def of(cls, code: str, detail: str, command: str = "") -> Problem:
        return cls(code, *MESSAGES[code], detail, command)

    def __str__(self) -> str:
        return "\n".join(filter(None, (self.summary, self.detail, self.fix, self.command)))


class LoadError(UnavailableError):
    """TensorRT cannot be used, for a reason in the table."""

    def __init__(self, code: str, detail: str, command: str = "") -> None:
        super().__init__(code, detail, command)
        self.problem = Problem.of(code, detail, command)

    def __str__(self) -> str:
        return str(self.problem)
