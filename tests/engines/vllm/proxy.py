"""What a proxy does with a prefill and a decode server, when it streams the cache and when it carries a turn over."""

import json
import uuid
from contextlib import closing
from dataclasses import dataclass

from kvferry.engines.kv_path import ROUTE
from kvferry.engines.ticket import TURN_FIELD, TicketIssuer
from kvferry.keys import Keys
from tests.engines.vllm.servers import completion, wait_for

PROXIED = "--middleware=kvferry.engines.vllm.KVPathMiddleware --enable-prompt-tokens-details"
"""The flags that both servers need."""


def num_cached(answer):
    """How many of the prompt's tokens the server took from its prefix cache or from the other server."""
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def offer_of(prefilled):
    """Without the count by which decode would report prefill's cached tokens as its own."""
    return {key: value for key, value in prefilled["kv_transfer_params"].items() if "cached_tokens" not in key}


def turn_of(answer):
    return (answer.get("kv_transfer_params") or {}).get(TURN_FIELD)


def begin(server, prompt, params=None, **options):
    """Sends a prompt, or a list of chat messages. Closing the connection aborts the request."""
    body = completion(prompt, params, **options)
    if not isinstance(prompt[0], dict):
        return server.begin("/v1/completions", body)
    return server.begin("/v1/chat/completions", body | {"messages": body.pop("prompt"), "logprobs": True})


def finish(connection):
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    if response.status != 200:
        raise RuntimeError(f"HTTP {response.status}: {text}")
    return json.loads(text)


@dataclass
class Exchange:
    """One request, with the answers of both servers."""

    prompt: list | str
    prefilled: dict
    answer: dict

    @property
    def tokens(self):
        return self.answer["choices"][0]["token_ids"]

    @property
    def turn(self):
        return turn_of(self.answer)

    @property
    def num_reused(self):
        """The tokens of the prompt that prefill did not compute."""
        return num_cached(self.prefilled)

    @property
    def was_loaded(self):
        """Whether decode computed no more of the prompt than its last token."""
        return num_cached(self.answer) >= self.answer["usage"]["prompt_tokens"] - 1


class Proxy:
    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self._issuer = TicketIssuer(Keys(), ttl_s=600)
        wait_for(self._find_source, 30, "prefill to name its source")

    def open_tickets(self):
        """Prefill's and decode's kv_transfer_params, for one request that streams."""
        return self._issuer.issue_open(uuid.uuid4().hex, self._source)

    def begin_prefill(self, prompt, params, **options):
        return begin(self.prefill, prompt, params, **options | {"max_tokens": 1, "min_tokens": 0})

    def begin_both(self, prompt, turn=None, **options):
        """The connections to prefill and to decode."""
        for_prefill, for_decode = self.open_tickets()
        decoding = begin(self.decode, prompt, for_decode, **options)
        return self.begin_prefill(prompt, for_prefill | _carried(turn), **options), decoding

    def stream(self, prompt, turn=None, **options):
        prefilling, decoding = self.begin_both(prompt, turn, **options)
        with closing(decoding):
            return Exchange(prompt, finish(prefilling), finish(decoding))

    def in_order(self, prompt, turn=None, **options):
        """Decode hears of the request once prefill has answered."""
        prefilled = finish(self.begin_prefill(prompt, {"do_remote_decode": True} | _carried(turn), **options))
        answer = finish(begin(self.decode, prompt, offer_of(prefilled), **options))
        return Exchange(prompt, prefilled, answer)

    def _find_source(self):
        sources = json.loads(self.prefill.call(ROUTE, {})[1])["sources"]
        self._source = sources[0] if sources else None
        return self._source


def _carried(turn):
    return {TURN_FIELD: turn} if turn else {}
