"""Conversations through the whole service, over stand-ins for vLLM workers that keep turns."""

import json
import uuid

import pytest
from aiohttp import web

from kvferry.engines.ticket import TURN_FIELD
from tests.deployment.support import write_yaml
from tests.serve.cluster import Watched
from tests.serve.service import metric
from tests.serve.stand_ins import until

CACHE_INFO = b'vllm:cache_config_info{enable_prefix_caching="False",engine="0"} 1.0\n'


class Keeper(Watched):
    """As a decode, it gives a ticket for each request that has `kv_transfer_params`."""

    def __init__(self, role, **options):
        super().__init__(role, **options)
        self.tickets = []

    def whole(self, body, tokens):
        answer = super().whole(body, tokens)
        if "messages" in body:
            answer["choices"][0]["message"] = {"role": "assistant", "content": answer["choices"][0].pop("text")}
        return answer | self.offer(body)

    async def chunks(self, body):
        async for chunk in super().chunks(body):
            is_last = any(choice.get("finish_reason") for choice in chunk["choices"])
            yield chunk | (self.offer(body) if is_last else {})

    def offer(self, body):
        if not body.get("kv_transfer_params"):
            return {}
        self.tickets.append(f"turn-{uuid.uuid4().hex}")
        return {"kv_transfer_params": {"do_remote_decode": True, TURN_FIELD: self.tickets[-1]}}


class Chat:
    """The stand-ins answer with what the user has said."""

    def __init__(self, cluster, stream=False):
        self.cluster, self.stream, self.messages = cluster, stream, []

    async def say(self, text):
        self.messages.append({"role": "user", "content": text})
        body = {"messages": self.messages, "stream": self.stream}
        status, answer = await self.cluster.call("POST", "/v1/chat/completions", body)
        assert (status, "turn-" in answer, "kv_transfer_params" in answer) == (200, False, False)
        self.messages.append({"role": "assistant", "content": text})


@pytest.fixture
def converse(operate, tmp_path):
    def run(scenario, router="round_robin", kind=Keeper, **top):
        section = {"router": {"type": router}}
        path = write_yaml(tmp_path, {"context_servers": section, "generation_servers": dict(section)} | top)
        operate(scenario, kind=kind, path=path)

    return run


def passed(*prefills):
    return [
        ticket
        for worker in prefills
        for body in worker.bodies
        if (ticket := body["kv_transfer_params"].get(TURN_FIELD))
    ]


async def counts(cluster, *names):
    _, page = await cluster.call("GET", "/metrics")
    return [metric(page, f"kvferry_serve_{name}") for name in names]


def test_each_turns_ticket_goes_to_the_next_turns_prefill_and_to_no_client(converse):
    async def scenario(cluster, first, second, *decodes):
        whole, streamed = Chat(cluster), Chat(cluster, stream=True)
        for turn in range(3):
            await whole.say(f"Whole {turn}")
            await streamed.say(f"Streamed {turn}")
        assert (passed(first), passed(second)) in [
            (one.tickets[:2], other.tickets[:2]) for one, other in (decodes, decodes[::-1])
        ]
        assert not any(TURN_FIELD in body["kv_transfer_params"] for worker in decodes for body in worker.bodies)
        names = ('turn_tickets_total{event="offered"}', 'turn_tickets_total{event="passed"}')
        assert await counts(cluster, *names) == [6, 4]
        status, message = await cluster.post(kv_transfer_params={TURN_FIELD: decodes[0].tickets[-1]})
        assert (status, "not accepted from a client" in message) == (400, True)

    converse(scenario)


def test_a_short_next_turn_stays_on_its_decode_and_a_long_one_loads_from_it(converse):
    async def scenario(cluster, *workers):
        chat = Chat(cluster, stream=True)
        await chat.say("A long opening. " * 8)
        await chat.say("Short.")
        await chat.say("Long again. " * 10)
        prefill, decode = (worker for worker in workers if worker.bodies)
        assert [len(body["messages"]) for body in prefill.bodies] == [1, 5]
        assert decode.bodies[1]["kv_transfer_params"] == {"do_remote_prefill": False}
        assert passed(prefill) == [decode.tickets[1]]
        names = ("local_prefills_total", 'routed_total{role="generation",by="conversation"}')
        assert await counts(cluster, *names) == [1, 2]
        decode.fail_after = 0  # and the other decode has nothing of this chat
        await chat.say("Short.")
        assert len(prefill.bodies) == 3

    converse(scenario, "kv_cache_aware", conditional_disagg_config={"max_local_prefill_length": 20})


def test_a_decode_that_says_it_caches_no_prefix_gets_no_long_prompt_to_compute(converse, caplog):
    async def metrics(_):
        return web.Response(body=CACHE_INFO)

    class Uncached(Keeper):
        def __init__(self, role, **options):
            super().__init__(role, **options)
            self.routes.append(web.get("/metrics", metrics))

    async def scenario(cluster, first, second, *decodes):
        chat = Chat(cluster)
        await chat.say("A long opening. " * 8)
        await chat.say("Short.")
        assert len(first.bodies + second.bodies) == 2
        assert caplog.text.count("it keeps no prefix cache") == 1

    converse(scenario, "kv_cache_aware", kind=Uncached, conditional_disagg_config={"max_local_prefill_length": 20})


def test_a_decode_that_has_been_down_is_not_asked_for_its_turns(converse):
    async def scenario(cluster, first, second, *decodes):
        chat = Chat(cluster)
        await chat.say("One.")
        [decode] = [worker for worker in decodes if worker.bodies]
        decode.canned["/health"] = (503, b"")
        await cluster.until_healthy(first, second, *set(decodes) - {decode})
        del decode.canned["/health"]
        await cluster.until_healthy(first, second, *decodes)
        await chat.say("Two.")
        assert (passed(first, second), len(decode.bodies)) == ([], 1)

    converse(scenario, "conversation")


def test_a_broken_way_back_is_reported_and_costs_only_the_reuse(converse, caplog):
    async def scenario(cluster, first, second, *decodes):
        for prefill in (first, second):
            prefill.blocked = {decode.ranks[0]: "allowed_sources does not list it" for decode in decodes}
        await until(lambda: caplog.text.count("computes them again: allowed_sources does not list it") == 4)
        chat = Chat(cluster)
        await chat.say("One.")
        await chat.say("Two.")
        assert (passed(first, second), set((await cluster.problems()).values())) == ([], {None})
        for prefill in (first, second):
            prefill.blocked = {}
            await prefill.until_called("/v1/kv_path", 2)
        await chat.say("Three.")
        assert len(passed(first, second)) == 1

    converse(scenario, cache_transceiver_config={"bidirectional_kv_xfer": True})


def test_a_conversations_id_is_read_from_the_body_or_a_header_and_goes_no_further(converse):
    async def scenario(cluster, *workers):
        assert await cluster.post(prompt="one", conversation_params={"conversation_id": "ours"}) == 200
        await cluster.call("POST", "/v1/completions", {"prompt": "two"}, headers={"X-Session-ID": "ours"})
        assert sorted(len(worker.bodies) for worker in workers) == [0, 0, 2, 2]
        assert "conversation_params" not in json.dumps([worker.bodies for worker in workers])
        status, message = await cluster.post(conversation_params={"conversation_id": 5})
        assert (status, "conversation_params.conversation_id" in message) == (400, True)
        for messages in ("text", [5, None, [], {"role": 1, "content": [1, {"text": {}}], "tool_calls": [{}, 2]}]):
            for worker in workers:
                worker.refusal = 400, {"error": {"message": "in the engine's words"}}
            status, text = await cluster.call("POST", "/v1/chat/completions", {"messages": messages})
            assert (status, "in the engine's words" in text) == (400, True)

    converse(scenario, "conversation")
