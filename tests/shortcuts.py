"""Spares a test the child processes that it is not about. Each needs a second to import onnx."""

import functools
import json
import os
import pickle
import sys

from trt_ext.engines.jobs import _supervise as in_child_process
from trt_ext.engines.recipes import GraphRecipe
from trt_ext.engines.toolchain import REFERENCE
from trt_ext.onnx_import.recipe import OnnxRecipe
from trt_ext.runtime.probe import probe as real_probe

_SET_FOR_EACH_TEST = ("PYTEST_CURRENT_TEST", "TRT_EXT_CACHE", "TRT_EXT_RUNNER")


def is_for_reference_runner(recipe):
    if type(recipe) is GraphRecipe:
        return recipe.toolchain.runner == REFERENCE
    return type(recipe) is OnnxRecipe and recipe.runner == REFERENCE


def supervise(path, control, device):
    """Takes the place of `jobs._supervise`, and builds for the reference runner in this process.

    The recipe, the files and the locks are the real ones. Every TensorRT build, and every recipe that a test defines,
    still gets a child process.
    """
    recipe = pickle.loads(path.with_name("recipe").read_bytes())
    if not is_for_reference_runner(recipe):
        return in_child_process(path, control, device)

    def progress(phase, done):
        control.stop_if_cancelled()
        control.progress(phase, done)

    result = recipe.write(path, progress)
    control.stop_if_cancelled()
    return json.loads(json.dumps(result))


def probe(name):
    """Takes the place of `diagnosis.probe`. The real probe runs once for each environment."""
    environment = frozenset(item for item in os.environ.items() if item[0] not in _SET_FOR_EACH_TEST)
    return dict(_probe_once(name, environment, tuple(sys.path)))


@functools.cache
def _probe_once(name, environment, search_path):
    return real_probe(name)
