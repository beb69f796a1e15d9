"""An engine whose steps no longer take the time that was measured is timed again."""

from types import SimpleNamespace

import tiny
import torch

from trt_ext.swap import check, comparison, pace, router, swap


class Event:
    def __init__(self, enable_timing):
        self.record, self.query, self.elapsed_time = lambda stream: None, lambda: True, lambda end: 1


def test_after_a_window_of_other_times_it_is_timed_again_and_goes_on(runner, tmp_path, monkeypatch):
    races = []

    def race(on_engine, call):
        races.append(comparison.race(on_engine, call))
        return 1e4, 2e4

    def choose(*given, options, **more):
        return router.choose(*given, options=options._replace(insist=False), **more)

    if runner == "onnxruntime":
        cuda = SimpleNamespace(Event=Event, current_stream=lambda device: None)
        monkeypatch.setattr(pace, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(check, "race", race)
    monkeypatch.setattr(swap, "choose", choose)
    unet = tiny.unet(runner=runner)
    inputs = tiny.Inputs.random(unet, tiny.SHAPE)
    # The first start has just timed it. The second takes that time from the disk, and doubts it.
    for expected in ([1, 1, 1], [1, 2, 2]):
        with tiny.swapped(unet, tmp_path, runner, build=True) as accelerated:
            results = []
            for count in expected:
                results += [tiny.assert_on_engine(accelerated, unet, runner, inputs=inputs) for _ in range(30)]
                assert len(races) == count
        assert all(torch.equal(result, results[0]) for result in results)
