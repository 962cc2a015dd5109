"""Through real SGLang workers, each request gets the answer of a third server, which is not disaggregated."""

import json
import os
from contextlib import ExitStack

import pytest
import transformers

from tests.engines.sglang import servers as sglang
from tests.engines.transformers import tiny
from tests.engines.vllm.deployments import SHAPE
from tests.engines.vllm.servers import ENVIRONMENT
from tests.serve import relayed
from tests.serve.service import eventually, fetch, serve, write

pytestmark = sglang.MARKS

CONFIG = {"dtype": "float32", "max_seq_len": 1024, "max_batch_size": 8, "max_retries": 0, "cuda_graph_config": None}
CONFIG |= {"context_servers": {"enable_chunked_prefill": True, "max_num_tokens": 32}, "generation_servers": {}}
FLAGS = "--context-length=1024 --tool-call-parser=qwen --constrained-json-disable-any-whitespace"
FLAGS += " --mm-attention-backend=sdpa"
REQUESTS = relayed.REQUESTS | {"image": relayed.with_image(10)}
EXTREMES = {
    "temperature": [2e-6, 1e6, 1e300],
    "top_p": [1e-300],
    "top_k": [0, (1 << 31) - 1, 1 << 70, -5],
    "min_p": [1, 1e-300],
    "repetition_penalty": [1e-3, 1e-300],
    "logit_bias": [{"5": 1e6}, {"5": 1e30}, {"9999": 1}, {str(token): -1e6 for token in range(261)}],
    "stop_token_ids": [[-1, 9999], [1 << 70]],
    "stop": ["", [""], [5]],
    "stop_regex": ["("],
    "regex": ["(", ""],
    "ebnf": ["root ::="],
    "json_schema": ["{", "false"],
    "logprobs": [-1, 200],
    "priority": [-5, 1 << 70],
    "rid": ["", [], "HEALTH_CHECK"],
    "lora_path": ["none", [None]],
    "session_id": ["s"],
    "session_params": [{"id": "s"}],
    "custom_params": [{"thinking_budget": "x"}],
    "custom_logit_processor": ["x"],
    "return_hidden_states": [True],
    "return_routed_experts": [True],
    "routed_experts_start_len": [-1, 1 << 70],
    "cache_salt": ["", ["a", "b"]],
    "max_tokens": [0],
    "prompt": ["", " ", [0], [[]], "[IMG]"],
}


def save_image_model(folder):
    """Pixtral, since SGLang's other image models need kernels that its build for a CPU lacks."""
    tiny.save("llama", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<pad>")
    tokenizer.add_tokens(["[IMG]", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    text = SHAPE | {"vocab_size": len(tokenizer), "bos_token_id": tiny.EOS, "eos_token_id": tiny.EOS}
    vision = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=text | {"model_type": "llama", "initializer_range": 0.1},
        vision_config=vision | {"model_type": "pixtral", "image_size": 56, "patch_size": 14, "initializer_range": 0.1},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
    )
    tiny.torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 56}, "patch_size": 14}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": "PixtralProcessor", "patch_size": 14}))
    return folder


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay")
    model = save_image_model(folder / "model")
    template = folder / "template.jinja"
    template.write_text(relayed.TEMPLATE.replace("IMAGE", "[IMG]"))
    flags = f"{FLAGS} --chat-template={template}"
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    env = inherited | ENVIRONMENT | sglang.environment(folder)
    arguments = ["-c", write(folder, CONFIG | {"model": str(model)}), "--engine", "sglang", "--"]
    with sglang.loopback_only(), ExitStack() as stack:
        setup = sglang.Setup(sglang.CPU.flags, sglang.CPU.environment | {"SGLANG_RETURN_ORIGINAL_LOGPROB": "1"})
        alone = sglang.started(stack, sglang.Server(folder / "alone.log", model, None, flags, setup))
        service = stack.enter_context(serve(*arguments, *setup.flags.split(), *flags.split(), start_s=900, env=env))
        sglang.wait_until_up(alone)
        service.alone = f"http://127.0.0.1:{alone.port}"
        service.pids = [worker["pid"] for worker in service.workers()]
        yield service


@pytest.fixture(autouse=True)
def every_page_comes_back(service):
    """SGLang flushes only when no request is left, and stops if a page is then missing."""
    yield
    for worker in service.workers():
        eventually(lambda worker=worker: fetch(f"http://{worker['url']}/flush_cache")[0] == 200)
    assert [worker["pid"] for worker in service.workers() if worker["healthy"]] == service.pids


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("name", REQUESTS)
def test_the_answer_is_one_servers(service, name, stream):
    """An SGLang decode never computes a prompt, so a right answer shows that the cache has moved."""
    answer = relayed.check_same(service.url, service.alone, REQUESTS[name] | {"stream": stream})
    if name in ("named tool", "required tool"):
        assert answer[f"/choices/0/{'delta' if stream else 'message'}/tool_calls/0/function/name"] == "ferry"
    if name == "schema":
        assert json.loads(answer[f"/choices/0/{'delta' if stream else 'message'}/content"]).keys() == {"pier"}


def test_another_image_gives_another_answer(service):
    first, second = (relayed.ask(service.url, relayed.with_image(shade)) for shade in (10, 250))
    assert first != pytest.approx(second, abs=1e-3)


def test_samples_differ_from_their_first_token_on(service):
    answer = relayed.ask(service.url, {"prompt": "A ferry", "n": 8, "temperature": 2, "logprobs": 0})
    assert len({answer[f"/choices/{index}/logprobs/token_logprobs/0"] for index in range(8)}) > 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", relayed.REFUSED, ids=lambda fields: str(fields)[-30:])
def test_what_the_engine_refuses_gets_its_status(service, fields, stream):
    status, text = relayed.send(service.url, fields | {"stream": stream})
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


@pytest.mark.parametrize("name", EXTREMES)
def test_no_value_stops_a_server(service, name):
    for value in EXTREMES[name]:
        status, text = relayed.send(service.url, {"prompt": "A ferry", "temperature": 0.5, name: value})
        assert status in (200, 400), (value, text)


def test_nor_does_a_pattern_that_no_text_matches(service):
    assert relayed.send(service.url, {"prompt": "A ferry", "regex": r"[^\s\S]"})[0] != 200


def test_nor_does_a_broken_image_or_a_mark_for_one_that_is_missing(service):
    broken = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    [message] = relayed.with_image(10)["messages"]
    for content in ([broken], "[IMG]", [*message["content"], {"type": "text", "text": "[IMG]"}]):
        status, text = relayed.send(service.url, {"messages": [{"role": "user", "content": content}]})
        assert status in (200, 400), text
