"""The former name of `validation`, which tests/serve/in_process.py still imports."""

from kvferry.serve.validation import validate as review

__all__ = ["review"]
