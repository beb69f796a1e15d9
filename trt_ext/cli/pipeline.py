"""Puts a diffusers pipeline together around the very UNet that `inspect` describes."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from ..errors import ModelError, TrtExtError
from ..models.unet import folder
from ..models.unet.checkpoint import Checkpoint
from ..models.unet.recognise import family
from ..runtime.extras import require
from .pytorch import load_unet

_VAE, _TEXT_ENCODERS = ("first_stage_model.",), ("cond_stage_model.", "conditioner.")
_USUAL_CONFIGS = {"sd1": "v1", "sd2": "v2", "sdxl": "xl_base"}  # diffusers' names for the families


def own_folder(checkpoint: Checkpoint) -> Path | None:
    """The pipeline's folder, if the checkpoint is that, its folder `unet` or a file in there."""
    path = checkpoint.path.absolute()
    homes = (path, *(place.parent for place in (path, path.parent) if place.name == "unet"))
    return next((home for home in homes if (home / "model_index.json").is_file()), None)


def load_pipeline(checkpoint: Checkpoint, config: str | None, dtype: torch.dtype) -> Any:
    """`config` is a pipeline's folder or its name on the hub. It also gives the parts that the checkpoint lacks."""
    diffusers = require("diffusers", "Making a picture")
    require("transformers", "Making a picture")
    has_vae, has_text = (
        any(name.startswith(part) for name in checkpoint.file.shapes) for part in (_VAE, _TEXT_ENCODERS)
    )
    home = own_folder(checkpoint) or (Path(config) if config else None)
    if not (has_vae and has_text):
        _require_parts(checkpoint, home, ["vae"] * (not has_vae) + ["text_encoder"] * (not has_text))
    unet = load_unet(checkpoint, torch.device("cpu"), dtype)
    parts = {"unet": unet, "torch_dtype": dtype}
    try:
        configs = str(own_folder(checkpoint) or config or _usual_config(checkpoint))
        if not checkpoint.config:  # Tensors do not tell the size that a model was trained at.
            unet.register_to_config(sample_size=unet.load_config(configs, subfolder="unet").get("sample_size"))
        if home and not has_text:
            if has_vae:
                parts["vae"] = diffusers.AutoencoderKL.from_single_file(
                    _tensors(checkpoint, _VAE), config=configs, subfolder="vae", torch_dtype=dtype
                )
            pipe = diffusers.AutoPipelineForText2Image.from_pretrained(home, variant=_variant(home), **parts)
        else:
            if home and not has_vae:
                variant = folder.variants(home / "vae")[0] or None
                parts["vae"] = diffusers.AutoencoderKL.from_pretrained(home / "vae", variant=variant, torch_dtype=dtype)
            pipe = _from_single_file(diffusers, checkpoint, configs, parts)
    except TrtExtError:
        raise
    except Exception as error:  # diffusers and the hub raise many kinds.
        advice = f"Check {home}." if home else "Its configs come from huggingface.co, or from --config DIR."
        raise ModelError(
            f"diffusers cannot make a pipeline of {checkpoint.path} ({' '.join(str(error).split())[:300]}). {advice}"
        ) from error
    _require_fit(checkpoint, pipe)
    return pipe


def _require_parts(checkpoint: Checkpoint, home: Path | None, names: list[str]) -> None:
    if missing := [name for name in names if not (home and folder.variants(home / name))]:
        if own_folder(checkpoint):
            raise ModelError(f"{home} has no weights in its folder {missing[0]}. Download them again.")
        words = " and no ".join({"vae": "VAE", "text_encoder": "text encoder"}[name] for name in missing)
        raise ModelError(
            f"{checkpoint.path} has no {words}. Give --config DIR, a diffusers folder with the weights that it lacks."
        )


def _require_fit(checkpoint: Checkpoint, pipe: Any) -> None:
    encoders = filter(None, (getattr(pipe, name, None) for name in ("text_encoder", "text_encoder_2")))
    width, wanted = sum(each.config.hidden_size for each in encoders), checkpoint.architecture.context_channels
    if width != wanted:
        raise ModelError(
            f"The UNet of {checkpoint.path} takes prompts of {wanted} channels, but the text encoders give {width}. "
            "Give --config DIR of the same family."
        )


def _variant(home: Path) -> str | None:
    """diffusers takes one variant, and loads the plain weights of each part that does not have it."""
    parts = [name for name in folder.json_object(home / "model_index.json") if name != "unet"]
    needs = [found for name in parts if (found := folder.variants(home / name)) and "" not in found]
    return next((variant for each in needs for variant in each if all(variant in other for other in needs)), None)


def _usual_config(checkpoint: Checkpoint) -> str:
    from diffusers.loaders.single_file_utils import DIFFUSERS_DEFAULT_PIPELINE_PATHS

    usual = DIFFUSERS_DEFAULT_PIPELINE_PATHS[_USUAL_CONFIGS[family(checkpoint.architecture)]]
    return str(usual["pretrained_model_name_or_path"])


def _from_single_file(diffusers: Any, checkpoint: Checkpoint, config: str, parts: dict[str, Any]) -> Any:
    is_xl = checkpoint.architecture.y_channels
    kind = diffusers.StableDiffusionXLPipeline if is_xl else diffusers.StableDiffusionPipeline
    with _for_diffusers(checkpoint) as path:
        # Windows cannot delete a file while tensors map it.
        return kind.from_single_file(str(path), config=config, disable_mmap=path != checkpoint.path, **parts)


@contextmanager
def _for_diffusers(checkpoint: Checkpoint) -> Iterator[Path]:
    """diffusers goes by a file's suffix, and refuses the training state in a .ckpt. It then gets a copy of the rest."""
    if checkpoint.file.is_safetensors and checkpoint.path.suffix == ".safetensors":
        yield checkpoint.path
        return
    with tempfile.TemporaryDirectory(prefix="trt-ext-", ignore_cleanup_errors=True) as temporary:
        save_file(_tensors(checkpoint, _VAE + _TEXT_ENCODERS), path := Path(temporary, "parts.safetensors"))
        yield path


def _tensors(checkpoint: Checkpoint, prefixes: tuple[str, ...]) -> dict[str, torch.Tensor]:
    """They are copies, since those of a .ckpt may share their memory, which safetensors refuses."""
    names = (name for name in checkpoint.file.shapes if name.startswith(prefixes))
    return {name: checkpoint.file.read(name).detach().clone(memory_format=torch.contiguous_format) for name in names}
