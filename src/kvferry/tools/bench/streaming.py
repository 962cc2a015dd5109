"""How much of a transfer is left to wait for when it streams, layer by layer, during prefill."""

import time
from collections.abc import Iterator
from statistics import median

from kvferry.tools.bench.cases import SAME
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.pair import ProcessPair, finish
from kvferry.tools.synthetic.rank_host import RankHost
from kvferry.tools.synthetic.remote import remote


def streaming(pair: ProcessPair) -> Iterator[Figure]:
    pair.open(SAME, SAME.request(pair.settings.nbytes))
    pair.warm_up()
    unstreamed, waits = [], []
    for _ in range(pair.settings.repeats or 7):
        unstreamed.append(pair.transfer())
        pair.receiver.call(RankHost.clear)
        id = pair.post_send(streaming=True)
        prefilled, received = pair.call_during(id, pair.sender, _prefill, 2 * median(unstreamed))
        waits.append(received - prefilled)
    pair.verify()
    share = 100 * median(waits) / median(unstreamed)
    limit = 15 if pair.settings.config.backend == "tcp" else None
    detail = {"wait_ms": median(waits) * 1e3, "unstreamed_ms": median(unstreamed) * 1e3}
    yield Figure("wait after prefill, of unstreamed", share, "%", at_most=limit, detail=detail)


@remote
def _prefill(host: RankHost, id: str, seconds: float) -> float:
    """Sleeps through each layer, as a thread does while a GPU computes. Returns the moment when the last one ended."""
    num_layers = host.only.pool.geometry.layers
    began = time.monotonic()
    for num_ready in range(1, num_layers + 1):
        due = began + seconds * num_ready / num_layers
        time.sleep(max(0, due - time.monotonic()))
        ended = time.monotonic()
        host.transfers[id][0].advance(layers=num_ready)
    finish(host, [id])
    return ended
