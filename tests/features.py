"""diffusers' own ControlNet, T2I-Adapter, IP-Adapter, PAG and LoRA for a UNet of any size, with seeded weights."""

import torch
from diffusers import ControlNetModel, T2IAdapter
from diffusers.models.attention_processor import PAGCFGIdentitySelfAttnProcessor2_0
from peft import LoraConfig

from trt_ext.swap.call import relative_error

IMAGE_CHANNELS = 16


def noise(unet, *sizes, seed=0):
    return torch.randn(sizes, generator=torch.Generator().manual_seed(seed)).to(unet.device, unet.dtype)


def randomise(parameters, seed, gain=1.0):
    """Such models start with layers of zeros, which would hide everything before them."""
    generator = torch.Generator().manual_seed(seed)
    for weight in parameters:
        values = torch.randn(weight.shape, generator=generator)
        weight.data.copy_(
            values * gain * weight[0].numel() ** -0.5 if weight.ndim > 1 else weight.cpu() + 0.05 * values
        )


def controlnet(unet, seed=0, **config):
    torch.manual_seed(seed)
    model = ControlNetModel.from_unet(unet, load_weights_from_unet=False)
    model = ControlNetModel.from_config({**model.config, "_use_default_values": [], **config}) if config else model
    randomise(model.requires_grad_(False).parameters(), seed)
    return model.to(unet.device, unet.dtype).eval()


def control(model, inputs, **more):
    """The UNet's arguments for the ControlNet's result."""
    hint = noise(model, len(inputs.sample), 3, *(8 * side for side in inputs.sample.shape[2:]))
    with torch.no_grad():
        skips, middle = model(*inputs[:3], hint, added_cond_kwargs=inputs.added, return_dict=False, **more)
    return {"down_block_additional_residuals": skips, "mid_block_additional_residual": middle}


def worst_error(residuals, expected):
    """Of two results of `control`."""
    (skips, middle), (their_skips, their_middle) = residuals.values(), expected.values()
    return max(relative_error(*pair) for pair in zip([*skips, middle], [*their_skips, their_middle], strict=True))


def t2i_adapter(unet, inputs):
    """The UNet's argument for an adapter's result."""
    channels, xl = list(unet.config.block_out_channels), len(unet.config.block_out_channels) == 3
    torch.manual_seed(0)
    model = T2IAdapter(
        3, channels + channels[-1:] * xl, 1, 16 if xl else 8, "full_adapter_xl" if xl else "full_adapter"
    )
    hint = noise(unet, len(inputs.sample), 3, *(8 * side for side in inputs.sample.shape[2:]))
    with torch.no_grad():
        return {"down_intrablock_additional_residuals": [3 * x for x in model.to(unet.device, unet.dtype)(hint)]}


def load_ip_adapters(unet, count=1):
    """In the layout of the published files. Returns the processors, whose `scale` is the adapters' weights."""
    width, states = unet.config.cross_attention_dim, []
    layers = [unet.get_submodule(name.removesuffix(".processor")) for name in unet.attn_processors if "attn2" in name]
    for seed in range(count):
        projection = {
            "proj.weight": noise(unet, 4 * width, IMAGE_CHANNELS, seed=seed),
            "proj.bias": noise(unet, 4 * width),
            "norm.weight": 1 + 0.1 * noise(unet, width),
            "norm.bias": 0.1 * noise(unet, width),
        }
        weights = {
            f"{2 * index + 1}.to_{name}_ip.weight": noise(
                unet, layer.inner_dim, width, seed=hash((seed, index, number))
            )
            * width**-0.5
            for index, layer in enumerate(layers)
            for number, name in enumerate("kv")
        }
        states.append({"image_proj": projection, "ip_adapter": weights})
    unet._load_ip_adapter_weights(states)
    unet.requires_grad_(False).eval()
    return [layer.processor for layer in layers]


def with_images(unet, inputs, *counts, seed=0):
    """`counts` are the numbers of pictures for each adapter."""
    embeddings = [noise(unet, len(inputs.sample), count, IMAGE_CHANNELS, seed=seed + count) for count in counts]
    return inputs._replace(added={**inputs.added, "image_embeds": embeddings})


def tile(unet, mode="circular"):
    for layer in unet.modules():
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = mode


def perturb(unet, where="mid_block"):
    chosen = {name for name in unet.attn_processors if name.startswith(where) and "attn1" in name}
    unet.set_attn_processor(unet.attn_processors | {name: PAGCFGIdentitySelfAttnProcessor2_0() for name in chosen})


def add_lora(unet, name, seed, **config):
    targets = ["to_q", "to_v", "to_out.0", "proj_in", "conv1", "ff.net.2"]
    unet.add_adapter(LoraConfig(r=4, lora_alpha=2, target_modules=targets, **config), adapter_name=name)
    randomise([w for key, w in unet.named_parameters() if f".{name}." in key], seed, gain=0.7)
    unet.requires_grad_(False).eval()
