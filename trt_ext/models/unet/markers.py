"""How a checkpoint says what its UNet predicts. An engine is the same whatever that is, but a sampler is not."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ...files import JSON_LIMIT

SIGMA_MAX, SIGMA_MIN = "edm_vpred.sigma_max", "edm_vpred.sigma_min"  # CosXL
LATENTS_MEAN, LATENTS_STD = "edm_mean", "edm_std"  # Playground 2.5
MARKERS = ("v_pred", "ztsnr", SIGMA_MAX, SIGMA_MIN, LATENTS_MEAN, LATENTS_STD)
# The first row whose tensors are all there counts. It is the order of the WebUIs that read them.
_BY_TENSORS = (
    ((LATENTS_MEAN, LATENTS_STD), "edm"),
    ((SIGMA_MAX,), "edm-v"),
    (("v_pred", "ztsnr"), "v-ztsnr"),
    (("v_pred",), "v"),
)
_HEADER_FIELDS = ("modelspec.prediction_type", "modelspec.predict_key")
_PARAMETERIZATION = re.compile(rb"""^[ \t]*parameterization:[ \t]*["']?(\w+)""", re.MULTILINE)


class Prediction(NamedTuple):
    kind: str  # "epsilon", one of the table above, or whatever else a file says
    source: str  # as it reads after "according to"


def marked_prediction(path: Path, markers: Collection[str], metadata: Mapping[str, str]) -> Prediction | None:
    """A header that says epsilon does not count: tools write that for every model that they do not know better."""
    for names, kind in _BY_TENSORS:
        if all(name in markers for name in names):
            return Prediction(kind, f"its marker {' and '.join(names)}")
    stated = [
        Prediction(_parameterization(path), f"{path.stem}.yaml"),
        *(Prediction(metadata.get(field, "").lower(), f"{field} in its header") for field in _HEADER_FIELDS),
    ]
    for kind, source in stated:
        if kind in ("v", "v_prediction"):
            has_zero_snr = "ztsnr" in markers or metadata.get("ss_zero_terminal_snr") == "True"
            return Prediction("v-ztsnr" if has_zero_snr else "v", source)
        if kind not in ("", "eps", "epsilon"):
            return Prediction(kind, source)
    return Prediction("unknown", f"its lone marker {min(markers)}") if markers else None


def _parameterization(path: Path) -> str:
    """SD 1.x and 2.x models that predict v come with a .yaml of the same name, which the WebUIs read."""
    try:
        with (path.parent / f"{path.stem}.yaml").open("rb") as file:
            match = _PARAMETERIZATION.search(file.read(JSON_LIMIT))
    except OSError:
        return ""
    return match[1].decode() if match else ""
