"""Ranks may end a transfer differently. An engine must act on one outcome."""

from collections.abc import Callable, Iterable, Sequence

from kvferry.transfer.transfer import Status, Transfer

_PRECEDENCE = (Status.PENDING, Status.CANCELLED, Status.FAILED, Status.DONE)


def verdict(
    transfers: Iterable[Transfer], all_gather: Callable[[dict[str, str]], Sequence[dict[str, str]]]
) -> dict[str, Status]:
    """One status for each request id, the same on every rank. A collective: all ranks that hold requests call it.

    `all_gather` takes this rank's small dict and returns every rank's. A request is PENDING until it has ended on
    all of them, so any other verdict frees its blocks everywhere. Then CANCELLED beats FAILED, which beats DONE.
    """
    own = sorted(((transfer.id, transfer.status) for transfer in transfers), key=lambda t: -_PRECEDENCE.index(t[1]))
    ranks = all_gather({request: status.value for request, status in own})  # of two with one id, the worse counts
    return {
        request: min((Status(rank.get(request, "pending")) for rank in ranks), key=_PRECEDENCE.index)
        for request in sorted({request for rank in ranks for request in rank})
    }
