from dataclasses import replace

import pytest

from kvferry.errors import UsageError
from kvferry.models.geometry import CacheGroup, Geometry, key_value, plain_geometry
from kvferry.models.resolve import PRESETS, load_geometry
from kvferry.tools.bench.cases import CASES, SAME, choose_cases, choose_model_cases

MIB = 2**20
WINDOWED = Geometry("windowed", 8, (CacheGroup("window", key_value(range(8), 8, 64, "bfloat16"), window=512),))


def test_the_cases_of_fixed_length_run_by_default_unless_a_size_is_given():
    assert choose_cases((), None) == CASES
    assert CASES.keys() - choose_cases((), 4).keys() == {"dsv4-8k", "dsv4-128k"}


@pytest.mark.parametrize("model", PRESETS)
def test_a_request_is_the_nearest_to_the_size_also_with_windows_and_states(model):
    geometry = load_geometry(model)
    num_tokens = replace(SAME, geometry=geometry).request(256 * MIB).tokens
    shorter, chosen, longer = (abs(geometry.nbytes(num_tokens + step) - 256 * MIB) for step in (-16, 0, 16))
    assert chosen <= min(shorter, longer)


def test_a_cache_that_stops_growing_gets_its_shortest_full_request_and_a_notice():
    notices = []
    cases = choose_model_cases(WINDOWED, ["same"], None, notices.append)
    assert cases["same"].request(256 * MIB).tokens == 512
    assert notices == ["no request of windowed holds more than 8 MiB"]


def test_another_model_has_no_bounds():
    cases = choose_model_cases(load_geometry("gpt-oss"), (), None, pytest.fail)
    assert [case.has_bounds for case in cases.values()] == [False] * 5


@pytest.mark.parametrize(
    ("geometry", "name", "size_mb", "words"),
    [
        (WINDOWED, "mla", None, "has a model of its own"),
        (WINDOWED, "dsv4-8k", None, "has a model of its own"),
        (WINDOWED, "fast", None, "there is no case 'fast'"),
        (WINDOWED, "same", 9, "--size-mb 9 is too large"),
        (load_geometry("nemotron-h"), "same", 4, "--size-mb 4 is too small"),
        (load_geometry("deepseek-v3"), "tp2-tp1-hnd", None, "tensor parallelism does not divide"),
        (load_geometry("kimi-linear"), "hnd-nhd", None, "HND and NHD are the same"),
        (plain_geometry("odd", 2, 6, 64), "tp8-tp1-nhd", None, "8 ranks cannot share 6 heads evenly"),
    ],
)
def test_a_case_or_size_that_the_model_cannot_have_is_refused(geometry, name, size_mb, words):
    with pytest.raises(UsageError, match=words):
        choose_model_cases(geometry, [name], size_mb, print)
