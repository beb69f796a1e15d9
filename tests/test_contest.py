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
    class Graphs(Stopwatch):
        def record(self, work):
            work()
            return work if not self.timed else lambda: None

    assert compete({"plain": RIGHT.clone, "on another stream": RIGHT.clone}, Graphs(lambda n: 1 - n)).ranking == [
        "plain"
    ]


@pytest.mark.parametrize("error", [torch.cuda.OutOfMemoryError(), BrokenCapture("Try again.")])
def test_a_choice_forced_by_a_full_card_or_another_thread_is_not_for_good(error):
    class Failing(Stopwatch):
        def record(self, work):
            if self.timed:
                raise error
            return super().record(work)

    assert compete({"plain": RIGHT.clone, "other": RIGHT.clone}, Failing(lambda _: 1)) == (["plain"], True)


def test_operands_that_are_not_finite_decide_nothing_for_good():
    assert compete({"plain": lambda: RIGHT / 0, "other": RIGHT.clone}, later_is_faster()) == (["plain"], True)
