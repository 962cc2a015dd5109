"""Why a peer cannot be reached, in words that name the cause and the cure."""

import errno

from kvferry.errors import KVFerryError, PeerLostError
from kvferry.host_port import is_loopback

_RESTARTED = "the peer has restarted"  # as a listener answers a Hello that is meant for another
_LOOPBACK_CURE = "set `host` or `advertise_host` there (KVFERRY_HOST) to an address that others can reach, or `auto`"


class UnansweredError(PeerLostError):
    """A failure that costs a wait each time, unlike a refusal."""


class SlowResolverError(UnansweredError):
    pass


class _RefusedError(PeerLostError):
    pass


def cannot_reach(peer: object, reason: object, kind: type[PeerLostError] = PeerLostError) -> PeerLostError:
    return kind(f"cannot reach {peer}: {reason}")


def not_allowed(peer: object) -> PeerLostError:
    return cannot_reach(peer, "allowed_sources does not list it")


def unresolved(peer: object, reason: object, was_slow: bool = False) -> PeerLostError:
    cause = f"its name does not resolve ({reason}). Check the name and this host's DNS, or use an IP address"
    return cannot_reach(peer, cause, SlowResolverError if was_slow else PeerLostError)


def not_connected(peer: object, error: Exception) -> PeerLostError:
    code = getattr(error, "errno", None)
    if code == errno.ECONNREFUSED:
        cure = "Check that the peer is running, and its `host` and `port`"
        return cannot_reach(peer, f"the connection was refused, so nothing listens on that port. {cure}", _RefusedError)
    if code in (errno.EHOSTUNREACH, errno.ENETUNREACH):
        cause = "there is no route to its host. Check that the host is up, and that no firewall rejects the port"
        return cannot_reach(peer, cause, UnansweredError if code == errno.EHOSTUNREACH else PeerLostError)
    return cannot_reach(peer, str(error) or repr(error), UnansweredError if code == errno.ETIMEDOUT else PeerLostError)


def dropped(peer: object, waited_s: float) -> PeerLostError:
    cure = "Open the port in the firewall or network policy, and check that the host is up"
    cause = f"no answer to the connect within {waited_s:.3g} s, so packets are being dropped. {cure}"
    return cannot_reach(peer, cause, UnansweredError)


def frozen(peer: object, waited_s: float) -> PeerLostError:
    return UnansweredError(
        f"{peer} is frozen: it accepted the connection, and then was silent for {waited_s:.3g} s. "
        "Check that its process is not stopped or starved of CPU, and that the port is kvferry's"
    )


def hung_up(peer: object, error: Exception) -> PeerLostError:
    return PeerLostError(f"lost the connection to {peer}: {str(error) or repr(error)}")


def with_note(error: KVFerryError, note: str) -> KVFerryError:
    """Only where the peer is absent from that port: it is closed, or another rank has it."""
    is_absent = isinstance(error, _RefusedError) or _RESTARTED in str(error)
    return PeerLostError(f"{error}{note}") if note and is_absent else error


def loopback_note(host: str) -> str:
    """For a peer that was expected at `host`, and has never been found there. It goes at the end of an error."""
    if not is_loopback(host):
        return ""
    return f". {host} is a loopback address, which reaches only this host: if the peer is on another, {_LOOPBACK_CURE}"
