"""Real vLLM servers that differ in config, weights or adapter: decode never answers from the wrong cache."""

import base64
import io
import json
import random
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.engines.vllm.deployments import MARKS, SHAPE
from tests.engines.vllm.servers import CPU, completion, ferry, running
from tests.engines.vllm.test_tiny_models import TOLERANCE, alone, difference, prompt_of

pytestmark = MARKS

UPDATABLE = replace(
    CPU,
    flags=f"{CPU.flags} --dtype=float32 --skip-tokenizer-init --block-size=32 --kv-cache-memory-bytes={64 << 20}",
    environment=CPU.environment | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"},
)
LORA = "--enable-lora --lora-dtype=bfloat16 --dtype=bfloat16"
OTHER_ROPE = '--hf-overrides={"rope_parameters":{"rope_type":"default","rope_theta":500}}'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Checkpoints `a` and `b`, and `a` again in other files."""
    torch = pytest.importorskip("torch", reason="makes the model")
    transformers = pytest.importorskip("transformers", reason="makes the model")
    folder = tmp_path_factory.mktemp("identity")
    config = transformers.AutoConfig.for_model("llama", **SHAPE, initializer_range=0.1)
    for name, seed, shard_size in [("a", 0, "1GB"), ("a-copy", 0, "400KB"), ("b", 1, "1GB")]:
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / name, max_shard_size=shard_size)
    return folder


def save_adapter(folder, seed):
    import torch
    from safetensors.torch import save_file

    torch.manual_seed(seed)
    prefix = "base_model.model.model.layers.0.self_attn.v_proj"
    folder.mkdir(exist_ok=True)
    tensors = {f"{prefix}.lora_A.weight": torch.randn(8, 128), f"{prefix}.lora_B.weight": torch.randn(64, 8)}
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))
    return folder


def save_image_model(folder):
    """BLIP-2, since vLLM needs no torchvision for it."""
    transformers = pytest.importorskip("transformers", reason="makes the model")
    from tests.engines.transformers import tiny

    tiny.save("llama", folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": "<image>"})
    tokenizer.save_pretrained(folder)
    small = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    small["initializer_range"] = 0.1
    config = transformers.Blip2Config(
        vision_config=small | {"image_size": 32, "patch_size": 8},
        qformer_config=small | {"vocab_size": 8},
        text_config=SHAPE | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "initializer_range": 0.1},
        num_query_tokens=32,
        image_token_index=tokenizer.image_token_id,
    )
    config.initializer_range = 0.1
    transformers.Blip2ForConditionalGeneration(config).save_pretrained(folder)
    images = {"image_processor_type": "BlipImageProcessor", "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(images))
    (folder / "processor_config.json").write_text(json.dumps({"processor_class": "Blip2Processor"}))
    return folder


def post(server, path, **body):
    status, text = server.call(path, body)
    assert status == 200, text


def reload(server, checkpoint, reset=True):
    post(server, "/collective_rpc", method="reload_weights", kwargs={"weights_path": str(checkpoint)})
    if reset:
        post(server, "/reset_prefix_cache")


def ticket(prefill, prompt, model="m", **decode_options):
    return prefill.prefill(prompt, model=model)


def assert_loads(prefill, decode, prompt, tolerance=TOLERANCE, **options):
    hits = decode.external_hits()
    answer = decode.complete(prompt, ticket(prefill, prompt, **options), **options)
    assert decode.external_hits() - hits == len(prompt)
    assert difference(answer, alone(decode, prompt, **options)) < tolerance


def assert_refuses(prefill, decode, prompt, reason, params=None, **options):
    """It fails with the reason in the log, and leaves nothing in decode's prefix cache."""
    logged = len(decode.log.read_text())
    params = params or ticket(prefill, prompt, **options)
    assert decode.call("/v1/completions", completion(prompt, params, **options))[0] == 500
    hits = decode.metric("prefix_cache_hits_total")
    assert difference(decode.complete(prompt, **options), alone(decode, prompt, **options)) == 0
    assert decode.metric("prefix_cache_hits_total") == hits
    log = decode.log.read_text()[logged:]
    assert reason in log
    assert "model_identity" in log
    prefill.wait_for_every_block()
    decode.wait_for_every_block()


def assert_recomputes(prefill, decode, prompt, reason, **options):
    logged = len(decode.log.read_text())
    answer = decode.complete(prompt, ticket(prefill, prompt, **options), **options)
    expected = alone(decode, prompt, **options)
    assert difference(answer, expected) == 0
    assert decode.complete(prompt, **options)["choices"][0]["token_ids"] == expected["choices"][0]["token_ids"]
    assert reason in decode.log.read_text()[logged:]


class TestCheckpoints:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, folder):
        models = {"copy": folder / "a-copy", "rope": folder / "a", "decode": folder / "a"}
        arguments = {
            "copy": (ferry(), "--tensor-parallel-size=2", UPDATABLE),
            "rope": (ferry(policy="recompute"), OTHER_ROPE, UPDATABLE),
            "decode": (ferry(), "", UPDATABLE),
        }
        with running(folder, models, **arguments) as started:
            yield SimpleNamespace(**dict(zip(arguments, started, strict=True)))

    def test_a_copy_in_other_files_pairs_across_tensor_parallelism(self, servers):
        assert_loads(servers.copy, servers.decode, prompt_of(100, 1))
        assert_loads(servers.decode, servers.copy, prompt_of(100, 2))

    def test_another_rope_theta_is_refused(self, servers):
        prompt = prompt_of(100, 3)
        assert difference(alone(servers.rope, prompt), alone(servers.decode, prompt)) > 5 * TOLERANCE
        assert_refuses(servers.rope, servers.decode, prompt, "rope_theta is 500 on prefill and 10000 on decode")

    def test_a_refused_cache_is_recomputed_under_that_policy(self, servers):
        assert_recomputes(servers.decode, servers.rope, prompt_of(100, 4), "rope_theta is 10000 on prefill")

    def test_weights_that_are_updated_pair_once_both_sides_have_them(self, servers, folder):
        prefill, decode = servers.copy, servers.decode
        cached = prompt_of(100, 5)
        alone_before = prefill.complete(cached)
        offered_before = decode.prefill(prompt_of(100, 6))
        reload(prefill, folder / "b", reset=False)
        assert difference(alone(prefill, cached), alone_before) > 5 * TOLERANCE
        assert_refuses(decode, prefill, prompt_of(100, 6), "the weights' fingerprint", offered_before)
        assert_refuses(prefill, decode, prompt_of(100, 7), "the weights' fingerprint")

        reload(decode, folder / "b")
        assert_loads(prefill, decode, prompt_of(100, 8))
        assert_recomputes(prefill, decode, cached, "reset its prefix cache")

        reload(prefill, folder / "a")
        reload(decode, folder / "a-copy")
        prefill.complete(cached)
        assert_loads(prefill, decode, cached)


class TestAdapters:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, folder):
        arguments = {"lora-prefill": (ferry(), LORA, UPDATABLE), "lora-decode": (ferry(), LORA, UPDATABLE)}
        with running(folder, folder / "a", **arguments) as started:
            yield started

    def test_an_adapter_is_known_by_its_contents(self, servers, tmp_path):
        prefill, decode = servers
        options = {"model": "tuned", "max_tokens": 1}

        def load(server, path):
            post(server, "/v1/load_lora_adapter", lora_name="tuned", lora_path=str(path))

        def swap(server, path):
            post(server, "/v1/unload_lora_adapter", lora_name="tuned")
            load(server, path)

        load(prefill, save_adapter(tmp_path / "here", 0))
        load(decode, shutil.copytree(tmp_path / "here", tmp_path / "there"))
        cached = prompt_of(100, 1)
        assert_loads(prefill, decode, cached, tolerance=0.1, **options)

        swap(decode, save_adapter(tmp_path / "new", 1))
        assert difference(alone(prefill, cached, **options), alone(decode, cached, **options)) > 0.1
        assert_refuses(prefill, decode, prompt_of(100, 2), "the adapter's fingerprint", **options)

        swap(prefill, save_adapter(tmp_path / "here", 1))
        assert_loads(prefill, decode, prompt_of(100, 3), tolerance=0.1, **options)
        assert_recomputes(prefill, decode, cached, "before the adapter was replaced", **options)


class TestStatedIdentity:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, folder):
        models = {"stated-a": folder / "a", "stated-b": folder / "b", "plain-b": folder / "b"}
        arguments = {
            "stated-a": (ferry(model_identity="ours"), "", UPDATABLE),
            "stated-b": (ferry(model_identity="ours"), "", UPDATABLE),
            "plain-b": (ferry(), "", UPDATABLE),
        }
        with running(folder, models, **arguments) as started:
            yield started

    def test_other_weights_pair_only_where_both_sides_state_it(self, servers):
        stated_a, stated_b, plain_b = servers
        prompt = prompt_of(100)
        answer = stated_b.complete(prompt, stated_a.prefill(prompt))
        assert stated_b.external_hits() == len(prompt)
        assert difference(answer, alone(stated_b, prompt)) > 5 * TOLERANCE
        assert_refuses(stated_a, plain_b, prompt, "model_identity is ours on prefill and not set on decode")


def first_logprob(answer):
    return answer["choices"][0]["logprobs"]["content"][0]["logprob"]


class TestImages:
    @pytest.fixture(scope="class")
    @classmethod
    def servers(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("images")
        model = save_image_model(folder / "model")
        flags = "--dtype=float32 --mm-processor-cache-gb=0 --block-size=32 --enable-mm-embeds"
        arguments = {"off": (ferry(), f"{flags} --no-enable-prefix-caching"), "prefix": (ferry(), flags)}
        with running(folder, model, **arguments) as started:
            yield started

    @staticmethod
    def ask(server, image, params=None, salt=None):
        body = {"model": "m", "messages": [{"role": "user", "content": [image, {"type": "text", "text": "What?"}]}]}
        body |= {"max_tokens": 1, "temperature": 0, "logprobs": True, "return_token_ids": True}
        body |= {"kv_transfer_params": params, "cache_salt": salt or str(random.random())}
        return server.call("/v1/chat/completions", body)

    @classmethod
    def answer(cls, server, shade, params=None):
        pixels = base64.b64encode(b"P6 32 32 255\n" + bytes([shade, 0, 255 - shade]) * 1024).decode()
        image = {"type": "image_url", "image_url": {"url": f"data:image/x-portable-pixmap;base64,{pixels}"}}
        status, text = cls.ask(server, image, params)
        assert status == 200, text
        return json.loads(text)

    @classmethod
    def chat(cls, server, shade, params=None):
        answer = cls.answer(server, shade, params)
        return first_logprob(answer), answer["kv_transfer_params"]

    @pytest.mark.parametrize(("prefill", "decode"), [(0, 0), (0, 1), (1, 0)])
    def test_an_image_loads_and_another_one_is_recomputed(self, servers, prefill, decode):
        prefill, decode = servers[prefill], servers[decode]
        expected, other = self.chat(decode, 10)[0], self.chat(decode, 250)[0]
        assert expected != pytest.approx(other, abs=5 * TOLERANCE)
        for shade, loads in [(10, True), (250, False)]:
            hits = decode.external_hits()
            _, params = self.chat(prefill, shade, {"do_remote_decode": True})
            assert self.chat(decode, 10, params)[0] == pytest.approx(expected, abs=TOLERANCE)
            assert (decode.external_hits() > hits) == loads

    def test_the_tokens_of_an_image_load_and_do_not_hit_another_images_blocks(self, servers):
        prefill, decode = servers
        hits = []
        for shade in (10, 250, 10):
            own = self.answer(prefill, shade, {"do_remote_decode": True})
            answer = decode.complete(own["prompt_token_ids"], own["kv_transfer_params"], max_tokens=1)
            [logprob] = answer["choices"][0]["logprobs"]["token_logprobs"]
            assert logprob == pytest.approx(first_logprob(own), abs=TOLERANCE)
            hits.append(decode.metric("prefix_cache_hits_total"))
        assert hits[0] == hits[1] < hits[2]
        prefill.wait_for_every_block()

    def test_a_placeholder_loads_and_is_never_computed_from(self, servers):
        """As Dynamo sends it for a Qwen model."""
        import torch

        prefill, decode = servers
        torch.save(torch.zeros(32, SHAPE["hidden_size"]), file := io.BytesIO())
        placeholder = {"type": "image_embeds", "image_embeds": base64.b64encode(file.getvalue()).decode()}
        for shade in (10, 250):
            expected, params = self.chat(prefill, shade, {"do_remote_decode": True})
            status, text = self.ask(decode, placeholder, params, salt="the same")
            assert status == 200, text
            assert first_logprob(json.loads(text)) == pytest.approx(expected, abs=TOLERANCE)
        assert self.ask(decode, placeholder, params)[0] == 500
        assert "media that only prefill was given" in decode.log.read_text()
        prefill.wait_for_every_block()
        decode.wait_for_every_block()
