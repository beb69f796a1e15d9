"""schemathesis calls every route, in this process, with requests made from the routes' own schema."""

import pytest
import schemathesis
from fastapi import FastAPI
from fastapi.testclient import TestClient
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from trt_ext.runtime import installer
from trt_ext.webui import catalogue, extension, routes, service
from trt_ext.webui.service import Service

CHECKS = [not_a_server_error, status_code_conformance, content_type_conformance, response_schema_conformance]
LOGIN = ("me", "secret")


@pytest.fixture
def make_app(start, entry, diagnosis, monkeypatch):
    """Requests are checked and queued as always, but start no pip, diagnosis, picture or build."""
    monkeypatch.setattr(installer, "repair", lambda log: diagnosis)
    monkeypatch.setattr(extension, "diagnose", lambda: diagnosis)
    monkeypatch.setattr(service, "measure", lambda *arguments: None)
    started = []

    def make(logins=()):
        app, webui = FastAPI(), start(logins=logins)
        webui.queue._short_of_memory = lambda: True
        routes.mount(app, Service(webui.extension))
        started.append(webui)
        return app, webui

    yield make
    for webui in started:
        for build in webui.queue.builds():
            webui.queue.cancel(build.id)


@pytest.mark.parametrize(
    ("logins", "login"), [([], None), ([LOGIN], LOGIN), ([LOGIN], None)], ids=["open", "in", "out"]
)
def test_every_route_answers_as_its_schema_says(logins, login, make_app, entry):
    app, webui = make_app(logins)
    schema, seen = schemathesis.openapi.from_asgi("/openapi.json", app), set()
    ids = {"checkpoint_id": catalogue.find(webui, None).id, "engine_id": entry.id, "build_id": 1}
    for operation in (result.ok() for result in schema.get_all_operations()):
        modes = GenerationMode if operation.body or operation.path_parameters else [GenerationMode.POSITIVE]

        @settings(
            derandomize=True,
            max_examples=20 if operation.body and logins == [] else 5,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        @given(st.one_of(operation.as_strategy(generation_mode=mode) for mode in modes), st.booleans())
        def call(case, with_real_ids):
            if with_real_ids and case.path_parameters:
                case.path_parameters = {name: ids.get(name, value) for name, value in case.path_parameters.items()}
            answer = case.call_and_validate(checks=CHECKS, auth=login, headers={"Content-Type": "application/json"})
            seen.add(answer.status_code)

        call()
    if logins and not login:
        assert 401 in seen
        assert min(seen) >= 400
        assert (entry.path.exists(), webui.queue.builds()) == (True, [])
    else:
        assert {200, 202, 404, 422} <= seen


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("tasks/measure", '{"width": NaN}', "width"),
        ("tasks/measure", '{"steps": 1e999}', "steps"),
        ("builds", '{"baked": "\\ud800"}', "baked"),
        ("builds", '{"checkpoint": ', "JSON"),
        ("step-caching", '{"start": NaN}', "from 0 to 1"),
        ("builds", '{"\\ud800": 1}', ": "),
        ("builds", '{"{0}{x}": 1}', "{0}{x}: This route has no such field."),
    ],
)
def test_json_that_cannot_be_quoted_back_is_refused_in_a_sentence(path, body, words, make_app):
    client = TestClient(make_app()[0], base_url="http://testserver/tensorrt/v1")
    answer = client.post(path, content=body, headers={"Content-Type": "application/json"})
    assert (answer.status_code, words in answer.json()["detail"]) == (422, True)
