"""The Transceiver, its two state machines, its peers and the wire protocol. It knows no kind of cache."""
