import json

import pytest

import kvferry as kf

pytestmark = pytest.mark.sglang

VARIABLE = "KVFERRY_SGLANG_CONFIG"


@pytest.fixture
def start(monkeypatch):
    """Gives the settings of one of a server's ranks."""
    from sglang.srt.runtime_context import get_context

    from kvferry.engines.sglang import settings

    monkeypatch.delenv("SGLANG_HOST_IP", raising=False)

    def start(text="", is_prefill=True, rank=0, **arguments):
        monkeypatch.setenv(VARIABLE, text)
        with get_context().override_server_args(**arguments):
            settings.check_server(is_prefill)
            return settings.read(is_prefill, rank)

    return start


def test_the_defaults_follow_the_server(start):
    config, label = start(host="127.0.0.5", disaggregation_bootstrap_port=9100)
    assert (config, label) == (kf.TransceiverConfig(host="127.0.0.5", port=9100, timeout_s=300), None)
    assert start(is_prefill=False)[0].port == 0


def test_a_server_on_every_interface_advertises_its_own_address(start, monkeypatch):
    assert start(host="0.0.0.0")[0].advertise_host == "auto"
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.7")
    assert start(host="0.0.0.0")[0].advertise_host == "127.0.0.7"
    assert start(host="127.0.0.1", nnodes=2, node_rank=1, text='{"host": "auto"}')[0].host == "auto"


def test_own_settings_win_over_sglangs(start, monkeypatch):
    monkeypatch.setenv("SGLANG_DISAGGREGATION_WAITING_TIMEOUT", "40")
    assert start()[0].timeout_s == 40
    config, label = start('{"timeout_s": 7, "backend": "tcp", "model_identity": "v3"}')
    assert (config.timeout_s, config.backend, label) == (7, "tcp", "v3")


def test_the_variables_win_over_sglang_and_lose_to_the_config(start, monkeypatch):
    variables = {"host": "127.0.0.2", "advertise_host": "127.0.0.3", "advertise_port": 7000, "name": "pod"}
    for setting, value in variables.items():
        monkeypatch.setenv(f"KVFERRY_{setting.upper()}", str(value))
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.7")
    assert variables.items() <= vars(start(host="0.0.0.0")[0]).items()
    own = {"host": "127.0.0.4", "advertise_host": "127.0.0.5", "advertise_port": 7100, "name": "own"}
    assert own.items() <= vars(start(json.dumps(own))[0]).items()


@pytest.mark.parametrize(("host", "advertised"), [("127.0.0.2", None), ("0.0.0.0", "127.0.0.7"), ("::0", "127.0.0.7")])
def test_only_a_wildcard_in_kvferry_host_advertises_the_nodes_address(start, monkeypatch, host, advertised):
    monkeypatch.setenv("KVFERRY_HOST", host)
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.7")
    assert start(host="0.0.0.0")[0].advertise_host == advertised


def test_ports_and_names_count_up_by_rank(start):
    def ranks(text, **arguments):
        configs = [start(text, rank=rank, disaggregation_bootstrap_port=8998, **arguments)[0] for rank in (0, 1)]
        return [(config.port, config.advertise_port, config.name) for config in configs]

    fixed = '{"port": 5600, "advertise_port": 7000, "name": "a"}'
    assert ranks("", tp_size=2) == [(8998, None, None), (0, None, None)]
    assert ranks('{"port": 8998}', tp_size=2) == [(8998, None, None), (8999, None, None)]
    assert ranks(fixed, pp_size=2) == [(8998, 7000, "a/0"), (5601, 7001, "a/1")]
    assert ranks(fixed, is_prefill=False, dp_size=2) == [(5600, 7000, "a/0"), (5601, 7001, "a/1")]


@pytest.mark.parametrize(
    ("variable", "value"), [(VARIABLE, '{"advertise_port": 7000}'), ("KVFERRY_ADVERTISE_PORT", "7000")]
)
def test_only_a_prefill_with_one_rank_may_advertise_a_port_and_fix_none(start, monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    text = value if variable == VARIABLE else ""
    config, _ = start(text, disaggregation_bootstrap_port=8998)
    assert (config.port, config.advertise_port) == (8998, 7000)
    for arguments in ({"tp_size": 2}, {"is_prefill": False}):
        with pytest.raises(kf.UsageError, match="is 7000, but port is 0"):
            start(text, **arguments)


def test_no_other_rank_may_get_the_bootstrap_port(start):
    with pytest.raises(kf.UsageError, match="gives rank 1 the first rank's --disaggregation-bootstrap-port"):
        start('{"port": 8997}', disaggregation_bootstrap_port=8998, tp_size=2)


def test_tracing_follows_sglangs_unless_it_is_set(start):
    assert [start(enable_trace=is_on)[0].tracing for is_on in (False, True)] == [False, True]
    assert not start('{"tracing": false}', enable_trace=True)[0].tracing


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timeout_s=3", "must be a JSON object"),
        ("[1]", "must be a JSON object"),
        ('{"timeout": 3}', "has no setting timeout; it takes .*timeout_s"),
        ('{"port": "3"}', "port must be a whole number"),
        ('{"host": 3}', "host must be a string"),
        ('{"timeout_s": "3"}', "timeout_s must be"),
        ('{"model_identity": 3}', "model_identity must be a string"),
    ],
)
def test_a_bad_setting_is_named(start, text, message):
    with pytest.raises(kf.UsageError, match=message):
        start(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dp_size": 2}, "--dp-size on prefill"),
        ({"tp_size": 2, "attn_cp_size": 2}, "context parallelism"),
        ({"tp_size": 2, "dcp_size": 2}, "context parallelism"),
        ({"max_ep_size": 4}, "--max-ep-size"),
        ({"enable_memory_saver": True}, "--enable-memory-saver"),
        ({"enable_pd_role_switch": True}, "--enable-pd-role-switch"),
        ({"disaggregation_enable_kv_checksum": True}, "set checksums"),
        ({"nnodes": 2}, "several nodes, but kvferry would listen on 127.0.0.1"),
    ],
)
def test_what_cannot_work_is_refused_by_name(start, arguments, message):
    with pytest.raises(kf.UsageError, match=message):
        start(**arguments)


def test_decode_may_have_replicas(start):
    assert start(is_prefill=False, dp_size=2)[0].port == 0


def test_an_ib_device_is_not_ignored_in_silence(start, caplog):
    start(disaggregation_ib_device="mlx5_0")
    assert "UCX_NET_DEVICES" in caplog.text
