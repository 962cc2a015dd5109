"""Checks of streaming and of turns that hold for any model, on a CPU and on a GPU.

A recompute gives the right answer too, so each check also says how many tokens a server took from a cache.
"""

import itertools
import json
import random
import uuid
from dataclasses import dataclass

from tests.engines.vllm.deployments import difference, random_prompt
from tests.engines.vllm.gates import gate, mark_cache, tokens_written
from tests.engines.vllm.gpu.gpu_servers import post
from tests.engines.vllm.proxy import Exchange, Proxy, begin, finish, offer_of
from tests.engines.vllm.servers import each, wait_for

STOP_TOKEN = 7


def new_salt():
    return {"cache_salt": uuid.uuid4().hex}


def reset_prefix_cache(server):
    assert json.loads(post(server, "/reset_prefix_cache"))["success"]


@dataclass
class Pair(Proxy):
    """Two servers with prefix caches. The prefill server, asked alone, gives the expected answers."""

    prefill: object
    decode: object
    block_size: int
    """The larger of the two."""
    chunk: int
    """The tokens of a step on prefill."""
    tolerance: float
    is_hybrid: bool = False
    """A window or a state can be taken only where it stands, and not at an earlier token."""
    is_aligned: bool = False
    """Prompts are whole chunks and one token, and answers whole chunks. One server then takes the pair's steps."""

    def __post_init__(self):
        super().__init__(self.prefill, self.decode)
        self.answer_length = self.chunk if self.is_aligned else 2 * self.block_size + 21

    def tokens(self, length):
        if self.is_aligned:
            length += -length % self.chunk
        return random_prompt(next(_SEEDS), length)

    def prompt(self, length):
        return [*self.tokens(length - 1), 3]

    def expected(self, prompt, **options):
        return finish(begin(self.prefill, prompt, **new_salt() | options))

    def assert_right(self, exchange, expected=None):
        expected = expected or self.expected(exchange.prompt, max_tokens=len(exchange.tokens))
        assert difference(exchange.answer, expected) <= self.tolerance, f"a prompt of {len(exchange.prompt)} tokens"
        assert exchange.was_loaded, exchange.answer["usage"]

    def first_turn(self, ask, salt):
        """The exchange, and the prompt of the next turn."""
        first = ask(self.prompt(self.block_size + 30), max_tokens=self.answer_length, **salt)
        assert first.turn
        return first, first.prompt + first.tokens + self.tokens(25)

    def wait_for_every_block(self, timeout_s=30):
        self.decode.wait_for_every_block(timeout_s)
        self.prefill.wait_for_every_block(timeout_s)


_SEEDS = itertools.count()


def check_streams(pair):
    """One request at a time: prompts that end around a chunk's end, and prefix hits on either side."""
    chunk = pair.chunk
    for length in (2, chunk, chunk + 1, chunk + 2, 3 * chunk - 1, 5 * chunk + 17):
        pair.assert_right(pair.stream(pair.prompt(length)))

    for warm in ([pair.prefill], [pair.decode], [pair.prefill, pair.decode]):
        start = pair.prompt(2 * max(chunk, pair.block_size) + 1)
        for server in warm:
            server.complete(start, max_tokens=1)
        local_hits = pair.decode.metric("prefix_cache_hits_total")
        exchange = pair.stream(start + pair.tokens(2 * chunk + 9))
        assert (exchange.num_reused > 0) == (pair.prefill in warm)
        assert (pair.decode.metric("prefix_cache_hits_total") > local_hits) == (pair.decode in warm)
        pair.assert_right(exchange)


def check_many_streams(pair, count=24):
    """Several requests share each step. Where that changes the bits, it shows only that all of them load."""
    prompts = [pair.prompt(length) for length in random.Random(0).choices(range(2, 4 * pair.chunk), k=count)]
    exchanges = each(pair.stream, prompts)
    assert all(exchange.was_loaded for exchange in exchanges)
    if not pair.is_aligned:
        each(pair.assert_right, exchanges)


def check_what_crosses_during_prefill(pair):
    """Prefill is held before the last layer of its third and last chunk. The model has only full attention."""
    prompt, chunk = pair.prompt(3 * pair.chunk), pair.chunk

    def has_crossed():
        first, *_, last = tokens_written(pair.decode)
        return first > 2.9 * chunk and last > 1.9 * chunk

    mark_cache(pair.decode)
    with gate(pair.prefill, step=2, layer=-1) as reached:
        prefilling, decoding = pair.begin_both(prompt)
        reached()
        wait_for(has_crossed, 15, "two chunks, and the first layer of the third")
        assert tokens_written(pair.decode)[-1] <= 2 * chunk
    pair.assert_right(Exchange(prompt, finish(prefilling), finish(decoding)))


def check_five_turns(pair, ask):
    """`ask` is `pair.stream` or `pair.in_order`. Every other answer ends by a token, which a server cannot foresee."""
    salt, history, turn, asked = new_salt(), [], None, []
    for number in range(5):
        new = pair.tokens(11 + 9 * number) if history else pair.prompt(pair.block_size + 30)
        options = {"max_tokens": pair.answer_length}
        if number % 2 and not pair.is_aligned:
            options = {"max_tokens": 2 * pair.answer_length, "min_tokens": pair.answer_length}
            options |= {"stop_token_ids": [STOP_TOKEN], "logit_bias": {STOP_TOKEN: 100}}
        exchange = ask(history + new, turn, **options | salt)
        assert exchange.num_reused >= len(history) - pair.block_size, f"turn {number}"
        assert exchange.answer["choices"][0]["finish_reason"] == ("stop" if "min_tokens" in options else "length")
        history, turn = exchange.prompt + exchange.tokens, exchange.turn
        asked.append((exchange, options))

    def judge(item):
        pair.assert_right(item[0], pair.expected(item[0].prompt, **item[1] | own_salt))

    # A state's bits depend on whether a token was sampled or given, so there one server holds the whole chat too.
    own_salt = new_salt() if pair.is_aligned else {}
    each(judge, asked, threads=1 if pair.is_aligned else 5)


def check_edited_histories(pair, ask):
    """A token changes late in the answer, or early in the prompt. Or the client goes back to an earlier point."""
    for where in ("answer", "prompt", "cut"):
        salt = new_salt()
        first, prompt = pair.first_turn(ask, salt)
        num_same = 5 if where == "prompt" else len(first.prompt) + len(first.tokens) - 9
        if where != "cut":
            prompt[num_same] ^= 1
        else:
            num_same = len(first.prompt) if pair.is_aligned else num_same - num_same % pair.block_size
            del prompt[num_same:]
        second = ask(prompt, first.turn, **salt)
        assert second.num_reused <= num_same, where
        if not pair.is_hybrid:
            assert second.num_reused >= num_same - pair.block_size, where
        pair.assert_right(second)


def check_an_expired_turn(pair, ask, ttl_s):
    salt = new_salt()
    first, prompt = pair.first_turn(ask, salt)
    assert pair.decode.metric("kv_cache_usage_perc") > 0
    pair.decode.wait_for_every_block(ttl_s + 30)
    reset_prefix_cache(pair.decode)  # or decode would use its own blocks of the answer, whose bits may differ
    second = ask(prompt, first.turn, **salt)
    assert second.num_reused <= len(first.prompt)
    pair.assert_right(second)


def check_a_decode_killed_between_turns(pair):
    """The prefill server takes decode's place. Another salt keeps it from its own prefix cache there."""
    salt = new_salt()
    first, prompt = pair.first_turn(pair.stream, salt)
    pair.decode.kill()
    prefilled = finish(pair.begin_prefill(prompt, first.answer["kv_transfer_params"], **salt))
    answer = finish(begin(pair.prefill, prompt, offer_of(prefilled), **new_salt()))
    second = Exchange(prompt, prefilled, answer)
    assert second.num_reused <= len(first.prompt)
    pair.assert_right(second)
