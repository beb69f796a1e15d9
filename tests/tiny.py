"""Small UNets in the layout of each family, as diffusers builds them."""

import copy
import json
import string
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from safetensors.torch import save_file

from trt_ext.cli.pytorch import Inputs, placement, random_unet, weights_of
from trt_ext.engines.cache import EngineCache, Weights
from trt_ext.engines.profile import Profile, Range, Shape
from trt_ext.engines.recipes import GraphRecipe
from trt_ext.engines.toolchain import Toolchain
from trt_ext.graph import layers
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.models.features import Features
from trt_ext.models.table import UNET
from trt_ext.models.unet.live import recognise_module
from trt_ext.models.unet.transformer import Transformer
from trt_ext.swap.call import Call, denoiser_inputs, relative_error
from trt_ext.swap.network import Inspection, Network

DOWN, CROSS_DOWN, UP, CROSS_UP = "DownBlock2D", "CrossAttnDownBlock2D", "UpBlock2D", "CrossAttnUpBlock2D"
SD1 = {"block_out_channels": (32, 64, 64, 64), "attention_head_dim": 4, "cross_attention_dim": 24, "norm_num_groups": 8}
SD2 = SD1 | {"attention_head_dim": (2, 4, 4, 4), "use_linear_projection": True}
WITH_Y = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 80}
SDXL = (SD2 | WITH_Y) | {
    "block_out_channels": (32, 64, 96),
    "down_block_types": (DOWN, CROSS_DOWN, CROSS_DOWN),
    "up_block_types": (CROSS_UP, CROSS_UP, UP),
    "attention_head_dim": (2, 4, 6),
    "transformer_layers_per_block": (1, 2, 3),
}
FAMILIES = {
    "sd1": SD1,
    "sd1-inpainting": SD1 | {"in_channels": 9},
    "sd1-pix2pix": SD1 | {"in_channels": 8},
    "sd1-without-middle": SD1 | {"layers_per_block": 1, "mid_block_type": None},
    "sd2": SD2,
    "sd2-depth": SD2 | {"in_channels": 5},
    "sdxl": SDXL,
    "sdxl-refiner": (SD2 | WITH_Y)
    | {
        "down_block_types": (DOWN, CROSS_DOWN, CROSS_DOWN, DOWN),
        "up_block_types": (UP, CROSS_UP, CROSS_UP, UP),
        "transformer_layers_per_block": 2,
    },
    "sdxl-pruned": SDXL
    | {
        "mid_block_type": "UNetMidBlock2D",
        "transformer_layers_per_block": (1, (2, 2), (1, 2)),
        "reverse_transformer_layers_per_block": ((2, 1, 3), (2, 1, 1), 1),
    },
}
# The smallest with every kind of layer, for tests of everything but the graph.
SMALL = WITH_Y | {
    "block_out_channels": (32, 64),
    "down_block_types": (DOWN, CROSS_DOWN),
    "up_block_types": (CROSS_UP, UP),
    "layers_per_block": 1,
    "attention_head_dim": 2,
    "cross_attention_dim": 32,
    "norm_num_groups": 8,
    "sample_size": 8,
}
SHAPE = Shape(batch=2, height=8, width=8, tokens=77)
DYNAMIC = Profile(Range(1, 2, 3), Range(4, 8, 16), Range(4, 8, 16), Range(77, 77, 154))
TOLERANCE = {"onnxruntime": 1e-4, "tensorrt": 0.015}


def unet(config=SMALL, seed=0, runner="onnxruntime"):
    return random_unet(config, seed, *placement(runner, "This test"))


def engine_for(module, folder, profile=DYNAMIC, runner="onnxruntime", baked=False, control=None):
    weights = weights_of(module)
    bake = Weights("tiny", list(weights), weights.__getitem__) if baked else None
    architecture = recognise_module(module).architecture
    return EngineCache(folder).build(architecture, profile, Toolchain.current(runner), bake, control)


def swapped(module, folder, runner, build=False, baked=False, vae=False, fp8=False):
    """`accelerate` with speed left out of it, so that a busy GPU changes no result."""
    return Acceleration(module, EngineCache(folder), runner, baked, build, insist=True, vae=vae, fp8=fp8)


def bare_call(shape, forward=None, device="cpu", weights=None):
    """A UNet's call with no UNet behind it."""
    rows, height, width, tokens = shape
    tensors = (torch.ones(sizes, device=device) for sizes in ((rows, 4, height, width), (rows,), (rows, tokens, 1)))
    design = SimpleNamespace(features=Features())
    network = Network(Inspection(UNET, design, {}, {}, 0), weights or {})
    return Call(network, design, denoiser_inputs(*tensors, None), forward)


def on_pytorch(module, inputs, **more):
    """The UNet's own result, whatever has replaced its forward."""
    with torch.no_grad():
        arguments = (inputs.sample, inputs.timesteps, inputs.context)
        return type(module).forward(module, *arguments, added_cond_kwargs=inputs.added, **more).sample


def assert_on_engine(swap, module, runner, shape=SHAPE, inputs=None, **more):
    """`more` may hold lists, which the UNet uses up."""
    inputs, copies = inputs or Inputs.random(module, shape), {name: copy.copy(value) for name, value in more.items()}
    with torch.no_grad():
        result = module(*inputs[:3], added_cond_kwargs=inputs.added, **copies).sample
    assert (swap.runner, swap.reason) == (runner, None)
    assert relative_error(result, on_pytorch(module, inputs, **more)) < TOLERANCE[runner]
    return result


def save_listing(path, shapes):
    """A safetensors file of real size that takes no room: its weights are a hole."""
    header, end = {}, 0
    for key, shape in shapes.items():
        size = 2 * torch.Size(shape).numel()
        header[key] = {"dtype": "F16", "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return path


def save_single_file(path, module, **others):
    save_file({f"model.diffusion_model.{key}": value for key, value in weights_of(module).items()} | others, path)
    return path


def vae(widths=(32,) * 4, seed=0, **config):
    from diffusers import AutoencoderKL

    torch.manual_seed(seed)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
    return AutoencoderKL(block_out_channels=widths, **blocks, **config).eval()


def pipeline(folder, runner="onnxruntime"):
    """A whole Stable Diffusion pipeline, with a tokenizer that knows only letters."""
    from diffusers import EulerDiscreteScheduler, StableDiffusionPipeline
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    words = ["<|startoftext|>", "<|endoftext|>", *(c + end for c in string.ascii_lowercase for end in ("", "</w>"))]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    text = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    pipe = StableDiffusionPipeline(
        vae=vae(),
        text_encoder=CLIPTextModel(
            CLIPTextConfig(vocab_size=len(words), bos_token_id=0, eos_token_id=1, **text)
        ).eval(),
        tokenizer=CLIPTokenizer.from_pretrained(folder, model_max_length=77),
        unet=unet({key: value for key, value in SMALL.items() if key not in WITH_Y}),
        scheduler=EulerDiscreteScheduler(steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    return pipe.to(*placement(runner, "This test"))


@dataclass(frozen=True)
class BakesBiasesToo(GraphRecipe):
    def bakes(self, shape):
        return self.baked


@dataclass(frozen=True)
class LosesTheGateBias(BakesBiasesToo):
    """The usual way to write GEGLU, which TensorRT for RTX 1.6 gets wrong once its weight and bias are constant."""

    def write(self, path, progress):
        def geglu(self, x, key):
            g, inner = self.g, 4 * self.channels
            both = layers.matmul(g, x, g.weight(f"{key}.ff.net.0.proj.weight", 2 * inner, self.channels))
            both = g.op("Add", both, g.weight(f"{key}.ff.net.0.proj.bias", 2 * inner))
            value, gate = (g.op("Slice", both, g.ints(at), g.ints(at + inner), g.ints(2)) for at in (0, inner))
            return g.op("Mul", value, g.op("Gelu", gate))

        Transformer.geglu = geglu  # in the build's own process
        super().write(path, progress)
