"""Past each limit in docs/limits.md there is a refusal, and what is too large is not read."""

import asyncio
import json
import os
import tracemalloc
from contextlib import contextmanager

import pytest
import tiny
from fastapi import FastAPI

from trt_ext.engines.profile import LIMITS, Profile, typed_range
from trt_ext.engines.program import TensorSpec
from trt_ext.errors import MigrationError, ModelError, ProfileError
from trt_ext.migration.leftovers import read_leftovers
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.onnx_import.ranges import check_profiles
from trt_ext.swap import verdicts
from trt_ext.webui import routes
from trt_ext.webui.service import Service

MIB = 2**20


@contextmanager
def little_memory():
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()


def enlarge(path, size=16 * MIB + 1):
    path.touch()
    os.truncate(path, size)


@pytest.mark.parametrize("axis", LIMITS._fields)
def test_a_profile_reaches_its_limit_and_no_further(axis):
    assert not Profile.fixed(LIMITS).misses(LIMITS)
    with pytest.raises(ProfileError, match=f"The {axis} .* Keep it from"):
        Profile.fixed(LIMITS._replace(**{axis: getattr(LIMITS, axis) + 1}))


def test_a_side_too_large_for_a_float_is_refused_too():
    with pytest.raises(ProfileError):
        typed_range("width", [10**400 + 1] * 3)


def test_an_onnx_model_takes_64_profiles_and_no_more():
    inputs = {"x": TensorSpec("x", "input", "float32", (-1,), (-1,), (-1,))}
    profiles = [{"x": [(size,)] * 3} for size in range(1, 66)]
    assert len(check_profiles(profiles[:64], inputs)) == 64
    with pytest.raises(ProfileError, match="limit of 64"):
        check_profiles(profiles, inputs)


def test_a_safetensors_header_past_the_limit(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes((100_000_001).to_bytes(8, "little") + b"{")
    enlarge(path, 200_000_000)
    with pytest.raises(ModelError, match=r"(?i)header ?too ?large"):  # said by safetensors, before it parses any
        open_checkpoint(path)


def test_a_config_past_the_limit(tmp_path):
    tiny.unet().save_pretrained(tmp_path)
    enlarge(tmp_path / "config.json")
    with little_memory(), pytest.raises(ModelError, match="limit of 16 MiB"):
        open_checkpoint(tmp_path)


def test_an_index_of_nvidias_past_the_limit(tmp_path):
    enlarge(tmp_path / "model.json")
    with little_memory(), pytest.raises(MigrationError, match="limit of 16 MiB"):
        read_leftovers(tmp_path)


def test_metadata_and_verdicts_past_the_limit(cache, entry, caplog):
    for suffix in (".json", ".verdicts"):
        enlarge(entry.path.with_suffix(suffix))
    with little_memory():
        assert entry not in cache.entries()
        assert verdicts.load(entry) == {}
    assert "limit of 16 MiB" in caplog.text


@pytest.mark.parametrize("logins", [[], [("me", "secret")]], ids=["open", "not logged in"])
@pytest.mark.parametrize("kib", [1024, 10**5])
def test_a_request_body_is_read_up_to_its_limit_and_no_further(kib, logins, start):
    app, read, sent = FastAPI(), [], []
    routes.mount(app, Service(start(logins=logins).extension))

    async def receive():
        read.append(None)
        is_last = len(read) == kib
        return {"type": "http.request", "body": (b"{}" * is_last).ljust(1024), "more_body": not is_last}

    async def send(message):
        sent.append(message)

    request = {"type": "http", "method": "POST", "path": "/tensorrt/v1/step-caching", "query_string": b""}
    asyncio.run(app(request | {"headers": [(b"content-type", b"application/json")]}, receive, send))
    if kib == 1024:
        assert sent[0]["status"] == (401 if logins else 200)
    else:
        assert (sent[0]["status"], len(read)) == (413, 1025)
        assert "1 MiB" in json.loads(sent[1]["body"])["detail"]
