from tests.engines.vllm.conftest import model

__all__ = ["model"]
