"""The connector's two halves under a stand-in for vLLM's scheduler, with real Transceivers.

A cache cell holds its token's id plus one, and state holds how many tokens it has seen. Like vLLM, the stand-in
keeps window - 1 tokens, and puts block 0 in the table for blocks that it has dropped.
"""

import pickle
import time
from types import SimpleNamespace

import numpy as np

import kvferry as kf
from kvferry.engines.ticket import TicketIssuer
from kvferry.engines.vllm.groups import read_groups
from kvferry.engines.vllm.scheduler import ConnectorScheduler
from kvferry.engines.vllm.worker import ConnectorWorker

WINDOW = 6
SPECS = {"full": "FullAttentionSpec", "window": "SlidingWindowSpec", "state": "MambaSpec"}
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}


class VllmRequest(SimpleNamespace):
    @property
    def all_token_ids(self):
        return self._all_token_ids

    @property
    def num_tokens(self):
        return len(self._all_token_ids)


class StandInVllm:
    def __init__(self, kinds=("full",), block=4, role="kv_both", lookahead=0, **config):
        self.kinds, self.block = kinds, block
        specs = [type(SPECS[kind], (SimpleNamespace,), {}) for kind in kinds]
        fields = {"block_size": block, "sliding_window": WINDOW, "extra_retained_tokens": 0}
        flags = {"layer_names": ["layer"], "host_resident": False, "enable_kv_transfer": True}
        groups = read_groups(
            SimpleNamespace(kv_cache_groups=[SimpleNamespace(kv_cache_spec=s(**fields), **flags) for s in specs])
        )
        self.pool = kf.allocate(1024 * block * 8).view(np.int64).reshape(1024, block)
        buffers = [
            kf.Buffer(self.pool[:, :1], "block dim", layer, "ssm")
            if kind == "state"
            else kf.Buffer(self.pool, "block token", layer, "key")
            for layer, kind in enumerate(kinds)
        ]
        table = kf.PageTable(
            [kf.LayerGroup(g.name, [b], window=g.window) for g, b in zip(groups, buffers, strict=True)]
        )
        self.worker = ConnectorWorker(kf.Transceiver(table, model="m", config=kf.TransceiverConfig(**config)), table)
        vllm_config = SimpleNamespace(
            kv_transfer_config=SimpleNamespace(
                kv_role=role, is_kv_producer=role != "kv_consumer", is_kv_consumer=role != "kv_producer"
            ),
            cache_config=SimpleNamespace(enable_prefix_caching=True),
            num_prefill_lookahead_tokens=lookahead,
        )
        self.scheduler = ConnectorScheduler(vllm_config, groups, TicketIssuer("key", 60))
        self.scheduler.address = self.worker.transceiver.address
        self.evicted, self.sent, self.received, self.failed = [], [], [], []
        self.scheduler.block_pool = SimpleNamespace(evict_blocks=self.evicted.extend)
        self._free = iter(range(1, 1024))

    def add(self, id, prompt, params, **fields):
        blank = dict.fromkeys(("prompt_embeds", "prompt_is_token_ids", "lora_request"))
        request = VllmRequest(
            **blank | {"mm_features": [], "skip_reading_prefix_cache": False} | fields,
            request_id=id,
            kv_transfer_params=params,
            prompt_token_ids=list(prompt),
            _all_token_ids=list(prompt),
            num_prompt_tokens=len(prompt),
        )
        self.scheduler.add(request)
        return request

    def allocate(self, request, tokens):
        dropped = {"full": 0, "window": max(0, tokens - WINDOW + 1), "state": tokens - 1}
        count = -(-tokens // self.block)
        request.blocks = [
            [0 if i < dropped[kind] // self.block else next(self._free) for i in range(count)] for kind in self.kinds
        ]

    def prefill(self, id, prompt, **fields):
        """The kv_transfer_params of the answer."""
        request = self.add(id, prompt, dict(PREFILL), **fields)
        tokens = request.num_computed_tokens = request.num_prompt_tokens
        self.allocate(request, tokens)
        for kind, blocks in zip(self.kinds, request.blocks, strict=True):
            if kind == "state":
                self.pool[blocks[-1], 0] = tokens
            else:
                for t, token in enumerate(request.prompt_token_ids):
                    self.pool[blocks[t // self.block], t % self.block] = token + 1
        self.kept, params = self.finish(request, "FINISHED_LENGTH_CAPPED")
        self.step()
        return params

    def admit(self, request, computed=0):
        external = self.scheduler.num_external_tokens(request, computed)
        self.allocate(request, computed + external)
        self.scheduler.allocated(request, request.blocks, external)
        return external

    def finish(self, request, status="FINISHED_ABORTED"):
        request.status = SimpleNamespace(name=status)
        return self.scheduler.finish(request, getattr(request, "blocks", [[] for _ in self.kinds]))

    def step(self):
        self.worker.run(pickle.loads(pickle.dumps(self.scheduler.take_commands())))
        sent, received, failed = self.worker.poll()
        self.scheduler.offers_ended(sent)
        self.sent += sent
        self.received += received
        self.failed += failed

    def run_until(self, id):
        """Step until the request's transfer has been reported, and give the last outcome."""
        deadline = time.monotonic() + 20
        while id not in self.sent + self.received:
            assert time.monotonic() < deadline, f"{id} never ended"
            time.sleep(0.001)
            self.step()
        return self.worker.records[-1]["outcome"]

    def cached(self, request, kind, positions):
        blocks = request.blocks[self.kinds.index(kind)]
        return [int(self.pool[blocks[t // self.block], t % self.block]) - 1 for t in positions]
