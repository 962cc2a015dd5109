"""A plug-in for the controls: in room 666, only the first half of the prompt's cache arrives."""

from kvferry import Transceiver


def register():
    receive = Transceiver.receive

    def spoilt(self, id, *, tokens, **arguments):
        if id == "666":
            arguments["stop"] = tokens // 2
        return receive(self, id, tokens=tokens, **arguments)

    Transceiver.receive = spoilt
