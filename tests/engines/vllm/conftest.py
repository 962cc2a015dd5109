import pytest

from tests.engines.vllm.engine import StandInVllm
from tests.engines.vllm.servers import SMOL


@pytest.fixture(scope="module")
def model():
    """The folder of a small trained model."""
    hub = pytest.importorskip("huggingface_hub", reason="downloads the model")
    return hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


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
