"""FP8 in a real WebUI's settings and infotext."""

import numpy as np
from client import ENGINE

from trt_ext.webui import settings


def test_it_is_recorded_only_where_it_ran_and_a_pasted_infotext_restores_it(webui, plain):
    engines = webui.engines()
    try:
        webui.ask("/tensorrt/v1/fp8", {"enabled": True})
        pixels, without = webui.pictures()[0]  # it has no engine yet
        assert np.array_equal(pixels, plain)
        assert "FP8" not in without
        webui.ask("/tensorrt/v1/builds/missed", {})
        webui.await_engines(engines + 1)
        pixels, with_it = webui.pictures()[0]
        assert f"UNet runner: {ENGINE} FP8 " in with_it
        assert ", FP8: True" in with_it
        assert not np.array_equal(pixels, plain)
        assert webui.ask("/probe/paste", {"text": without})[settings.FP8] is False
    finally:
        webui.ask("/tensorrt/v1/fp8", {"enabled": False})
    assert webui.ask("/probe/paste", {"text": with_it})[settings.FP8] is True
    webui.assert_plain(plain)
