"""`inspect FILE.onnx`: its tensors and operators, and what the installed TensorRT would refuse. It builds nothing."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

from ...engines.plans import parse
from ...engines.program import TensorInfo
from ...errors import BuildError, ParseError, UnavailableError
from ...onnx_import.axes import declare_axes
from ...onnx_import.editor import operator
from ...onnx_import.example import as_options, example_profile
from ...onnx_import.ranges import InputProfile
from ...onnx_import.recipe import inlined
from ...onnx_import.rewrites import rewrite
from ...onnx_import.signature import check_types, largest_outputs, outputs_of, profiles_for
from ...onnx_import.source import Source, nodes, parameters, read_source
from ...onnx_import.support import explain, lacking_operators, refuse_types
from ...runtime.flavours import flavour
from ...runtime.plugins import load_plugins
from ..report import Report
from . import arguments, engines

add_arguments = arguments.add_model


def run(args: argparse.Namespace) -> Report:
    source = read_source(args.model)
    model = source.model
    profiles = profiles_for(source, arguments.ranges(args)) if args.shape else []
    bounds = largest_outputs(model, profiles) if profiles else {}
    inputs = [
        TensorInfo.of(name, spec.dtype, [shape for each in profiles for shape in each.shapes[name]] or [spec.opt])
        for name, spec in source.inputs.items()
    ]
    outputs = [TensorInfo.of(spec.name, spec.dtype, [spec.opt], bounds.get(spec.name)) for spec in outputs_of(model)]
    operators = dict(Counter(map(operator, nodes(model))).most_common())
    opsets = {each.domain or "ai.onnx": each.version for each in model.opset_import}
    example = example_profile(source.inputs, source.shapeless)
    data: dict[str, Any] = {
        "inputs": [info._asdict() for info in inputs],
        "outputs": [info._asdict() for info in outputs],
        "axes": {name: None if name in source.shapeless else spec.axes for name, spec in source.inputs.items()},
        "example_profile": example,
        "parameters": parameters(model),
        "opsets": opsets,
        "operators": operators,
        "files": list(map(str, source.files)),
    }
    lines = [
        engines.tensor_table(inputs, outputs),
        *(f"{name} declares no shape, so it may have any." for name in source.inputs if name in source.shapeless),
        *([f"ranges, for example: {as_options(example)}"] if example else []),
        f"parameters: {data['parameters']:,}",
        f"opsets: {', '.join(f'{domain} {version}' for domain, version in opsets.items())}",
        f"operators: {', '.join(f'{count} {name}' for name, count in operators.items())}",
    ]
    try:
        data |= _support(source, profiles)
        lines.append(data["refusal"] or f"{data['library']} has every operator, and no node is refused.")
    except (UnavailableError, BuildError) as error:
        data |= {"library": None, "lacking": None, "refusal": None}
        lines.append(f"The operators are not checked. {error}")
    return Report(data, "\n".join(lines))


def _support(source: Source, profiles: list[InputProfile]) -> dict[str, Any]:
    """Asks TensorRT about the operators and, if it has them all, parses the model as a build would. That changes it."""
    load_plugins(None)
    lacking = lacking_operators(source.model)
    refusal = explain(lacking) if lacking else None
    if not lacking and (profiles or not source.shapeless):  # The parser would take a shapeless input for a scalar.
        declared = {name: (spec.opt, spec.opt, spec.opt) for name, spec in source.inputs.items()}
        try:
            check_types(source)
            declare_axes(source.model, source.inputs, [each.shapes for each in profiles] or [declared])
            model = inlined(source.model) if source.model.functions else source.model
            rewrite(model, source.path)
            refuse_types(model, source.path)
            parse(model.SerializeToString(), source.path)
        except ParseError as error:
            refusal = str(error)
    counts = {name: len(users) for name, users in lacking.items()}
    return {"library": f"{flavour().name} {flavour().version}", "lacking": counts, "refusal": refusal}
