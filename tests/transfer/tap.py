"""Holds back, drops, repeats or rewrites the control messages of every rank in this process."""

from kvferry.transfer.channel import Channel
from kvferry.transfer.messages import Beat, Bye, encode
from tests.transfer.rig import until


class Tap:
    """Heartbeats always pass, so that each peer looks healthy. `sizes` lists the name and size of all the rest.

    `rule(message, reactor)` says whether a message starts a dam, and `rewrite(message)` gives those sent in its place.
    """

    def __init__(self, monkeypatch):
        self._tell, self._held, self.rule = Channel.tell, {}, lambda message, sender: False
        self.rewrite = lambda message: [message]
        self.sizes = []
        monkeypatch.setattr(Channel, "tell", lambda channel, message: self._pass(channel, message))

    def dam(self, name, of=None):
        """Each message with this name (from the Transceiver `of`) waits, with all that follow it on its connection."""
        self.rule = lambda message, sender: type(message).__name__ == name and (not of or sender is of._reactor)

    def caught(self, count=1):
        until(lambda: len(self._held) >= count)

    def release(self):
        self.rule = lambda message, sender: False
        for channel in list(self._held):
            with channel._reactor:
                for message in self._held.pop(channel):
                    self._tell(channel, message)

    def count(self, name):
        return sum(kind == name for kind, _ in self.sizes)

    def _pass(self, channel, message):
        if isinstance(message, Beat | Bye):
            self._tell(channel, message)
            return
        self.sizes.append((type(message).__name__, len(encode(message))))
        if channel in self._held or self.rule(message, channel._reactor):
            self._held.setdefault(channel, []).append(message)
        else:
            for each in self.rewrite(message):
                self._tell(channel, each)
