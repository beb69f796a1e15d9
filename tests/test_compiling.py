"""The processes that compile an engine's kernels side by side. Without a GPU they start, and find nothing to do."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import tiny

from trt_ext.engines import compiling
from trt_ext.engines.archive import EngineFile

GIB = 2**30


@pytest.mark.parametrize(("threads", "gib", "count"), [(16, 20, 4), (4, 20, 2), (1, 20, 1), (16, 5, 2), (16, 0, 1)])
def test_there_are_as_many_as_there_is_room_for(threads, gib, count):
    assert compiling.processes(threads, gib * GIB) == count


def test_the_attentions_are_dealt_evenly(tmp_path):
    program = EngineFile(tiny.engine_for(tiny.unet(tiny.SD1), tmp_path).path).program
    attentions = {step.piece for step in program.steps if step.kernel.startswith("attention")}
    assert sorted(program.shards[piece] for piece in attentions) == [0, 0, 1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("may_start", [True, False])
def test_each_shard_goes_to_one_process_and_one_that_cannot_start_fails_nothing(may_start, common_cache, monkeypatch):
    file, own, helpers = EngineFile(tiny.engine_for(tiny.unet(), common_cache).path), [], []

    def start(command, **options):
        if not may_start:
            raise PermissionError
        helpers.append(subprocess.Popen(command, env={"CUDA_VISIBLE_DEVICES": ""}, **options))
        return helpers[-1]

    monkeypatch.setattr(compiling, "processes", lambda *_: 3)
    monkeypatch.setattr(compiling, "_compile", lambda file, card, shards, progress: own.extend(shards))
    monkeypatch.setattr(compiling, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start}))
    compiling.compile_kernels(file, None, lambda *_: None)
    assert own == [0, 3]
    assert [(helper.args[4], helper.returncode) for helper in helpers] == [("1", 0), ("2", 0)] * may_start


def test_a_helper_ends_with_the_build():
    build = subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    endless = (
        "import sys, time; from trt_ext.engines import compiling; "
        "compiling.gpu = lambda: print(flush=True) or time.sleep(600); compiling.help_out('', '1', sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", endless, str(build.pid)], stdout=subprocess.PIPE) as helper:
        helper.stdout.readline()
        assert helper.poll() is None
        build.communicate(b"\n")
        assert helper.wait(60) == 1
