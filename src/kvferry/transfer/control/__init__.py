"""Addresses, the handshake, connections and membership: all that comes before a request."""
