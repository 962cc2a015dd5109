"""These tests import SGLang's classes, so `make test-sglang` puts its packages on the path."""

import pytest


@pytest.fixture(scope="session", autouse=True)
def sglang():
    return pytest.importorskip("sglang.srt", reason="needs an interpreter that can import SGLang")
