"""Ordinary requests on real vLLM servers whose policy is to fail: each gets the answer of one server alone."""

import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kvferry.engines.ticket import FIELD
from tests.engines.vllm.deployments import MARKS, TOLERANCE, TinyModel, difference
from tests.engines.vllm.engine import PREFILL
from tests.engines.vllm.proxy import PROXIED, Proxy
from tests.engines.vllm.servers import CPU, completion, each, ferry, running, wait_for
from tests.engines.vllm.test_tiny_models import CHUNKS, MAMBA, TP2, WINDOW, alone, prompt_of

pytestmark = MARKS

TIMEOUT_S = 20
FLAGS = f"--dtype=float32 --skip-tokenizer-init --kv-cache-memory-bytes={64 << 20} --max-model-len=512 {PROXIED}"
NGRAM = '--speculative-config={"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":2}'
DRAFTER = '--speculative-config={"method":"draft_model","model":"DRAFT","num_speculative_tokens":2}'
FEW_BLOCKS = "--block-size=32 --num-gpu-blocks-override=40"
# The model, and the flags of prefill and of decode. Only decode speculates, which vLLM's CPU kernels cannot with Mamba.
CASES = {
    "window": ("llama", WINDOW, FEW_BLOCKS, f"{FEW_BLOCKS} {NGRAM}"),
    "mamba": ("falcon_h1", MAMBA, CHUNKS.format(64), f"{CHUNKS.format(64)} {TP2}"),
    "drafter": ("llama", {"head_dim": 32}, "--block-size=32", f"--block-size=32 {DRAFTER}"),
}


@pytest.fixture(scope="module", params=CASES)
def servers(request, tmp_path_factory):
    """With the window model, request ids reach the scheduler as the client wrote them."""
    name = request.param
    model_type, fields, prefill_flags, decode_flags = CASES[name]
    folder = tmp_path_factory.mktemp(name)
    model = TinyModel(folder, model_type, **fields).path
    if DRAFTER in decode_flags:
        draft = TinyModel(folder / "draft", model_type, **fields, num_hidden_layers=1)
        decode_flags = decode_flags.replace("DRAFT", str(draft.path))
    plain_ids = {"VLLM_DISABLE_REQUEST_ID_RANDOMIZATION": str(int(name == "window"))}
    setup = replace(CPU, flags=f"{CPU.flags} {FLAGS}", environment=CPU.environment | plain_ids)
    connector = ferry(timeout_s=TIMEOUT_S)
    arguments = {"prefill": (connector, prefill_flags, setup), "decode": (connector, decode_flags, setup)}
    with running(folder, model, **arguments) as (prefill, decode):
        # A drafter compiles for longer than an offer lasts.
        each(lambda server: server.complete([1, 2, 3] * 3), [prefill, decode])
        yield SimpleNamespace(prefill=prefill, decode=decode, name=name, left=int(name != "drafter"))


@pytest.fixture
def pair(servers):
    """Afterwards every block is back, and not because an offer has timed out."""
    prefill, decode = servers.prefill, servers.decode
    hits, recomputes = decode.external_hits(), causes(decode)
    pair = SimpleNamespace(**vars(servers), num_timeouts=num_timeouts(prefill))
    pair.num_loaded = lambda: decode.external_hits() - hits
    pair.recomputes = lambda: {k: n - recomputes.get(k, 0) for k, n in causes(decode).items() if n != recomputes.get(k)}
    yield pair
    prefill.wait_for_every_block()
    decode.wait_for_every_block()
    assert num_timeouts(prefill) == pair.num_timeouts


def causes(server):
    samples = re.findall(
        r'^vllm:kvferry_recomputes_total\{.*cause="(\w+)".*\} (\S+)$', server.call("/metrics")[1], re.M
    )
    return {cause: float(value) for cause, value in samples}


def num_timeouts(server):
    return server.metric("kvferry_transfers_total", kind="send", outcome="failed")


def assert_right(pair, answer, prompts, **options):
    """`prompts` has one for each of the answer's choices."""
    for choice, prompt in zip(answer["choices"], prompts, strict=True):
        assert difference({"choices": [choice]}, alone(pair.prefill, prompt, **options)) < TOLERANCE


def test_speculation_alone_changes_no_answer(pair):
    """If this fails, the fault is not the connector's."""
    if pair.name == "mamba":
        pytest.skip("neither side speculates")
    prompt = prompt_of(9, "control") * 8
    assert_right(pair, alone(pair.decode, prompt, max_tokens=12), [prompt], max_tokens=12)


@pytest.mark.parametrize("backwards", [False, True])
def test_every_length_loads_whichever_side_speculates(pair, backwards):
    """Each prompt repeats itself, which gives the n-gram drafter something to propose."""
    prefill, decode = (pair.decode, pair.prefill) if backwards else (pair.prefill, pair.decode)
    prompts = [(prompt_of(9, (length, backwards)) * 9)[:length] for length in (1, 2, 3, *range(62, 76))]
    hits, drafts = decode.external_hits(), pair.decode.metric("spec_decode_num_drafts_total")
    for prompt, answer in each(lambda p: (p, decode.complete(p, prefill.prefill(p), max_tokens=12)), prompts, 3):
        assert_right(pair, answer, [prompt], max_tokens=12)
    assert decode.external_hits() - hits == sum(len(prompt) - pair.left for prompt in prompts)
    if not backwards and pair.name != "mamba":
        assert pair.decode.metric("spec_decode_num_drafts_total") > drafts


@pytest.mark.parametrize("backwards", [False, True])
def test_a_cache_streams_whichever_side_speculates(pair, backwards):
    proxy = Proxy(pair.decode, pair.prefill) if backwards else Proxy(pair.prefill, pair.decode)
    for length in (2, 64, 65, 150):
        prompt = (prompt_of(9, f"streamed {length} {backwards}") * 20)[:length]
        exchange = proxy.stream(prompt, max_tokens=12)
        assert exchange.was_loaded
        assert_right(pair, exchange.answer, [prompt], max_tokens=12)


@pytest.mark.parametrize("max_tokens", [1, 40])
def test_prefills_own_answer_is_right_unless_the_model_has_state(pair, max_tokens):
    """At 71 and 103 tokens, the window has just left a block."""
    for length in (70, 71, 72, 103):
        prompt = prompt_of(length, f"own {max_tokens}")
        own = pair.prefill.complete(prompt, PREFILL, max_tokens=max_tokens)
        assert own["usage"]["prompt_tokens"] == length
        if pair.name != "mamba":
            assert_right(pair, own, [prompt], max_tokens=max_tokens)
        answer = pair.decode.complete(prompt, own["kv_transfer_params"])
        assert answer["usage"]["prompt_tokens"] == length
        assert_right(pair, answer, [prompt])
    assert pair.recomputes() == {}


@pytest.mark.parametrize("n", [1, 2])
def test_several_prompts_in_one_call(pair, n):
    """Samples are random, so one server alone scores them."""
    prompts = [prompt_of(length, f"several {n}") for length in (70, 20, 90)]
    options = {"n": n, "temperature": 1}
    answer = pair.decode.complete(prompts, pair.prefill.prefill(prompts, **options), **options)
    assert len(answer["choices"]) == 3 * n
    for choice in answer["choices"]:
        tokens = choice["token_ids"]
        scored = alone(pair.prefill, prompts[choice["index"] // n] + tokens, prompt_logprobs=0, max_tokens=1)
        scores = scored["choices"][0]["prompt_logprobs"][-len(tokens) :]
        expected = [score[str(token)]["logprob"] for token, score in zip(tokens, scores, strict=True)]
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=TOLERANCE)
    assert pair.num_loaded() == 70 - pair.left
    assert pair.recomputes() == {"later_prompt": 2 * n} | ({"used": 1} if n > 1 else {})


def test_a_call_is_resent_during_and_after_its_load(pair):
    prompt = prompt_of(100, "resent")
    params = pair.prefill.prefill(prompt)
    with ThreadPoolExecutor(2) as pool:
        pair.prefill.signal(signal.SIGSTOP)
        try:
            calls = [pool.submit(pair.decode.complete, prompt, params) for _ in range(2)]
            wait_for(lambda: pair.decode.metric("num_requests_waiting") == 2, 10, "both calls")
        finally:
            pair.prefill.signal(signal.SIGCONT)
    for answer in (*(call.result() for call in calls), pair.decode.complete(prompt, params)):
        assert_right(pair, answer, [prompt])
    assert (pair.num_loaded(), pair.recomputes()) == (100 - pair.left, {"used": 2})


@pytest.mark.parametrize("shared", [0, 70])
def test_a_call_is_resent_to_another_engine(pair, shared):
    """Prefill's own server takes the offer first. Decode may have the start of the prompt in its prefix cache."""
    prompt = prompt_of(150, f"elsewhere {shared}")
    pair.decode.complete([*prompt[:shared], 5])
    params = pair.prefill.prefill(prompt)
    pair.prefill.complete(prompt, params, cache_salt="so that it loads")
    assert_right(pair, pair.decode.complete(prompt, params), [prompt])
    assert pair.recomputes() == {"offer_gone": 1}
    longer = prompt + prompt_of(9)
    assert_right(pair, pair.decode.complete(longer), [longer])


def test_an_offer_that_has_timed_out(pair):
    prompt = prompt_of(80, "late")
    params = pair.prefill.prefill(prompt)
    pair.num_timeouts += 1
    wait_for(lambda: num_timeouts(pair.prefill) == pair.num_timeouts, TIMEOUT_S + 20, "the offer to time out")
    assert_right(pair, pair.decode.complete(prompt, params), [prompt])
    assert pair.recomputes() == {"offer_gone": 1}


def test_any_request_id_loads_and_may_be_used_again(pair):
    """This route puts its own prefix before the id, so the stand-in's tests have the ids that look like samples."""
    ids = ["12_alpha", "job-7", "job-7", "a-1-0123abcd", "é \n"]
    for n, id in enumerate(ids):
        prompt = prompt_of(50, f"id {n}")
        answer = pair.decode.complete(prompt, pair.prefill.prefill(prompt, request_id=id), request_id=id)
        assert_right(pair, answer, [prompt])
        pair.prefill.wait_for_every_block()
    assert pair.num_loaded() == len(ids) * (50 - pair.left)


def test_prompt_log_probabilities(pair):
    prompt = prompt_of(50, "scores")
    for params in (pair.prefill.prefill(prompt, prompt_logprobs=0), pair.prefill.prefill(prompt)):
        answer = pair.decode.complete(prompt, params, prompt_logprobs=0)
        assert len(answer["choices"][0]["prompt_logprobs"]) == len(prompt)
        assert_right(pair, answer, [prompt])
    assert pair.recomputes() == {"no_offer": 1, "prompt_logprobs": 1}


def test_a_ticket_for_another_prompt_recomputes_and_a_forged_one_fails(pair):
    prompt = prompt_of(50, "other")
    params = pair.prefill.prefill(prompt[::-1])
    forged = params | {FIELD: params[FIELD].replace(".", ".A", 1)}
    status, text = pair.decode.call("/v1/completions", completion(prompt, forged))
    assert status == 500, json.loads(text)
    assert_right(pair, pair.decode.complete(prompt, params), [prompt])
    assert pair.recomputes() == {"other_prompt": 1}
    assert "the ticket was issued for another prompt" in pair.decode.log.read_text()


def test_preemption_on_both_sides(pair):
    """The 40 blocks of a server hold each request's prompt, but not all their answers."""
    if pair.name != "window":
        pytest.skip("one model is enough, and this one has the most to keep")
    prompts = [prompt_of(71, f"preempted {n}") for n in range(6)]

    def ask(prompt):
        params = pair.prefill.complete(prompt, PREFILL, max_tokens=130)["kv_transfer_params"]
        return pair.decode.complete(prompt, params, max_tokens=250)

    for prompt, answer in zip(prompts, each(ask, prompts), strict=True):
        assert_right(pair, answer, [prompt], max_tokens=250)
    assert pair.prefill.metric("num_preemptions_total") > 0
    assert pair.decode.metric("num_preemptions_total") > 0
