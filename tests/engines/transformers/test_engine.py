"""Engines with their ranks in child processes: parallelism, and what a request leaves behind."""

import asyncio
import contextlib
import os
import random
import signal

import pytest

from kvferry import Topology, TransceiverConfig
from kvferry.engines.transformers.engine import Engine, HandoffError, Offer, Token
from kvferry.engines.transformers.model import CausalLM
from kvferry.engines.transformers.settings import EngineSettings, ModelSource, Sampling
from kvferry.errors import KVFerryError, UsageError
from tests.engines.transformers import tiny

PROMPT = random.Random(2).sample(range(256), 40)
ADP = Topology(tp=2, attention_dp=True)


def run(scenario, name, *topologies, **settings):
    async def main():
        await asyncio.gather(*[engine.start() for engine in engines])
        async with asyncio.timeout(100):
            result = await scenario(*engines)
        for engine in engines:
            for replica in engine.replicas:
                assert replica.num_blocks_held == 0
                assert replica.num_requests == 0
        return result

    with contextlib.ExitStack() as stack:
        engines = []
        names = name if isinstance(name, list) else [name] * len(topologies)
        for own_name, topology in zip(names, topologies, strict=True):
            engines.append(Engine(EngineSettings(ModelSource(own_name), device="cpu", topology=topology, **settings)))
            stack.callback(engines[-1].kill)
        return asyncio.run(main())


async def ids(events):
    return [event.sampled.id async for event in events if isinstance(event, Token)]


async def hand_off(context, generation, prompt, sampling, streaming=False):
    async for event in context.prefill(prompt, sampling, streaming):
        if isinstance(event, Offer):
            decoding = asyncio.create_task(ids(generation.decode(event, [], sampling)))
    return await decoding


@pytest.mark.parametrize(
    ("family", "context", "generation"),
    [
        ("llama", Topology(tp=2), ADP),
        ("deepseek_v3", ADP, Topology(tp=2)),
        pytest.param("llama", Topology(), Topology(tp=2), marks=pytest.mark.slow),
        pytest.param("qwen3_next", Topology(tp=2), Topology(), marks=pytest.mark.slow),
        pytest.param("gemma3_text", Topology(), Topology(tp=2), marks=pytest.mark.slow),
        pytest.param("glm_moe_dsa", Topology(tp=2), Topology(), marks=pytest.mark.slow),
    ],
)
def test_parallel_engines_give_the_tokens_of_one_process(family, context, generation, folder_of):
    prompts = [PROMPT, PROMPT[:17], PROMPT[5:]]

    async def scenario(*engines):
        return await asyncio.gather(*[hand_off(*engines, p, Sampling(6), streaming=p is not PROMPT) for p in prompts])

    model = tiny.build(family)
    expected = [tiny.greedy(model, prompt, 6) for prompt in prompts]
    assert run(scenario, folder_of(family), context, generation, chunk_tokens=16) == expected


@pytest.mark.parametrize(
    ("family", "topology", "chunk_tokens"),
    [
        ("llama", Topology(tp=2), 16),
        *[pytest.param(family, Topology(), None, marks=pytest.mark.slow) for family in tiny.FAMILIES],
    ],
)
def test_a_prompts_logprobs_are_those_of_one_forward_pass(family, topology, chunk_tokens, folder_of):
    prompt = PROMPT[:33] if chunk_tokens else PROMPT * 4

    async def scenario(engine):
        return [token async for token in engine.generate(prompt, Sampling(2, ignore_eos=True, prompt_logprobs=1))]

    first, second = run(scenario, folder_of(family), topology, chunk_tokens=chunk_tokens, transfer=None)
    rows = tiny.build(family)(tiny.torch.tensor([prompt])).logits[0, :-1].log_softmax(1)
    scored = first.prompt_logprobs
    assert [token.logprob for token in scored] == pytest.approx(rows[range(len(rows)), prompt[1:]].tolist(), abs=1e-3)
    assert [token.top_logprobs[0][0] for token in scored] == rows.argmax(1).tolist()
    assert second.prompt_logprobs is None


def test_requests_queue_for_a_small_pool_and_sample_as_one_process_does(folder_of):
    samplings = [
        Sampling(8, temperature=1.5, top_p=0.9, frequency_penalty=2, seed=n, ignore_eos=True) for n in range(6)
    ]

    async def scenario(context, generation):
        split = await asyncio.gather(*[hand_off(context, generation, PROMPT, sampling) for sampling in samplings])
        assert split == [await ids(context.generate(PROMPT, sampling)) for sampling in samplings]
        assert len({tuple(tokens) for tokens in split}) == len(samplings)

    run(scenario, folder_of("llama"), Topology(), Topology(), pool_tokens=64, max_batch_size=2)


def test_a_prefill_that_queues_past_the_timeout_keeps_its_receiver(folder_of):
    async def scenario(context, generation):
        async with context.replicas[0].prefill_lock:  # as a long prompt would
            queued = asyncio.create_task(hand_off(context, generation, PROMPT, Sampling(4), streaming=True))
            await asyncio.sleep(3)
        assert await queued == await ids(context.generate(PROMPT, Sampling(4)))

    run(scenario, folder_of("llama"), Topology(), Topology(), transfer=TransceiverConfig(timeout_s=2))


def test_a_withdrawn_offer_and_a_dead_rank_are_errors(folder_of):
    async def scenario(context, generation):
        async with contextlib.aclosing(context.prefill(PROMPT, Sampling(4))) as events:
            await anext(events)
            offer = await anext(events)
            assert context.replicas[0].num_blocks_held == 2
        await context.replicas[0].call("model_info")  # the rank has withdrawn it by now
        with pytest.raises(HandoffError, match="cancel"):
            await ids(generation.decode(offer, [], Sampling(4)))
        os.kill(generation.ranks[0]._process.pid, signal.SIGKILL)
        with pytest.raises(KVFerryError, match="rank 0 ended with status -9"):
            await ids(generation.generate(PROMPT, Sampling(4)))

    run(scenario, folder_of("llama"), Topology(), Topology())


@pytest.mark.slow
@pytest.mark.parametrize("streaming", [False, True])
def test_another_config_is_refused_unless_both_engines_state_one_identity(folder_of, tmp_path, streaming):
    other = tiny.save("llama", tmp_path, rope_parameters={"rope_type": "default", "rope_theta": 500.0})

    async def scenario(context, generation):
        return await hand_off(context, generation, PROMPT, Sampling(4), streaming)

    with pytest.raises(HandoffError, match=r"rope_theta is 500 on prefill and 10000 on decode.*model_identity"):
        run(scenario, [other, folder_of("llama")], Topology(), Topology())
    assert len(run(scenario, [other, folder_of("llama")], Topology(), Topology(), model_identity="ours")) == 4


@pytest.mark.slow
def test_only_the_files_that_transformers_loads_are_fingerprinted(tmp_path):
    def weights():
        settings = EngineSettings(ModelSource(str(tmp_path)), device="cpu")
        return CausalLM.load(settings).identity(settings).weights

    model = tiny.build("llama")
    model.save_pretrained(tmp_path)
    expected, single = weights(), tmp_path / "model.safetensors"
    tiny.build("llama", initializer_range=0.01).save_pretrained(tmp_path, max_shard_size="20KB")
    assert single.exists()
    assert weights() == expected

    for path in tmp_path.glob("model*"):
        path.unlink()
    tiny.torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    expected = weights()
    (tmp_path / "openvino_model.bin").write_text("not a pickle")
    assert weights() == expected


def test_a_tensor_parallel_size_must_divide_the_heads(folder_of):
    with pytest.raises(UsageError, match="is 3, which does not divide the model's num_key_value_heads, 2"):
        run(None, folder_of("llama"), Topology(tp=3))
