"""Reads the files that describe a deployment, for `serve` and the tools."""
