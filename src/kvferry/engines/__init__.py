"""Adapters between inference engines and a Transceiver."""
