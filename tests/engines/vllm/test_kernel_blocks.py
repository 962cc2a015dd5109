from types import SimpleNamespace

import pytest

torch = pytest.importorskip("torch", reason="vLLM's caches are torch tensors")

from kvferry.engines.vllm.layout import LayerDescriber  # noqa: E402
from kvferry.engines.vllm.opaque import OpaqueDescriber  # noqa: E402
from kvferry.engines.vllm.page_table import build_table  # noqa: E402
from tests.engines.vllm.instances import AttentionSpec, group_config, read_groups  # noqa: E402

NAME = "model.layers.0.indexer"
NUM_BLOCKS, ROW = 3, 132


def packed_layer(backend, padding):
    """Each block holds two kernel blocks of two rows, and then as much again of other layers."""
    stride = 2 * ROW + padding
    raw = torch.randint(256, (NUM_BLOCKS * 4 * stride,), dtype=torch.uint8, generator=torch.manual_seed(0))
    cache = raw.as_strided((NUM_BLOCKS, 1, 4, ROW), (4 * stride, 4 * ROW, ROW, 1))
    bound = raw.as_strided(((NUM_BLOCKS - 1) * 4 + 2, 2, ROW), (stride, ROW, 1))
    modules = {NAME: SimpleNamespace(get_attn_backend=lambda: type(backend, (), {}), kv_cache=bound)}
    spec = AttentionSpec(16, 1, 1, tokens_per_state=4, head_size=ROW, dtype=torch.uint8)
    groups = read_groups(group_config("FullAttentionManager", {NAME: spec}, 16))
    describer = LayerDescriber(modules, SimpleNamespace(get_total_num_hidden_layers=lambda: 1), NUM_BLOCKS)
    _, opaque_layers = build_table(groups, {NAME: cache}, describer, OpaqueDescriber(modules, NUM_BLOCKS, "0.36.0"))
    return bound, opaque_layers


@pytest.mark.parametrize(("backend", "padding"), [("Unknown", 0), ("Unknown", 24), ("DeepseekV4IndexerBackend", 24)])
def test_a_packed_page_is_the_blocks_that_the_kernel_writes(backend, padding):
    bound, (layer,) = packed_layer(backend, padding)
    for block in range(NUM_BLOCKS):
        assert torch.equal(layer.pages[block].ravel(), bound[4 * block : 4 * block + 2].ravel())


def test_a_packed_page_without_padding_is_described():
    _, opaque_layers = packed_layer("DeepseekV4IndexerBackend", 0)
    assert opaque_layers == []
