"""The route, added by the plug-in to SGLang's own app. No engine is behind it."""

import json
import os

import pytest

from kvferry.engines import sglang as plugin
from kvferry.engines.kv_path import ROUTE

pytestmark = pytest.mark.sglang


@pytest.fixture
def ask(monkeypatch):
    from sglang.srt.entrypoints.http_server import app
    from sglang.srt.runtime_context import get_context
    from starlette.testclient import TestClient

    def ask(settings=None, key="", backend="kvferry", mode="prefill", **arguments):
        arguments |= {"disaggregation_transfer_backend": backend, "disaggregation_mode": mode}
        with monkeypatch.context() as patch, get_context().override_server_args(**arguments):
            patch.setitem(os.environ, "KVFERRY_SGLANG_CONFIG", json.dumps(settings or {}))
            patch.setattr(app.router, "middleware_stack", app.router.middleware_stack)
            plugin._add_route()
            return TestClient(app).post(ROUTE, json={}, headers={"Authorization": f"Bearer {key}"})

    return ask


@pytest.mark.parametrize(
    ("settings", "arguments", "addresses"),
    [
        ({}, {}, ["127.0.0.1:8998"]),
        ({}, {"mode": "decode"}, []),
        ({"port": 5600}, {}, ["127.0.0.1:8998", "127.0.0.1:5601"]),
        ({"port": 5600}, {"mode": "decode"}, ["127.0.0.1:5600", "127.0.0.1:5601"]),
        ({"port": 5600, "advertise_port": 70, "advertise_host": "::1"}, {}, ["[::1]:70", "[::1]:71"]),
        ({"port": 5600, "advertise_host": "first.test"}, {"nnodes": 2}, ["first.test:8998"]),
    ],
)
def test_the_fixed_addresses_are_reported_as_advertised(ask, settings, arguments, addresses):
    assert ask(settings, tp_size=2, **arguments).json()["addresses"] == addresses


def test_the_route_needs_sglangs_api_key(ask):
    assert [ask(key=key, api_key="right").status_code for key in ("right", "wrong")] == [200, 401]


def test_another_backend_has_no_such_route(ask):
    assert ask(backend="nixl").status_code == 404
