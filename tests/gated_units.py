"""Gated units in the forms that models have them."""

import numpy as np
from onnx_models import node, noise, save

WIDTH, INNER, ROWS = 64, 128, 64


def gated_unit(path, product, cut, dtype="float32", dynamic=False, activation="Gelu", rows=ROWS, seed=0):
    """Saves a unit, and returns its input's shape and its ranges.

    `product` is Gemm, MatMul or "batched MatMul". `cut` is Split, Slice, "two products", or "no gate".
    """
    weights, nodes = {}, []

    def linear(x, y, inputs, outputs):
        weight = noise(outputs, inputs, seed=seed + len(weights)) / inputs**0.5
        weights[f"{y}.bias"] = noise(outputs, seed=seed + len(weights) + 1).astype(dtype)
        weights[f"{y}.weight"] = np.ascontiguousarray(weight if product == "Gemm" else weight.T, dtype)
        if product == "Gemm":
            nodes.append(node("Gemm", [x, f"{y}.weight", f"{y}.bias"], [y], transB=1))
        else:
            nodes.append(node("MatMul", [x, f"{y}.weight"], [f"{y}.product"]))
            nodes.append(node("Add", [f"{y}.product", f"{y}.bias"], [y]))

    if cut in ("Split", "Slice"):
        linear("x", "both", WIDTH, 2 * INNER)
    else:
        linear("x", "gate", WIDTH, INNER)
    if cut == "Split":
        nodes.append(node("Split", ["both"], ["value", "gate"], axis=-1, num_outputs=2))
    elif cut == "Slice":
        weights |= {"start": [0], "middle": [INNER], "end": [2 * INNER], "last": [-1]}
        nodes.append(node("Slice", ["both", "start", "middle", "last"], ["value"]))
        nodes.append(node("Slice", ["both", "middle", "end", "last"], ["gate"]))
    elif cut == "two products":
        linear("x", "value", WIDTH, INNER)
    if activation == "SiLU":
        nodes += [node("Sigmoid", ["gate"], ["sigmoid"]), node("Mul", ["gate", "sigmoid"], ["opened"])]
    else:
        nodes.append(node(activation, ["gate"], ["opened"]))
    if cut != "no gate":
        nodes.append(node("Mul", ["value", "opened"], ["gated"]))
    linear(nodes[-1].output[0], "y", INNER, WIDTH)

    batch = (2,) if product == "batched MatMul" else ()
    declared = (dtype, [*batch, "rows" if dynamic else rows, WIDTH])
    save(path, nodes, {"x": declared}, {"y": declared}, weights)
    ranges = {"x": [(*batch, size, WIDTH) for size in (1, rows, 2 * rows)]} if dynamic else None
    return (*batch, rows, WIDTH), ranges
