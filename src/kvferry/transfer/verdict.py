"""One outcome for a request whose ranks may have ended it differently."""

from collections.abc import Callable, Iterable, Sequence

from kvferry.transfer.transfer import Status, Transfer

_PRECEDENCE = (Status.PENDING, Status.CANCELLED, Status.FAILED, Status.DONE)


def verdict(
    transfers: Iterable[Transfer], all_gather: Callable[[dict[str, str]], Sequence[dict[str, str]]]
) -> dict[str, Status]:
    """Agree on one status for each request, across the ranks of a DP group. All of them must call it together.

    A request is PENDING until it has ended on every rank, so any other verdict frees its blocks everywhere. Then
    CANCELLED beats FAILED, which beats DONE.

    Args:
        transfers: This rank's transfers. Of two with one id, the worse status counts.
        all_gather: The engine's own collective. It takes this rank's small dict, and returns every rank's.

    Returns:
        The status of each request id that any rank gave, the same on every rank.
    """
    own: dict[str, Status] = {}
    for transfer in transfers:
        own[transfer.id] = min(transfer.status, own.get(transfer.id, Status.DONE), key=_PRECEDENCE.index)
    ranks = all_gather({request: status.value for request, status in own.items()})
    return {
        request: min((Status(rank.get(request, "pending")) for rank in ranks), key=_PRECEDENCE.index)
        for request in sorted({request for rank in ranks for request in rank})
    }
