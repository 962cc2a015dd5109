import sys
from importlib.util import find_spec

import pytest

from kvferry.backends.nixl.agent import PACKAGES
from tests.transfer.frames import Offer, Packed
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


def stall(sender, receiver, request, tap):
    """Freezes the sender just before the receiver reads its first chunk."""
    sender.call("send", "warm")
    done(receiver.receive("warm", sender))
    last_word, frozen = Packed if receiver_link(receiver).inlet.staged else Offer, []
    tap.before_arrival(last_word, lambda: frozen.append(sender.freeze()))
    sender.call("send", request)
    got = receiver.receive(request, sender)
    until(lambda: frozen)
    pending(got)
    return got


def receiver_link(receiver):
    (instance,) = receiver.ferry._runtime.receiving.instances.values()
    (sender,) = instance.senders.values()
    return sender.link
