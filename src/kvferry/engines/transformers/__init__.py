"""The embedded engine: transformers runs the model, and its cache passes through a paged pool on each side.

`engine` drives one process for each `rank`; a rank holds a `model`, its `cache` of each request, and the `pool`.
"""
