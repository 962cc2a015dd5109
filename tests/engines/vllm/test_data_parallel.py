"""Two data-parallel engines a side, in real vLLM. A dense model's are independent; a MoE model's step together."""

import http.client
import itertools
import json
import re
from contextlib import ExitStack, closing
from types import SimpleNamespace

import pytest

from tests.engines.vllm.deployments import FLAGS, MARKS, TIMEOUT_S, TinyModel, random_prompt, transfers
from tests.engines.vllm.network import make_nodes
from tests.engines.vllm.servers import completion, each, ferry, running, wait_for

pytestmark = MARKS

BASE_PORT = 7000
DP2 = f"{FLAGS} --data-parallel-size=2"
INTERNAL = f"{DP2} --api-server-count=1"
EXTERNAL = f"{DP2} --data-parallel-address=127.0.0.1 --data-parallel-rpc-port=7100"
# vLLM's CPU build cannot send tokens to another engine's experts. No layer has any, but the engines still step as one.
MOE = {"model_type": "qwen2_moe", "num_experts": 4, "mlp_only_layers": [0, 1]}
# The model, and the flags of decode's servers. vLLM has external balancing only for MoE.
CASES = {
    "dense": ({}, [INTERNAL]),
    "moe": (
        MOE,
        [f"{EXTERNAL} --data-parallel-rank={rank}" for rank in (0, 1)],
    ),
}


def ask(server, engine, prompt, params, **options):
    """The answer of one of the server's engines, or of the one that it chooses."""
    headers = {"Content-Type": "application/json"} | ({} if engine is None else {"X-data-parallel-rank": engine})
    with closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=400)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(completion(prompt, params, **options)), headers)
        response = connection.getresponse()
        text = response.read()
    assert response.status == 200, text
    return json.loads(text)


def offer(prefill, engine, prompt):
    return ask(prefill, engine, prompt, {"do_remote_decode": True}, max_tokens=1)["kv_transfer_params"]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    fields, decode_flags = CASES[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    model = TinyModel(folder, **fields)
    servers = {"prefill": (ferry("kv_producer", port=BASE_PORT, timeout_s=TIMEOUT_S), INTERNAL)}
    servers |= {f"decode{i}": (ferry("kv_consumer"), flags) for i, flags in enumerate(decode_flags)}
    with ExitStack() as stack:
        [node] = make_nodes(stack, 1)  # where the fixed ports are free
        stack.enter_context(node.entered())
        prefill, *decodes = stack.enter_context(running(folder, model.path, **servers))
        engines = [(decodes[0], 0), (decodes[0], 1)] if len(decodes) == 1 else [(decode, None) for decode in decodes]
        yield SimpleNamespace(model=model, prefill=prefill, decodes=decodes, engines=engines)


def loads(case):
    return sum(transfers(decode, "receive", "done") for decode in case.decodes)


def wait_for_every_block(case):
    for server in (case.prefill, *case.decodes):
        server.wait_for_every_block()


def test_each_engine_has_its_own_port(case):
    ports = re.findall(r"kvferry rank 0 is at kvferry://127.0.0.1:(\d+)", case.prefill.log.read_text())
    assert sorted(map(int, ports)) == [BASE_PORT, BASE_PORT + 1]


def test_every_engine_loads_from_every_engine_while_the_others_idle(case):
    before = loads(case)
    for source, target in itertools.product((0, 1), repeat=2):
        prompt = random_prompt((source, target))
        case.model.check(prompt, ask(*case.engines[target], prompt, offer(case.prefill, source, prompt)))
        wait_for_every_block(case)
    assert loads(case) - before == 4
    sends = [case.prefill.metric("kvferry_transfers_total", engine=engine, outcome="done") for engine in (0, 1)]
    assert sends == [2, 2]


def test_requests_that_vllm_balances_all_load(case):
    before, prompts = loads(case), [random_prompt(seed, 100 + 7 * seed) for seed in range(24)]

    def answer(index):
        decode = case.decodes[index % len(case.decodes)]
        return decode.complete(prompts[index], case.prefill.prefill(prompts[index]))

    for prompt, result in zip(prompts, each(answer, range(len(prompts))), strict=True):
        case.model.check(prompt, result)
    wait_for(lambda: loads(case) - before == len(prompts), 30, "every load to be counted")
    wait_for_every_block(case)


def test_a_used_ticket_that_comes_to_another_engine_is_recomputed(case):
    before, prompt = loads(case), random_prompt("again")
    params = offer(case.prefill, 1, prompt)
    for engine in case.engines:
        case.model.check(prompt, ask(*engine, prompt, params))
    assert loads(case) - before == 1
    wait_for_every_block(case)


def test_samples_that_are_spread_over_engines_all_get_the_right_cache(case):
    prompts = [random_prompt(("samples", seed)) for seed in range(4)]
    options = {"n": 4, "temperature": 1}
    for prompt in prompts:
        answer = case.decodes[0].complete(prompt, offer(case.prefill, 0, prompt), **options)
        assert len(answer["choices"]) == 4
        for choice in answer["choices"]:
            case.model.check(prompt, {"choices": [choice]})
    wait_for_every_block(case)
