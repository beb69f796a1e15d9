"""The tab's Measure in a real WebUI."""

import time

from client import ENGINE

from trt_ext.webui import settings


def test_it_makes_one_picture_on_each_runner(webui):
    webui.set(**{settings.ENABLED: True})
    task = webui.ask("/tensorrt/v1/tasks/measure", {"width": 64, "height": 192, "steps": 2})
    deadline = time.monotonic() + 600
    while task["state"] in ("queued", "running") and time.monotonic() < deadline:
        time.sleep(0.5)
        task = next(each for each in webui.ask("/tensorrt/v1/status")["tasks"] if each["id"] == task["id"])
    assert (task["state"], task["error"]) == ("done", "")
    measured = webui.ask("/tensorrt/v1/measurement")
    assert measured["pytorch"]["runner"] == "PyTorch"
    assert measured["engine"]["runner"].startswith(ENGINE) and measured["speedup"]
    assert measured["difference"] < 2
