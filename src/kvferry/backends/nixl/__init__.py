"""Any fabric that NIXL reaches: the receiver reads the sender's ring or, if both ask for it, the sender's pool."""

from kvferry.backends.nixl.backend import NixlBackend

__all__ = ["NixlBackend"]
