"""`fp16` falsifies no constant, and still converts the models whose large constants are only masks and bounds."""

import numpy as np
import pytest
import torch
import transformers
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from onnx_models import assert_near, expected, export, node, noise, save
from torch import nn

from trt_ext.engines.toolchain import TENSORRT, Toolchain
from trt_ext.onnx_import.half import to_half
from trt_ext.onnx_import.revision import revision
from trt_ext.onnx_import.source import load_weights, read_source

LOWEST = torch.finfo(torch.float32).min
FALSIFIED = {
    "a divisor": lambda h, x: h * 1000 / 1e6,
    "a factor": lambda h, x: h / 1000 * 1e6,
    "a small factor": lambda h, x: h * 1000 * 1e-9,
    "a base": lambda h, x: torch.pow(1e6, -h.sigmoid()),
    "a floor under a logarithm": lambda h, x: h.relu().clamp(min=1e-10).log(),
    "a lower bound": lambda h, x: h.clamp(min=1e5),
    "a mask in the output": lambda h, x: h.masked_fill(x > 0, -1e9),
    "a temperature": lambda h, x: (h / 1e5 * 1e5).softmax(-1),
    "a variance": lambda h, x: nn.functional.batch_norm(h * 100, torch.zeros(8), torch.full((8,), 1e6)),
}
HARMLESS = {
    "a filled mask": lambda h, x: h.masked_fill(x > 1, LOWEST).softmax(-1),
    "an added mask": lambda h, x: (h + (x > 1).float() * LOWEST).softmax(-1),
    "a subtracted mask": lambda h, x: (h - (x > 1).float() * 1e9).softmax(-1),
    "bounds": lambda h, x: h.clamp(LOWEST, -LOWEST),
    "an epsilon": lambda h, x: h / (h.sigmoid().sum(-1, keepdim=True) + 1e-9),
}


class AfterProduct(nn.Module):
    def __init__(self, rest):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.rest = nn.Linear(8, 8), rest

    def forward(self, x):
        return self.rest(self.first(x), x)


def converted(path):
    load_weights(model := to_half(read_source(path).model, path), path)
    return model


def is_half(model):
    return any(each.data_type == TensorProto.FLOAT16 for each in model.graph.initializer)


@pytest.mark.parametrize("name", FALSIFIED | HARMLESS)
def test_the_result_is_right(name, tmp_path, caplog):
    feed = {"x": noise(4, 8)}
    path = export(tmp_path / "m.onnx", AfterProduct((FALSIFIED | HARMLESS)[name]), torch.ones(4, 8), {})
    model = converted(path)
    with np.errstate(over="ignore"):
        assert_near(ReferenceEvaluator(model).run(None, feed)[0], expected(path, feed)["y"])
    assert is_half(model) == ("is not converted to fp16" not in caplog.text) == (name in HARMLESS)
    assert revision(read_source(path), True, Toolchain(TENSORRT)) == (1 if name in HARMLESS else 2)


def test_one_large_value_among_external_weights(tmp_path):
    weight, tensor = noise(16, 16), ("float32", [2, 16])
    weight[3, 5] = 2e5
    apart = {"save_as_external_data": True, "size_threshold": 0}
    nodes = [node("MatMul", ["x", "w"], ["y"])]
    path = save(tmp_path / "m.onnx", nodes, {"x": tensor}, {"y": tensor}, {"w": weight}, **apart)
    feed = {"x": noise(2, 16, seed=1) / 10}
    assert_near(ReferenceEvaluator(converted(path)).run(None, feed)[0], expected(path, feed)["y"])


@pytest.mark.parametrize("kind", ["Bert", "CLIPText", "Llama"])
def test_a_text_model_with_its_mask_is_converted(kind, tmp_path):
    sizes = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = getattr(transformers, f"{kind}Config")(**sizes, num_hidden_layers=2, attn_implementation="eager")

    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, f"{kind}Model")(config)

        def forward(self, x):
            mask = torch.where((x > 0)[:, None, None], 0.0, LOWEST).expand(-1, 1, 4, -1)
            return self.model(x, attention_mask=mask, use_cache=False).last_hidden_state

    path = export(tmp_path / "m.onnx", Masked().eval(), torch.tensor([[3, 2, 1, 0]]), {})
    assert is_half(converted(path))
