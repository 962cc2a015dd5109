"""The connector's identity, under stand-ins for vLLM. test_identity_servers.py has the real one."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from kvferry.engines.vllm.identity import Origin
from kvferry.engines.vllm.worker_identity import WorkerIdentity
from tests.engines.checkpoints import save_adapter, save_checkpoint, tensors_of
from tests.engines.vllm.engine import PREFILL, image
from tests.engines.vllm.model_worker import ModelWorker

PROMPT = list(range(100, 118))
LONG_ROPE = SimpleNamespace(rope_parameters={"long_factor": [2], "original_max_position_embeddings": 4096})


@pytest.fixture
def start(start):
    return lambda model: start(model=model)


@pytest.fixture
def a(tmp_path):
    return save_checkpoint(tmp_path / "a")


@pytest.fixture
def b(tmp_path):
    return save_checkpoint(tmp_path / "b", tensors_of(1))


def offer(prefill, hit=0, before_finishing=lambda: None, **fields):
    request = prefill.add(f"p{len(prefill.requests)}", PROMPT, dict(PREFILL), **fields)
    request.num_computed_tokens = hit
    prefill.compute(request, len(PROMPT))
    before_finishing()
    _, params = prefill.finish(request, "FINISHED_LENGTH_CAPPED")
    prefill.step()
    prefill.offered = request.request_id
    return params


def outcome(prefill, decode, params, **fields):
    request = decode.add(f"d{len(decode.requests)}", PROMPT, params, **fields)
    decode.admit(request)
    result = decode.run_until(request.request_id)
    assert (request.request_id in decode.failed) == (result == "refused")
    assert (request.num_computed_tokens == 0) == (result == "missed")
    assert prefill.run_until(prefill.offered) == "done"
    return result


def reason(prefill, decode):
    mismatch = decode.mismatch(Origin(), prefill.stamp(Origin(step=1 << 30)))
    return mismatch and mismatch.reason


def identity_of(worker, rank=0, label=None):
    return WorkerIdentity(worker, rank, rank, label)


def adapter(path, number=1, load_inplace=False):
    return SimpleNamespace(lora_name="tuned", lora_int_id=number, lora_path=path, load_inplace=load_inplace)


def torch_tensors(seed):
    torch = pytest.importorskip("torch", reason="makes the tensors")
    return [(name, torch.from_numpy(array)) for name, array in tensors_of(seed).items()]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"hf_overrides": {"rope_theta": 500}}, "rope_theta is 500 on prefill and 10000 on decode"),
        ({"hf_overrides": lambda config: config}, "rope_theta is not set"),
        ({"config_format": "of a plug-in"}, "rope_theta is not set"),
        ({"quantization": "fp8"}, "quantization"),
        ({"dtype": "torch.float16"}, "dtype"),
        ({"disable_sliding_window": True}, "disable_sliding_window"),
        ({"hf_text_config": LONG_ROPE, "max_model_len": 4097}, "max_model_len"),
        ({"load_format": "dummy"}, "(dummy)"),
        ({"model_weights": "s3://bucket/a"}, "s3://bucket/a"),
        ({"load_format": "tensorizer"}, "the sharding must be the same"),
    ],
)
def test_what_changes_the_cache_is_named(a, fields, named):
    assert named in reason(identity_of(ModelWorker(a, **fields)), identity_of(ModelWorker(a)))
    assert not reason(identity_of(ModelWorker(a, **fields)), identity_of(ModelWorker(a, **fields)))


@pytest.mark.parametrize(
    "fields",
    [
        {"hf_overrides": {"rope_theta": 10000}},
        {"hf_text_config": LONG_ROPE, "max_model_len": 4096},
        {"quantization": "gptq_marlin", "model_arch_config": SimpleNamespace(quantization_config={"bits": 4})},
        {"load_format": "fastsafetensors"},
    ],
)
def test_what_does_not_change_the_cache_pairs(a, fields):
    assert not reason(identity_of(ModelWorker(a, **fields)), identity_of(ModelWorker(a)))


@pytest.mark.parametrize(
    ("config_format", "weights", "reads_params"),
    [
        ("auto", "consolidated", True),
        ("auto", "model", False),
        ("hf", "consolidated", False),
        ("mistral", "model", True),
    ],
)
def test_mistrals_config_counts_where_vllm_reads_it(tmp_path, config_format, weights, reads_params):
    def server(rope_theta):
        folder = save_checkpoint(tmp_path / str(rope_theta))
        (folder / "model-0.safetensors").rename(folder / f"{weights}.safetensors")
        (folder / "params.json").write_text(json.dumps({"rope_theta": rope_theta}))
        return identity_of(ModelWorker(folder, config_format=config_format))

    assert bool(reason(server(500), server(10000))) == reads_params


@pytest.mark.parametrize("names", [["q4.gguf"], ["q4-00001-of-00002.gguf", "q4-00002-of-00002.gguf"]])
def test_a_gguf_file_is_known_by_its_contents(tmp_path, names):
    def server(place, seed):
        folder = tmp_path / place
        folder.mkdir(exist_ok=True)
        (folder / "q8.gguf").write_text(place)
        (folder / names[0]).write_bytes(b"GGUF")
        (folder / names[-1]).write_bytes(b"GGUF" + np.random.default_rng(seed).bytes(1000))
        fields = {"load_format": "gguf", "config_format": "gguf", "model_weights": str(folder / names[0])}
        return identity_of(ModelWorker(folder, **fields))

    first = server("here", 0)
    assert not reason(first, server("there", 0))
    assert "the weights' fingerprint" in reason(first, server("here", 1))


def test_a_cache_from_before_an_update_is_not_used(start, a, b):
    prefill, decode = start(ModelWorker(a)), start(ModelWorker(b))
    assert outcome(prefill, decode, offer(prefill)) == "refused"

    def update():
        prefill.model.model_runner.reload_weights(weights_path=str(b))

    assert outcome(prefill, decode, offer(prefill, before_finishing=update)) == "missed"
    assert outcome(prefill, decode, offer(prefill)) == "done"
    assert outcome(prefill, decode, offer(prefill, hit=8)) == "missed"
    update()  # to the same weights
    assert prefill.cache.reset_prefix_cache()
    assert outcome(prefill, decode, offer(prefill)) == "done"
    update()
    assert outcome(prefill, decode, offer(prefill, hit=8)) == "done"


def test_idle_steps_between_a_reset_and_an_update_age_nothing(start, a, b):
    prefill, decode = start(ModelWorker(a)), start(ModelWorker(b))
    outcome(prefill, decode, offer(prefill))
    assert prefill.cache.reset_prefix_cache()
    prefill.step()
    prefill.model.model_runner.reload_weights(weights_path=str(b))
    assert outcome(prefill, decode, offer(prefill, hit=8)) == "done"


def test_an_adapter_is_known_by_its_contents(start, tmp_path):
    prefill, decode = start(ModelWorker()), start(ModelWorker())
    here = adapter(save_adapter(tmp_path / "here"))
    prefill.model.model_runner.lora_manager.add_adapter(here)

    def load(there, hit=0):
        return outcome(prefill, decode, offer(prefill, hit, lora_request=here), lora_request=there)

    assert load(adapter(save_adapter(tmp_path / "there"), number=5)) == "done"
    assert load(adapter(save_adapter(tmp_path / "scaled", lora_alpha=16))) == "refused"
    assert load(adapter(str(tmp_path))) == "refused"
    new = adapter(save_adapter(tmp_path / "new", seed=1))
    assert load(new) == "refused"
    save_adapter(tmp_path / "here", seed=1)
    assert load(new) == "refused", "prefill still has the old one in memory"
    prefill.model.model_runner.lora_manager.add_adapter(here)
    assert (load(new), load(new, hit=8)) == ("done", "missed")

    decode.model.model_runner.lora_manager.add_adapter(new)
    save_adapter(tmp_path / "new", seed=2)
    assert (load(new), load(adapter(new.lora_path, load_inplace=True))) == ("done", "refused")


def test_an_adapter_that_is_replaced_under_a_running_request_is_not_used(start, tmp_path):
    prefill, decode = start(ModelWorker()), start(ModelWorker())
    old, new = adapter(save_adapter(tmp_path / "old")), adapter(save_adapter(tmp_path / "new", seed=1))
    manager = prefill.model.model_runner.lora_manager
    manager.add_adapter(old)
    params = offer(prefill, before_finishing=lambda: manager.add_adapter(new), lora_request=old)
    assert outcome(prefill, decode, params, lora_request=old) == "missed"


def fp8_ranks(scales, tp, strategy="attn_head"):
    """The ranks of a layer whose heads have these scales, as compressed-tensors shards them."""
    ranks = []
    for rank in range(tp):
        first = rank * len(scales) // tp
        held = np.array(scales[first : first + max(1, len(scales) // tp)])
        layer = SimpleNamespace(kv_cache_dtype="fp8", _k_scale=held, _v_scale=held * held)
        layer._k_scale_float, layer._v_scale_float = held.max(), held.max() ** 2
        layer.quant_config = SimpleNamespace(kv_cache_scheme={"strategy": strategy})
        worker = ModelWorker(tp=tp, modules={"attn": layer}, get_total_num_kv_heads=lambda: len(scales))
        ranks.append(identity_of(worker, rank, "ours"))
    return ranks


def refusing_ranks(prefill, decode):
    aux = {key: value for rank in prefill for key, value in rank.stamp(Origin(step=1)).items()}
    return [index for index, rank in enumerate(decode) if rank.mismatch(Origin(), aux)]


@pytest.mark.parametrize(
    ("prefill_tp", "decode_tp", "holders"), [(2, 1, [0]), (1, 4, [2]), (8, 2, [1]), (4, 8, [4, 5])]
)
def test_fp8_scales_are_compared_head_by_head_even_under_a_stated_identity(prefill_tp, decode_tp, holders):
    prefill = fp8_ranks([1, 2, 3, 4], prefill_tp)
    assert refusing_ranks(prefill, fp8_ranks([1, 2, 3, 4], decode_tp)) == []
    assert refusing_ranks(prefill, fp8_ranks([1, 2, 2.5, 4], decode_tp)) == holders


@pytest.mark.parametrize(("first", "second"), [(1, 1), (1, 2), (2, 1), (2, 2), (2, 3)])
def test_fp8_scales_of_whole_layers_are_compared(first, second):
    refusing = refusing_ranks(fp8_ranks([first], 2, "tensor"), fp8_ranks([second], 1, "tensor"))
    assert bool(refusing) == (first != second)


def test_weights_that_are_discarded_match_nothing(a):
    worker = ModelWorker(a)
    sleeper, other = identity_of(worker), identity_of(ModelWorker(a))
    worker.sleep(1)
    assert not reason(other, sleeper)
    worker.sleep(level=2)
    assert "on decode, sleep level 2 discarded the weights" in reason(other, sleeper)
    worker.model_runner.reload_weights()
    assert not reason(other, sleeper)
    worker.reset_weights()
    assert "the weights were reset" in reason(other, sleeper)


@pytest.mark.slow
def test_whole_tensors_from_a_trainer_give_the_fingerprint_of_their_checkpoint(a, b):
    worker = ModelWorker(a, backend="nccl")
    updated, fresh = identity_of(worker), identity_of(ModelWorker(b))
    first, *rest = torch_tensors(1)
    worker.start_weight_update()
    worker.update_weights([first])
    assert "not finished" in reason(fresh, updated)
    worker.update_weights(rest)
    worker.finish_weight_update()
    assert not reason(fresh, updated)

    with pytest.raises(RuntimeError):
        worker.update_weights([])
    worker.start_weight_update(is_draft=True)
    worker.update_weights(torch_tensors(2))
    worker.finish_weight_update()
    assert not reason(fresh, updated)

    worker.get_model().load_weights(torch_tensors(2)[:1])  # as a trainer's worker extension does
    assert "the weights' fingerprint" in reason(fresh, updated)
    with pytest.raises(ValueError, match="unpack"):
        worker.model_runner.reload_weights([("no tensor",)])
    assert "an update of the weights failed" in reason(fresh, updated)


@pytest.mark.slow
def test_sharded_updates_are_compared_by_each_ranks_parameters(a):
    workers = [ModelWorker(a, backend="sparse_nccl"), ModelWorker(a)]
    first, second = map(identity_of, workers)
    workers[0].start_weight_update()
    workers[0].update_weights(torch_tensors(1))
    workers[0].finish_weight_update()
    assert "the sharding must be the same" in reason(second, first)
    for seed, pairs in [(1, True), (2, False)]:
        workers[1].model_runner.reload_weights(torch_tensors(seed), is_checkpoint_format=False)
        assert (reason(first, second) is None) == pairs


@pytest.mark.slow
def test_an_update_that_bypasses_load_weights_by_a_plan_is_seen(a):
    worker = ModelWorker(a, backend="nccl")
    planned, other = identity_of(worker), identity_of(ModelWorker(a))
    worker.get_model().load_weights((name, tensor.to("meta")) for name, tensor in torch_tensors(0))
    worker.model_runner.reload_weights()
    assert not reason(other, planned)
    worker.start_weight_update()
    assert "not finished" in reason(other, planned)
    worker.get_model().parameters.update(torch_tensors(1))
    worker.finish_weight_update()
    assert "the sharding must be the same" in reason(other, planned)


CACHES = {"both": (4, True), "prefix": (0, True), "none": (0, False)}


@pytest.mark.slow
@pytest.mark.parametrize("on_prefill", CACHES)
@pytest.mark.parametrize("on_decode", CACHES)
@pytest.mark.parametrize("same_image", [True, False])
def test_an_image_is_known_whichever_caches_are_off(start, on_prefill, on_decode, same_image):
    torch = pytest.importorskip("torch", reason="makes the image")

    def server(caches, pixel, counter):
        engine = start(ModelWorker())
        processor_gb, engine.vllm_config.cache_config.enable_prefix_caching = CACHES[caches]
        engine.vllm_config.model_config.multimodal_config = SimpleNamespace(mm_processor_cache_gb=processor_gb)
        identifier = f"renderer0-mm-{counter}-image-0" if caches == "none" else f"hash of {pixel}"
        return engine, [image(2, identifier=identifier, pixel_values=[torch.full((3, 4), pixel, dtype=torch.bfloat16)])]

    prefill, offered = server(on_prefill, 1, counter=7)
    decode, wanted = server(on_decode, 1, counter=8) if same_image else server(on_decode, 2, counter=7)
    request = decode.add("d", PROMPT, offer(prefill, mm_features=offered), mm_features=wanted)
    loads = same_image and (on_prefill, on_decode) != ("both", "none")
    assert decode.admit(request) == (len(PROMPT) if loads else 0)
