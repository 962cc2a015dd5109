"""The signed `kv_transfer_params` that a prefill engine returns and a decode engine redeems.

They travel through proxies and clients, so nothing in them is believed until its signature is checked.
"""

import base64
import heapq
import hmac
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any

import msgspec

from kvferry.engines.rooms import prompt_tag
from kvferry.errors import KVFerryError
from kvferry.keys import Keys

FIELD = "kvferry_ticket"
TURN_FIELD = "kvferry_turn"
"""The ticket for what decode keeps of a prompt and its answer, which the next turn's prefill redeems."""
FIRST_TOKEN_FIELD = "kvferry_first_token"
"""True in the answer of a prefill that has streamed, if its token is the answer's first."""
NO_OFFER = {"do_remote_prefill": False, "do_remote_decode": False, FIELD: None}
"""The `kv_transfer_params` of a prefill that has nothing for decode to redeem."""
CLOCK_SLACK_S = 120.0
"""How far a decode host's clock may run ahead of a prefill host's, at most. The offer's own timeout needs no clock."""

_FORMAT = "v1"
_MAX_LENGTH = 1 << 16


class TicketError(KVFerryError):
    """A ticket is missing, forged, stale, already used, or was issued for another prompt."""


class Media(msgspec.Struct, frozen=True, array_like=True):
    """A prompt's images, video and audio. Its tokens from `end` on can be computed without them."""

    digest: str
    end: int


class Ticket(msgspec.Struct, frozen=True, array_like=True):
    """The right to receive transfer `id` from `source`: the cache of a prompt's first `num_tokens` tokens."""

    id: str
    source: str
    num_tokens: Annotated[int, msgspec.Meta(ge=0)]
    digest: Annotated[str, msgspec.Meta(pattern=r"^([0-9a-f]{2})*\Z")]
    expires: float
    dp_rank: int | None = None
    media: Media | None = None
    prefixes: bytes | None = None
    """Of a turn: digests by which a later prompt finds how many of the tokens it shares."""

    @property
    def is_open(self) -> bool:
        """Whether it was signed before prefill. It then names a notice, in which prefill gives the offer's ticket."""
        return not self.num_tokens

    @property
    def offer(self) -> tuple[str, str]:
        return self.source, self.id

    @property
    def tag(self) -> bytes:
        """The `tag` of both the send and the receive."""
        return bytes.fromhex(self.digest)

    def check_prompt(self, prompt: Sequence[int], context: bytes = b"") -> None:
        """Raise TicketError for another prompt's cache, which would also spoil the decode side's prefix cache."""
        if len(prompt) < self.num_tokens or prompt_tag(prompt[: self.num_tokens], context) != self.tag:
            raise TicketError("the ticket was issued for another prompt")


class TicketIssuer:
    """Issues tickets and redeems each one once. `ttl_s` is the sending Transceiver's `timeout_s`. Not thread-safe."""

    def __init__(self, keys: Keys, ttl_s: float, clock: Callable[[], float] = time.time) -> None:
        self._keys = keys
        self._ttl_s = ttl_s
        # A sender remembers an offer that timed out for another `ttl_s`. After that, a receive would wait in vain.
        self._slack_s = min(ttl_s, CLOCK_SLACK_S)
        self._clock = clock
        self._used: set[tuple[str, str]] = set()
        self._expiries: list[tuple[float, tuple[str, str]]] = []

    def issue(
        self,
        id: str,
        source: str,
        num_tokens: int,
        tag: bytes,
        *,
        dp_rank: int | None = None,
        media: Media | None = None,
    ) -> dict[str, Any]:
        """The `kv_transfer_params` for a cache of `num_tokens` tokens, whose `prompt_tag` is `tag`."""
        ticket = Ticket(id, source, num_tokens, tag.hex(), self._clock() + self._ttl_s, dp_rank, media)
        return {"do_remote_prefill": True, "do_remote_decode": False, FIELD: self._signed(ticket)}

    def issue_open(self, id: str, source: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Prefill's and decode's `kv_transfer_params` for a request that both get at once."""
        for_decode = self.issue(id, source, 0, b"")
        return for_decode | {"do_remote_prefill": False, "do_remote_decode": True}, for_decode

    def issue_turn(
        self, id: str, source: str, num_tokens: int, tag: bytes, prefixes: bytes, ttl_s: float
    ) -> dict[str, Any]:
        """The `kv_transfer_params` of decode's answer, for the next turn's prefill."""
        ticket = Ticket(id, source, num_tokens, tag.hex(), self._clock() + ttl_s, prefixes=prefixes)
        return {"do_remote_prefill": False, "do_remote_decode": True, TURN_FIELD: self._signed(ticket)}

    def read(self, params: Mapping[str, Any], field: str = FIELD) -> Ticket:
        """The ticket in `params`, if it is genuine. It may be stale or used."""
        text = params.get(field)
        if not isinstance(text, str):
            raise TicketError(f"kv_transfer_params has no {field}: pass on those of a kvferry prefill, unchanged")
        body, _, signature = text.rpartition(".")
        if len(text) > _MAX_LENGTH or not text.isascii() or not self._is_signed(body, signature):
            raise TicketError("the ticket's signature is wrong: it was altered, or prefill holds another key")
        version, _, payload = body.partition(".")
        if version != _FORMAT:
            raise TicketError(f"the ticket has format {version}, and this kvferry reads {_FORMAT}")
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(payload + "=="), type=Ticket)  # padding is optional
        except ValueError as error:
            raise TicketError(f"the ticket is signed, but malformed: {error}") from None

    def check_fresh(self, ticket: Ticket) -> None:
        """Raise TicketError if the offer has surely timed out."""
        late_s = self._clock() - ticket.expires
        if late_s > self._slack_s:
            raise TicketError(f"the ticket expired {late_s:.0f} s ago, or the two hosts' clocks differ")

    def use(self, ticket: Ticket) -> bool:
        """Use the ticket up. False if that was done before, which is remembered for as long as it is fresh."""
        self._forget_expired()
        if ticket.offer in self._used:
            return False
        self._used.add(ticket.offer)
        heapq.heappush(self._expiries, (ticket.expires, ticket.offer))
        return True

    def redeem(self, params: Mapping[str, Any]) -> Ticket:
        """Check the ticket and use it up. The caller then receives it, or declines it if `check_prompt` fails."""
        ticket = self.read(params)
        self._forget_expired()
        self.check_fresh(ticket)
        if not self.use(ticket):
            raise TicketError("the ticket was already used")
        return ticket

    def _forget_expired(self) -> None:
        while self._expiries and self._clock() - self._expiries[0][0] > self._slack_s:
            _, name = heapq.heappop(self._expiries)
            self._used.remove(name)

    def _signed(self, ticket: Ticket) -> str:
        payload = base64.urlsafe_b64encode(msgspec.json.encode(ticket)).decode()
        body = f"{_FORMAT}.{payload}"
        return f"{body}.{_sign(self._keys.first, body)}"

    def _is_signed(self, body: str, signature: str) -> bool:
        return any(hmac.compare_digest(signature, _sign(key, body)) for key in self._keys.all)


def _sign(key: str, body: str) -> str:
    ticket_key = hmac.digest(key.encode(), b"kvferry ticket", "sha256")
    return hmac.digest(ticket_key, body.encode(), "sha256").hex()
