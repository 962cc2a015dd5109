"""A plug-in for the controls. In one room only the first half of the tokens arrives, and in another no state."""

from kvferry import Transceiver

HALF, NO_STATE = 666, 667


def register():
    receive = Transceiver.receive

    def spoilt(self, id, *, tokens, blocks, **arguments):
        if id == str(HALF):
            arguments["stop"] = tokens // 2
        if id == str(NO_STATE):
            blocks = blocks | {"mamba": [-1]}
        return receive(self, id, tokens=tokens, blocks=blocks, **arguments)

    Transceiver.receive = spoilt
