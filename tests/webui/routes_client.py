"""Calls the routes of a stand-in, in this process."""

import time

from fastapi import FastAPI
from fastapi.testclient import TestClient

from trt_ext.webui import routes
from trt_ext.webui.service import Service

REFERENCE = "ONNX Runtime (reference)"
JOB = {"width": 64, "height": 64, "steps": 1}


def fixed(width=64, height=64, images=1, tokens=75):
    sizes = {"width": width, "height": height, "images": images, "tokens": tokens}
    return {axis: {"min": size, "opt": size, "max": size} for axis, size in sizes.items()}


class Site:
    def __init__(self, host):
        self.host, app = host, FastAPI()
        routes.mount(app, Service(host.extension))
        self.client = TestClient(app, base_url="http://testserver/tensorrt/v1")

    def get(self, path):
        return self.client.get(path).raise_for_status().json()

    def post(self, path, **body):
        return self.client.post(path, json=body)

    def id_of(self, name):
        return next(found["id"] for found in self.get("checkpoints") if found["name"] == name)

    def serving(self, name):
        return self.get(f"checkpoints/{self.id_of(name)}")["engines"]

    def ended(self, response):
        """The build or task that a request started, once it has ended."""
        started = response.raise_for_status().json()
        while True:
            status = self.get("status")
            listed = status["tasks"] if "kind" in started else status["queue"]["builds"]
            now = next(job for job in listed if job["id"] == started["id"])
            if now["state"] not in ("queued", "running"):
                return now
            time.sleep(0.05)

    def build(self, **body):
        build = self.ended(self.post("builds", **{"ranges": fixed(), **body}))
        assert build["state"] == "done", build["error"]
        return build["engine"]


def assert_refused(response, refusal):
    assert (response.status_code, response.json()["detail"].partition("\n")[0]) == refusal.value
