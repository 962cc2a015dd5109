import pytest

from kvferry.planning import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """Planners that a test registers are gone after it."""
    monkeypatch.setattr(registry, "_planners", dict(registry._planners))
