import pytest

from tests.deployment.support import DENSE, DENSE_TOKEN_BYTES, MLA, MLA_LAYER_BYTES, kvferry, write_model, write_yaml

NUM_TOKENS = 1024
DENSE_GBIT = NUM_TOKENS * DENSE_TOKEN_BYTES * 8 / 1e9
MLA_GBIT = NUM_TOKENS * 4 * MLA_LAYER_BYTES * 8 / 1e9
BOTH = ("--rate", 100, "--link-gbps", 50)


def tp(size, **keys):
    return {"tensor_parallel_size": size, **keys}


@pytest.fixture
def check(tmp_path):
    def run(context, generation, *flags, model=DENSE):
        path = write_yaml(tmp_path, {"context_servers": context, "generation_servers": generation})
        model = write_model(tmp_path, model)
        return kvferry("check", path, "--model", model, "--tokens", NUM_TOKENS, "--plan-only", *flags)

    return run


@pytest.fixture
def size(check):
    return lambda *sides, flags=BOTH, **model: check(*sides, *flags, "--json", **model).json()["sizing"]


def test_every_figure_follows_from_the_shards(size):
    sizing = size(tp(2), tp(4))
    assert (sizing["basis"], sizing["bytes_per_token"], sizing["replication"]) == ("arithmetic", DENSE_TOKEN_BYTES, 1)
    assert sizing["bytes_per_request"] == sizing["wire_bytes_per_request"] == NUM_TOKENS * DENSE_TOKEN_BYTES
    assert list(sizing["send_gbps"].values()) == pytest.approx([100 * DENSE_GBIT / 2] * 2)
    assert list(sizing["receive_gbps"].values()) == pytest.approx([100 * DENSE_GBIT / 4] * 4)
    busiest = {"side": "context", "rank": 0, "gbps": 100 * DENSE_GBIT / 2, "load": 100 * DENSE_GBIT / 2 / 50}
    assert sizing["busiest_link"] == pytest.approx(busiest)
    assert sizing["wire_time_s"] == pytest.approx(DENSE_GBIT / 2 / 50)
    assert sizing["max_rate"] == pytest.approx(50 / (DENSE_GBIT / 2))
    assert sizing["warnings"] == []


def test_the_busiest_link_may_be_a_receivers_or_an_uneven_stages(size):
    assert size(tp(4), tp(1))["busiest_link"]["side"] == "generation"
    stages = {"pipeline_parallel_size": 2, "pp_partition": [1, 6]}
    assert size(stages, tp(2))["busiest_link"]["rank"] == 1


def test_workers_and_dp_groups_share_the_rate_but_not_one_requests_time(size):
    context, generation = tp(3, enable_attention_dp=True), tp(4, enable_attention_dp=True, num_instances=2)
    sizing = size(context, generation, model=MLA)
    assert list(sizing["send_gbps"].values()) == pytest.approx([100 * MLA_GBIT / 3] * 3)
    assert list(sizing["receive_gbps"].values()) == pytest.approx([100 * MLA_GBIT / 8] * 4)
    assert sizing["wire_time_s"] == pytest.approx(MLA_GBIT / 50)


def test_an_engines_data_parallel_groups_share_the_rate(tmp_path):
    sides = ["--context", "vllm serve -tp 2 -dp 4", "--generation", "vllm serve"]
    flags = ["--model", write_model(tmp_path, DENSE), "--tokens", NUM_TOKENS, "--plan-only", "--json", *BOTH]
    sent = kvferry("check", *sides, *flags).json()["sizing"]["send_gbps"]
    assert list(sent.values()) == pytest.approx([100 * DENSE_GBIT / 8] * 2)


@pytest.mark.parametrize(("model", "generation", "times"), [(MLA, tp(16), 16), (DENSE, tp(8), 2)])
def test_replication_gets_a_warning_that_names_attention_dp(size, model, generation, times):
    sizing = size(tp(4), generation, model=model)
    assert sizing["wire_bytes_per_request"] == times * sizing["bytes_per_request"]
    (warning,) = sizing["warnings"]
    assert f"move {times} times" in warning
    assert size(tp(4), generation | {"enable_attention_dp": True}, model=model)["warnings"] == []


def test_a_partly_filled_block_is_not_taken_for_replication(size):
    sizing = size(*[{"kv_cache_config": {"tokens_per_block": 1000}}] * 2)
    assert sizing["wire_bytes_per_request"] > sizing["bytes_per_request"]
    assert sizing["warnings"] == []


def test_a_prefix_hit_does_not_shrink_the_sizing(size):
    assert size({}, {"kv_cache_config": {"enable_block_reuse": True}}) == size({}, {})


def test_a_rate_beyond_the_link_gets_a_warning(check):
    finished = check({}, {}, "--rate", 100, "--link-gbps", 1)
    assert finished.returncode == 0
    assert "cannot carry 100 requests a second" in finished.stderr
    assert "by arithmetic" in finished.stdout


@pytest.mark.parametrize(
    ("flags", "absent"),
    [(BOTH[:2], ["link_gbps", "wire_time_s", "max_rate"]), (BOTH[2:], ["rate", "send_gbps", "receive_gbps"])],
)
def test_either_flag_alone_gives_what_it_can(check, size, flags, absent):
    assert [key for key, value in size({}, {}, flags=flags).items() if value is None] == absent
    assert "None" not in check({}, {}, *flags).stdout


def test_sizing_changes_no_other_key(check):
    sized = check(tp(2), {}, "--json", *BOTH).json()
    del sized["sizing"]
    assert sized == check(tp(2), {}, "--json").json()


@pytest.mark.parametrize("value", [0, -1, "nan", "inf"])
def test_a_rate_must_be_a_positive_number(check, value):
    assert "--rate must be a positive number" in check({}, {}, f"--rate={value}").stderr
