"""The choice among engines, from their ranges, their checks and stored times."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import tiny
import torch

from trt_ext.engines.profile import Profile
from trt_ext.swap import check, verdicts
from trt_ext.swap.check import Check, Comparisons
from trt_ext.swap.reasons import Why, wrong_precision
from trt_ext.swap.router import choose
from trt_ext.swap.state import Options
from trt_ext.swap.verdicts import Verdict

CALL = tiny.bare_call(tiny.SHAPE, lambda inputs: 2 * inputs["sample"])


@pytest.fixture
def judged(common_cache, tmp_path):
    template = tiny.engine_for(tiny.unet(), common_cache)

    def make(name, error, engine_ms, profile=tiny.DYNAMIC, **more):
        entry = replace(template, path=tmp_path / f"{name}.engine", profile=profile, **more)
        verdicts.store(entry, "card", tiny.SHAPE, Verdict(error, engine_ms, pytorch_ms=10, tolerance=0.02))
        return entry

    return make


def route(entries, factors=None, conditions="card", again=False, call=CALL, done=None, engine_ms=None):
    """An engine is right with the factor 2, which is the default. One that is timed takes as long as it did before."""
    run = []

    def runner_of(entry):
        run.append(entry)
        return lambda call, precise: (factors or {}).get(entry.id, 2) * call.inputs["sample"]

    with patch.object(
        check, "race", lambda *_: (engine_ms or verdicts.load(run[-1])["card"][tiny.SHAPE].engine_ms, 10)
    ):
        checking = Check(done or Comparisons(), call, "checkpoint", conditions, runner_of)
        return choose(entries, call, checking, measure_again=again, options=Options()).target


def test_todays_graph_comes_first_then_baked_weights_then_the_narrowest_ranges(judged):
    fixed = Profile.fixed(tiny.SHAPE)
    entries = [
        judged("baked", 0.01, 9, fingerprint="weights"),
        judged("fixed", 0.01, 8, fixed),
        judged("any-prompt", 0.01, 7, Profile.any_prompt(tiny.SHAPE)),
        judged("dynamic", 0.01, 6),
        judged("old", 0.01, 5, fixed, fingerprint="weights", revision=1),
    ]
    assert [route(entries[start:][::-1]) for start in range(len(entries))] == entries


def test_an_engine_that_is_wrong_slow_or_for_other_sizes_gives_way_to_the_next(judged):
    entries = [
        judged("slow", 0.01, 12, Profile.fixed(tiny.SHAPE)),
        judged("wrong", 0.04, 1, Profile.any_prompt(tiny.SHAPE)),
        judged("far", 0, 1, Profile.fixed(tiny.SHAPE._replace(tokens=154))),
        judged("sound", 0.01, 5),
    ]
    assert route(entries, {"wrong": 2.08}).id == "sound"


def test_a_shared_engine_that_failed_is_checked_again(judged):
    entry = judged("blamed", 0.8, 5)
    assert route([entry]) == entry
    assert verdicts.load(entry)["card"][tiny.SHAPE].passed


def test_pytorch_wins_where_it_is_faster(judged):
    assert str(route([judged("slow", 0.01, 12)])).endswith("A step takes 10.0 ms against 12.0 ms.")


def test_a_loss_to_pytorch_holds_for_a_while_and_never_past_a_restart(judged, monkeypatch):
    entry, done = judged("disturbed", 0.01, 12), Comparisons()
    assert route([entry], done=done).why is route([entry], done=done, engine_ms=5).why is Why.SLOWER
    assert route([entry], engine_ms=5) == entry
    later = check.time.monotonic() + 3600
    monkeypatch.setattr(check.time, "monotonic", lambda: later)
    assert route([entry], done=done, engine_ms=5) == entry


def test_the_time_of_a_checkpoint_that_failed_says_nothing_of_another(judged):
    entry, done = judged("fine", 0.01, 5), Comparisons()
    assert route([entry], {"fine": 3}, done=done, engine_ms=12).why is Why.WRONG
    assert route([entry], done=replace(done, failed={}), engine_ms=5) == entry


@pytest.mark.parametrize("change", [{}, {"conditions": "another driver"}, {"again": True}])
def test_a_stored_pass_is_never_believed(change, judged):
    assert route([judged("fine", 0.01, 5)], {"fine": 2.1}, **change).why is Why.WRONG


def test_a_result_that_is_not_finite_never_passes(judged):
    assert route([judged("fine", 0.01, 5)], {"fine": torch.nan}, again=True).why is Why.WRONG


def test_nothing_is_judged_against_a_result_that_is_not_finite(judged):
    entry, call = judged("fine", 0.01, 5), replace(CALL, forward=lambda inputs: inputs["sample"] / 0)
    assert route([entry], conditions="new", call=call).why is Why.UNCHECKED
    assert "new" not in verdicts.load(entry)


def test_a_check_that_runs_out_of_memory_is_a_reason(judged):
    def exhausted(inputs):
        raise torch.cuda.OutOfMemoryError

    assert route([judged("fine", 0.01, 5)], call=replace(CALL, forward=exhausted)).why is Why.NO_MEMORY


@pytest.mark.gpu
@pytest.mark.parametrize(("expected_ms", "just_measured", "changed"), [(1e6, False, True), (1e6, True, False)])
def test_real_steps_outdate_a_speed_verdict(expected_ms, just_measured, changed):
    from trt_ext.swap.pace import Pace

    pace = Pace(expected_ms, just_measured)
    for _ in range(50):
        with pace.timing(torch.device("cuda")):
            torch.ones(8, device="cuda")
    torch.cuda.synchronize()
    assert pace.has_changed() is changed


def test_only_a_gtx_16_in_fp32_is_told_to_add_a_flag():
    assert "--all-in-fp16" in wrong_precision("float32", "NVIDIA GeForce GTX 1660 SUPER").detail
    assert wrong_precision("float32", "NVIDIA GeForce RTX 3060").detail == "It uses float32."
    assert wrong_precision("bfloat16", "NVIDIA GeForce GTX 1650").detail == "It uses bfloat16."
