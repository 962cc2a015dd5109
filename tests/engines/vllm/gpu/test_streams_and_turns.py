"""On one GPU, a pair that streams the cache and carries turns over must give one server's bits.

Recurrent state has no batch invariance. There, lengths are chosen so that one server takes the pair's steps.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.engines.vllm import pair_checks
from tests.engines.vllm.gpu.cases import CHUNK, EAGER, FLASH, GDN, IN_CHUNKS, STATE_IN_CHUNKS, TRITON
from tests.engines.vllm.gpu.gpu_servers import in_worker, on_gpu
from tests.engines.vllm.gpu.models import write_model
from tests.engines.vllm.pair_checks import Pair
from tests.engines.vllm.proxy import PROXIED
from tests.engines.vllm.servers import NO_VLLM, VLLM, each, ferry, running

pytestmark = [pytest.mark.gpu, pytest.mark.vllm, pytest.mark.timeout(900), pytest.mark.skipif(not VLLM, reason=NO_VLLM)]

GATE = Path(__file__).parent.with_name("plugins") / "gate.py", "Gate"
TTL_S = 10
ASYNC = "--async-scheduling"
V1, V2 = ({"VLLM_USE_V2_MODEL_RUNNER": value} for value in "01")
ONLY_GRAPHS = {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"}  # without torch.compile


def graphs(mode):
    """A whole chunk replays a graph too."""
    config = {"cudagraph_mode": mode, "cudagraph_capture_sizes": [1, 8, 32, CHUNK]}
    return f"--compilation-config={json.dumps(config, separators=(',', ':'))}"


@dataclass(frozen=True)
class Case:
    model: str
    flags: str
    environment: dict = field(default_factory=dict)
    decode_flags: str = ""
    by_layer: bool = False
    """Whether to watch single layers cross."""

    @property
    def has_state(self):
        return STATE_IN_CHUNKS in self.flags


DENSE = f"{FLASH} {IN_CHUNKS}"
CASES = {
    "eager-v1": Case("llama", f"{DENSE} {EAGER} --no-async-scheduling", V1, "--block-size=64", by_layer=True),
    "piecewise-v2": Case("llama", f"{DENSE} {ASYNC} {graphs('FULL_AND_PIECEWISE')}", V2, by_layer=True),
    "piecewise-v1": Case("llama", f"{DENSE} {ASYNC} {graphs('PIECEWISE')}", V1 | ONLY_GRAPHS, by_layer=True),
    "full-v2": Case("llama", f"{DENSE} {ASYNC} {graphs('FULL')}", V2 | ONLY_GRAPHS),
    "window": Case("window", f"{EAGER} {TRITON} {IN_CHUNKS} {ASYNC}"),
    "mamba2": Case("mamba2", f"{EAGER} {STATE_IN_CHUNKS}"),
    "gdn": Case("gdn", f"{EAGER} {GDN} {STATE_IN_CHUNKS}"),
}


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in CASES])
def case(request):
    """With `--dist loadgroup`, the tests of a case share one pair."""
    return CASES[request.param]


@pytest.fixture(scope="module")
def pair(case, tmp_path_factory):
    folder = tmp_path_factory.mktemp(case.model)
    write_model(case.model, folder / "model")
    exactness = {"VLLM_TRITON_FORCE_FIRST_CONFIG" if case.has_state else "VLLM_BATCH_INVARIANT": "1"}
    setup = on_gpu(GATE, **exactness | case.environment)
    connector = ferry(bidirectional_kv_xfer=True, decoder_kv_blocks_ttl=TTL_S)
    flags = f"{case.flags} {PROXIED}"
    # For the expected answers, prefill keeps the state at the end of an answer in its prefix cache.
    retention = f"--prefix-cache-retention-interval={CHUNK}" if case.has_state else ""
    prefill, decode = (connector, f"{flags} {retention}", setup), (connector, f"{flags} {case.decode_flags}", setup)
    with running(folder, folder / "model", prefill=prefill, decode=decode) as servers:
        block_size = max(int(in_worker(server, "attention_block_size")) for server in servers)
        pair = Pair(*servers, block_size, CHUNK, 0, is_hybrid=case.model != "llama", is_aligned=case.has_state)
        each(lambda server: server.complete(pair.prompt(2 * CHUNK + 1)), servers)  # compiles kernels, for seconds
        yield pair


def test_streams(pair):
    pair_checks.check_streams(pair)
    assert pair.decode.metric("kvferry_received_bytes_total", transport="CUDA IPC") > 0


def test_many_streams(pair):
    pair_checks.check_many_streams(pair)


def test_chunks_and_layers_cross_while_prefill_computes(case, pair):
    if not case.by_layer:
        pytest.skip("the gate needs plain attention that runs outside a graph")
    pair_checks.check_what_crosses_during_prefill(pair)


@pytest.mark.parametrize("style", ["in_order", "stream"])
def test_five_turns(pair, style):
    pair_checks.check_five_turns(pair, getattr(pair, style))


def test_edited_histories(pair):
    pair_checks.check_edited_histories(pair, pair.stream)


def test_an_expired_turn(pair):
    pair_checks.check_an_expired_turn(pair, pair.stream, TTL_S)
    pair.prefill.wait_for_every_block()


def test_a_decode_killed_between_turns(pair):
    """Last of a case."""
    pair_checks.check_a_decode_killed_between_turns(pair)
