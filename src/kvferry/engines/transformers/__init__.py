"""The embedded engine: transformers runs the model, and its cache passes through a paged pool on each side.

`engine` schedules requests on a `replica`, whose ranks are each a `runner` in a child `process`. A runner holds the
`model`, the `cache` of each request, and the transfer `pool`.
"""
