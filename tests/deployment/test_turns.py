"""The settings by which decode keeps a turn, from a serving file or from vLLM's flags."""

import json
import shlex

import pytest

from kvferry.deployment.load import load_deployment
from kvferry.errors import UsageError
from kvferry.models.resolve import load_config
from kvferry.tools.check.unused_settings import unused_settings
from kvferry.vllm_settings import TurnSettings, read_extra_config
from tests.deployment.support import write_yaml

SETTINGS = {
    "bidirectional_kv_xfer": True,
    "decoder_kv_blocks_ttl": 30.5,
    "kv_recompute_threshold": 64,
    "decoder_kv_blocks_fraction": 0.25,
}


def from_file(folder, settings):
    sections = {"context_servers": {}, "generation_servers": {}}
    return load_deployment(write_yaml(folder, sections | {"cache_transceiver_config": settings}))


def from_flags(on_context, on_generation, connector="KVFerryConnector"):
    def line(extra):
        transfer = {"kv_connector": connector, "kv_role": "kv_both", "kv_connector_extra_config": extra}
        return f"vllm serve model --kv-transfer-config {shlex.quote(json.dumps(transfer))}"

    return load_deployment(None, context=line(on_context), generation=line(on_generation))


def served(deployment, engine="vllm"):
    """The start-up notices, and what each vLLM worker's connector would read."""
    pytest.importorskip("aiohttp")
    from kvferry.serve import vllm_engine
    from kvferry.serve.options import Options
    from kvferry.serve.validation import validate

    options = Options(deployment, (), "llama-3.1-8b", engine, "auto")
    commands = [vllm_engine.command(options, role, "127.0.0.1", 1)[1] for role in deployment.sides]
    extras = [json.loads(command[-1])["kv_connector_extra_config"] for command in commands]
    return "\n".join(validate(options)), [read_extra_config(extra).turns for extra in extras]


@pytest.mark.parametrize("source", ["file", "KVFerryConnector", "NixlConnector"])
def test_the_settings_reach_both_workers(source, tmp_path):
    deployment = from_file(tmp_path, SETTINGS) if source == "file" else from_flags(SETTINGS, SETTINGS, source)
    notices, turns = served(deployment)
    assert turns == [TurnSettings(**SETTINGS)] * 2
    assert not [key for key in SETTINGS if key in notices]


def test_what_has_no_effect_is_named(tmp_path):
    notices, turns = served(from_file(tmp_path, SETTINGS | {"bidirectional_kv_xfer": False}))
    assert turns == [TurnSettings()] * 2
    assert [key for key in SETTINGS if key in notices] == list(SETTINGS)[1:]
    notices, _ = served(from_file(tmp_path, SETTINGS), "transformers")
    assert all(key in notices for key in SETTINGS)
    assert "bidirectional_kv_xfer is set on generation alone" in " ".join(from_flags({}, SETTINGS).notices)


def test_the_check_says_that_it_leaves_turns_out():
    notices = unused_settings(from_flags(SETTINGS, SETTINGS), load_config("llama-3.1-8b"), streams=False)
    assert next(notices).startswith("bidirectional_kv_xfer is not checked")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("bidirectional_kv_xfer", "maybe"),
        ("decoder_kv_blocks_ttl", 0),
        ("kv_recompute_threshold", -1),
        ("decoder_kv_blocks_fraction", 50),
    ],
)
def test_a_bad_value_is_refused_where_it_was_written(key, value, tmp_path):
    with pytest.raises(UsageError, match=rf"cache_transceiver_config\.{key}: must be .*{value}"):
        from_file(tmp_path, SETTINGS | {key: value})
    with pytest.raises(UsageError, match=rf"kv_connector_extra_config\.{key}: must be .*{value}"):
        from_flags(SETTINGS, SETTINGS | {key: value})
