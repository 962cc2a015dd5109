"""An SGLang plug-in for the controls: it spoils the cache of a prompt of 37 tokens, on whichever side it runs."""

from kvferry import Transceiver, Transfer

NUM_TOKENS = 37


def register():
    receive, advance = Transceiver.receive, Transfer.advance

    def receive_half(self, id, *, tokens, **arguments):
        if tokens == NUM_TOKENS:
            arguments["stop"] = tokens // 2
        return receive(self, id, tokens=tokens, **arguments)

    def offer_other_pages(self, **arguments):
        if self._num_tokens == NUM_TOKENS and arguments.get("append"):
            arguments["append"] = {group: pages + 64 for group, pages in arguments["append"].items()}
        return advance(self, **arguments)

    Transceiver.receive, Transfer.advance = receive_half, offer_other_pages
