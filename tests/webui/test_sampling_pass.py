"""What happens around a sampling pass, and what its infotext then says."""

import gc
import runpy
import weakref
from types import SimpleNamespace

import pytest
import stand_in
import tiny
import torch
from diffusers.models.attention import BasicTransformerBlock

from trt_ext.engines.profile import Profile, Shape
from trt_ext.hosts.ldm import DenoiserTranslator
from trt_ext.models.table import CONTROLNET
from trt_ext.swap import fp8
from trt_ext.swap.reasons import Reason, Why
from trt_ext.swap.watch import Watch
from trt_ext.webui import janitor, settings
from trt_ext.webui.infotext import UNET_KEY
from trt_ext.webui.preparer import Preparer

INPUTS = (torch.ones(2, 4, 8, 8), torch.ones(2), torch.ones(2, 77, 768))


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return stand_in.write_checkpoints(tmp_path_factory.mktemp("pass") / "models")


@pytest.fixture
def host(models, reference, tmp_path):
    host = stand_in.StandIn(models, tmp_path / "cache")
    host.unet = stand_in._load(models / "a.safetensors")
    return host


def infotext(host, sample):
    job = SimpleNamespace(extra_generation_params={})
    with torch.no_grad(), host.extension.sampling(job):
        sample()
    return job.extra_generation_params.get(UNET_KEY)


def step(host):
    host.extension.step()
    host.unet(*INPUTS)


def test_a_refiner_from_the_first_step_on_blames_nobody_and_frees_the_base(host, models):
    base = weakref.ref(host.unet)

    def refine():
        host.unet = stand_in._load(models / "b.safetensors")
        step(host)
        gc.collect()
        assert base() is None

    assert infotext(host, refine) == "PyTorch (no engine)"


def test_the_parts_of_a_patched_network_are_not_inspected_again_at_each_pass(host, monkeypatch):
    host.options[settings.PREPARATION] = settings.WAIT
    host.add_regions()
    assert "% with PyTorch (sd-regions)" in infotext(host, lambda: step(host))
    made, own = [], Watch.__init__
    monkeypatch.setattr(Watch, "__init__", lambda watch, *given: made.append(watch) or own(watch, *given))
    assert "% with PyTorch (sd-regions)" in infotext(host, lambda: step(host))
    assert not made


def test_while_the_first_engine_is_built_a_pass_looks_at_the_network_once(host, monkeypatch):
    host.options[settings.PREPARATION] = settings.BACKGROUND
    ordered, looks, own = [], [], Watch.look
    monkeypatch.setattr(Preparer, "cover", lambda self, need: ordered.append(need))
    monkeypatch.setattr(Watch, "look", lambda watch: looks.append(watch) or own(watch))
    for passes in (1, 2):
        assert infotext(host, lambda: [step(host) for _ in range(3)]) == "PyTorch (no engine)"
        assert (len(ordered), len(looks)) == (passes, passes)
    assert host.extension.controller().calls["pytorch"] == 6


def test_a_step_that_lacks_its_engine_does_not_keep_the_others_from_theirs(host, monkeypatch):
    host.options[settings.PREPARATION] = settings.BACKGROUND
    monkeypatch.setattr(Preparer, "cover", lambda self, need: None)
    baked = tiny.engine_for(host.unet, host.cache, Profile.fixed(Shape(2, 8, 8, 77)), baked=True)

    def sample():
        with host.unet.conv_in.register_forward_hook(lambda *_: None):
            step(host)
        step(host)

    infotext(host, sample)
    assert host.extension.controller().calls == {"pytorch": 1, baked.id: 1}


def test_an_extension_that_goes_round_the_unets_forward_is_reported(host):
    assert infotext(host, host.extension.step) == "PyTorch (modified)"


def test_an_unsupported_model_gets_no_hook_build_or_infotext(host):
    host.unet, host.options[settings.PREPARATION] = torch.nn.Linear(1, 1), settings.BACKGROUND
    attributes, during = set(vars(host.unet)), []
    assert infotext(host, lambda: during.append(set(vars(host.unet)))) is None
    assert during == [attributes]
    assert host.extension.controller().preparer.queue.builds() == []


def test_switching_off_within_a_pass_takes_effect_at_its_end(host):
    host.options[settings.PREPARATION] = settings.BACKGROUND
    attributes, queue = set(vars(host.unet)), host.extension.controller().preparer.queue
    queue.pause(True)

    def switch_off():
        step(host)
        host.options[settings.ENABLED] = False
        host.extension.apply_switch(keep_builds=True)
        step(host)

    assert infotext(host, switch_off) == "PyTorch (no engine)"
    assert set(vars(host.unet)) == attributes
    assert [build.state for build in queue.builds()] == ["cancelled"]


@pytest.mark.parametrize("host_does", ["offload", "unload"])
def test_a_baked_engine_is_unloaded_when_the_hosts_own_model_goes(host, host_does, monkeypatch):
    monkeypatch.setattr(janitor, "_POLL_SECONDS", 0.01)
    entry = tiny.engine_for(host.unet, host.cache, Profile.fixed(Shape(2, 8, 8, 77)), baked=True)
    controller = host.extension.controller()
    assert entry.id in infotext(host, lambda: step(host))
    thread = controller.janitor.thread
    thread.join(0.2)
    assert controller.swap.holds_weights
    host.unet = host.unet.to("meta") if host_does == "offload" else None
    thread.join()
    assert not controller.swap.holds_weights


def test_a_failing_pass_leaves_no_hook(host):
    with pytest.raises(ZeroDivisionError):
        infotext(host, lambda: 1 / 0)
    assert "forward" not in vars(host.unet)


def test_a_failure_while_attaching_leaves_no_hook_and_the_job_goes_on(host, monkeypatch):
    broken = SimpleNamespace(module=torch.nn.Identity(), model=CONTROLNET, new_watch=lambda: 1 / 0)
    monkeypatch.setattr(DenoiserTranslator, "controlnets", lambda translator: [broken])
    hooked = []
    assert infotext(host, lambda: (step(host), hooked.append("forward" in vars(host.unet)))) == "PyTorch (modified)"
    assert hooked == [False]


def test_an_extensions_patch_under_a_decorator_is_named_after_its_folder(host, monkeypatch, caplog):
    host.options[settings.PREPARATION] = settings.WAIT
    assert infotext(host, lambda: step(host)).startswith("ONNX Runtime")
    script = host.cache.parent / "extensions" / "sharpen" / "scripts" / "a.py"
    script.parent.mkdir(parents=True)
    script.write_text("def patched(own):\n    return lambda *args, **kwargs: 1.001 * own(*args, **kwargs)\n")
    forward = runpy.run_path(str(script))["patched"](BasicTransformerBlock.forward)
    monkeypatch.setattr(BasicTransformerBlock, "forward", torch.no_grad()(forward))
    assert infotext(host, lambda: step(host)).endswith("% with PyTorch (sharpen)")
    assert "BasicTransformerBlock.forward is replaced by the extension sharpen." in caplog.text


def test_step_caching_is_recorded_ends_with_its_pass_and_is_switched_off_by_a_plain_infotext(host, caplog):
    host.options |= {settings.PREPARATION: settings.WAIT, settings.STEP_CACHING[0]: 3}
    job = SimpleNamespace(extra_generation_params={}, is_hr_pass=False)

    def sample(*timesteps):
        with torch.no_grad(), host.extension.sampling(job):
            for timestep in timesteps:
                host.unet(INPUTS[0], timestep * INPUTS[1], INPUTS[2])
        return {key: value for key, value in job.extra_generation_params.items() if "runner" not in key}

    recorded = {"Step caching": 3, "Step caching from": 0, "Step caching to": 1, "Cached calls": 1}
    assert sample(900, 800) == recorded
    job.is_hr_pass = True
    assert sample(700) == recorded | {"Hires Cached calls": 0}
    pasted = {"Steps": "20"}
    host.extension.complete_pasted(pasted)
    assert pasted == {"Steps": "20", "Step caching": "1"}
    host.options[settings.STEP_CACHING[0]], job.extra_generation_params = "often", {"Step caching": 3}
    assert sample(900, 800) == {}
    assert "Step caching is off. The interval of step caching is 'often'" in caplog.text


def test_fp8_is_recorded_only_for_a_picture_that_had_it(host):
    host.options[settings.PREPARATION], parameters = settings.WAIT, {}  # shared, as by the jobs of a grid

    def sample(wanted, **attributes):
        host.options[settings.FP8] = wanted
        with (
            torch.no_grad(),
            host.extension.sampling(SimpleNamespace(**{"extra_generation_params": parameters} | attributes)),
        ):
            step(host)
            host.options[settings.FP8] = not wanted  # too late for this pass
            step(host)
        return parameters.get("FP8")

    assert sample(True) is True
    (entry,) = host.extension.controller().cache.entries()  # a job waits for no plain engine
    assert parameters[UNET_KEY] == f"ONNX Runtime (reference) FP8 {entry.id}"
    assert sample(False, is_hr_pass=True) is True
    assert "FP8" not in parameters[f"Hires {UNET_KEY}"]
    assert sample(False, _ad_inner=True) is True
    assert sample(False) is None
    assert sample(True, is_hr_pass=True) is True
    assert sample(True, **{settings.ENABLED: False}) is None
    assert sample("False") is None
    assert sample(True, _ad_inner=True, extra_generation_params={}) is True
    with host.extension.processing(SimpleNamespace(extra_generation_params=parameters)):
        assert sample(False, is_hr_pass=True) is None


def test_in_the_background_both_engines_are_built_and_the_plain_one_serves_meanwhile(host):
    host.options |= {settings.PREPARATION: settings.BACKGROUND, settings.FP8: True}
    entry = tiny.engine_for(host.unet, host.cache, Profile.fixed(Shape(2, 8, 8, 77)))
    queue = host.extension.controller().preparer.queue
    queue.pause(True)
    assert infotext(host, lambda: step(host)) == f"ONNX Runtime (reference) {entry.id}"
    assert [build.architecture.features.fp8 for build in queue.builds()] == [True, False]
    queue.drop_automatic()


def test_a_job_on_an_older_card_waits_only_for_the_plain_engine(host, monkeypatch):
    monkeypatch.setattr(fp8, "refusal", lambda runner, device: Reason(Why.NO_FP8))
    host.options |= {settings.PREPARATION: settings.WAIT, settings.FP8: True}
    _, parameters = host.generate({"width": 64, "height": 64, "steps": 1}, {})
    (entry,) = host.extension.controller().cache.entries()
    assert (entry.purpose, parameters) == ([], {UNET_KEY: f"ONNX Runtime (reference) {entry.id}"})


def test_an_infotext_without_fp8_switches_it_off(host):
    host.options[settings.FP8] = True
    for pasted, added in (({"Steps": "20"}, {"FP8": "False"}), ({"Steps": "20", "FP8": "True"}, {}), ({}, {})):
        host.extension.complete_pasted(completed := dict(pasted))
        assert completed == pasted | added
