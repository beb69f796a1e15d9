"""Our graphs on ONNX Runtime against diffusers."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest
import tiny
import torch

from benchmarks.random_checkpoint import CONFIGS
from trt_ext.cli.pytorch import Inputs, empty_unet, weights_of
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile, Range, Shape
from trt_ext.engines.toolchain import Toolchain
from trt_ext.graph import pieces
from trt_ext.graph.onnx_file import to_model
from trt_ext.models.unet import export
from trt_ext.models.unet.graph import unet_graph
from trt_ext.models.unet.live import recognise_module
from trt_ext.swap.call import relative_error
from trt_ext.utilities import Engine

PROFILE = Profile(Range(1, 2, 4), Range(8, 16, 24), Range(8, 16, 32), Range(77, 77, 231))
ODD = [Shape(3, 11, 9, 154), Shape(1, 13, 22, 78)]


def on_onnxruntime(path, feed):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(["latent"], {name: value.numpy() for name, value in feed.items()})[0])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_matches_diffusers_in_pieces_and_exported(family, tmp_path, cli):
    unet = tiny.unet(tiny.FAMILIES[family])
    unet.save_pretrained(tmp_path / "model")
    assert cli("export", tmp_path / "model", "-o", tmp_path / "m.onnx", "--precision", "fp32")[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    engine = Engine(tiny.engine_for(unet, tmp_path, PROFILE).path)
    for shape in (*PROFILE.corners, *ODD):
        inputs = Inputs.random(unet, shape)
        expected, feed = inputs.through(unet), inputs.feed(unet)
        assert relative_error(engine.infer(feed, weights=weights_of(unet))["latent"], expected) < 1e-4
        (exported,) = session.run(["latent"], {name: value.numpy() for name, value in feed.items()})
        assert relative_error(torch.from_numpy(exported), expected) < 1e-4


def test_trimming_after_the_convolution_differs_only_at_odd_sizes(tmp_path):
    unet = tiny.unet()
    architecture = replace(recognise_module(unet).architecture, trims_after_conv=True)
    engine = Engine(EngineCache(tmp_path).build(architecture, tiny.DYNAMIC, Toolchain.current("onnxruntime")).path)
    even, odd = Inputs.random(unet, tiny.SHAPE), Inputs.random(unet, Shape(2, 7, 9, 77))
    run = lambda inputs: engine.infer(inputs.feed(unet), weights=weights_of(unet))["latent"]  # noqa: E731
    assert relative_error(run(even), even.through(unet)) < 1e-4
    assert relative_error(run(odd), odd.through(unet)) > 1e-2
    upsampler = unet.up_blocks[0].upsamplers[0]
    plain = upsampler.forward
    upsampler.forward = lambda x, size: torch.nn.functional.interpolate(plain(x), size)  # as A1111 does
    assert relative_error(run(odd), odd.through(unet)) < 1e-4


def test_fp16_attention_holds_where_the_scores_overflow(tmp_path, cli):
    unet = tiny.unet()
    largest = []
    for name, module in unet.named_modules():
        if name.endswith("attn1"):
            module.to_q.weight *= 200
            module.to_k.weight *= 200
            module.register_forward_pre_hook(lambda m, x: largest.append((m.to_q(x[0]) @ m.to_k(x[0]).mT).max() / 8))
    unet.half().float().save_pretrained(tmp_path / "model")
    cli("export", tmp_path / "model", "-o", tmp_path / "m.onnx")
    inputs = Inputs.random(unet, tiny.SHAPE)
    expected = inputs.through(unet)
    assert min(largest) > torch.finfo(torch.float16).max
    feed = {name: value if name == "timesteps" else value.half() for name, value in inputs.feed(unet).items()}
    # Every fp16 value becomes an output, or ONNX Runtime would keep it in fp32 between nodes.
    model = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "m.onnx"))
    model.graph.output.extend(
        v for v in model.graph.value_info if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16
    )
    values = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {k: v.numpy() for k, v in feed.items()})
    assert len(values) > 100
    assert all(np.isfinite(value).all() for value in values)
    assert relative_error(torch.from_numpy(values[0]), expected) < 0.2  # near ties go either way in fp16


@pytest.mark.skipif(onnx.IR_VERSION < 10, reason="this onnx cannot check opset 21")
def test_an_export_has_the_documented_names_and_runs_in_polygraphy(tmp_path, cli):
    unet = tiny.unet()
    unet.save_pretrained(tmp_path / "model")
    cli("export", tmp_path / "model", "-o", tmp_path / "m.onnx")
    model = onnx.load(tmp_path / "m.onnx")
    onnx.checker.check_model(model, full_check=True)
    types = {value.name: value.type.tensor_type.elem_type for value in (*model.graph.input, *model.graph.output)}
    half, single = onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT
    assert types == {"sample": half, "timesteps": single, "encoder_hidden_states": half, "y": half, "latent": half}
    assert {tensor.name for tensor in model.graph.initializer} >= weights_of(unet).keys()
    polygraphy = "import sys; from polygraphy.tools import main; sys.exit(main())"
    subprocess.run([sys.executable, "-c", polygraphy, "run", tmp_path / "m.onnx", "--onnxrt", "--validate"], check=True)


def test_a_large_export_keeps_its_weights_beside_it(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(export, "_INLINE_LIMIT", 1000)
    unet = tiny.unet()
    unet.save_pretrained(tmp_path / "model")
    _, data = cli("export", tmp_path / "model", "-o", tmp_path / "输出" / "m.onnx", "--precision", "fp32")
    assert sorted(map(str, (tmp_path / "输出").iterdir())) == data["files"]
    assert len(data["files"]) == 2
    inputs = Inputs.random(unet, tiny.SHAPE)
    assert relative_error(on_onnxruntime(data["path"], inputs.feed(unet)), inputs.through(unet)) < 1e-4


def test_sdxl_has_few_kinds_of_attention_to_build():
    graph = unet_graph(recognise_module(empty_unet(CONFIGS["sdxl"])).architecture, "float16")
    parts = [part for part in pieces.cut(graph) if any(node.op == "Softmax" for node in part.graph.nodes)]
    assert (len(parts), {part.kernel for part in parts}) == (140, {"attention 10", "attention 20"})
    assert len({to_model(part.graph).SerializeToString() for part in parts}) == 4
