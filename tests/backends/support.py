import sys
from importlib.util import find_spec

import pytest

from kvferry.backends.nixl.agent import PACKAGES
from tests.transfer.rig import done, pending, until

needs_nixl = pytest.mark.skipif(not any(map(find_spec, PACKAGES)), reason="NIXL is not installed")
needs_ucx = pytest.mark.skipif(not find_spec("ucxx"), reason="UCXX is not installed")
fabrics = pytest.mark.parametrize(
    "backend", [pytest.param("nixl", marks=needs_nixl), pytest.param("ucx", marks=needs_ucx)]
)

LARGE = {"slots": 8, "dim": 1 << 13}
"""A request of two blocks is 2 MiB: twice the ring of a `Rank`, and 16 chunks."""


def hide(monkeypatch, *modules):
    for module in modules:
        monkeypatch.setitem(sys.modules, module, None)


def stall(sender, receiver, request, monkeypatch):
    """Freezes the sender just before the receiver reads its first chunk."""
    sender.call("send", "warm")
    done(receiver.receive("warm", sender))
    kind = type(receiver_link(receiver).inlet)
    read, frozen = kind.read, []

    def freeze_and_read(*arguments):
        if not frozen:
            frozen.append(sender.freeze())
        return read(*arguments)

    monkeypatch.setattr(kind, "read", freeze_and_read)
    sender.call("send", request)
    got = receiver.receive(request, sender)
    until(lambda: frozen)
    pending(got)
    return got


def receiver_link(receiver):
    (source,) = receiver.ferry._receiving.sources.values()
    (peer,) = source.peers.values()
    return peer.link
