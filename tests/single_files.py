"""Small pipelines, saved as the single files that people download."""

import re

import tiny
import torch
from diffusers import EulerDiscreteScheduler, StableDiffusionPipeline, StableDiffusionXLPipeline
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from trt_ext.cli.pytorch import empty_unet
from trt_ext.models.unet.naming import ldm_keys
from trt_ext.models.vae import ldm_key

SD = {key: value for key, value in tiny.SMALL.items() if key not in tiny.WITH_Y} | {"norm_num_groups": 32}
XL = (SD | tiny.WITH_Y) | {
    "cross_attention_dim": 16 + 24,
    "use_linear_projection": True,
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 6 * 256 + 24,
}
_VAE_MIDDLE = {
    "mid_block.block.0": "mid.block_1",
    "mid_block.block.1": "mid.block_2",
    "mid_block.attentions.0": "mid.attn_1",
    "group_norm": "norm",
    "to_out.0": "proj_out",
    ".to_": ".",
}
_OPEN_CLIP = {
    "text_model.": "",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "self_attn": "attn",
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.token": "token",
    "q_proj.": "in_proj_",
    "text_projection.weight": "text_projection",
}


def pipeline(folder, config):
    """It is saved in `folder` too."""
    base, unet = tiny.pipeline(folder / "tokenizer"), tiny.unet(config)
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    parts = base.components | {"unet": unet, "scheduler": EulerDiscreteScheduler(steps_offset=1, **betas)}

    def encoder(kind, width):
        sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 8, "num_attention_heads": 2}
        words = {"vocab_size": len(base.tokenizer), "bos_token_id": 0, "eos_token_id": 1}
        return kind(CLIPTextConfig(num_hidden_layers=2, **sizes, **words)).eval()

    if unet.config.addition_embed_type:
        encoders = encoder(CLIPTextModel, 16), encoder(CLIPTextModelWithProjection, 24)
        pipe = StableDiffusionXLPipeline(base.vae, *encoders, base.tokenizer, base.tokenizer, unet, parts["scheduler"])
    else:
        pipe = StableDiffusionPipeline(**parts, requires_safety_checker=False)
    pipe.save_pretrained(folder)
    return pipe


def tensors(pipe):
    found = {f"model.diffusion_model.{key}": value for key, value in tiny.weights_of(pipe.unet).items()}
    for name, value in pipe.vae.state_dict().items():
        key = f"first_stage_model.{_renamed(ldm_key(name), _VAE_MIDDLE)}"
        found[key] = value[..., None, None] if value.ndim == 2 else value
    second = pipe.text_encoder_2.state_dict() if hasattr(pipe, "text_encoder_2") else {}
    first = "conditioner.embedders.0" if second else "cond_stage_model"
    for name, value in pipe.text_encoder.state_dict().items():
        found[f"{first}.transformer.text_model.{name.removeprefix('text_model.')}"] = value
    for name, value in second.items():
        if ".q_proj." in name:
            value = torch.cat([second[name.replace("q_proj", f"{each}_proj")] for each in "qkv"])
        if not re.search(r"\.[kv]_proj\.", name):
            key = f"conditioner.embedders.1.model.{_renamed(name, _OPEN_CLIP)}"
            found[key] = (value.T if "text_projection" in name else value).contiguous()
    return found


def as_converted(unet):
    """The tensors as diffusers' scripts/convert_diffusers_to_original_stable_diffusion.py names them.

    It goes by SD 1.5's layout whatever the UNet, and leaves a name as it is where SD 1.5 has no such layer.
    """
    whole = empty_unet(tiny.SD1).state_dict()
    places = {_module(name): _module(key) for name, key in ldm_keys(whole).items()}
    own = ldm_keys(unet.state_dict())
    found = {}
    for name, value in unet.state_dict().items():
        inner = own[name].removeprefix(_module(own[name]))
        found[f"model.diffusion_model.{places[_module(name)] + inner if _module(name) in places else name}"] = value
    return found


def _module(name):
    nested = re.match(
        r"(down|up)_blocks(\.\w+){3}|(mid_block|input_blocks|output_blocks)(\.\w+){2}|middle_block\.\d", name
    )
    return nested[0] if nested else name.rpartition(".")[0]


def _renamed(name, names):
    for theirs, ours in names.items():
        name = name.replace(theirs, ours)
    return name
