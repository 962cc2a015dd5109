"""Whether two ranks describe the same cache."""

import logging
from collections.abc import Iterator, Sequence

from kvferry.cache.layout import BufferLayout, Form, GroupLayout
from kvferry.planning.rank_info import RankInfo

log = logging.getLogger("kvferry")


def require_equal(field: str, local: RankInfo, ours: object, peer: RankInfo, theirs: object) -> None:
    """Raise ValueError if the values differ. Either side may show the message, so it names both ranks."""
    if ours != theirs:
        raise ValueError(f"{field} differs: {ours!r} on {_label(local)}, {theirs!r} on {_label(peer)}")


def _label(info: RankInfo) -> str:
    return info.name or f"rank {info.rank}"


def check_identity(local: RankInfo, peer: RankInfo) -> None:
    require_equal("model", local, local.model, peer, peer.model)
    for name in sorted(local.facts.keys() | peer.facts.keys()):
        require_equal(f"facts[{name!r}]", local, local.facts.get(name, "absent"), peer, peer.facts.get(name, "absent"))


def check_shared_buffers(local: RankInfo, peer: RankInfo) -> None:
    checked: set[tuple[Form, Form, int, int]] = set()
    for key, (group, buffer) in local.layout.index.items():
        if key not in peer.layout.index:
            continue
        peer_group, peer_buffer = peer.layout.index[key]
        kind = (buffer.form, peer_buffer.form, group.tokens_per_entry, peer_group.tokens_per_entry)
        if kind not in checked:
            checked.add(kind)
            ours, theirs = _fields(group, buffer), _fields(peer_group, peer_buffer)
            for field in ours | theirs:
                require_equal(f"{buffer}: {field}", local, ours.get(field), peer, theirs.get(field))


def _fields(group: GroupLayout, buffer: BufferLayout) -> dict[str, object]:
    """What must be equal in two matching buffers. An axis of one element is the same as no axis."""
    form = buffer.form
    return {
        "dtype": form.dtype,
        "bytes an element": form.itemsize,
        "kind": "paged" if group.rows else "recurrent state",
        "tokens_per_entry": group.tokens_per_entry,
    } | {f"size of axis {axis.name!r}": axis.total for axis in form.axes if axis.total != 1}


def check_held_tokens(receiver: RankInfo, senders: Sequence[RankInfo]) -> None:
    """Raise ValueError if a sender does not hold the tokens that the receiver needs, whatever the planner."""
    too_wide: dict[str, int] = {}
    for sender in senders:
        for buffer, ours, theirs in _shared_groups(receiver, sender):
            require_equal(f"{buffer}: own_length", receiver, ours.own_length, sender, theirs.own_length)
            if theirs.window is None:
                continue
            needs, holds = f"{buffer}: {_label(receiver)} needs", f"but {_label(sender)} holds"
            if ours.sinks > theirs.sinks:
                raise ValueError(f"{needs} {ours.sinks} sinks, {holds} {theirs.sinks}")
            if ours.min_window and ours.min_window > theirs.window:
                raise ValueError(f"{needs} a window of {ours.min_window} tokens, {holds} only {theirs.window}")
            if not ours.min_window and (ours.window is None or ours.window > theirs.window):
                too_wide[ours.name] = theirs.window
    for name, window in too_wide.items():
        log.warning(
            "group %r holds more than the sender's window of %d tokens, so a request that wants older ones will fail. "
            "If it can do without them, give it a min_window",
            name,
            window,
        )


def relies_on_min_window(receiver: RankInfo, senders: Sequence[RankInfo]) -> bool:
    """Whether a group with a `min_window` may keep older tokens than a sender has. If not, a planner can ignore it."""
    for sender in senders:
        for _, ours, theirs in _shared_groups(receiver, sender):
            is_filled = ours.window is not None and (theirs.window is None or theirs.window >= ours.window)
            if ours.min_window and not is_filled:
                return True
    return False


def _shared_groups(local: RankInfo, peer: RankInfo) -> Iterator[tuple[BufferLayout, GroupLayout, GroupLayout]]:
    """Each pair of groups that have a buffer in common, after the first such buffer."""
    seen = set()
    for key, (group, buffer) in local.layout.index.items():
        if key in peer.layout.index:
            peer_group, _ = peer.layout.index[key]
            if (group.name, peer_group.name) not in seen:
                seen.add((group.name, peer_group.name))
                yield buffer, group, peer_group


def unmatched(receiver: RankInfo, senders: Sequence[RankInfo]) -> list[tuple[int, str]]:
    """The receiver's optional buffers that no sender has. Any other one-sided buffer raises ValueError."""
    wanted = receiver.layout.index
    offered: set[tuple[int, str]] = set()
    for sender in senders:
        offered.update(sender.layout.index)
        for key, (_, buffer) in sender.layout.index.items():
            if key not in wanted and buffer.layer in receiver.layout.layers and not buffer.optional:
                raise ValueError(f"{buffer} is present on the sender and absent on the receiver, and is not optional")
    missing = sorted(wanted.keys() - offered)
    for key in missing:
        _, buffer = wanted[key]
        if not buffer.optional:
            raise ValueError(f"{buffer} is absent on the sender and present on the receiver, and is not optional")
    return missing
