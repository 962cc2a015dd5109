import os
from importlib.util import find_spec

import numpy as np
import pytest

from kvferry import KVFerryError
from kvferry.tools.bench.cases import CASES, SAME
from kvferry.tools.bench.compare.fragments import median_seconds, plan_fragments
from kvferry.tools.bench.compare.namespace import isolate
from kvferry.tools.bench.compare.nixl_gather import Shape, row_indexes
from kvferry.tools.bench.pair import ProcessPair, Settings
from kvferry.tools.synthetic.rank_host import Instance
from tests.backends.support import needs_nixl
from tests.tools.bench.support import bench, check_table


@pytest.fixture
def pair():
    pair = ProcessPair(Settings(repeats=1))
    yield pair
    pair.kill()


def test_the_fragments_given_to_other_libraries_move_exactly_the_request():
    case = CASES["tp2-tp1-hnd"]
    request = case.request(8 << 20)
    senders = [Instance(case.geometry, case.sender, request.tokens).pool(rank) for rank in case.sender.ranks]
    receiver = Instance(case.geometry, case.receiver, request.tokens, salt=1).pool(0)
    for sender in senders:
        sender.fill(request)
    fragments = plan_fragments(case, request)
    for rank, source, target, size in fragments:
        receiver.storage[target : target + size] = senders[rank].storage[source : source + size]
    assert (receiver.verify(request), receiver.strays(request)) == (None, None)
    assert np.unique(fragments[:, -1]).tolist() == [16 << 10]


def test_the_gather_can_give_each_size_of_fragment_its_widest_rows_that_fit_a_chunk():
    fragments = np.array([(0, 64, 128, 64), (0, 576, 1728, 1152), (0, 8192, 0, 8192)])
    indexes = row_indexes(fragments, Shape(chunk_bytes=4096, num_slots=1, by_size=True))
    found = [(row_bytes, sources.tolist(), destinations.tolist()) for _, row_bytes, sources, destinations in indexes]
    assert found == [(64, [1], [2]), (576, [1, 2], [3, 4]), (4096, [2, 3], [0, 1])]


def test_a_library_that_moves_nothing_is_caught(pair):
    pair.open(SAME, SAME.request(1))
    pair.transfer()
    with pytest.raises(KVFerryError, match="wrong bytes"):
        median_seconds(pair, lambda: 1.0)


@pytest.mark.slow
def test_isolated_processes_reach_each_other_and_nothing_else(pair):
    try:
        isolate(pair)
    except KVFerryError as error:
        pytest.skip(str(error))
    pair.open(SAME, SAME.request(1), backend="tcp")
    pair.transfer()
    pair.verify()
    ours, sender, receiver = (
        os.readlink(f"/proc/{pid}/ns/net") for pid in ("self", pair.sender.process.pid, pair.receiver.process.pid)
    )
    assert sender == receiver
    assert sender != ours


@pytest.mark.slow
@needs_nixl
def test_every_library_runs_and_a_small_size_has_no_bounds():
    report, table = bench("--compare", "--case", "same", "--size-mb", 4, "--repeats", 1)
    check_table(table, report["results"])
    results = {result["name"].removeprefix("same, "): result for result in report["results"]}
    expected = {"shm / NIXL direct", "nixl / NIXL direct", "tcp / NIXL over TCP"}
    expected |= {"nixl with direct / nixl", "nixl with direct / NIXL direct"}
    expected |= {"nixl / gather + NIXL + scatter"} if find_spec("torch") else set()
    expected |= set() if "Mooncake is left out" in table else {"tcp / Mooncake"}
    assert results.keys() == expected
    for result in results.values():
        assert result["value"] == pytest.approx(result["detail"]["gb_s"] / result["detail"]["peer_gb_s"])
        assert result["met"] is None


@pytest.mark.slow
@needs_nixl
def test_every_library_moves_the_cache_of_the_model_that_is_given():
    report, _ = bench("--compare", "--model", "gpt-oss", "--case", "same", "--size-mb", 4, "--repeats", 1)
    assert {result["detail"]["fragment_bytes"] for result in report["results"]} == {8 * 16 * 64 * 2}
