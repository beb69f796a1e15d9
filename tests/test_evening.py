"""The evening benchmark: its pictures, its refusals and its arithmetic."""

import base64
import io
import json
import math
import re
import subprocess
import sys
import time
from itertools import pairwise

import psutil
import pytest
from PIL import Image

from benchmarks import evening, webui
from benchmarks.evening_report import figures
from trt_ext.webui import settings

LORAS = ["a", "b", "c"]
JOBS = evening.jobs("sdxl", LORAS)
ENGINE, PYTORCH = "UNet runner: TensorRT 0123456789ab", "UNet runner: PyTorch (no engine)"


def size(job):
    return job["width"], job["height"]


def loras(job):
    return tuple(re.findall("<lora:(.+?):", job["prompt"]))


def test_forty_pictures_that_are_the_same_each_time():
    assert len({job["seed"] for job in JOBS}) == len(JOBS) == 40
    assert evening.jobs("sdxl", LORAS) == JOBS


def test_sizes_batches_and_hires_passes():
    assert len(set(map(size, JOBS))) >= 6
    assert all(
        0.9 < width * height / 1024**2 <= 1 and width % 64 == height % 64 == 0 for width, height in map(size, JOBS)
    )
    assert {(job["batch_size"], "enable_hr" in job) for job in JOBS} == {(1, False), (1, True), (2, False), (2, True)}
    assert sum("enable_hr" in job for job in JOBS) == 40 // 3


def test_prompts_take_one_to_three_chunks_and_never_repeat():
    assert {math.ceil((len(job["prompt"].split()) - len(loras(job))) / 75) for job in JOBS} == {1, 2, 3}
    assert len({job["prompt"] for job in JOBS}) == 40


@pytest.mark.parametrize("names", [["a"], ["a", "b"], LORAS])
def test_loras_change(names):
    used = [loras(job) for job in evening.jobs("sdxl", names)]
    assert sum(one != other for one, other in pairwise(used)) == 9
    assert {name for chosen in used for name in chosen} == set(names)
    assert () in used


def test_a_scaled_evening_differs_in_sizes_and_steps_alone():
    scaled = ("width", "height", "steps", "hr_second_pass_steps")
    for small, full in zip(evening.jobs("sdxl", LORAS, 0.125, 2), JOBS, strict=True):
        assert [8 * side for side in size(small)] == list(size(full))
        assert (small["steps"], small.get("hr_second_pass_steps", 1)) == (2, 1)
        assert small | dict.fromkeys(scaled) == full | dict.fromkeys(scaled)
    assert all(side % 8 == 0 for job in evening.jobs("sdxl", LORAS, 0.09) for side in size(job))


def test_it_plays_with_the_default_settings():
    assert evening.SETTINGS.items() <= {setting.key: setting.default for setting in settings.SETTINGS}.items()


@pytest.fixture
def answers(monkeypatch):
    """What a fresh WebUI answers, by route. A function is called at each request."""
    file = io.BytesIO()
    Image.new("RGB", (64, 64), (1, 2, 3)).save(file, "PNG")
    infotext = f"cat\nSteps: 2, {PYTORCH}, Hires {ENGINE}, Version: 1"
    answers = {
        "progress": {"state": {"job_timestamp": "0"}},
        "sd-models": [{"model_name": "sdxl"}],
        "loras": [{"name": name} for name in LORAS],
        "options": None,
        "engines": {"folder": "cache", "bytes": 0, "engines": []},
        "builds": {"builds": []},
        "txt2img": {"images": [base64.b64encode(file.getvalue())], "info": json.dumps({"infotexts": [infotext]})},
    }

    def ask(url, body=None):
        answer = answers[url.partition("?")[0].rpartition("/")[2]]
        return answer() if callable(answer) else answer

    monkeypatch.setattr(evening, "ask", ask)
    monkeypatch.setattr(webui, "ask", ask)
    return answers


def play(count=1):
    evening.require_fresh_host("", "sdxl", LORAS)
    played = evening.Evening("", on=True)
    for job in JOBS[:count]:
        played.make(job)
    return played.result()


@pytest.mark.parametrize(
    ("route", "answer", "message"),
    [
        ("progress", {"state": {"job_timestamp": "20260101120000"}}, "has run a job already"),
        ("sd-models", [{"model_name": "other"}], "no checkpoint sdxl"),
        ("loras", [{"name": "a"}, {"name": "c"}], "no LoRA b"),
        ("engines", {"folder": "cache", "bytes": 9, "engines": [{}]}, "cache is not empty"),
    ],
)
def test_it_refuses_what_would_not_be_a_first_evening(answers, route, answer, message):
    answers[route] = answer
    with pytest.raises(SystemExit, match=message):
        play()


def test_it_records_each_picture_and_whether_a_build_ran_meanwhile(answers):
    # The first build waits, runs during two pictures and ends. The second begins and ends within the last.
    spent = iter([[0], [1.5], [2.5], [2.5], [2.5, 0.1]])
    answers["builds"] = lambda: {"builds": [{"id": n, "seconds": each} for n, each in enumerate(next(spent))]}
    pictures = play(5)["pictures"]
    assert [picture["building"] for picture in pictures] == [False, True, True, False, True]
    assert [picture["job"] for picture in pictures] == JOBS[:5]
    assert pictures[0]["ran"] == [PYTORCH, f"Hires {ENGINE}"]
    assert pictures[0]["pixels"] == "010203" * 144


def test_a_paused_webui_stands_still_with_its_builds_and_goes_on_after_a_failure():
    child = "import sys; print(flush=True); print(sys.stdin.readline(), end='')"
    code = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}])"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as host:
        host.stdout.readline()
        processes = [psutil.Process(host.pid), *psutil.Process(host.pid).children()]
        with pytest.raises(SystemExit), evening.paused(host.pid):
            deadline = time.monotonic() + 30
            while (states := {each.status() for each in processes}) != {"stopped"} and time.monotonic() < deadline:
                time.sleep(0.01)
            raise SystemExit
        assert (len(processes), states) == (2, {"stopped"})
        assert host.communicate(b"awake", timeout=30)[0] == b"awake"


def run(on, seconds, building=(), ran=None):
    pictures = [
        {"job": job, "seconds": each, "building": number in building, "ran": [ENGINE] * on, "pixels": "0a0a"}
        for number, (job, each) in enumerate(zip(JOBS, seconds, strict=False), start=1)
    ]
    for number, parts in (ran or {}).items():
        pictures[number - 1]["ran"] = parts
    return {"on": on, "builds": [], "pictures": pictures}


@pytest.mark.parametrize(
    ("seconds", "furthest", "ahead_from", "ratio"),
    [
        ([1, 1, 1, 1], 0, 1, 0.5),
        ([3, 3, 1, 0.5], 2, 4, 0.938),
        ([1, 4, 0.5, 1], 1, 3, 0.812),  # An early lead that is lost again does not count.
        ([3, 1, 1, 1], 1, 3, 0.75),  # A tie is no lead.
        ([1, 1, 1, 6], 1, None, 1.125),
        ([2, 2, 2, 2], 0, None, 1),
    ],
)
def test_the_running_totals(seconds, furthest, ahead_from, ratio):
    found = figures(run(True, seconds), run(False, [2, 2, 2, 2]))
    assert [found[key] for key in ("furthest_behind_seconds", "ahead_for_good_from", "ratio")] == [
        furthest,
        ahead_from,
        ratio,
    ]


def test_the_loss_during_builds_is_against_the_same_pictures():
    ran = {1: [PYTORCH], 2: [PYTORCH], 3: [ENGINE, "VAE decoder runner: PyTorch (no engine)"]}
    off = run(False, [1, 3, 6, 9])
    found = figures(run(True, [1.3, 3.1, 4.6, 1], building=(1, 2, 3), ran=ran), off)
    assert found["during_builds"] == found["partly_on_pytorch"] == [1, 2, 3]
    assert (found["loss_during_builds"], found["loss_during_builds_on_pytorch"]) == (-0.1, 0.1)
    assert figures(run(True, [1, 1, 1, 1]), off)["loss_during_builds"] is None


def test_a_different_picture_and_a_failed_build_show():
    on = run(True, [1, 1]) | {"builds": [{"state": "done", "error": ""}, {"state": "failed", "error": "No room."}]}
    on["pictures"][1]["pixels"] = "000e"
    found = figures(on, run(False, [1, 1]))
    assert (found["worst_pixel_difference"], found["failed_builds"]) == (7, ["No room."])


def test_runs_that_do_not_belong_together_are_refused():
    with pytest.raises(SystemExit, match="extension on first"):
        figures(run(False, [1]), run(True, [1]))
    with pytest.raises(SystemExit, match="different pictures"):
        figures(run(True, [1]), run(False, [1, 1]))
