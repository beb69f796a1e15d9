"""The routes, over the real cache, queue and swap."""

import base64
import json
import math
import os
import shutil
import sys
import time

import onnx
import pytest
import stand_in
import torch
from old_extension import STATIC, leave
from routes_client import JOB, REFERENCE, Site, assert_refused, fixed
from stand_in import FIRST, FLUX, SECOND, StandIn, write_checkpoints

from trt_ext.engines.cache import Weights
from trt_ext.engines.choices import Choices, case_of
from trt_ext.files import sealed, unsealed
from trt_ext.runtime import stamp
from trt_ext.runtime.diagnosis import diagnose
from trt_ext.runtime.gpu import Gpu
from trt_ext.runtime.problems import MESSAGES
from trt_ext.swap import fp8, weights
from trt_ext.swap.reasons import Why
from trt_ext.webui import access, settings
from trt_ext.webui.inputs import Rule
from trt_ext.webui.refusals import Refusal
from trt_ext.webui.service import NOT_MENDED


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return write_checkpoints(tmp_path_factory.mktemp("host") / "models")


@pytest.fixture(scope="module")
def diagnosis():
    return diagnose()


@pytest.fixture
def make_site(models, tmp_path, diagnosis):
    def make(**options):
        host = StandIn(models, tmp_path / "engines", **options)
        host.extension._diagnosis = diagnosis  # the real one, made once
        return Site(host)

    return make


@pytest.fixture
def site(make_site, reference):
    return make_site()


def test_status_follows_the_cache_the_jobs_and_the_switch(site):
    def state():
        status = site.get("status")
        return status["state"], status["runner"], status["reason"]

    assert state() == ("pytorch", "PyTorch", Why.NO_ENGINE.value)
    site.host.generate(JOB, {})
    engine = site.build()
    assert state() == ("ready", REFERENCE, "")
    site.host.generate(JOB, {})
    assert state() == ("engine", REFERENCE, "")
    assert site.get("status")["calls"] == {"pytorch": 1, engine: 1}
    (listed,) = site.get("engines")["engines"]
    assert (listed["ranges"], listed["kind"], listed["speeds"][0]["passed"]) == (fixed(), "shared", True)
    site.host.selected = FLUX
    assert state() == ("unsupported", "PyTorch", Why.UNSUPPORTED.value)
    site.host.selected = FIRST
    assert site.client.delete(f"engines/{engine}").json() == {"removed": [engine]}
    assert state() == ("pytorch", "PyTorch", Why.NO_ENGINE.value)
    site.host.options[settings.ENABLED] = False
    assert state()[0] == "off"


def test_a_unet_of_an_unknown_kind_stays_unsupported_after_a_job(site, monkeypatch):
    unet = stand_in._load(site.host.files[FIRST])
    unet.extra = torch.nn.Linear(1, 1)
    monkeypatch.setattr(stand_in, "_load", lambda path: unet)
    for selected, state in ((FIRST, "pytorch"), (FLUX, "unsupported")):
        site.host.selected = selected
        site.host.generate(JOB, {})
        assert [site.get("status")[key] for key in ("state", "reason")] == [state, Why.MODIFIED.value]


def test_a_transformer_gets_its_one_engine_and_nothing_else(site, tmp_path):
    site.host.files[FLUX], site.host.selected = stand_in.write_transformer(tmp_path / FLUX), FLUX
    info = site.get(f"checkpoints/{site.id_of(FLUX)}")
    assert (info["family"], info["presets"], site.get("status")["reason"]) == ("flux", [], Why.NO_ENGINE.value)
    for path, body in [("builds", {"ranges": fixed()}), ("builds", {"baked": True}), ("tasks/export", {})]:
        assert_refused(site.post(path, **body), Refusal.ONE_ENGINE)
    engine = site.build(ranges=None)
    assert (site.serving(FLUX), site.serving(FIRST), site.get("status")["state"]) == ([engine], [], "ready")
    rebuilt = site.ended(site.post(f"engines/{engine}/rebuild"))
    assert (rebuilt["state"], site.serving(FLUX)) == ("done", [engine])


def test_a_full_queue_refuses_a_rebuild_and_keeps_its_engine(site):
    engine, queue = site.build(), site.host.extension.controller().preparer.queue
    queue.pause(True)
    for index in range(100):
        site.post("builds", ranges=fixed(width=72 + 8 * index)).raise_for_status()
    assert_refused(site.post(f"engines/{engine}/rebuild"), Refusal.QUEUE_FULL)
    assert site.serving(FIRST) == [engine]
    for build in queue.builds():
        queue.cancel(build.id)


def test_a_missed_size_gets_an_engine(site):
    assert_refused(site.post("builds/missed"), Refusal.NOTHING_MISSED)
    site.build()
    small = JOB | {"width": 48}  # below the default ranges too
    site.host.generate(small, {})
    assert site.get("status")["missed"] == fixed(width=48)
    engine = site.ended(site.post("builds/missed"))["engine"]
    assert site.get("status")["missed"] is None
    assert site.host.generate(small, {})[1] == {"UNet runner": f"{REFERENCE} {engine}"}


def test_a_baked_engine_follows_the_weights_and_not_the_name(site, models, tmp_path, monkeypatch):
    files = site.host.files
    files[FIRST] = path = shutil.copy(files[FIRST], tmp_path / "mine.safetensors")
    baked, shared = site.build(baked=True), site.build()
    assert (site.serving(FIRST), site.serving(SECOND)) == ([baked, shared], [shared])
    assert_refused(site.post(f"engines/{baked}/rebuild", checkpoint=site.id_of(SECOND)), Refusal.OTHER_CHECKPOINT)

    files["moved"] = shutil.copy(path, tmp_path / "moved.safetensors")
    before = path.stat()
    shutil.copy(models / "b.safetensors", path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1000))
    readings, of = [], Weights.of
    monkeypatch.setattr(Weights, "of", lambda checkpoint: readings.append(checkpoint.path.name) or of(checkpoint))
    site.get("status")
    assert not readings
    for _ in range(2):
        assert (site.serving("moved"), site.serving(FIRST)) == ([baked, shared], [shared])
    assert readings == ["moved.safetensors", "mine.safetensors"]


def test_a_bake_past_the_budget_is_refused_and_its_cost_was_shown(site):
    cost = site.get(f"checkpoints/{site.id_of(FIRST)}")["baked_bytes"]
    site.host.options[settings.BUDGET] = 1.5 * cost / 1e9
    site.post("builds/pause", paused=True)
    first = site.post("builds", baked=True)
    assert_refused(site.post("builds", baked=True, checkpoint=site.id_of(SECOND)), Refusal.OVER_BUDGET)
    site.post("builds/pause", paused=False)
    engine = site.ended(first)["engine"]
    assert site.get("engines")["bytes"] == pytest.approx(cost, rel=0.05)
    assert_refused(site.post("builds", baked=True, checkpoint=site.id_of(SECOND)), Refusal.OVER_BUDGET)
    assert site.ended(site.post(f"engines/{engine}/rebuild"))["engine"] == engine


def test_real_tensorrt_engines_go_stale_and_are_rebuilt_or_removed(make_site):
    site = make_site()
    engine = site.build()
    assert site.get("engines")["engines"][0]["runner"] == "TensorRT"
    metadata = unsealed(json.loads((site.host.cache / f"{engine}.json").read_bytes()))
    metadata["toolchain"]["library"] = "tensorrt-rtx 1.0.0"
    for old in ("a" * 12, "b" * 12):
        shutil.copy(site.host.cache / f"{engine}.engine", site.host.cache / f"{old}.engine")
        (site.host.cache / f"{old}.json").write_text(json.dumps(sealed(metadata)))
    stale = {found["id"]: found["stale"] for found in site.get("engines")["engines"]}
    assert stale[engine] is None
    assert "built for tensorrt-rtx 1.0.0" in stale["a" * 12]
    assert site.ended(site.post(f"engines/{'a' * 12}/rebuild"))["engine"] == engine
    assert site.client.delete("engines/stale").json() == {"removed": ["b" * 12]}
    assert site.serving(FIRST) == [engine]


def test_export_writes_a_valid_model(site):
    (path,) = site.ended(site.post("tasks/export", checkpoint=site.id_of(SECOND)))["lines"]
    assert path.startswith(str(site.host.cache))
    onnx.checker.check_model(path)
    assert site.post("tasks/export", checkpoint=site.id_of(FLUX)).status_code == 422


def test_measure_waits_for_the_queue_can_be_cancelled_and_works_while_switched_off(site):
    assert_refused(site.client.get("measurement"), Refusal.NO_MEASUREMENT)
    with site.host.lock:
        waiting = site.post("tasks/measure", **JOB)
        assert_refused(site.post("tasks/measure", **JOB), Refusal.BUSY)
        site.post("tasks/measure/cancel").raise_for_status()
        assert not site.host.stopped  # the running job is somebody else's
    assert (site.ended(waiting)["state"], site.host.jobs) == ("cancelled", 0)
    site.host.options[settings.ENABLED] = False
    assert site.ended(site.post("tasks/measure", **JOB))["state"] == "done"
    result = site.get("measurement")
    assert (result["pytorch"]["runner"], result["engine"]["runner"]) == (
        "PyTorch",
        f"{REFERENCE} {site.serving(FIRST)[0]}",
    )
    assert result["speedup"] == result["pytorch"]["seconds"] / result["engine"]["seconds"]
    assert result["difference"] < 0.1


def test_step_caching_is_stored_and_measured(site):
    for wrong in ({"interval": 11}, {"interval": 2, "start": 0.9, "end": 0.1}):
        assert site.post("step-caching", **wrong).status_code == 422
    assert site.get("status")["step_caching"]["interval"] == 1
    site.post("step-caching", interval=2).raise_for_status()
    assert site.get("status")["step_caching"] == {"interval": 2, "start": 0, "end": 1}
    assert site.ended(site.post("tasks/measure", **JOB | {"steps": 4}))["state"] == "done"
    result = site.get("measurement")
    assert (result["pytorch"]["cached_calls"], result["engine"]["cached_calls"]) == (0, 2)
    assert 20 < result["psnr"] < 20 * math.log10(255 / result["difference"])


def test_the_status_says_why_fp8_did_not_run_and_one_request_builds_its_engine(site):
    def state():
        status = site.get("status")
        return status["state"], status["fp8"]["used"], status["fp8"]["reason"]

    site.build()
    site.host.generate(JOB, {})
    assert site.post("fp8").status_code == 422
    site.post("fp8", enabled=True).raise_for_status()
    assert state() == ("ready", False, Why.NO_FEATURE_ENGINE.value)
    assert "FP8" not in site.host.generate(JOB, {})[1]
    assert state() == ("engine", False, Why.NO_FEATURE_ENGINE.value)
    assert site.get("status")["missed"] == fixed()
    built = site.ended(site.post("builds/missed"))
    assert (built["purpose"], built["engine"] in site.serving(SECOND)) == (["FP8"], True)
    assert site.host.generate(JOB, {})[1]["FP8"] is True
    assert state() == ("engine", True, "")
    site.post("fp8", enabled=False).raise_for_status()
    assert state() == ("ready", False, "")


def test_an_fp8_engine_is_built_by_hand_and_is_ready_only_while_fp8_is_on(site):
    assert_refused(site.post("builds", fp8=True, baked=True), Refusal.BAKED_FP8)
    engine = site.build(fp8=True)
    assert site.ended(site.post(f"engines/{engine}/rebuild"))["engine"] == engine
    assert site.get("status")["state"] == "pytorch"
    site.post("fp8", enabled=True).raise_for_status()
    status = site.get("status")
    assert (status["state"], status["fp8"]["enabled"], status["fp8"]["used"]) == ("ready", True, True)


def test_fp8_is_measured_or_the_measurement_says_why_not(site, monkeypatch):
    def measured():
        assert site.ended(site.post("tasks/measure", **JOB | {"steps": 4}))["state"] == "done"
        return site.get("measurement")

    site.post("fp8", enabled=True).raise_for_status()
    result = measured()
    assert (result["pytorch"]["runner"], result["fp8_reason"]) == ("PyTorch", "")
    assert result["engine"]["runner"].startswith(f"{REFERENCE} FP8 ")
    assert result["speedup"] > 0
    assert result["psnr"] > 20
    monkeypatch.setattr(weights, "room_for", lambda size, device: False)
    result = measured()
    assert "FP8" not in result["engine"]["runner"]
    assert result["fp8_reason"] == site.get("status")["fp8"]["reason"] == Why.NO_MEMORY.value


def test_fp8_is_refused_on_an_older_card(site, monkeypatch):
    monkeypatch.setattr(fp8, "gpu", lambda device: Gpu("RTX 3090", (8, 6), (13, 0), "580"))
    monkeypatch.setattr(site.host.extension.controller(), "runner", "tensorrt")
    refusal = f"{Why.NO_FP8.value}\nThis one is RTX 3090."
    for response in (site.post("fp8", enabled=True), site.post("builds", fp8=True)):
        assert (response.status_code, response.json()["detail"]) == (409, refusal)
    assert site.get("status")["fp8"] == {
        "enabled": False,
        "refusal": refusal,
        "used": False,
        "reason": "",
        "detail": "",
    }
    site.host.options[settings.FP8] = True  # as the Settings page can
    assert site.get("status")["fp8"]["reason"] == Why.NO_FP8.value
    site.post("fp8", enabled=False).raise_for_status()
    assert site.host.options[settings.FP8] is False


def test_measure_claims_no_speed_up_where_pytorch_ran_twice(site):
    site.host.cache.write_text("a file in the folder's place")
    assert site.ended(site.post("tasks/measure", **JOB))["state"] == "done"
    result = site.get("measurement")
    assert (result["speedup"], result["reason"]) == (None, Why.FAILED.value)


@pytest.mark.parametrize(
    ("ranges", "words"),
    [
        (fixed(width=100), "not a multiple of 8"),
        (fixed(images=0), "from 1 to 64"),
        (fixed(height=9000), "from 8 to 8192"),
        (fixed() | {"tokens": {"min": 150, "opt": 75, "max": 150}}, "rising order"),
    ],
)
def test_bad_ranges_are_refused(site, ranges, words):
    response = site.post("builds", ranges=ranges)
    assert response.status_code == 422
    assert words in response.json()["detail"]


@pytest.mark.parametrize(
    ("path", "body", "detail"),
    [
        ("builds", {"bake": True}, f"bake: {Rule.UNKNOWN.value}"),
        ("builds", {"ranges": fixed() | {"batch": {}}}, f"ranges.batch: {Rule.UNKNOWN.value}"),
        ("builds/pause", {}, f"paused: {Rule.MISSING.value}"),
        ("fp8", {"enabled": "perhaps"}, "enabled: Give true or false."),
        ("tasks/export", {"checkpoint_id": "a"}, f"checkpoint_id: {Rule.UNKNOWN.value}"),
        ("tasks/measure", {"width": 512.5}, "width: Give a whole number."),
        ("tasks/measure", {"height": 515}, "height: 515 is not a multiple of 8. Try 512."),
        ("tasks/measure", {"steps": 0}, "steps: Give a whole number from 1 to 150."),
        ("step-caching", {"intervall": 3}, f"intervall: {Rule.UNKNOWN.value}"),
        ("step-caching", {"end": "late"}, "end: Give a number."),
    ],
)
def test_a_wrong_field_is_named_and_nothing_is_started(site, path, body, detail):
    answer = site.post(path, **body)
    assert (answer.status_code, answer.json()["detail"]) == (422, detail)
    (fault,) = answer.json()["faults"]
    assert f"{fault['field']}: {Rule(fault['sentence']).value.format(**fault['values'])}" == detail
    assert (site.get("builds")["builds"], site.get("status")["tasks"]) == ([], [])


def test_the_status_says_why_stored_step_caching_is_off(site):
    site.host.options |= dict(zip(settings.STEP_CACHING, (3, 0.8, 0.2), strict=True))
    status = site.get("status")
    assert status["step_caching"]["interval"] == 1
    assert [fault["values"] for fault in status["step_caching_faults"]] == [{"start": "0.8", "end": "0.2"}]
    site.host.options |= dict(zip(settings.STEP_CACHING, ("3", None, 0.2), strict=True))
    assert [fault["field"] for fault in site.get("status")["step_caching_faults"]] == ["interval", "start"]
    site.post("step-caching", interval=3.0).raise_for_status()
    assert site.get("status")["step_caching_faults"] == []


@pytest.mark.parametrize(
    ("password", "encoding"), [("密码:1", "utf-8"), ("pässword", "utf-8"), ("pässword", "latin-1")]
)
def test_a_login_may_hold_any_letters(make_site, password, encoding):
    def status(site, password, **headers):
        login = base64.b64encode(f"änn:{password}".encode(encoding)).decode()
        return site.client.get("checkpoints", headers={"Authorization": f"Basic {login}", **headers}).status_code

    closed, key = make_site(logins=[("änn", password)]), {"X-TensorRT-Page": access.PAGE_KEY}
    assert (status(closed, password), status(closed, password[1:]), status(closed, "ö", **key)) == (200, 401, 200)
    assert status(make_site(), password) == 200  # A proxy may have a login where the WebUI has none.
    assert closed.client.get("checkpoints", headers={"Authorization": "Basic x"}).status_code == 401


def test_a_failed_build_stays_until_it_is_dismissed_or_tried_again(site):
    def failed():
        return [build["id"] for build in site.get("builds")["builds"] if build["state"] == "failed"]

    site.host.cache.write_text("a file in the folder's place")
    first, second = (site.ended(site.post("builds", ranges=fixed(width)))["id"] for width in (64, 72))
    site.host.cache.unlink()
    site.post("builds/pause", paused=True)
    for _ in range(25):
        latest = site.post("builds").json()["id"]
        site.post(f"builds/{latest}/cancel").raise_for_status()
    assert failed() == [first, second]
    assert_refused(site.client.delete(f"builds/{latest}"), Refusal.NO_FAILED_BUILD)
    site.client.delete(f"builds/{second}").raise_for_status()
    assert failed() == [first]
    site.post("builds/pause", paused=False)
    site.build()
    assert failed() == []


def test_the_diagnosis_and_the_doctor_name_the_kernels_that_have_won(site, cli, monkeypatch):
    site.host.cache.mkdir()
    choices = Choices(site.host.cache / f"{'a' * 12}.engine", "RTX 4090")
    for rows, ranking in ((64, ["cuBLAS", "TensorRT"]), (4096, ["TensorRT", "cuBLAS"]), (16384, ["TensorRT"])):
        choices.put(case_of("product", [(rows, 320)], (320, 320), []), ranking, for_good=True)
    choices.save()
    label, wins = "Fastest product", "TensorRT: 2; cuBLAS: 1"
    diagnosis = site.get("diagnosis")
    assert (diagnosis["facts"][-1], diagnosis["bug_report"].splitlines()[-1]) == ([label, wins], f"{label}: {wins}")
    assert cli("doctor", "--cache", site.host.cache)[1]["kernels"] == {label: wins}
    monkeypatch.setitem(sys.modules, "trt_ext.engines.choices", None)  # as where numpy cannot be imported
    assert cli("doctor", "--cache", site.host.cache)[1]["kernels"] == {}


def test_routes_take_ids_only(site, models):
    assert_refused(site.post("builds", checkpoint=str(models / FIRST)), Refusal.NO_CHECKPOINT)
    assert_refused(site.client.delete("engines/*"), Refusal.NO_ENGINE)
    assert_refused(site.post("builds/999999/cancel"), Refusal.NO_BUILD)
    site.host.files.clear()
    assert_refused(site.post("builds"), Refusal.NO_SELECTION)
    assert site.get("status")["checkpoint"] is None


def test_every_route_needs_the_login_and_no_form_can_post(make_site):
    site, login = make_site(logins=[("me", "secret")], installs=False), ("me", "secret")
    paths = site.client.app.openapi()["paths"]
    calls = [(method, path.removeprefix("/tensorrt/v1/")) for path in paths for method in paths[path]]
    assert len(calls) > 15
    for method, path in calls:
        for wrong in (None, ("me", "wrong"), ("you", "secret")):
            assert site.client.request(method, path, auth=wrong).status_code == 401, path
        for kind in ("text/plain", "application/x-www-form-urlencoded", "") if method == "post" else ():
            sent = site.client.post(path, content="{}", headers={"Content-Type": kind}, auth=login)
            assert_refused(sent, Refusal.NOT_JSON)
    assert site.client.get("status", auth=login).status_code == 200
    assert site.client.get("status", headers={"X-TensorRT-Page": access.PAGE_KEY}).status_code == 200
    outdated = site.client.get("status", headers={"X-TensorRT-Page": "from before a restart"})
    assert (outdated.status_code, outdated.headers.get("WWW-Authenticate")) == (401, None)
    assert_refused(site.client.post("tasks/repair", json={}, auth=login), Refusal.NO_INSTALLING)


def test_repair_runs_in_the_background_and_renews_the_diagnosis(make_site, tmp_path, monkeypatch):
    site = make_site()
    monkeypatch.setenv("TRT_EXT_TENSORRT_DIR", str(tmp_path))  # a fault that installing does not mend
    assert "bad_folder" not in [problem["code"] for problem in site.get("diagnosis")["problems"]]
    repair = site.ended(site.post("tasks/repair"))
    assert (repair["state"], repair["error"].split("\n")) == ("failed", [NOT_MENDED, *MESSAGES["bad_folder"]])
    assert "bad_folder" in [problem["code"] for problem in site.get("diagnosis")["problems"]]
    assert site.get("status")["state"] == "unavailable"
    assert site.post("builds").status_code == 503
    monkeypatch.delenv("TRT_EXT_TENSORRT_DIR")
    monkeypatch.setattr(stamp, "write", lambda files: None)  # It would write into this Python's packages.
    assert site.ended(site.post("tasks/repair"))["state"] == "done"


def test_nvidias_engines_are_replaced_and_only_then_deleted(site, tmp_path):
    assert site.get("migration")["offers"] == []
    folder = leave(tmp_path, [("a", STATIC, 768)])
    found = site.get("migration")
    assert found["offers"] == [{"family": "sd1", "ranges": fixed(width=96), "checkpoints": ["a"], "engine": None}]
    assert found["bytes"] == 1100
    assert_refused(site.client.delete("migration/files"), Refusal.NOT_REPLACED)
    assert site.post("migration/builds").status_code == 202
    while (build := site.get("builds")["builds"][0])["state"] in ("queued", "running"):
        time.sleep(0.05)
    assert site.host.generate(JOB | {"width": 96}, {})[1] == {"UNet runner": f"{REFERENCE} {build['engine']}"}
    assert site.client.delete("migration/files").json()["removed"] == found["files"]
    assert [file.name for file in tmp_path.glob("Unet-*/*")] == ["model.json"]
    (folder / "model.json").write_text("{")
    broken = site.client.get("migration")
    assert (broken.status_code, "not valid JSON" in broken.json()["detail"]) == (422, True)
