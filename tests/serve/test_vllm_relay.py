"""Through real vLLM workers, each request gets one server's answer. That server is the context worker, asked alone."""

import json
import os
import time
import uuid
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from tests.engines.vllm.deployments import MARKS
from tests.engines.vllm.servers import CPU, ENVIRONMENT, VLLM
from tests.engines.vllm.test_identity_servers import save_image_model
from tests.serve import lm_eval, relayed
from tests.serve.service import eventually, fetch, metric, serve, write

pytestmark = MARKS

CONFIG = {"dtype": "float32", "max_seq_len": 1024, "max_batch_size": 8, "max_retries": 0, "cuda_graph_config": None}
CONFIG |= {"context_servers": {}, "generation_servers": {}, "served_model_name": "ours"}
CONFIG["cache_transceiver_config"] = {"kv_transfer_timeout_ms": 600_000}  # so that an offer left open shows
FLAGS = f"--gpu-memory-utilization=0.05 --kv-cache-memory-bytes={64 << 20} --block-size=32"
FLAGS += " --enable-auto-tool-choice --tool-call-parser=hermes"
FLAGS += ' --structured-outputs-config={"backend":"xgrammar","disable_any_whitespace":true}'
TEXT = relayed.REQUESTS["logprobs"]["prompt"]
REQUESTS = relayed.REQUESTS | {
    "seeded samples": {"prompt": [TEXT, TEXT[9:]], "n": 3, "temperature": 1, "seed": 5, "logprobs": 1},
    "truncated": {"prompt": list(range(200)) * 6, "truncate_prompt_tokens": 50, "logprobs": 1},
    "echo alone": {"prompt": TEXT, "echo": True, "logprobs": 1, "max_tokens": 0},
    "image": relayed.with_image(10),
}
WITHOUT_TRANSFER = ("echo with logprobs", "echo with one token", "echo alone")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    model = save_image_model(folder / "model")
    (model / "chat_template.jinja").unlink()
    (folder / "template").write_text(relayed.TEMPLATE.replace("IMAGE", ""))
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env = inherited | ENVIRONMENT | CPU.environment | {"KVFERRY_VLLM": VLLM, "TORCHDYNAMO_DISABLE": "1"}
    env["PATH"] = f"{Path(VLLM).parent}:{env['PATH']}"
    arguments = ["-c", write(folder, CONFIG | {"model": str(model)}), "--engine", "vllm", "--", *FLAGS.split()]
    with serve(*arguments, f"--chat-template={folder / 'template'}", start_s=800, env=env) as service:
        service.model = model
        service.alone, service.decode = (f"http://{worker['url']}" for worker in service.workers())
        yield service


@pytest.fixture(autouse=True)
def every_block_comes_back(service):
    yield
    eventually(lambda: not service.worker_metric("vllm:kv_cache_usage_perc"))


def num_loads(service):
    lines = fetch(f"{service.decode}/metrics")[1].splitlines()
    done = [line for line in lines if 'kind="receive"' in line and 'outcome="done"' in line]
    return metric("\n".join(done), "vllm:kvferry_transfers_total")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", REQUESTS)
def test_the_answer_is_one_servers_and_each_prompts_cache_moves(service, name, stream):
    before = num_loads(service)
    fields = REQUESTS[name] | {"stream": stream, "cache_salt": uuid.uuid4().hex}
    answer = relayed.check_same(service.url, service.alone, fields)
    if name in ("named tool", "required tool"):
        assert answer[f"/choices/0/{'delta' if stream else 'message'}/tool_calls/0/function/name"] == "ferry"
    if name == "schema":
        assert json.loads(answer[f"/choices/0/{'delta' if stream else 'message'}/content"]).keys() == {"pier"}
    expected = 0 if name in WITHOUT_TRANSFER else relayed.num_prompts(fields)
    eventually(lambda: num_loads(service) - before == expected)


@pytest.mark.parametrize("fields", [{"prompt_logprobs": 1}, {"use_beam_search": True, "n": 2}], ids=str)
def test_what_cannot_use_a_cache_runs_on_decode_alone(service, fields):
    before = service.worker_metric("vllm:prompt_tokens_total", "context")
    answer = relayed.ask(service.url, {"prompt": TEXT} | fields)
    assert service.worker_metric("vllm:prompt_tokens_total", "context") == before
    assert answer == pytest.approx(relayed.ask(service.alone, {"prompt": TEXT} | fields), abs=1e-3)


def test_another_image_gives_another_answer(service):
    first, second = (relayed.ask(service.url, relayed.with_image(shade)) for shade in (10, 250))
    assert first != pytest.approx(second, abs=1e-3)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", relayed.REFUSED, ids=lambda fields: str(fields)[-30:])
def test_what_the_engine_refuses_gets_its_status(service, fields, stream):
    status, text = relayed.send(service.url, fields | {"stream": stream})
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


def test_a_bad_prompt_among_good_ones_leaves_no_offer_open(service):
    for length in range(100, 900, 200):
        assert relayed.send(service.url, {"prompt": [[length // 10] * length, [7] * 50, [9999]]})[0] == 400


@pytest.mark.parametrize("stream", [False, True])
def test_nor_do_clients_that_leave(service, stream):
    for number, delay_s in enumerate([0.005, 0.01, 0.02, 0.05, 0.1, 0.5]):
        body = {"prompt": [[number + 9 * stream] * 200] * 2, "max_tokens": 800, "ignore_eos": True, "stream": stream}
        with closing(HTTPConnection(service.url.removeprefix("http://"))) as connection:
            connection.request("POST", "/v1/completions", json.dumps(body))
            time.sleep(delay_s)
    eventually(lambda: not any(worker["requests"] for worker in service.workers()))


def test_the_answer_has_the_served_name_and_nothing_of_the_hand_off(service):
    answer = json.loads(relayed.send(service.url, {"prompt": TEXT, "model": "ours"})[1])
    assert (answer["model"], "kv_transfer_params" in answer) == ("ours", False)


@lm_eval.needs_lm_eval
def test_lm_eval_gives_the_scores_of_one_server(service, tmp_path):
    before = num_loads(service)
    lm_eval.check_same_scores(tmp_path, service.model, (service.url, "ours"), (service.alone, service.model))
    eventually(lambda: num_loads(service) - before == lm_eval.NUM_DOCUMENTS)
