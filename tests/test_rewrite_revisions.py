"""An engine from before a correction is built again if the correction concerns its model, and only then."""

import pytest
import torch
from gated_units import gated_unit
from onnx_models import dense, export
from torch import nn

from trt_ext.engines.toolchain import TENSORRT, Toolchain
from trt_ext.errors import LoadError
from trt_ext.onnx_import import cache
from trt_ext.onnx_import.recipe import Options
from trt_ext.onnx_import.revision import revision
from trt_ext.onnx_import.source import read_source
from trt_ext.utilities import Engine


class Normalize(nn.Module):
    def forward(self, x):
        return nn.functional.normalize(x)


def normed(path, opset=14, dtype=torch.float32):
    export(path, nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)).to(dtype), torch.ones(2, 8, dtype=dtype), {}, opset)


@pytest.mark.parametrize(
    ("make", "fp16", "target", "wanted"),
    [
        (normed, True, "Ampere and later", 2),
        (normed, False, "Ampere and later", 1),
        (lambda path: normed(path, opset=17), True, "Ampere and later", 1),
        (lambda path: export(path, Normalize(), torch.ones(2, 8).half(), {}), False, "Ampere and later", 2),
        (lambda path: normed(path, dtype=torch.half), False, "Ampere and later", 1),  # torch casts this one to fp32.
        (lambda path: gated_unit(path, "Gemm", "Split"), False, "Ampere and later", 2),
        (lambda path: gated_unit(path, "MatMul", "two products", activation="SiLU"), False, "Ampere and later", 2),
        (lambda path: gated_unit(path, "batched MatMul", "Split"), True, "Ampere and later", 1),
        (lambda path: gated_unit(path, "Gemm", "no gate", activation="SiLU"), True, "Ampere and later", 1),
        (dense, False, "Turing", 2),
        (dense, True, "Turing", 1),
        (lambda path: normed(path, 17, torch.half), False, "Turing", 1),
    ],
)
def test_which_models_the_second_revision_concerns(make, fp16, target, wanted, tmp_path):
    make(path := tmp_path / "m.onnx")
    assert revision(read_source(path), fp16, Toolchain(TENSORRT, target=target)) == wanted


def test_an_engine_of_the_first_revision_is_not_served(reference, tmp_path, monkeypatch):
    normed(path := tmp_path / "m.onnx")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "revision", lambda *_: 1)
        old = Engine.from_onnx(path, fp16=True).engine_path
    assert cache.OnnxCache().serving(read_source(path), Options(fp16=True), Toolchain.current()) == []
    assert Engine.from_onnx(path, fp16=True).engine_path != old
    with pytest.raises(LoadError, match="from an earlier release"):
        Engine(old).load()


def test_an_engine_that_no_correction_concerns_opens_by_its_path(reference, tmp_path):
    normed(path := tmp_path / "m.onnx", opset=17)
    engine, feed = Engine.from_onnx(path, fp16=True), {"x": torch.ones(2, 8)}
    wanted = engine(feed)["y"]
    for change in (lambda: None, lambda: normed(path), path.unlink):  # Another model then takes its place, or none.
        change()
        assert torch.equal(Engine(engine.engine_path)(feed)["y"], wanted)
