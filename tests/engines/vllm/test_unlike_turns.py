"""Streams and turns between real servers that differ, and with windows and recurrent state."""

from dataclasses import dataclass

import pytest

from tests.engines.vllm import pair_checks
from tests.engines.vllm.deployments import GATED, MARKS, TOLERANCE, TinyModel
from tests.engines.vllm.pair_checks import Pair, reset_prefix_cache
from tests.engines.vllm.servers import each, ferry, running
from tests.engines.vllm.test_tiny_models import CHUNKS, MAMBA, PP2, TP2, WINDOW

pytestmark = MARKS


@dataclass(frozen=True)
class Case:
    """The first server has blocks and chunks of 32 tokens, and the second of 64."""

    model_type: str
    fields: dict
    first_flags: str = ""
    second_flags: str = ""


CASES = {
    "tp-pp": Case("llama", {}, TP2, PP2),
    "window": Case("llama", WINDOW),
    "mamba": Case("falcon_h1", MAMBA, second_flags=TP2),
}


@pytest.fixture(scope="module", params=CASES)
def pairs(request, tmp_path_factory):
    case, folder = CASES[request.param], tmp_path_factory.mktemp(request.param)
    connector = ferry(bidirectional_kv_xfer=True)
    servers = {
        "first": (connector, f"{case.first_flags} {CHUNKS.format(32)}", GATED),
        "second": (connector, f"{case.second_flags} {CHUNKS.format(64)}", GATED),
    }
    with running(folder, TinyModel(folder, case.model_type, **case.fields).path, **servers) as (first, second):
        each(lambda server: server.complete([1, 2, 3]), [first, second])
        fields = {"block_size": 64, "tolerance": TOLERANCE, "is_hybrid": bool(case.fields)}
        yield {
            "forwards": Pair(first, second, chunk=32, **fields),
            "backwards": Pair(second, first, chunk=64, **fields),
        }


@pytest.fixture(params=["forwards", "backwards"])
def pair(request, pairs):
    """A reset succeeds only if it can free every block, so it shows any leak."""
    pair = pairs[request.param]
    yield pair
    pair.prefill.wait_for_every_block()
    reset_prefix_cache(pair.decode)
    pair.decode.wait_for_every_block()


def test_streams(pair):
    pair_checks.check_streams(pair)
    pair_checks.check_many_streams(pair, count=12)


def test_five_streamed_turns(pair):
    pair_checks.check_five_turns(pair, pair.stream)


def test_edited_histories(pair):
    pair_checks.check_edited_histories(pair, pair.in_order)


def test_a_decode_killed_between_turns(pairs):
    """Last of a case."""
    pair_checks.check_a_decode_killed_between_turns(pairs["forwards"])
