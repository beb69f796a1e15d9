"""The tab's Measure in a real WebUI."""

from client import ENGINE

from trt_ext.webui import settings


def test_it_makes_one_picture_on_each_runner(webui):
    webui.set(**{settings.ENABLED: True})
    measured = webui.measure(width=64, height=192, steps=2)
    assert measured["pytorch"]["runner"] == "PyTorch"
    assert measured["engine"]["runner"].startswith(ENGINE) and measured["speedup"]
    assert measured["difference"] < 2
