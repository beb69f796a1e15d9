"""Each feature on SD 1.5 at 512 and SDXL at 1024 pixels, on a GPU, with seeded random weights."""

from types import SimpleNamespace

import features
import pytest
import tiny

from benchmarks.random_checkpoint import CONFIGS
from trt_ext.cli.pytorch import Inputs
from trt_ext.engines.profile import Shape
from trt_ext.swap.call import relative_error

pytestmark = [pytest.mark.gpu, pytest.mark.real_size]
SHAPES = {"sd15": Shape(2, 64, 64, 77), "sdxl": Shape(2, 128, 128, 77)}
RUNNER = "tensorrt"


def lora(unet, inputs):
    features.add_lora(unet, "a", seed=1)
    features.add_lora(unet, "b", seed=2, use_dora=True)
    unet.set_adapters(["a", "b"], [0.7, 1])


def ip_adapter(unet, inputs):
    features.load_ip_adapters(unet)
    inputs.added.update(features.with_images(unet, inputs, 1).added)


# Each changes the UNet or its inputs, and gives any further arguments.
CHANGES = {
    "lora": lora,
    "controlnet": lambda unet, inputs: features.control(features.controlnet(unet), inputs),
    "t2i-adapter": features.t2i_adapter,
    "ip-adapter": ip_adapter,
    "freeu": lambda unet, inputs: unet.enable_freeu(0.9, 0.2, 1.3, 1.4),
    "tiling": lambda unet, inputs: features.tile(unet),
    "pag": lambda unet, inputs: features.perturb(unet, "up_blocks"),
}


@pytest.mark.parametrize("feature", CHANGES)
@pytest.mark.parametrize("family", CONFIGS)
def test_a_feature_matches_pytorch(family, feature, tmp_path):
    unet = tiny.unet(CONFIGS[family], runner=RUNNER)
    inputs = Inputs.random(unet, SHAPES[family]._replace(batch=3 if feature == "pag" else 2))
    plain, more = inputs.through(unet), CHANGES[feature](unet, inputs) or {}
    with tiny.swapped(unet, tmp_path, RUNNER, build=True) as swap:
        result = tiny.assert_on_engine(swap, unet, RUNNER, inputs=inputs, **more)
    assert relative_error(result, plain) > 2 * tiny.TOLERANCE[RUNNER]


@pytest.mark.parametrize("family", CONFIGS)
def test_the_controlnet_model_matches_pytorch(family, tmp_path):
    unet = tiny.unet(CONFIGS[family], runner=RUNNER)
    model, inputs = features.controlnet(unet), Inputs.random(unet, SHAPES[family])
    expected = features.control(model, inputs)
    with tiny.swapped(SimpleNamespace(unet=unet, controlnet=model), tmp_path, RUNNER, build=True) as swap:
        assert features.worst_error(features.control(model, inputs), expected) < tiny.TOLERANCE[RUNNER]
    assert swap.controlnets[0].runner == RUNNER
