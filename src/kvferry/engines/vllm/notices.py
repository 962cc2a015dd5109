"""The ids that follow from an open ticket.

A notice is a transfer with no cache. Prefill completes it when it begins to compute, with the `kv_transfer_params` of
its stream as `aux`, and only then does decode take blocks. Each attempt has a notice and a stream of its own: a
preemption cancels the stream, and decode then waits for the next attempt's notice.
"""

from kvferry.engines.ticket import Ticket


def notice_id(ticket: Ticket, attempt: int) -> str:
    return f"{ticket.id}/notice/{attempt}"


def stream_id(ticket: Ticket, attempt: int) -> str:
    return f"{ticket.id}/cache/{attempt}"
