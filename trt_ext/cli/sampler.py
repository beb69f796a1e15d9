"""Gives a pipeline the sampler that its checkpoint was trained for. diffusers reads none of the markers."""

from __future__ import annotations

import math
from typing import Any

from ..errors import ModelError
from ..models.unet import markers
from ..models.unet.checkpoint import Checkpoint
from ..models.unet.markers import Prediction
from ..models.unet.recognise import family

# These can be named on the command line. Each gives a scheduler's settings.
DISCRETE: dict[str, dict[str, Any]] = {
    "epsilon": {"prediction_type": "epsilon", "rescale_betas_zero_snr": False},
    "v": {"prediction_type": "v_prediction", "rescale_betas_zero_snr": False},
    "v-ztsnr": {"prediction_type": "v_prediction", "rescale_betas_zero_snr": True},
}
EDM = ("edm", "edm-v")
_SD2_SPREAD = 0.09


def prediction_of(checkpoint: Checkpoint, named: str | None, has_config: bool) -> Prediction | None:
    """None leaves it to the pipeline's own scheduler."""
    if named:
        return Prediction(named, "--prediction")
    if (marked := checkpoint.prediction) and marked.kind not in (*DISCRETE, *EDM):
        raise ModelError(
            f"What {checkpoint.path} predicts is {marked.kind!r}, according to {marked.source}, and we have no sampler "
            f"for that. If it is one of {', '.join(DISCRETE)}, name it with --prediction."
        )
    if marked or has_config or family(checkpoint.architecture) != "sd2":
        return marked
    # SD 2.x comes in both kinds, unmarked. The Forges and ComfyUI tell them apart by the spread of this bias.
    bias = checkpoint.read(f"{list(checkpoint.architecture.transformer_blocks)[-1]}.norm1.bias").float()
    return Prediction("v" if bias.std(correction=0) > _SD2_SPREAD else "epsilon", "a guess from its weights")


def follow(pipe: Any, checkpoint: Checkpoint, prediction: Prediction | None) -> None:
    import diffusers

    kind = prediction.kind if prediction else None
    if kind == "edm-v":
        (highest,) = _numbers(checkpoint, markers.SIGMA_MAX, 1)
        (lowest,) = _numbers(checkpoint, markers.SIGMA_MIN, 1) if markers.SIGMA_MIN in checkpoint.markers else [0.002]
        if not 0 < lowest < highest:
            raise _damaged(checkpoint, "edm_vpred")
        pipe.scheduler = diffusers.EDMEulerScheduler(
            lowest, highest, sigma_data=1.0, sigma_schedule="exponential", prediction_type="v_prediction"
        )
    elif kind == "edm":
        pipe.scheduler = diffusers.EDMDPMSolverMultistepScheduler(sigma_min=0.002, sigma_max=80.0, sigma_data=0.5)
        channels = checkpoint.architecture.out_channels
        mean, std = (_numbers(checkpoint, name, channels) for name in (markers.LATENTS_MEAN, markers.LATENTS_STD))
        pipe.vae.register_to_config(latents_mean=mean, latents_std=std, scaling_factor=0.5)
    elif checkpoint.architecture.guidance_channels:
        pipe.scheduler = diffusers.LCMScheduler.from_config(pipe.scheduler.config, **DISCRETE[kind] if kind else {})
    elif kind:
        pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config, **DISCRETE[kind])


def _numbers(checkpoint: Checkpoint, marker: str, count: int) -> list[float]:
    numbers = checkpoint.markers[marker]().double().flatten().tolist()
    if len(numbers) != count or not all(map(math.isfinite, numbers)):
        raise _damaged(checkpoint, marker)
    return numbers


def _damaged(checkpoint: Checkpoint, marker: str) -> ModelError:
    return ModelError(f"The marker {marker} of {checkpoint.path} holds no usable EDM schedule. Download it again.")
