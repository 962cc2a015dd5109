import pytest

from tests.engines.vllm.engine import StandInVllm


@pytest.fixture
def start():
    """Starts a stand-in for vLLM, and closes it after the test."""
    engines = []

    def start(*args, **kwargs):
        engines.append(StandInVllm(*args, **kwargs))
        return engines[-1]

    yield start
    for engine in engines:
        engine.worker.transceiver.close()
