"""Interrupt and Skip in the middle of a job."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest


@pytest.mark.parametrize("button", ["interrupt", "skip"])
def test_the_next_job_is_as_ever(webui, plain, button):
    def calls():
        return sum(webui.ask("/tensorrt/v1/status")["calls"].values())

    before = calls()
    with ThreadPoolExecutor() as pool:
        job = pool.submit(webui.pictures, steps=100)
        while calls() == before and not job.done():
            time.sleep(0.2)
        webui.ask(f"/sdapi/v1/{button}", {})
        job.result()
    assert 0 < calls() - before < 100
    assert np.array_equal(webui.compare()[0], plain)
