"""NVIDIA Dynamo's front end and vLLM workers, set up for NixlConnector but for one key."""

import base64
import json
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.engines.vllm.deployments import MARKS, SHAPE, python_with, transfers
from tests.engines.vllm.network import make_nodes
from tests.engines.vllm.servers import CPU, Service, each, running, wait_for
from tests.engines.vllm.test_smollm import PROMPTS, texts

pytestmark = MARKS

MAX_TOKENS = 5
HTTP_PORT = 8000
SYSTEM_PORTS = {"prefill": 8081, "decode": 8082}  # where Dynamo serves vLLM's metrics
IMAGE_TEMPLATE = (
    "{% for message in messages %}{% for part in message['content'] %}"
    "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endfor %}"
)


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


def python_with_dynamo():
    return python_with("dynamo.runtime", "ai-dynamo")


@contextmanager
def deployed(model, folder, where, flags):
    python = python_with_dynamo()

    def start_worker(node, mode, role):
        command = [python, "-m", "dynamo.vllm", "--model", str(model), "--served-model-name=m", "--dtype=float32"]
        command += [f"--disaggregation-mode={mode}", f"--kv-transfer-config={json.dumps(connector(role))}"]
        command += [*CPU.flags.split(), *flags.split()]
        variables = environment(node, folder) | {"DYN_SYSTEM_PORT": str(SYSTEM_PORTS[mode])}
        with node.entered():
            worker = Service(command, SYSTEM_PORTS[mode], folder / f"{mode}.log", variables)
        stack.callback(worker.stop)
        return worker

    with ExitStack() as stack:
        far, near = place(stack, where)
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


@pytest.fixture(scope="module", params=["loopback", "two_nodes"])
def dynamo(request, model, tmp_path_factory):
    with deployed(model, tmp_path_factory.mktemp("dynamo"), request.param, "--no-enable-prefix-caching") as started:
        yield started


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


def save_qwen_vl(folder, text_model):
    """Tiny, with random weights and the text model's tokenizer."""
    torch = pytest.importorskip("torch", reason="makes the model")
    transformers = pytest.importorskip("transformers", reason="makes the model")
    tokens = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    tokens |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(text_model, extra_special_tokens=tokens)
    tokenizer.chat_template = IMAGE_TEMPLATE
    tokenizer.save_pretrained(folder, save_jinja_files=False)
    text = SHAPE | {"vocab_size": len(tokenizer), "initializer_range": 0.1, "bos_token_id": 1, "eos_token_id": 2}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    config = transformers.Qwen2VLConfig(
        text_config=text,
        vision_config={"depth": 1, "embed_dim": 64, "num_heads": 2, "hidden_size": 128, "initializer_range": 0.1},
        **{f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in tokens.items()},
    )
    torch.manual_seed(0)
    transformers.Qwen2VLForConditionalGeneration(config).save_pretrained(folder)
    images = {"image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 56 * 56, "max_pixels": 224 * 224}
    (folder / "preprocessor_config.json").write_text(json.dumps(images | {"processor_class": "Qwen2VLProcessor"}))
    return folder


def describe_image(server, shade):
    draw = f"Image.new('RGB', (224, 168), ({shade}, 0, {255 - shade})).save(sys.stdout.buffer, 'PNG')"
    png = subprocess.check_output([python_with_dynamo(), "-c", f"import sys; from PIL import Image; {draw}"])
    url = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    chat = {"model": "m", "messages": [{"role": "user", "content": content}], "max_tokens": 8, "temperature": 0}
    status, text = server.call("/v1/chat/completions", chat)
    assert status == 200, text
    return json.loads(text)["choices"][0]["message"]["content"]


def test_a_qwen_image_loads_although_decode_gets_a_placeholder(model, tmp_path):
    python_with_dynamo()
    qwen, shades = save_qwen_vl(tmp_path / "model", model), (10, 250, 10)
    flags = '--dtype=float32 --block-size=32 --limit-mm-per-prompt={"video":0}'
    with running(tmp_path, qwen, alone=(None, flags)) as [alone]:
        expected = [describe_image(alone, shade) for shade in shades]
    assert expected[0] != expected[1]
    with deployed(qwen, tmp_path, "loopback", f"{flags} --enable-multimodal --enable-mm-embeds") as dynamo:
        loads = transfers(dynamo.decode, "receive", "done")
        assert [describe_image(dynamo.front, shade) for shade in shades] == expected
        assert transfers(dynamo.decode, "receive", "done") - loads == len(shades)
        check_nothing_is_left(dynamo)
