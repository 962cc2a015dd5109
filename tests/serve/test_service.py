"""One real service, through the official client and through plain HTTP."""

import json
import os
import signal

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engines.transformers import tiny
from tests.serve.service import eventually, fetch, metric, serve, write

openai = pytest.importorskip("openai")
pytestmark = [
    pytest.mark.filterwarnings("ignore:deprecated"),  # what the client says of /v1/completions
    pytest.mark.timeout(300),  # the first test starts the service
]

KEY = "a test key"
PROMPT = "The ferry leaves at noon, and takes the cache with it."


@pytest.fixture(scope="module")
def service(llama, tmp_path_factory):
    config = {"context_servers": {"kv_cache_config": {"max_tokens": 512}}, "generation_servers": {"max_batch_size": 1}}
    with serve("-c", write(tmp_path_factory.mktemp("config"), config), "--model", llama.folder, key=KEY) as service:
        yield service


@pytest.fixture
def client(service):
    with openai.OpenAI(base_url=f"{service.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.mark.parametrize("max_tokens", [1, 4])
def test_logprobs_are_the_models_own_from_the_first_token_on(client, llama, max_tokens):
    prompt = llama.tokenizer.encode(PROMPT)
    tokens = tiny.greedy(llama.model, prompt, max_tokens)
    rows = llama.model(tiny.torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(1)
    fields = {"model": llama.folder, "prompt": PROMPT, "max_tokens": max_tokens, "temperature": 0, "logprobs": 2}
    whole = client.completions.create(**fields).choices[0].logprobs
    assert whole.token_logprobs == pytest.approx(rows.max(1).values.tolist(), abs=1e-4)
    assert whole.tokens == [llama.tokenizer.token_text(token) for token in tokens]
    assert [max(top.values()) for top in whole.top_logprobs] == whole.token_logprobs
    chunks = [chunk.choices[0].logprobs for chunk in client.completions.create(**fields, stream=True)]
    assert [value for chunk in chunks for value in chunk.token_logprobs] == whole.token_logprobs
    assert [offset for chunk in chunks for offset in chunk.text_offset] == whole.text_offset


@pytest.mark.parametrize("max_tokens", [0, 1, 3])
def test_echo_has_the_prompts_logprobs_and_the_cache_still_moves(service, client, llama, max_tokens):
    text, before = PROMPT * 3, service.moved()  # longer than a chunk that is scored at once
    prompt = llama.tokenizer.encode(text)
    tokens = prompt + tiny.greedy(llama.model, prompt, 3)[:max_tokens]
    rows = llama.model(tiny.torch.tensor([tokens])).logits[0, :-1].log_softmax(1)
    fields = {"model": llama.folder, "max_tokens": max_tokens, "temperature": 0, "logprobs": 1, "echo": True}
    answer = client.completions.create(**fields, prompt=text)
    [choice], whole = answer.choices, answer.choices[0].logprobs
    assert (choice.text, choice.finish_reason) == (llama.tokenizer.decode(tokens), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), max_tokens)
    assert (whole.token_logprobs[0], whole.top_logprobs[0], whole.text_offset[:3]) == (None, None, [0, 1, 2])
    assert whole.token_logprobs[1:] == pytest.approx(rows[range(len(rows)), tokens[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in whole.top_logprobs[1:]] == pytest.approx(rows.max(1)[0].tolist(), abs=1e-4)
    assert (service.moved() > before) == (max_tokens > 1)
    chunks = [chunk.choices[0] for chunk in client.completions.create(**fields, prompt=prompt, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == choice.text
    assert [value for chunk in chunks for value in chunk.logprobs.token_logprobs] == whole.token_logprobs


def test_samples_of_several_prompts_are_distinct_and_repeat_under_a_seed(service, client, llama):
    prompts = [PROMPT, "Hi"]
    fields = {"model": llama.folder, "prompt": prompts, "n": 2, "max_tokens": 6, "seed": 3, "echo": True}
    fields |= {"temperature": 2, "extra_body": {"ignore_eos": True}}
    answer = client.completions.create(**fields)
    texts = [choice.text for choice in answer.choices]
    assert ([choice.index for choice in answer.choices], len(set(texts))) == ([0, 1, 2, 3], 4)
    assert all(text.startswith(prompts[index // 2]) for index, text in enumerate(texts))
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(PROMPT) + 2, 24)
    streamed = [""] * 4
    for chunk in client.completions.create(**fields, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    eventually(service.idle, 5)


def test_a_prompt_of_one_token_has_nothing_to_score(client, llama):
    [choice] = client.completions.create(model=llama.folder, prompt="a", max_tokens=0, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.token_logprobs) == ("a", [None])


def test_chat_has_logprobs_too(client, llama):
    messages = [{"role": "user", "content": "Hi"}]
    fields = {"model": llama.folder, "messages": messages, "max_tokens": 3, "temperature": 0, "top_logprobs": 2}
    content = client.chat.completions.create(**fields, logprobs=True).choices[0].logprobs.content
    assert [len(token.top_logprobs) for token in content] == [2, 2, 2]
    assert [token.top_logprobs[0].logprob for token in content] == [token.logprob for token in content]
    with pytest.raises(openai.BadRequestError, match="top_logprobs needs logprobs"):
        client.chat.completions.create(**fields)


def test_a_completion_is_the_aggregated_one_and_its_cache_moved(service, client, llama):
    before = service.moved()
    model = client.models.list().data[0].id
    assert client.models.retrieve(model).id == model == llama.folder
    answer = client.completions.create(model=model, prompt=PROMPT, max_tokens=12, temperature=0)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == (llama.text(PROMPT, 12), "length")
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(PROMPT), 12)
    assert service.moved() - before >= len(PROMPT) * 4 * 2 * 2 * 16 * 4


def test_the_metrics_pages_give_each_metric_once_with_its_type(service):
    def types(url):
        families = list(text_string_to_metric_families(fetch(f"{url}/metrics", key=KEY)[1]))
        assert len({family.name for family in families}) == len(families)
        return {family.name: family.type for family in families if not family.name.endswith("_created")}

    service.complete(PROMPT, 2)
    assert types(service.url) == {
        "kvferry_serve_local_prefills": "counter",
        "kvferry_serve_routed": "counter",
        "kvferry_serve_routing_table_bytes": "gauge",
        "kvferry_serve_turn_tickets": "counter",
        "kvferry_serve_requests": "counter",
        "kvferry_serve_retries": "counter",
        "kvferry_serve_tokens": "counter",
        "kvferry_serve_moved_bytes": "counter",
        "kvferry_serve_first_token_seconds": "histogram",
        "kvferry_serve_inter_token_seconds": "histogram",
        "kvferry_serve_request_seconds": "histogram",
        "kvferry_serve_worker_healthy": "gauge",
        "kvferry_serve_worker_requests": "gauge",
    }
    assert types(f"http://{service.workers()[0]['url']}") == {
        "kvferry_worker_requests": "gauge",
        "kvferry_worker_blocks_held": "gauge",
        "kvferry_in_flight": "gauge",
        "kvferry_transfers": "counter",
        "kvferry_bytes": "counter",
        "kvferry_fragments": "counter",
        "kvferry_transfer_seconds": "histogram",
        "kvferry_phase_seconds": "counter",
        "kvferry_slow_transfers": "counter",
        "kvferry_peer_transfers": "counter",
        "kvferry_peer_bytes": "counter",
        "kvferry_peer_copy_seconds": "counter",
        "kvferry_offers": "gauge",
        "kvferry_offer_blocks": "gauge",
        "kvferry_oldest_offer_seconds": "gauge",
        "kvferry_draining": "gauge",
    }


def test_a_chat_gives_the_same_answer_streamed_and_not(client, llama):
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    ]
    request = {"model": llama.folder, "messages": messages, "max_completion_tokens": 9, "temperature": 0}
    expected = llama.text("system: Be brief.\nuser: Hi\nassistant:", 9)
    assert client.chat.completions.create(**request).choices[0].message.content == expected
    *chunks, last = client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == expected
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.object, last.choices, last.usage.completion_tokens) == ("chat.completion.chunk", [], 9)


def test_a_stop_string_is_cut_from_the_stream(client, llama):
    whole = llama.text(PROMPT, 40)
    stop = next(whole[at : at + 2] for at in range(5, len(whole)) if whole[at : at + 2].isascii())
    chunks = list(
        client.completions.create(
            model=llama.folder, prompt=PROMPT, max_tokens=40, temperature=0, stop=stop, stream=True
        )
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.partition(stop)[0]
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_a_seed_repeats_a_sample(service):
    first, again, other = (service.complete(PROMPT, 12, temperature=1.5, seed=seed) for seed in (1, 1, 2))
    assert first == again != other


def test_a_request_that_ends_at_its_first_token_never_reaches_decode(service, llama):
    before = service.moved()
    assert service.complete(PROMPT, 1) == llama.text(PROMPT, 1)
    assert service.complete(PROMPT, 9, logit_bias={tiny.EOS: 100}) == ""
    assert service.complete(PROMPT, 9, logit_bias={llama.tokenizer.encode("x")[0]: 100}, stop="x") == ""
    assert service.moved() == before
    eventually(service.idle, 5)


def test_clients_that_disconnect_free_both_sides(service, client, llama):
    request = {"model": llama.folder, "prompt": PROMPT, "max_tokens": 900, "extra_body": {"ignore_eos": True}}
    answered = metric(service.get("/metrics"), 'kvferry_serve_requests_total{outcome="answered"}')
    rank = service.first_rank_pid("generation")
    with client.completions.create(**request, stream=True) as decoding:
        next(decoding)
        os.kill(rank, signal.SIGSTOP)  # so that the first request keeps the only seat, and the second waits for it
        try:
            with client.completions.with_streaming_response.create(**request, timeout=1):
                pass
        except openai.APITimeoutError:
            eventually(lambda: not service.worker_metric("kvferry_worker_blocks_held", "context"), 5)
        finally:
            os.kill(rank, signal.SIGCONT)
    eventually(service.idle, 5)
    page = service.get("/metrics")
    assert metric(page, 'kvferry_serve_requests_total{outcome="answered"}') == answered
    assert metric(page, 'kvferry_serve_requests_total{outcome="disconnected"}') == 2


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{", 400, "not a JSON object"),
        (b"[" * 100_000, 400, "not a JSON object"),
        (b'{"prompt": "\xff"}', 400, "not a JSON object"),
        ({}, 400, "prompt"),
        ({"prompt": ""}, 400, "the prompt is empty"),
        ({"prompt": [1, 264]}, 400, "outside the model's vocabulary"),
        ({"prompt": "a", "logit_bias": {"999": 1}}, 400, "outside the model's vocabulary"),
        ({"prompt": ["a", 5]}, 400, "mixes token ids"),
        ({"prompt": "a", "temperature": -1}, 400, "temperature"),
        ({"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ({"prompt": "a", "best_of": 2}, 400, "best_of is not supported"),
        ({"prompt": ["a"] * 9, "n": 128}, 400, "1152 sequences, and the limit is 1024"),
        ({"prompt": "a", "logprobs": 21}, 400, "logprobs"),
        ({"prompt": "a", "temprature": 1}, 400, "unknown field `temprature`"),
        ({"prompt": "a", "model": "another"}, 404, "only the model"),
        ({"prompt": "a", "kv_transfer_params": {"do_remote_prefill": True}}, 400, "not accepted from a client"),
        ({"prompt": "a" * 1020}, 400, "maximum context length is 1024"),
        ({"prompt": "a" * 2_000_000}, 400, "2000000 characters"),
        ({"prompt": "a" * 600, "stream": True}, 400, "raise kv_cache_config.max_tokens"),
        (b" " * (9 << 20), 413, "the limit is"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_gets_an_openai_error(service, body, status, message):
    got, text = fetch(f"{service.url}/v1/completions", body, KEY)
    error = json.loads(text)["error"]
    assert (got, error["type"]) == (status, "invalid_request_error")
    assert message in error["message"]


def test_the_key_guards_all_but_health_on_workers_too(service):
    for url in (service.url, f"http://{service.workers()[0]['url']}"):
        assert url.startswith("http://127.0.0.1:")
        assert fetch(f"{url}/health")[0] == 200
        assert fetch(f"{url}/metrics")[0] == fetch(f"{url}/v1/completions", {"prompt": "a"}, "wrong")[0] == 401


def test_a_worker_refuses_a_ticket_that_prefill_did_not_sign(service):
    body = {
        "prompt": [1],
        "max_tokens": 2,
        "kv_transfer_params": {"do_remote_prefill": True, "kvferry_ticket": "v1.a.b"},
    }
    status, text = fetch(f"http://{service.workers('generation')[0]['url']}/v1/completions", body, KEY)
    assert status == 503
    assert "signature is wrong" in text


def test_stopping_the_service_stops_its_workers(service):
    """The last test of this module."""
    groups = [worker["pid"] for worker in service.workers()]
    service.process.send_signal(signal.SIGINT)
    assert service.process.wait(20) == 0
    for group in groups:
        with pytest.raises(ProcessLookupError):
            os.killpg(group, 0)
