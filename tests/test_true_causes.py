"""Where diffusers' own options keep a UNet off the engine, the reason names the option."""

import functools

import accelerate
import pytest
import tiny
import torch
from diffusers import ModelMixin

import trt_ext
from trt_ext.errors import ModelError

needs_hooks = pytest.mark.skipif(not hasattr(ModelMixin, "enable_layerwise_casting"), reason="diffusers is too old")


def layerwise_casting(unet):
    unet.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def sequential_offloading(unet):
    accelerate.cpu_offload(unet.conv_in, torch.device("cpu"))


def decorated_patch(unet):
    original = unet.conv_in.forward
    unet.conv_in.forward = functools.wraps(original)(lambda x: original(-x))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        pytest.param(layerwise_casting, "diffusers' layerwise casting hook", marks=needs_hooks),
        (sequential_offloading, "replaced by accelerate."),
        (decorated_patch, "replaced by test_true_causes"),
    ],
)
def test_a_wrapper_is_not_blamed_on_the_layer_that_it_wraps(change, cause, reference):
    unet = tiny.unet()
    inputs = tiny.Inputs.random(unet, tiny.SHAPE)
    with trt_ext.accelerate(unet, build=False) as swap:
        change(unet)
        assert torch.equal(inputs.through(unet), tiny.on_pytorch(unet, inputs))
        assert cause in swap.reason


def test_packed_weights_are_called_quantised(reference):
    unet = tiny.unet()
    layer = unet.time_embedding.linear_2
    layer.weight = torch.nn.Parameter(torch.zeros(layer.weight.numel() // 2, 1, dtype=torch.uint8), False)  # as in nf4
    with pytest.raises(ModelError, match=r"time_embedding\.linear_2\.weight is quantised"):
        trt_ext.accelerate(unet)
