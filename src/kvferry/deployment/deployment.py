"""The former name of `load`, which tests/serve/in_process.py still imports."""

from kvferry.deployment.load import load_deployment

__all__ = ["load_deployment"]
