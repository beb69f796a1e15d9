"""What TensorRT for RTX cannot run on a Turing GPU is not built for one. The real builder targets that GPU here."""

import onnx
import pytest
import tiny
import torch
from onnx_models import DENSE_RANGES, dense, export, node, noise, save

from trt_ext.engines import archive, recipes
from trt_ext.engines.plans import build_plan
from trt_ext.engines.toolchain import Toolchain
from trt_ext.errors import BuildError
from trt_ext.models.unet.live import recognise_module
from trt_ext.onnx_import.half import to_half
from trt_ext.runtime.flavours import flavour
from trt_ext.runtime.gpu import Gpu

TURING, AMPERE = Gpu("GeForce RTX 2060", (7, 5), (13, 0), "580"), Gpu("GeForce RTX 3060", (8, 6), (13, 0), "580")


@pytest.fixture(autouse=True)
def _tensorrt_for_rtx():
    if flavour().name != "tensorrt-rtx":
        pytest.skip("needs TensorRT for RTX")


def one_node(path, operator, inputs, **attributes):
    nodes, x = [node(operator, inputs, ["y"], **attributes)], {"x": ("float32", ["n", 8])}
    return save(path, nodes, x, {"y": ("float32", None)}, {"w": noise(8, 8)} if "w" in inputs else {})


PRODUCTS = {
    "MatMul": dense,
    "Gemm": lambda path: one_node(path, "Gemm", ["x", "w"]),
    "Einsum": lambda path: one_node(path, "Einsum", ["x", "w"], equation="ij,jk->ik"),
    "GRUCell": lambda path: export(path, torch.nn.GRUCell(8, 8), torch.ones(2, 8), {0: "n"}),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_an_fp32_product_is_refused_and_builds_in_fp16(name, tmp_path):
    path = PRODUCTS[name](tmp_path / "m.onnx")
    with pytest.raises(BuildError, match=r"cannot multiply fp32 matrices on a Turing GPU.*Build the model with fp16"):
        build_plan(path.read_bytes(), [DENSE_RANGES], TURING)
    assert build_plan(path.read_bytes(), [DENSE_RANGES], AMPERE)
    assert build_plan(to_half(onnx.load(path), path).SerializeToString(), [DENSE_RANGES], TURING)


def test_fp32_attention_is_refused(tmp_path):
    tensor = ("float32", [1, 2, 16, 32])
    path = save(tmp_path / "m.onnx", [node("Attention", ["x"] * 3, ["y"])], {"x": tensor}, {"y": tensor}, opset=23)
    with pytest.raises(BuildError, match="cannot multiply fp32 matrices"):
        build_plan(path.read_bytes(), [], TURING)


def test_only_a_3d_convolution_is_refused(tmp_path):
    flat = export(tmp_path / "2.onnx", torch.nn.Conv2d(8, 8, 3), torch.ones(1, 8, 4, 4), {})
    deep = export(tmp_path / "3.onnx", torch.nn.Conv3d(8, 8, 3), torch.ones(1, 8, 4, 4, 4), {})
    assert build_plan(flat.read_bytes(), [], TURING)
    with pytest.raises(BuildError, match="3D convolution"):
        build_plan(deep.read_bytes(), [], TURING)


def test_a_unet_is_built_although_its_attention_accumulates_in_fp32(tmp_path, monkeypatch):
    monkeypatch.setattr(recipes, "gpu", lambda: TURING)
    recipe = recipes.GraphRecipe(recognise_module(tiny.unet()).architecture, tiny.DYNAMIC, Toolchain.current())
    recipe.write(tmp_path / "unet.engine", lambda phase, done: None)
    assert {piece[1:4] for piece in archive.EngineFile(tmp_path / "unet.engine").pieces()} == {b"trt"}
