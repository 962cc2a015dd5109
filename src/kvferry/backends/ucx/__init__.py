"""The `ucx` backend, and what `nixl` too needs to know of UCX. Importing this loads neither UCX nor UCXX."""

from kvferry.backends.ucx.backend import UcxBackend

__all__ = ["UcxBackend"]
