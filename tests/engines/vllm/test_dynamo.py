"""NVIDIA Dynamo's front end and vLLM workers, set up for NixlConnector but for one key."""

import json
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.engines.vllm.network import make_nodes
from tests.engines.vllm.servers import CPU, NO_VLLM, SMOL, VLLM, Server, Service, each, wait_for
from tests.engines.vllm.test_smollm import PROMPTS, texts

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200), pytest.mark.skipif(not VLLM, reason=NO_VLLM)]

MAX_TOKENS = 5
HTTP_PORT = 8000
SYSTEM_PORTS = {"prefill": 8081, "decode": 8082}


class Worker(Service):
    """Dynamo serves vLLM's metrics on a worker's system port."""

    metric = Server.metric
    external_hits = Server.external_hits
    wait_for_every_block = Server.wait_for_every_block


def connector(role):
    return {
        "kv_connector": "NixlConnector",
        "kv_connector_module_path": "kvferry.engines.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"backends": ["UCX"], "kv_lease_duration": 600, "num_threads": 8},
    }


def environment(node, folder):
    hosts = ("VLLM_NIXL_SIDE_CHANNEL_HOST", "DYN_TCP_RPC_HOST", "DYN_TCP_RESPONSE_STREAM_HOST", "DYN_EVENT_PLANE_HOST")
    discovery = {"DYN_DISCOVERY_BACKEND": "file", "DYN_FILE_KV": str(folder / "discovery")}
    planes = {"DYN_REQUEST_PLANE": "tcp", "DYN_EVENT_PLANE": "zmq", "DYN_SYSTEM_HOST": "127.0.0.1"}
    return CPU.environment | node.environment | dict.fromkeys(hosts, node.address) | discovery | planes


def place(stack, where):
    """The nodes of prefill and of decode. Loopback is a namespace's too: the fixed ports are free there."""
    if where == "two_nodes":
        return make_nodes(stack, 2)
    [node] = make_nodes(stack, 1)
    return [replace(node, address="127.0.0.1")] * 2


@pytest.fixture(scope="module")
def model():
    hub = pytest.importorskip("huggingface_hub", reason="downloads the model")
    return hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def expected(model):
    """The text that transformers gives for each of the first prompts. It names a code from early in the prompt."""
    transformers = pytest.importorskip("transformers", reason="judges the answers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    reference = transformers.AutoModelForCausalLM.from_pretrained(model, dtype="float32")

    def answer(prompt):
        inputs = tokenizer(prompt, return_tensors="pt")
        [tokens] = reference.generate(**inputs, max_new_tokens=MAX_TOKENS, do_sample=False)
        return tokenizer.decode(tokens[-MAX_TOKENS:])

    return {prompt: answer(prompt) for prompt in PROMPTS[:8]}


@pytest.fixture(scope="module", params=["loopback", "two_nodes"])
def dynamo(request, model, tmp_path_factory):
    python = str(Path(VLLM).with_name("python"))
    if subprocess.run([python, "-c", "import dynamo.runtime"], capture_output=True).returncode:
        pytest.skip("needs ai-dynamo in vLLM's environment")
    folder = tmp_path_factory.mktemp("dynamo")

    def start_worker(node, mode, role):
        command = [python, "-m", "dynamo.vllm", "--model", model, "--served-model-name=m", "--dtype=float32"]
        command += [f"--disaggregation-mode={mode}", f"--kv-transfer-config={json.dumps(connector(role))}"]
        command += [*CPU.flags.split(), "--no-enable-prefix-caching"]
        variables = environment(node, folder) | {"DYN_SYSTEM_PORT": str(SYSTEM_PORTS[mode])}
        with node.entered():
            worker = Worker(command, SYSTEM_PORTS[mode], folder / f"{mode}.log", variables)
        stack.callback(worker.stop)
        return worker

    with ExitStack() as stack:
        far, near = place(stack, request.param)
        prefill = start_worker(far, "prefill", "kv_producer")
        decode = start_worker(near, "decode", "kv_consumer")
        with far.entered():
            wait_for(prefill.healthy, 600, "prefill to start")
        stack.enter_context(near.entered())
        wait_for(decode.healthy, 600, "decode to start")
        command = [python, "-m", "dynamo.frontend", "--http-host=127.0.0.1", f"--http-port={HTTP_PORT}"]
        front = Service(command, HTTP_PORT, folder / "front.log", environment(near, folder))
        stack.callback(front.stop)
        wait_for(front.healthy, 120, "the front end to start")

        def is_disaggregated():
            return front.call("/v1/completions", body("Hello there"))[0] == 200 and decode.external_hits()

        wait_for(is_disaggregated, 120, "the front end to find both workers")
        yield SimpleNamespace(front=front, prefill=prefill, decode=decode, prefill_node=far)


def body(prompt, **options):
    return {"model": "m", "prompt": prompt, "max_tokens": MAX_TOKENS, "temperature": 0} | options


def complete(front, prompt, **options):
    status, text = front.call("/v1/completions", body(prompt, **options))
    assert status == 200, text
    return json.loads(text)


def check_nothing_is_left(dynamo):
    """An offer would outlast the wait, so its blocks come back only if decode loads or declines it."""
    dynamo.decode.wait_for_every_block()
    with dynamo.prefill_node.entered():
        dynamo.prefill.wait_for_every_block()
    assert dynamo.decode.metric("kvferry_transfers_total", outcome="failed") == 0
    assert dynamo.decode.metric("kvferry_transfers_total", outcome="refused") == 0


def test_decode_answers_from_the_cache_of_prefill(dynamo, expected):
    hits = dynamo.decode.external_hits()
    answers = each(lambda prompt: complete(dynamo.front, prompt), expected)
    assert texts(answers) == list(expected.values())
    assert dynamo.decode.external_hits() - hits == sum(answer["usage"]["prompt_tokens"] for answer in answers)
    assert dynamo.decode.metric("kvferry_received_bytes_total") > 0
    assert f"kvferry rank 0 is at kvferry://{dynamo.prefill_node.address}:" in dynamo.prefill.log.read_text()
    check_nothing_is_left(dynamo)


def test_a_client_that_leaves_frees_both_sides(dynamo):
    connection = dynamo.front.begin("/v1/completions", body(PROMPTS[8], max_tokens=2000, stream=True, ignore_eos=True))
    response = connection.getresponse()
    assert response.readline().startswith(b"data:")
    response.close()
    connection.close()
    check_nothing_is_left(dynamo)


def test_several_samples_and_chat_are_answered(dynamo):
    assert len(complete(dynamo.front, PROMPTS[9], n=2, temperature=1)["choices"]) == 2
    chat = {"model": "m", "messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 3}
    assert dynamo.front.call("/v1/chat/completions", chat)[0] == 200
    check_nothing_is_left(dynamo)


def test_the_unused_settings_are_listed_once(dynamo):
    [line] = [line for line in dynamo.prefill.log.read_text().splitlines() if "have no effect on kvferry" in line]
    assert "num_threads" in line
