"""A kernel wins only with the right result, and a timing that says nothing of another day is not kept."""

import pytest
import torch
from cpu_pieces import Stopwatch

from trt_ext.engines.capture import BrokenCapture
from trt_ext.engines.contest import compete

RIGHT = torch.arange(1.0, 9.0)


def later_is_faster():
    return Stopwatch(lambda index: 1 / (1 + index))


def raising(error):
    def work():
        raise error

    return work


def test_the_fastest_comes_first_and_one_that_is_wrong_or_missing_is_left_out():
    works = {
        "missing": raising(AttributeError("no such operator")),
        "plain": RIGHT.clone,
        "rounded": lambda: RIGHT * 1.01,
        "wrong": lambda: RIGHT.flip(0),
        "overflowing": lambda: RIGHT / 0,
    }
    assert compete(works, later_is_faster()) == (["rounded", "plain"], False)


def test_a_kernel_that_a_graph_does_not_record_is_left_out_however_fast():
    out, stopwatch = torch.empty(2**21), later_is_faster()  # One of this size is not repeated within its graph.
    launches = iter([True, True])  # It runs when it is called and when it is captured, but never in a replay.
    works = {
        "plain": lambda: torch.ones(2**21),
        "on another stream": lambda: out.fill_(1) if next(launches, False) else out,
    }
    assert compete(works, stopwatch).ranking == ["plain"]


@pytest.mark.parametrize("always", [False, True])
def test_a_large_result_stays_out_of_the_graphs_pool_unless_it_must_be_recorded(always):
    stopwatch, recorded = later_is_faster(), []
    stopwatch.record = lambda work: recorded.append(work) or work
    assert compete({"large": lambda: torch.ones(2**23 + 1)}, stopwatch, always).ranking == ["large"]
    assert len(recorded) == always


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError(), BrokenCapture("Try again.")])
def test_a_choice_forced_by_a_full_card_or_another_thread_is_not_for_good(error):
    class Failing(Stopwatch):
        def record(self, work):
            if self.timed:
                raise error
            return super().record(work)

    assert compete({"plain": RIGHT.clone, "other": RIGHT.clone}, Failing(lambda _: 1)) == (["plain"], True)


def test_a_first_kernel_that_is_not_finite_does_not_judge_the_others():
    assert compete({"plain": lambda: RIGHT / 0, "other": RIGHT.clone}, later_is_faster()) == (["other"], False)


def test_operands_that_are_not_finite_decide_nothing():
    assert compete(dict.fromkeys("ab", lambda: RIGHT / 0), later_is_faster()) == ([], True)
