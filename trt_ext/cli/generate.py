"""`generate`: a picture through a diffusers pipeline."""

from __future__ import annotations

import argparse
import time
from pathlib import Path

import numpy as np
import torch

from ..engines.profile import PIXELS_PER_LATENT
from ..engines.toolchain import REFERENCE, chosen_runner
from ..errors import ModelError, SettingError
from ..files import replacing
from ..hosts.diffusers import accelerate
from ..models.unet.checkpoint import open_checkpoint
from ..models.unet.recognise import family
from ..swap.step_caching import StepCaching
from . import options, sampler
from .pipeline import load_pipeline, own_folder
from .report import Report

_LABELS = {"tensorrt": "TensorRT", "onnxruntime": "ONNX Runtime (reference)", "pytorch": "PyTorch"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--prompt", required=True)
    parser.add_argument("--negative-prompt", default=None)
    parser.add_argument("-o", "--output", type=options.path, metavar="FILE.png", help="by default, a new picture-N.png")
    options.add_shape(parser, ("height", "width"))
    parser.add_argument("--steps", type=options.positive, default=20)
    parser.add_argument("--guidance", type=float, default=7.0)
    parser.add_argument("--seed", type=int, default=0)
    kind = parser.add_mutually_exclusive_group()
    kind.add_argument("--baked", action="store_true", help="use an engine with this model's weights in it")
    kind.add_argument("--fp8", action="store_true", help="run the largest layers in FP8; changes the picture")
    parser.add_argument(
        "--step-caching",
        type=options.positive,
        default=1,
        metavar="N",
        help="run one step in N whole; changes the picture",
    )
    parser.add_argument("--step-caching-range", type=float, nargs=2, default=(0, 1), metavar=("FROM", "TO"))
    parser.add_argument(
        "--config", metavar="DIR", help="for a single file: its pipeline's configs, and any parts that it lacks"
    )
    parser.add_argument("--prediction", choices=sampler.DISCRETE, help="for a model whose markers are missing or wrong")


def run(args: argparse.Namespace) -> Report:
    caching = StepCaching(args.step_caching, *args.step_caching_range)
    checkpoint = open_checkpoint(args.model, as_in_webui=False)
    architecture = checkpoint.architecture
    is_unclip = family(architecture) == "sd2" and architecture.y_channels
    if architecture.in_channels != architecture.out_channels or family(architecture) == "sdxl-refiner" or is_unclip:
        raise ModelError(f"{args.model} needs a picture to start from. Use `trt_ext.accelerate` on its pipeline.")
    shape = options.shape(args, family(architecture))
    size = {side: getattr(shape, side) * PIXELS_PER_LATENT for side in ("height", "width") if getattr(args, side)}
    if len(size) == 1:
        size = dict.fromkeys(("height", "width"), *size.values())
    if architecture.guidance_channels and args.negative_prompt:
        raise SettingError(f"{args.model} is an LCM, which reads no negative prompt. Leave out --negative-prompt.")
    output = args.output or _unused_name()
    if output.suffix.lower() != ".png" or output.is_dir() or not output.parent.is_dir():
        raise ModelError(f"The picture cannot be saved as {output}. Give a .png file in a folder that exists.")
    prediction = sampler.prediction_of(checkpoint, args.prediction, bool(args.config or own_folder(checkpoint)))
    on_gpu = torch.cuda.is_available() and chosen_runner() != REFERENCE
    pipe = load_pipeline(checkpoint, args.config, torch.float16 if on_gpu else torch.float32)
    sampler.follow(pipe, checkpoint, prediction)
    if type(pipe.scheduler).__name__.startswith("EDM") and caching != StepCaching(caching.interval):
        raise SettingError("An EDM model has no timesteps from 1000 to 0. Leave out --step-caching-range.")
    if on_gpu:
        pipe.to("cuda")
    if not size and not pipe.unet.config.sample_size:
        size = dict.fromkeys(("height", "width"), shape.height * PIXELS_PER_LATENT)
    started = time.perf_counter()
    with accelerate(
        pipe,
        cache=args.cache,
        baked=args.baked,
        step_caching=caching.interval,
        step_caching_range=(caching.start, caching.end),
        fp8=args.fp8,
    ) as acceleration:
        try:
            pixels = pipe(
                args.prompt,
                negative_prompt=args.negative_prompt,
                num_inference_steps=args.steps,
                guidance_scale=args.guidance,
                generator=torch.Generator().manual_seed(args.seed % 2**63),
                output_type="np",
                **size,
            ).images
        except (ValueError, torch.cuda.OutOfMemoryError) as error:
            raise ModelError(f"The pipeline refused the job ({error}). Change the size or the steps.") from error
    if not np.isfinite(pixels).all():
        raise ModelError("The picture is not finite, and would be black. Try another checkpoint or VAE.")
    output = args.output or _unused_name()  # Another run may have taken the name meanwhile.
    try:
        with replacing(output) as draft:
            pipe.image_processor.numpy_to_pil(pixels)[0].save(draft, "PNG")
    except OSError as error:
        raise ModelError(f"{output} cannot be written ({error.strerror}). Choose another place.") from error
    fp8_reason = (acceleration.fp8_reason or acceleration.reason) if args.fp8 else None
    data = {
        "path": str(output),
        "seconds": time.perf_counter() - started,
        **{
            name: getattr(acceleration, name)
            for name in ("runner", "engine", "share", "reason", "engine_calls", "pytorch_calls", "cached_calls")
        },
        "scheduler": type(pipe.scheduler).__name__,
        "prediction": prediction.kind if prediction else None,
        "fp8": args.fp8 and not fp8_reason,
        "fp8_reason": fp8_reason,
    }
    subject = f"{data['share']:.0%} of the UNet" if 0 < data["share"] < 1 else "The UNet"
    ran = f"{subject} ran on {_LABELS[data['runner']]}{' in FP8' * data['fp8']}."
    sampled = prediction and f"It was sampled as {prediction.kind}, according to {prediction.source}."
    sentences = [f"Wrote {output}.", sampled, ran, data["reason"]]
    if fp8_reason:
        sentences += ["FP8 was not used.", fp8_reason if fp8_reason != data["reason"] else None]
    return Report(data, " ".join(filter(None, sentences)))


def _unused_name() -> Path:
    return next(path for n in range(1, 10**6) if not (path := Path(f"picture-{n}.png")).exists())
