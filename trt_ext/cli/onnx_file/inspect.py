"""`inspect FILE.onnx`: its tensors and operators. Needs no TensorRT."""

from __future__ import annotations

import argparse
from collections import Counter

from ...engines.program import TensorInfo
from ...onnx_import.editor import operator
from ...onnx_import.ranges import check_profiles
from ...onnx_import.signature import largest_outputs, outputs_of
from ...onnx_import.source import nodes, parameters, read_source
from ..report import Report
from . import arguments, engines

add_arguments = arguments.add_model


def run(args: argparse.Namespace) -> Report:
    source = read_source(args.model)
    model = source.model
    profiles = check_profiles(arguments.ranges(args), source.inputs) if args.shape else []
    bounds = largest_outputs(model, profiles) if profiles else {}
    inputs = [
        TensorInfo.of(name, spec.dtype, [shape for each in profiles for shape in each.shapes[name]] or [spec.opt])
        for name, spec in source.inputs.items()
    ]
    outputs = [TensorInfo.of(spec.name, spec.dtype, [spec.opt], bounds.get(spec.name)) for spec in outputs_of(model)]
    operators = dict(Counter(map(operator, nodes(model))).most_common())
    opsets = {each.domain or "ai.onnx": each.version for each in model.opset_import}
    data = {
        "inputs": [info._asdict() for info in inputs],
        "outputs": [info._asdict() for info in outputs],
        "parameters": parameters(model),
        "opsets": opsets,
        "operators": operators,
        "files": list(map(str, source.files)),
    }
    lines = [
        engines.tensor_table(inputs, outputs),
        f"parameters: {data['parameters']:,}",
        f"opsets: {', '.join(f'{domain} {version}' for domain, version in opsets.items())}",
        f"operators: {', '.join(f'{count} {name}' for name, count in operators.items())}",
    ]
    return Report(data, "\n".join(lines))
