"""What becomes of a call when its engine fails."""

from __future__ import annotations

import logging

import torch

from ..errors import RunError, TrtExtError
from .reasons import Reason, Refused, Why

FAULTS = (Refused, TrtExtError, RuntimeError)  # torch reports CUDA's errors, and a lack of memory, as the last
OUT_OF_MEMORY = Reason(Why.NO_MEMORY, "A later job tries again.")
_log = logging.getLogger("trt_ext")


def reason_for(fault: Exception, device: torch.device) -> Reason:
    """Why PyTorch makes the call instead. Raises `RunError` where it cannot: some errors end CUDA for the process."""
    if isinstance(fault, Refused):
        return fault.reason
    if isinstance(fault, torch.cuda.OutOfMemoryError) or isinstance(fault.__cause__, torch.cuda.OutOfMemoryError):
        return OUT_OF_MEMORY
    _log.debug("An engine has failed.", exc_info=fault)
    cause = str(fault).partition("\n")[0]
    try:
        torch.ones(1, device=device).item()
    except torch.cuda.OutOfMemoryError:
        pass
    except RuntimeError:
        message = (
            f"The GPU failed as an engine ran ({cause}), and nothing can use it any more. Restart the program. "
            "If it happens again, switch TensorRT off and report it."
        )
        _log.error(message)  # clearing up after this may raise errors of its own, which would hide it
        raise RunError(message) from fault
    return Reason(Why.FAILED, cause)
