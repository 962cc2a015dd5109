"""Random lives of requests on one prefill and two decodes. No request fails, and afterwards nothing is left."""

import random
import time

import pytest

from tests.engines.vllm.engine import PREFILL, StandInVllm

NUM_CALLS = 10


def prefill_life(engine, id, prompt, rng):
    """Returns the answer's kv_transfer_params, or None after an abort. Like every life, it yields between events."""
    request = engine.add(id, prompt, dict(PREFILL), max_tokens=rng.choice([1, 1, 7]))
    last = request.num_prompt_tokens + request.max_tokens - 1
    while request.num_computed_tokens < last:
        yield
        event = rng.choices(["compute", "preempt", "abort"], [20, 2, 1])[0]
        if event == "abort":
            return engine.finish(request)[1]
        if event == "preempt":
            engine.preempt(request)
        else:
            engine.compute(request, min(request.num_computed_tokens + rng.randint(1, 12), last))
    return engine.finish(request, "FINISHED_LENGTH_CAPPED")[1]


def decode_life(engine, id, prompt, params, rng):
    request = engine.add(id, prompt, params)
    patience = rng.choice([0, 1, 2, *[10**6] * 5])
    loading = False
    for _ in range(patience):
        yield
        if not loading:
            if engine.scheduler.num_external_tokens(request, 0) is None:
                continue
            loading = bool(engine.admit(request))
            if not loading:
                break
        elif id in engine.received:
            if num_loaded := request.num_computed_tokens:
                assert engine.cached(request, "full", range(num_loaded)) == prompt[:num_loaded]
                engine.scheduler.allocated(request, (), 0)
            else:
                assert engine.admit(request) == 0
            break
    engine.finish(request)
    while loading and id not in engine.received:  # vLLM keeps the blocks until then
        yield


def call_life(number, prefill, decodes, rng, lives):
    """The ticket reaches decode up to three times, and not always with its own prompt."""
    prompt = [rng.randrange(1000) for _ in range(rng.randint(1, 20))]
    params = yield from prefill_life(prefill, f"p{number}", prompt, rng)
    for attempt in range(rng.randint(1, 3) if params else 0):
        sent = prompt if rng.random() < 0.9 else [1000, *prompt]
        lives.append(decode_life(rng.choice(decodes), f"d{number}.{attempt}", sent, params, rng))
        for _ in range(rng.choice([0, 0, 5])):
            yield


def leftovers(engine):
    scheduler, worker = engine.scheduler, engine.worker
    parts = [scheduler._loads, scheduler._offers, scheduler._offers.pins, worker, worker.missed, worker.events]
    kept = {name: value for part in parts for name, value in vars(part).items() if isinstance(value, dict | set)}
    return {name: value for name, value in (kept | {"blocks": engine.cache.references}).items() if value}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
@pytest.mark.parametrize("kinds", [("full",), ("full", "window", "chunk"), ("full", "state")], ids="+".join)
def test_no_path_fails_a_request_or_keeps_a_block_or_an_offer(kinds, seed, request):
    rng = random.Random(seed)
    prefill, *decodes = engines = [StandInVllm(kinds, timeout_s=600) for _ in range(3)]
    for engine in engines:
        request.addfinalizer(engine.worker.close)
    lives = []
    lives += [call_life(number, prefill, decodes, rng, lives) for number in range(NUM_CALLS)]
    deadline = time.monotonic() + 30
    while lives or any(map(leftovers, engines)):
        assert time.monotonic() < deadline, [leftovers(engine) for engine in engines]
        if lives and next(life := rng.choice(lives), "over"):
            lives.remove(life)
        rng.choice(engines).step()
        prefill.worker.events.end_step()
    for engine in engines:
        assert not {record["outcome"] for record in engine.worker.records} & {"failed", "refused"}
        assert len(set(engine.sent + engine.received)) == len(engine.sent + engine.received)
    assert prefill.sent
