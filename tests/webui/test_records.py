"""The infotext, the status and Measure say only what is true."""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import stand_in
import tiny
import torch
from filelock import FileLock

from trt_ext.engines.profile import Profile, Shape
from trt_ext.runtime.diagnosis import diagnose
from trt_ext.swap import verdicts
from trt_ext.swap.reasons import Why
from trt_ext.webui import catalogue, measure, settings, status
from trt_ext.webui.extension import JOB_ENABLED
from trt_ext.webui.refusals import Refused
from trt_ext.webui.schemas import Fp8Choice, MeasureRequest, StepCachingChoice
from trt_ext.webui.service import Service
from trt_ext.webui.tasks import Cancelled, Task

INTERVAL = settings.STEP_CACHING[0]
COVERED, MISSED = 8, 16  # These are sides of a latent. Each test starts with an engine for the first.
CACHING = {"Step caching": 3, "Step caching from": 0, "Step caching to": 1}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return stand_in.write_checkpoints(tmp_path_factory.mktemp("records") / "models")


@pytest.fixture(scope="module")
def diagnosis():
    return diagnose()


@pytest.fixture(scope="module")
def built():
    """Holds the files of each engine that an earlier test has built."""
    return {}


@pytest.fixture
def host(models, diagnosis, built, reference, tmp_path):
    host = stand_in.StandIn(models, tmp_path / "cache")
    host.extension._diagnosis = diagnosis
    host.unet, host.built = stand_in._load(models / "a.safetensors"), built
    build(host, COVERED)
    return host


def build(host, side):
    host.cache.mkdir(exist_ok=True)
    for name, content in host.built.get(side, {}).items():
        (host.cache / name).write_bytes(content)
    entry = tiny.engine_for(host.unet, host.cache, Profile.any_prompt(Shape(2, side, side, 77)))
    host.built.setdefault(side, {file.name: file.read_bytes() for file in host.cache.glob(f"{entry.id}.*")})


@contextmanager
def job(host, parameters=None, **attributes):
    """A job within a job is part of the same press of Generate, and so are the cells of a grid."""
    p = SimpleNamespace(extra_generation_params={} if parameters is None else parameters, **attributes)
    with torch.no_grad(), host.extension.processing(p):
        yield p


def sample(host, p, side=COVERED, hires=False, steps=(900, 600, 300)):
    noise = torch.Generator().manual_seed(0)
    x, context = torch.randn(2, 4, side, side, generator=noise), torch.randn(2, 77, 768, generator=noise)
    p.is_hr_pass = hires
    with host.extension.sampling(p):
        for timestep in steps:
            x = x - 0.5 * host.unet(x, torch.full((2,), float(timestep)), context)
    return x


def detail(host, side=COVERED, by_adetailer=True):
    with job(host, _ad_inner=by_adetailer) as inner:
        return sample(host, inner, side)


def said(p):
    return {key: value for key, value in p.extra_generation_params.items() if "runner" not in key}


def paste(host, parameters):
    """Does what the hosts do with an infotext, which holds only text."""
    pasted = {"Steps": "3"} | {key: str(value) for key, value in parameters.items()}
    host.extension.complete_pasted(pasted)
    for setting in settings.SETTINGS:
        if (text := pasted.get(setting.infotext)) is not None:
            host.options[setting.key] = False if text == "False" else type(setting.default)(text)


@pytest.mark.parametrize("missed", [(), ("first",), ("hires",), ("detail",), ("first", "hires", "detail")], ids=str)
def test_a_pasted_infotext_gives_the_same_picture_once_the_missing_engine_is_there(host, missed):
    def picture():
        host.jobs += 1
        first, hires, face = (MISSED if stage in missed else COVERED for stage in ("first", "hires", "detail"))
        with job(host) as p:
            return [sample(host, p, first), sample(host, p, hires, hires=True), detail(host, face)], p

    host.options[INTERVAL] = 3.0  # The API lets a float through.
    before, p = picture()
    assert ("Step caching" in said(p)) == (len(missed) < 3)
    build(host, MISSED)
    host.options[INTERVAL] = 2
    paste(host, p.extra_generation_params)
    after, again = picture()
    assert "PyTorch" not in str(again.extra_generation_params)
    assert said(again) == said(p)
    for one, other in zip(before, after, strict=True):
        torch.testing.assert_close(one, other, atol=1e-3, rtol=0)


def test_step_caching_is_not_recorded_where_no_call_was_cached(host):
    host.options[INTERVAL] = 3
    with job(host) as p:
        sample(host, p, steps=(900,))
    assert said(p) == {}


def test_a_pass_that_ran_partly_on_pytorch_records_what_was_cached(host):
    host.options[INTERVAL] = 3
    with job(host) as p, host.extension.sampling(p):
        for timestep, side in ((900, COVERED), (600, COVERED), (300, MISSED)):
            host.unet(torch.ones(2, 4, side, side), torch.full((2,), float(timestep)), torch.ones(2, 77, 768))
    assert said(p) == CACHING | {"Cached calls": 1}
    assert p.extra_generation_params["UNet runner"].endswith(" x2 + PyTorch (not covered) x1")


def test_a_change_in_mid_job_waits_for_the_next_job(host):
    host.options[INTERVAL] = 3
    with job(host) as p:
        sample(host, p)
        host.options[INTERVAL] = 1
        sample(host, p, hires=True)
    assert said(p) == CACHING | {"Cached calls": 2, "Hires Cached calls": 2}


def test_fp8_stays_out_of_a_pass_that_did_without_it(host):
    host.options |= {settings.FP8: True, settings.PREPARATION: settings.WAIT}
    with job(host) as p:
        sample(host, p, steps=(900,))
        host.options[settings.ENABLED] = False
        sample(host, p, hires=True, steps=(900,))
    assert said(p) == {"FP8": True, "Without FP8": "Hires"}
    host.options[settings.ENABLED] = True
    paste(host, p.extra_generation_params)
    with job(host) as again:
        sample(host, again, steps=(900,))
        sample(host, again, hires=True, steps=(900,))
    assert ["FP8" in again.extra_generation_params[key] for key in ("UNet runner", "Hires UNet runner")] == [1, 0]
    paste(host, {"FP8": True})
    assert host.options[settings.WITHOUT_FP8] == ""


def test_a_cell_of_a_grid_keeps_nothing_of_the_previous_cell(host):
    host.options[INTERVAL], shared = 3, {"Theirs": 1}
    with job(host, shared) as p:
        sample(host, p)
        sample(host, p, hires=True)
        detail(host)
    assert said(p) == CACHING | {"Theirs": 1, "Cached calls": 2, "Hires Cached calls": 2, "ADetailer Cached calls": 2}
    with job(host, shared, **{JOB_ENABLED: False}) as p:
        sample(host, p)
    assert shared == {"Theirs": 1}


def test_a_batch_keeps_nothing_of_the_previous_batch(host):
    host.options[INTERVAL] = 3
    with job(host, iteration=0) as p:
        sample(host, p, MISSED)
        sample(host, p, hires=True)
        p.iteration = 1
        sample(host, p, MISSED)
        assert p.extra_generation_params == {"UNet runner": "PyTorch (not covered)"}  # It may be saved now.


@pytest.mark.parametrize("stage", ["ADetailer", "Inner"])
def test_a_picture_without_a_face_keeps_nothing_of_its_neighbour_in_the_batch(host, stage):
    host.options[INTERVAL] = 3
    with job(host) as p:
        sample(host, p, MISSED)
        with host.extension.retouching(p):
            detail(host, by_adetailer=stage == "ADetailer")
        assert said(p) == CACHING | {"Cached calls": 0, f"{stage} Cached calls": 2, "Without step caching": "First"}
        with host.extension.retouching(p):
            assert p.extra_generation_params == {"UNet runner": "PyTorch (not covered)"}


def run_grid(host, *cells):
    host.jobs += 1
    for side, enabled in cells:
        with job(host, **{JOB_ENABLED: enabled}) as p:
            sample(host, p, side, steps=(900,))


def test_the_status_counts_every_cell_of_a_grid(host):
    service, on, off = Service(host.extension), (COVERED, True), (COVERED, False)

    def after(*cells):
        run_grid(host, *cells)
        return service.status().state, service.status().reason

    assert after(on) == ("engine", "")
    assert after(off, off)[0] == "pytorch"
    assert after(off, on) == ("mixed", status.SWITCHED_OFF)
    assert after(on) == ("engine", "")


def test_the_status_remembers_the_first_cell_of_a_large_grid(host):
    run_grid(host, (MISSED, True), *[(COVERED, True)] * 20)
    assert Service(host.extension).status().state == "mixed"


def test_a_build_does_not_turn_a_job_into_one_that_ran_on_engines(host):
    service = Service(host.extension)
    run_grid(host, (MISSED, True), (COVERED, True))
    build(host, MISSED)
    assert service.status().state == "ready"


def test_the_status_tells_of_a_refiner_without_an_engine(host):
    base = host.unet
    with job(host) as p:
        sample(host, p, steps=(900,))
        host.unet = type(base)(**stand_in.CONFIG | {"layers_per_block": 2}).eval().requires_grad_(False)
        sample(host, p, hires=True, steps=(900,))
    found = Service(host.extension).status()
    assert (found.state, found.reason) == ("mixed", Why.NO_ENGINE.value)


def gain(host, *sides):
    """Makes a picture with three steps at each side. Returns its speed-up, and the seconds saved since the start."""
    host.jobs += 1
    with job(host) as p:
        for side in sides:
            sample(host, p, side)
    found = Service(host.extension).status().gain
    return found.speedup, found.saved_seconds


def retime(host, side, engine_ms, pytorch_ms):
    """Puts known times in the place of those that the check took, under the conditions that it stored."""
    entry = host.extension.controller().cache.entries()[-1]
    for conditions, by_shape in list(verdicts.load(entry).items())[:1]:
        verdict = by_shape[shape := Shape(2, side, side, 77)]._replace(engine_ms=engine_ms, pytorch_ms=pytorch_ms)
        verdicts.store(entry, conditions, shape, verdict)
        verdicts.store(entry, "another card", shape._replace(width=side + 1, height=side + 1), verdict)
    return entry


def test_the_gain_is_that_of_the_times_at_the_very_shapes_that_ran(host):
    assert gain(host, MISSED) == (None, None)
    delete_engines(host)
    tiny.engine_for(host.unet, host.cache, Profile.default("sd1"))
    _, before = gain(host, COVERED, 4 * COVERED)
    retime(host, COVERED, 10, 40)
    retime(host, 4 * COVERED, 90, 110)
    assert gain(host, COVERED) == (4, pytest.approx(before + 0.09))
    assert gain(host, COVERED, 4 * COVERED) == (1.5, pytest.approx(before + 0.24))
    # The next size is of the same class, so it runs without being timed on this machine.
    assert gain(host, COVERED, COVERED + 1) == (None, pytest.approx(before + 0.33))


@pytest.mark.parametrize("how", ["step caching", "precise kernels", "on PyTorch"])
def test_steps_that_were_never_timed_show_no_gain(host, how):
    speedup, before = gain(host, COVERED)
    assert speedup > 0
    if how == "step caching":
        host.options[INTERVAL] = 3
    elif how == "precise kernels":
        verdicts.note_need_of_precision(host.extension.controller().cache.entries()[0], "some weights")
    assert gain(host, MISSED if how == "on PyTorch" else COVERED) == (None, before)


def test_a_sampler_within_a_sampler_is_counted_once(host):
    _, before = gain(host, COVERED)
    retime(host, COVERED, 10, 40)
    with job(host) as p, host.extension.sampling(p):
        sample(host, p)
    assert Service(host.extension).status().gain.saved_seconds == pytest.approx(before + 0.09)


def test_a_choice_that_the_running_job_would_undo_is_refused(host):
    service = Service(host.extension)
    with job(host, override_settings={INTERVAL: 2}), job(host, _ad_inner=True):
        with pytest.raises(Refused, match="would undo the change"):
            service.set_step_caching(StepCachingChoice(interval=4))
        service.set_fp8(Fp8Choice(enabled=True))
    assert (host.options[INTERVAL], host.options[settings.FP8]) == (1, True)


def measured(host, before_timed_job=lambda: None, side=COVERED):
    """Calls `before_timed_job` each time that the engine's job is about to be timed."""
    task, generate = Task("measure"), host.generate

    def disturbed(arguments, attributes):
        if task.phase == measure.TIMING and attributes[JOB_ENABLED]:
            before_timed_job()
        return generate(arguments, attributes)

    host.generate = disturbed
    return measure.measure(host.extension, MeasureRequest(width=8 * side, height=8 * side, steps=2), task)


@pytest.fixture
def one_model(host, monkeypatch):
    """Real hosts keep their model from one job to the next."""
    monkeypatch.setattr(stand_in, "_load", lambda path: host.unet)


def forget_checks(host):
    host.extension.controller().switch_off()
    for file in host.cache.glob("*.verdicts"):
        file.unlink()


def delete_engines(host):
    cache = host.extension.controller().cache
    for entry in cache.entries():
        cache.remove(entry.id)


def change_step_caching(host):
    host.options[INTERVAL] = 3 - host.options[INTERVAL]


@pytest.mark.parametrize("disturb", [forget_checks, delete_engines, change_step_caching])
def test_measure_gives_no_ratio_for_a_disturbed_job(host, one_model, disturb):
    result = measured(host, lambda: disturb(host))
    assert result.speedup is None
    assert result.reason == measure.DISTURBED


def test_measure_times_again_after_one_disturbance(host, one_model):
    attempts = []
    result = measured(host, lambda: attempts.append(attempts or forget_checks(host)))
    assert (len(attempts), result.reason) == (2, "")
    assert result.speedup == result.pytorch.seconds / result.engine.seconds


def test_measure_keeps_its_engine_loaded_while_the_switch_is_off(host, one_model, monkeypatch):
    host.options[settings.ENABLED], unloads, seen = False, [], []
    monkeypatch.setattr(host.extension.controller(), "switch_off", lambda: unloads.append(True))
    assert measured(host, lambda: seen.append(len(unloads))).speedup
    assert (seen, len(unloads)) == ([0], 1)


def test_cancelling_the_build_cancels_measure(host, one_model):
    build(host, MISSED)
    controller = host.extension.controller()
    queue, entry = controller.preparer.queue, controller.cache.entries()[0]
    delete_engines(host)

    def cancel(lock):
        with lock:
            held.set()
            while not queue.builds():
                time.sleep(0.01)
            queue.cancel(queue.builds()[0].id)

    held = threading.Event()
    thread = threading.Thread(target=cancel, args=[FileLock(entry.path.with_suffix(".lock"))])
    thread.start()
    held.wait()
    with pytest.raises(Cancelled):
        measured(host, side=entry.profile.width.opt)
    thread.join()
    assert [build.state for build in queue.builds()] == ["cancelled"]


def test_measure_waits_for_another_build_before_it_times(host, one_model):
    service, states = Service(host.extension), []
    queue = host.extension.controller().preparer.queue
    service.library().build(catalogue.find(host, None), Profile.fixed(Shape(2, 24, 24, 77)), False)
    assert measured(host, lambda: states.extend(build.state for build in queue.builds())).speedup
    assert states == ["done"]
    assert service.status().gain.saved_seconds is None


def test_a_job_that_ran_block_by_block_gives_its_share_and_names_the_extension(host):
    host.add_regions()
    host.options[INTERVAL] = 3
    with job(host) as p:
        result = sample(host, p)
    found = Service(host.extension).status()
    with job(host, **{JOB_ENABLED: False}) as off:
        assert torch.allclose(result, sample(host, off), atol=1e-4)
    assert (found.state, found.culprits, found.gain.speedup) == ("mixed", ["sd-regions"], None)
    assert 0.5 < found.share < 0.99 and "attn2 has its forward replaced by the extension sd-regions" in found.detail
    runner = f"{found.runner} {found.engines[0]} {found.share:.0%} with PyTorch (sd-regions)"
    assert p.extra_generation_params == {"UNet runner": runner}


def test_a_patched_job_orders_the_plain_engine(host):
    host.options[settings.PREPARATION] = settings.WAIT
    host.unet.conv_in.register_forward_hook(lambda module, args, result: -result)
    with job(host) as p:
        sample(host, p, MISSED)
    assert p.extra_generation_params["UNet runner"].endswith("99% with PyTorch (modified)")
