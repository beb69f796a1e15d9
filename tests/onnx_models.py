"""Small ONNX files, and what ONNX Runtime makes of them."""

import warnings

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper, numpy_helper

node = helper.make_node
DENSE_RANGES = {"x": [(1, 8), (2, 8), (4, 8)]}


def save(path, nodes, inputs, outputs, weights=None, opset=21, **options):
    """`inputs` and `outputs` give each name's NumPy type and shape."""

    def values(tensors):
        return [
            helper.make_tensor_value_info(name, numpy_helper.from_array(np.empty(0, dtype)).data_type, shape)
            for name, (dtype, shape) in tensors.items()
        ]

    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in (weights or {}).items()]
    graph = helper.make_graph(nodes, "test", values(inputs), values(outputs), stored)
    domains = [helper.make_opsetid(domain, 1) for domain in {each.domain for each in nodes} - {""}]
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset), *domains], ir_version=10)
    onnx.save(model, str(path), **options)
    return path


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def dense(path, seed=0, external=False):
    nodes = [node("MatMul", ["x", "w"], ["product"]), node("Add", ["product", "b"], ["y"])]
    weights = {"w": noise(8, 3, seed=seed), "b": noise(3, seed=seed + 1)}
    apart = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0} if external else {}
    if external:
        path.with_name("weights.bin").unlink(missing_ok=True)
    return save(path, nodes, {"x": ("float32", ["n", 8])}, {"y": ("float32", ["n", 3])}, weights, **apart)


def export(path, module, example, dynamic_axes, opset=17):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": dynamic_axes}}
        torch.onnx.export(module, (example,), path, opset_version=opset, dynamo=False, **names)
    return path


def expected(path, feed):
    session = onnxruntime.InferenceSession(str(path))
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def assert_near(result, wanted, tolerance=0.005):
    """As a fraction of the largest value. The default allows for TensorRT's TF32."""
    assert (result.shape, result.dtype) == (wanted.shape, wanted.dtype)
    np.testing.assert_allclose(result, wanted, rtol=0, atol=tolerance * np.abs(wanted).max())
