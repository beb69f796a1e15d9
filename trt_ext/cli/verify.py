"""`verify`: a model's engines against diffusers' UNet in fp32."""

from __future__ import annotations

import argparse
from typing import Any

from ..engines.cache import EngineCache, Entry, Weights
from ..engines.profile import Profile, Shape
from ..engines.toolchain import Toolchain
from ..errors import ModelError
from ..models.unet.checkpoint import open_checkpoint
from ..models.unet.recognise import family
from ..swap.call import relative_error
from ..utilities import Engine
from . import build, options
from .pytorch import Inputs, fp32_result, load_unet, placement, weights_of
from .report import Report, table

_TOLERANCES = {"float16": 0.015, "float32": 1e-4}

add_arguments = build.add_arguments


def run(args: argparse.Namespace) -> Report:
    checkpoint, cache = open_checkpoint(args.model), EngineCache(args.cache)
    profile, toolchain = options.profile(args, family(checkpoint.architecture)), Toolchain.current()
    unet = load_unet(checkpoint, *placement(toolchain.runner, "Verifying an engine"))
    serving = [] if options.names_an_engine(args) else cache.serving(checkpoint.architecture, Weights.of(checkpoint))
    entries = [entry for entry in serving if entry.toolchain == toolchain]
    tolerance = _TOLERANCES[toolchain.dtype]
    checks: list[dict[str, Any]] = [
        {"engine": entry.id, "kind": entry.kind, "shape": str(shape), "error": error, "ok": error < tolerance}
        for entry in entries or [build.build(cache, checkpoint, profile, args.baked)]
        for shape, error in _errors(entry, unet).items()
    ]
    ok = all(check["ok"] for check in checks)
    rows = [[c["engine"], c["kind"], c["shape"], f"{c['error']:.2g}", "ok" if c["ok"] else "WRONG"] for c in checks]
    heading = f"{toolchain.label} against PyTorch in fp32; a relative L2 error under {tolerance} passes."
    advice = "" if ok else "\nRemove the wrong engine and build it again. If it stays wrong, report `trt-ext doctor`."
    text = f"{heading}\n{table(['engine', 'kind', 'shape', 'error', ''], rows)}{advice}"
    return Report({"ok": ok, "runner": toolchain.runner, "tolerance": tolerance, "checks": checks}, text, ok)


def _errors(entry: Entry, unet: Any) -> dict[Shape, float]:
    engine, errors = Engine(entry.path), {}
    try:
        for shape in _shapes(entry.profile):
            inputs = Inputs.random(unet, shape)
            expected = fp32_result(unet, inputs)
            if not expected.isfinite().all():
                raise ModelError("PyTorch's own result is not finite, so the weights are broken. Get the model again.")
            result = engine.infer(inputs.feed(unet), weights={} if entry.fingerprint else weights_of(unet))["latent"]
            errors[shape] = relative_error(result, expected)
    finally:
        engine.reset()
    return errors


def _shapes(profile: Profile) -> list[Shape]:
    """The optimum, the minimum, and an odd shape between them. The maximum need not fit in memory."""
    low, best, high = profile.corners
    odd = Shape(
        min(best.batch + 1, high.batch),
        max(best.height - 1, low.height),
        max(best.width - 3, low.width),
        min(best.tokens + 77, high.tokens),
    )
    return list(dict.fromkeys([best, low, odd]))
