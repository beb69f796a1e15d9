"""Imports point one way."""

import ast
import graphlib
from pathlib import Path

PACKAGE = Path(__file__).parents[1] / "trt_ext"
# Each may import those after it.
ORDER = ["__main__", "cli", "webui", "hosts", "swap", "utilities", "migration", "onnx_import", "engines"]
ORDER += ["models", "graph", "runtime", "files", "errors"]
OUTSIDE = {"gradio": {"webui"}, "fastapi": {"webui"}, "modules": {"webui", "hosts"}, "diffusers": {"cli", "hosts"}}


def imports(depth=2):
    """Each importing file's part of the package, to that depth, and the dotted name of what it imports."""
    for file in PACKAGE.rglob("*.py"):
        parts = file.relative_to(PACKAGE.parent).with_suffix("").parts
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = (
                    [*parts[: -node.level], node.module] if getattr(node, "level", 0) else [getattr(node, "module", "")]
                )
                yield from (
                    (".".join(parts[1:depth]), ".".join(filter(None, [*start, each.name]))) for each in node.names
                )


def test_no_part_imports_one_above_it():
    pairs = {(part, name.split(".")[1]) for part, name in imports() if name.startswith("trt_ext.")}
    pairs = {(part, other) for part, other in pairs if part != "__init__" and other != "__version__"}
    assert ("swap", "engines") in pairs
    assert [(part, other) for part, other in pairs if ORDER.index(other) < ORDER.index(part)] == []


def test_no_modules_import_each_other_in_a_circle():
    """Imports for types and within functions count too."""
    modules = {module: set() for module, _ in imports(depth=None)}
    for module, name in imports(depth=None):
        name = name.removeprefix("trt_ext.") if name.startswith("trt_ext.") else ""
        modules[module] |= {name, name.rpartition(".")[0]} & modules.keys()
    assert "swap.call" in modules["swap.swap"]
    graphlib.TopologicalSorter(modules).prepare()


def test_the_hosts_packages_stay_at_the_edge():
    users = {package: {part for part, name in imports() if name.split(".")[0] == package} for package in OUTSIDE}
    assert [(package, part) for package in OUTSIDE for part in users[package] - OUTSIDE[package]] == []
    assert all(users.values())
