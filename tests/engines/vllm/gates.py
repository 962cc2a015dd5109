"""The tests' side of plugins/gate.py."""

import uuid
from contextlib import contextmanager

from tests.engines.vllm.gpu.gpu_servers import in_worker
from tests.engines.vllm.servers import wait_for


@contextmanager
def gate(server, step, layer=0):
    """Holds a layer of the server's coming steps, both counted from 0. Yields a function that waits until it does."""
    path = server.log.with_name(f"gate-{uuid.uuid4().hex}")
    num_layers = int(in_worker(server, "count_layers"))
    in_worker(server, "close_gate", str(path), str(step * num_layers + layer % num_layers))
    try:
        yield lambda: wait_for(path.exists, 120, "the forward pass to reach the gate")
    finally:
        path.unlink(missing_ok=True)


@contextmanager
def slowed(server, seconds_a_layer):
    in_worker(server, "slow_down", str(seconds_a_layer))
    try:
        yield
    finally:
        in_worker(server, "slow_down", "0")


def mark_cache(server):
    in_worker(server, "mark_cache")


def tokens_written(server):
    return [float(count) for count in in_worker(server, "tokens_written")]
