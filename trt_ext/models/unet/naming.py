"""Translates diffusers' parameter names into the LDM keys that checkpoints and our graphs use."""

from __future__ import annotations

import re
from collections.abc import Collection

GUIDANCE = "time_embed.cond_proj.weight"  # An LCM has this one tensor more.
_OUTER = {
    "conv_in": "input_blocks.0.0",
    "time_embedding.linear_1": "time_embed.0",
    "time_embedding.linear_2": "time_embed.2",
    "time_embedding.cond_proj": "time_embed.cond_proj",
    "add_embedding.linear_1": "label_emb.0.0",
    "add_embedding.linear_2": "label_emb.0.2",
    "conv_norm_out": "out.0",
    "conv_out": "out.2",
    "mid_block.attentions.0": "middle_block.1",
    "controlnet_down_blocks": "zero_convs",
    "controlnet_mid_block": "middle_block_out",
}
_RES = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
_MODULE = re.compile(r"(?:mid_block|(?:down|up)_blocks\.\d+)\.\w+\.\d+|\w+_embedding\.\w+|\w+")
_LAYER = re.compile(r"(input_blocks|output_blocks)\.(\d{1,4})\.(\d{1,4})(\..+)")
# diffusers' converter leaves names as they are where SD 1.5 has no such layer. tiny-sd has attention here.
_UNCONVERTED = re.compile(r"^up_blocks\.0\.attentions\.(\d)\.")


def is_diffusers(names: Collection[str]) -> bool:
    return "conv_in.weight" in names and "time_embedding.linear_1.weight" in names


def ldm_keys(names: Collection[str]) -> dict[str, str]:
    """The LDM key of each name. A name that LDM has no place for stays as it is."""
    modules = _modules({match[0] for name in names if (match := _MODULE.match(name))})
    keys = {}
    for name in names:
        module = match[0] if (match := _MODULE.match(name)) else name
        rest = name[len(module) :]
        if ".resnets." in module:
            part, dot, tail = rest[1:].partition(".")
            rest = f".{_RES.get(part, part)}{dot}{tail}"
        elif ".downsamplers." in module:
            rest = rest.replace(".conv.", ".op.")
        elif module.startswith("controlnet_"):
            rest = re.sub(r"\.(weight|bias)$", r".0.\1", rest)
        keys[name] = modules[module] + rest if module in modules else name
    return keys


def without_gaps(names: Collection[str]) -> dict[str, str]:
    """The key of each LDM name, with blocks and layers numbered straight through.

    diffusers' converter gives a distilled UNet the numbers of SD 1.5, so there are gaps where it has fewer layers, and
    an upsampler can be alone in a block. A block without a first layer belongs to the one before it.
    """
    keys = {name: _UNCONVERTED.sub(r"output_blocks.\1.1.", name) for name in names}
    keys |= dict.fromkeys(keys.keys() & {"time_embedding.cond_proj.weight"}, GUIDANCE)
    matches = {name: match for name, key in keys.items() if (match := _LAYER.fullmatch(key))}
    old = {name: (match[1], int(match[2]), int(match[3])) for name, match in matches.items()}
    new, blocks, slot = {}, {"input_blocks": -1, "output_blocks": -1}, 0
    for side, block, layer in sorted(set(old.values())):
        blocks[side], slot = (blocks[side], slot + 1) if layer else (blocks[side] + 1, 0)
        new[side, block, layer] = f"{side}.{blocks[side]}.{slot}"
    keys |= {name: new[old[name]] + match[4] for name, match in matches.items()}
    return keys if len(set(keys.values())) == len(keys) else {name: name for name in names}


def _modules(present: set[str]) -> dict[str, str]:
    """diffusers nests layers by resolution; LDM numbers them straight through."""

    def count(pattern: str) -> range:
        return range(next(n for n in range(len(present) + 1) if pattern.format(n) not in present))

    modules = dict(_OUTER, **{"mid_block.resnets.0": "middle_block.0", "mid_block.resnets.1": "middle_block.2"})
    for side, ldm_side, index in (("down_blocks", "input_blocks", 1), ("up_blocks", "output_blocks", 0)):
        for level in count(side + ".{}.resnets.0"):
            stage = f"{side}.{level}"
            for layer in count(stage + ".resnets.{}"):
                modules[f"{stage}.resnets.{layer}"] = f"{ldm_side}.{index}.0"
                modules[f"{stage}.attentions.{layer}"] = f"{ldm_side}.{index}.1"
                slot = 2 if f"{stage}.attentions.{layer}" in present else 1
                modules[f"{stage}.upsamplers.0"] = f"{ldm_side}.{index}.{slot}"  # the stage's last layer wins
                index += 1
            if f"{stage}.downsamplers.0" in present:
                modules[f"{stage}.downsamplers.0"] = f"{ldm_side}.{index}.0"
                index += 1
    return modules
