import time

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError

PLAIN = """\
model: llama-3.1-8b
free_gpu_memory_fraction: 0.25
speculative_config: {decoding_type: MTP, num_nextn_predict_layers: 2}
context_servers:
  tensor_parallel_size: 2
  enable_attention_dp: true
  cuda_graph_config: null
  cache_transceiver_config: &link {backend: NIXL, kv_transfer_timeout_ms: 1500, kv_cache_bounce_size_mb: 32}
generation_servers:
  print_iter_log: true
  kv_cache_config: {tokens_per_block: 64, dtype: fp8}
  cache_transceiver_config: {<<: *link, kv_cache_bounce_size_mb: 0}
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in ("NIXL", "UCX", "MOONCAKE", "MPI"):
        monkeypatch.delenv(f"TRTLLM_USE_{name}_KVCACHE", raising=False)

    def load(text, backend=None):
        path = tmp_path / "config.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_deployment(path, backend)

    return load


def with_backend(name, extra=""):
    return f"cache_transceiver_config: {{backend: {name}, {extra}}}\ncontext_servers: {{}}\ngeneration_servers: {{}}\n"


def test_sections_inherit_the_top_level_and_become_transceiver_configs(load):
    deployment = load(PLAIN)
    context, generation = deployment.context, deployment.generation
    assert (context.ranks, context.enable_attention_dp, context.use_cuda_graph) == (2, True, False)
    assert (context.mtp_draft_len, generation.mtp_draft_len, generation.free_gpu_memory_fraction) == (2, 2, 0.25)
    assert (context.tokens_per_block, generation.tokens_per_block) == (32, 64)
    configs = [deployment.transceiver_config(side) for side in deployment.sides.values()]
    assert [(c.backend, c.timeout_s, c.staging_mb) for c in configs] == [("nixl", 1.5, 32), ("nixl", 1.5, 256)]
    assert deployment.sides["generation"].path_of("print_iter_log") == "generation_servers.print_iter_log"


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + PLAIN,
        PLAIN.replace("\n", "\r\n"),
        PLAIN.encode("utf-16"),
        PLAIN.upper(),
        PLAIN.lower(),
        f"---\n{PLAIN}...\n",
        PLAIN.replace("size: 2", 'size: "2"  # quoted').replace("true", "yes"),
    ],
    ids=["bom", "crlf", "utf16", "upper", "lower", "markers", "quoted"],
)
def test_other_ways_to_write_a_file_read_the_same(load, text):
    def meaning(deployment):
        sections = deployment.context, deployment.generation
        facts = [(s.ranks, s.enable_attention_dp, s.mtp_draft_len, s.kv_cache_config) for s in sections]
        return deployment.backend, deployment.service.model.lower(), facts

    assert meaning(load(text)) == meaning(load(PLAIN))


def test_all_errors_come_at_once_with_their_paths(load):
    text = """
        hostnme: here
        backend: NIXL
        max_seq_len: 10
        context_servers:
          tensor_paralel_size: 2
          pipeline_parallel_size: 0
          max_seq_len: 20
          tokens_per_block: 16
          model: other
          urls: [nowhere, "a:1"]
          num_instances: 1
        generation_servers:
          enable_attention_dp: perhaps
          kv_cache_config: {dtype: int3}
          speculative_config: {max_draft_len: 1}
          cache_transceiver_config: {backend: MPI, colour: red}
    """
    with pytest.raises(UsageError) as caught:
        load(text)
    for expected in [
        "hostnme: unknown key; did you mean hostname?",
        "  backend: must be one of pytorch",
        "context_servers.tensor_paralel_size: unknown key; did you mean tensor_parallel_size?",
        "context_servers.pipeline_parallel_size: must be at least 1",
        "context_servers.max_seq_len: differs from the top-level",
        "context_servers.tokens_per_block: belongs under router or cp_config or kv_cache_config",
        "context_servers.model: belongs at the top level",
        "context_servers.urls: has 2 entries",
        "context_servers.urls[0]: must be host:port",
        "generation_servers.enable_attention_dp: must be true or false",
        "generation_servers.kv_cache_config.dtype: must be one of auto, ",
        "generation_servers.speculative_config.decoding_type: is missing",
        "generation_servers.cache_transceiver_config.backend: kvferry has no MPI backend; write NIXL",
        "generation_servers.cache_transceiver_config.colour: unknown key",
    ]:
        assert expected in str(caught.value)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BOMB, "aliases are expanded"),
        ("a: &a [*a]", "no complete anchor"),
        ("a: " + "[" * 100_000, "nest"),
        (PLAIN + "#" * 1_000_000, "over 1 MB"),
        ("".join(f"engine_key_{n}: 1\n" for n in range(40_000)), "keys"),
        ("", "is empty"),
        ("- a", "one YAML mapping"),
        ("a: 1\n---\nb: 2", "one YAML mapping"),
        ("a: 1\na: 2", "line 2: the key 'a' is given twice"),
        ("port: 1\nPORT: 2", "given twice"),
        ("a:\n\tb: 1", "spaces, not tabs"),
        ("a:\xa01\nb: 2", "no-break spaces"),
        (b"a: \xff", "not UTF-8"),
        ("a: \0", "not YAML"),
        ("model: m", "generation_servers: is missing"),
        ("generation_servers: 3", "must be a mapping"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_a_bad_file_is_refused_without_much_work(load, text, words):
    began = time.process_time()
    with pytest.raises(UsageError, match=words):
        load(text)
    assert time.process_time() - began < 5


def test_only_default_consults_the_environment(load, monkeypatch):
    assert (load(with_backend("default")).backend, load(with_backend("default")).backend_notices) == ("auto", ())
    monkeypatch.setenv("TRTLLM_USE_UCX_KVCACHE", "1")
    assert load(with_backend("DEFAULT")).backend == "ucx"
    assert load(with_backend("UCX")).backend_notices == ()
    assert load(with_backend("null")).backend == "auto"
    for deployment in load(with_backend("NIXL")), load(with_backend("DEFAULT"), "nixl"):
        (warning,) = deployment.backend_notices
        assert deployment.backend == "nixl"
        assert "TRTLLM_USE_UCX_KVCACHE=1 is set, but the backend is nixl" in warning


def test_notices_come_once(load):
    (runtime,) = load(with_backend("UCX", "transceiver_runtime: CPP")).backend_notices
    (missing,) = load("context_servers: {}\ngeneration_servers: {}").backend_notices
    assert "single runtime" in runtime
    assert "auto" in missing


def test_the_sides_must_name_one_backend_that_exists(load):
    with pytest.raises(UsageError, match="nixl and ucx"):
        load(PLAIN.replace("<<: *link", "backend: UCX"))
    with pytest.raises(UsageError, match="no MOONCAKE backend"):
        load(with_backend("mooncake"))
