"""Every TensorRT name in our source, against the real bindings of each release that we accept.

The bindings are only imported, so empty libraries do in place of TensorRT's own gigabytes.
"""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trt_ext.runtime.wheels import CLASSIC, RTX

SOURCE = Path(__file__).parents[2] / "trt_ext"
RELEASES = [(RTX, 13, RTX.pin), (RTX, 13, "1.7.1.116"), (CLASSIC, 12, "10.9.0.34"), (CLASSIC, 13, CLASSIC.pin)]
RELEASES.append((CLASSIC, 13, "11.4.0.106"))
FILES = [
    *(f"engines/{name}.py" for name in ("plans", "tensorrt_pieces", "tensorrt_runner", "memory")),
    *(f"onnx_import/{name}.py" for name in ("plans", "runner")),
    *(f"runtime/{name}.py" for name in ("flavours", "plugins", "probe")),
]
# What the variables of those files hold, where it is one of TensorRT's objects.
CLASSES = {
    "builder": ["Builder"],
    "network": ["INetworkDefinition"],
    "parser": ["OnnxParser"],
    "config": ["IBuilderConfig", "IRuntimeConfig"],
    "profile": ["IOptimizationProfile"],
    "cache": ["ITimingCache", "IRuntimeCache"],
    "shard.kernels": ["IRuntimeCache"],
    "self._runtime": ["Runtime"],
    "plan": ["ICudaEngine"],
    "engine": ["ICudaEngine"],
    "self._runner.plans[0]": ["ICudaEngine"],
    "context": ["IExecutionContext"],
    "self._context.execution": ["IExecutionContext"],
    "self._contexts[step.piece].execution": ["IExecutionContext"],
    "context.execution": ["IExecutionContext"],
}
FOR_ONE = {"Rtx": RTX, "Loader.save_kernels": RTX, "Classic.use_timing_cache": CLASSIC, "_load": CLASSIC}
ADDRESSED = ("getNvOnnxParserVersion", "getBuilderPluginRegistry", "getPluginRegistry", "initLibNvInferPlugins")
LOOK_UP = """
import ctypes, functools, importlib, json, os, sys
sys.path.insert(0, sys.argv[1])
sys.setdlopenflags(os.RTLD_LAZY)
for library in sys.argv[3:]:
    ctypes.CDLL(library)
trt = importlib.import_module(sys.argv[2])
def has(name):
    return functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), trt) is not None
print(json.dumps([choices for choices in json.load(sys.stdin) if not any(map(has, choices))]))
"""


def used(node, product, scope=""):
    """For each use, the dotted names of which one must exist."""
    if isinstance(node, ast.ClassDef | ast.FunctionDef):
        scope = f"{scope}.{node.name}".lstrip(".")
        if FOR_ONE.get(scope, product) is not product:
            return
    if isinstance(node, ast.Attribute):
        owner, text = ast.unparse(node.value), ast.unparse(node)
        if (direct := re.fullmatch(r"(?:.*\.)?trt\.([\w.]+)", text)) and "init_libnvinfer_plugins" not in text:
            yield (direct[1],)
        elif owner in CLASSES:
            yield tuple(f"{kind}.{node.attr}" for kind in CLASSES[owner])
    for child in ast.iter_child_nodes(node):
        yield from used(child, product, scope)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
@pytest.mark.parametrize(("product", "cuda", "version"), RELEASES, ids=[version for *_, version in RELEASES])
def test_each_name_exists(product, cuda, version, tmp_path):
    install = ["install", "-q", "--no-deps", "--target", tmp_path, f"{product.wheels(cuda)[1]}=={version}"]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    libraries = [tmp_path / f"lib{name}.so.{version.partition('.')[0]}" for name in product.libraries]
    for library in libraries:
        compiler = ["cc", "-shared", "-xc", "-", f"-Wl,-soname,{library.name}", "-o", library]
        subprocess.run(compiler, input="".join(f"void {name}(void) {{}}" for name in ADDRESSED).encode(), check=True)
    names = {name for file in FILES for name in used(ast.parse((SOURCE / file).read_bytes()), product)}
    assert {("IExecutionContext.execute_async_v3",), ("IGpuAsyncAllocator",)} <= names
    absent = [["ICudaEngine.num_bindings"]]  # since TensorRT 10
    absent += [["IRuntimeCache"]] * (product is CLASSIC)  # by which `flavour` tells the two apart
    asked = [*sorted(names), ["ICudaEngine.num_bindings"], ["IRuntimeCache"]]
    command = [sys.executable, "-c", LOOK_UP, tmp_path, f"{product.package}_bindings", *libraries]
    missing = subprocess.run(command, input=json.dumps(asked), capture_output=True, text=True)
    assert json.loads(missing.stdout or "null") == absent, missing.stderr
