"""The connector's two halves under a stand-in for vLLM's scheduler, with real Transceivers.

A cache cell holds its token's id plus one, and state holds how many tokens it has seen. Like vLLM, the stand-in
keeps window - 1 tokens, and puts block 0 in the table for blocks that it has dropped. It wipes a block that is freed.
"""

import pickle
import time
from functools import partial
from types import SimpleNamespace

import numpy as np

import kvferry as kf
from kvferry.engines.ticket import FIELD, TicketIssuer
from kvferry.engines.vllm.chunks import ChunkMarker
from kvferry.engines.vllm.commands import StepCommands
from kvferry.engines.vllm.groups import KVCacheGroup
from kvferry.engines.vllm.scheduler import ConnectorScheduler
from kvferry.engines.vllm.worker import ConnectorWorker
from kvferry.engines.vllm.worker_identity import WorkerIdentity
from kvferry.keys import Keys
from kvferry.vllm_settings import TurnSettings
from tests.engines.vllm.model_worker import ModelWorker

WINDOW = 6
CHUNK = 8
NUM_BLOCKS = 1024
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False}
NO_OFFER = {"do_remote_prefill": False, "do_remote_decode": False, FIELD: None}
NUM_SKIPPED = {
    "full": lambda group, tokens: 0,
    "window": lambda group, tokens: max(0, tokens - group.window),
    "chunk": lambda group, tokens: tokens // CHUNK * CHUNK,
    "state": lambda group, tokens: max(0, tokens - 1),
}


def image(offset, length=2, identifier="cat", **fields):
    position = SimpleNamespace(offset=offset, length=length)
    data = {name: SimpleNamespace(data=value) for name, value in fields.items()}
    return SimpleNamespace(data=data or None, identifier=identifier, mm_position=position)


class VllmRequest(SimpleNamespace):
    __hash__ = object.__hash__

    @property
    def all_token_ids(self):
        return self._all_token_ids

    @property
    def num_tokens(self):
        return len(self._all_token_ids)

    def update_block_hashes(self):
        self.block_hashes = self.block_hashes or [(self.cache_salt, *self.prompt_token_ids)]


class Block:
    def __init__(self, block_id, references):
        self.block_id, self.is_null, self._references = block_id, not block_id, references

    @property
    def ref_cnt(self):
        return self._references.get(self.block_id, 0)


class CacheManager:
    """vLLM's KVCacheManager, its coordinator and its block pool in one."""

    def __init__(self, groups, block, pool):
        self.block_pool = self.coordinator = self
        self.single_type_managers = [
            SimpleNamespace(block_size=block, get_num_skipped_tokens=partial(NUM_SKIPPED[group.kind], group))
            for group in groups
        ]
        self.hash_block_size = block
        self.null_block = SimpleNamespace(block_id=0)
        self.pool = pool
        self.references = {}
        self.blocks = [Block(n, self.references) for n in range(NUM_BLOCKS)]
        self.num_gpu_blocks = NUM_BLOCKS
        self.tables = {}
        self.prefix_cache = set()
        self._num_cached = {}
        self._unused = iter(range(1, NUM_BLOCKS))

    def allocate(self, request, num_computed, num_tokens):
        """Blocks up to `num_tokens`, less those that no token after `num_computed` needs."""
        tables = self.tables.setdefault(request.request_id, [[] for _ in self.single_type_managers])
        for manager, table in zip(self.single_type_managers, tables, strict=True):
            while len(table) * manager.block_size < num_tokens:
                table.append(next(self._unused))
                self.references[table[-1]] = 1
            for index in range(manager.get_num_skipped_tokens(num_computed) // manager.block_size):
                self._release(table[index])
                table[index] = 0
        return tables

    def allocate_slots(self, num_blocks):
        """Only tells whether they would fit."""
        return [] if len(self.references) + num_blocks < NUM_BLOCKS else None

    def get_num_common_prefix_blocks(self, request_id):
        return [len(table) for table in self.tables[request_id]]

    def get_block_ids(self, request_id):
        return tuple(list(table) for table in self.tables[request_id])

    def get_blocks(self, request_id):
        tables = self.tables[request_id]
        return SimpleNamespace(blocks=[[SimpleNamespace(block_id=n, is_null=not n) for n in ids] for ids in tables])

    def free(self, request):
        for table in self.tables.pop(request.request_id, ()):
            for block_id in table:
                self._release(block_id)

    def touch(self, blocks):
        for block in blocks:
            self.references[block.block_id] += 1

    def free_blocks(self, blocks):
        for block in blocks:
            self._release(block.block_id)

    def cache_blocks(self, request, num_tokens):
        """Like vLLM, it caches each full block of a request once."""
        start, stop = self._num_cached.get(request.request_id, 0), num_tokens // self.hash_block_size
        self._num_cached[request.request_id] = max(start, stop)
        for table in self.tables[request.request_id]:
            self.prefix_cache |= set(table[start:stop]) - {0}

    def reset_prefix_cache(self):
        return not self.references

    def evict_blocks(self, block_ids):
        self.prefix_cache -= block_ids

    def _release(self, block_id):
        if block_id:
            self.references[block_id] -= 1
            if not self.references[block_id]:
                del self.references[block_id]
                self.pool[block_id] = 0


class StandInVllm:
    def __init__(
        self,
        kinds=("full",),
        block=4,
        role="kv_both",
        lookahead=0,
        drafted=(),
        model=None,
        label=None,
        turns=None,
        **config,
    ):
        """`drafted` are the kinds of a drafter's layers. Each layer has a group of its own."""
        self.kinds, self.block = (*kinds, *drafted), block
        num_extra = max(lookahead - 1, 0)  # vLLM widens every window for a drafter of several modules
        window = {"window": WINDOW - 1 + num_extra, "num_extra_tokens": num_extra}
        groups = [
            KVCacheGroup(f"{kind}.{n}", kind, block, **window if kind == "window" else {})
            for n, kind in enumerate(self.kinds)
        ]
        self.pool = kf.allocate(NUM_BLOCKS * block * 8).view(np.int64).reshape(NUM_BLOCKS, block)
        buffers = [
            kf.Buffer(self.pool[:, :1], "block dim", layer, "ssm")
            if kind == "state"
            else kf.Buffer(self.pool, "block token", layer, "key", optional=layer >= len(kinds))
            for layer, kind in enumerate(self.kinds)
        ]
        table = kf.PageTable(
            [
                kf.LayerGroup(g.name, [b], window=g.window, min_window=g.min_window)
                for g, b in zip(groups, buffers, strict=True)
            ]
        )
        self.model = model or ModelWorker()
        transceiver = kf.Transceiver(table, model="m", config=kf.TransceiverConfig(**config))
        marker = ChunkMarker({f"layer.{n}": n for n in range(len(kinds))})
        self.worker = ConnectorWorker(transceiver, table, WorkerIdentity(self.model, 0, 0, label), marker=marker)
        vllm_config = SimpleNamespace(
            kv_transfer_config=SimpleNamespace(
                kv_role=role, is_kv_producer=role != "kv_consumer", is_kv_consumer=role != "kv_producer"
            ),
            cache_config=SimpleNamespace(enable_prefix_caching=True),
            model_config=SimpleNamespace(
                get_sliding_window=lambda: WINDOW if "window" in kinds else None,
                attention_chunk_size=CHUNK if "chunk" in kinds else None,
                uses_mrope=False,
                multimodal_config=SimpleNamespace(mm_processor_cache_gb=4),
            ),
            parallel_config=SimpleNamespace(enable_elastic_ep=False),
            ec_transfer_config=None,
            speculative_config=SimpleNamespace() if lookahead or drafted else None,
            num_prefill_lookahead_tokens=lookahead,
        )
        self.vllm_config = vllm_config
        self.scheduler = ConnectorScheduler(
            vllm_config, groups, TicketIssuer(Keys("key"), 60), TurnSettings(**turns or {})
        )
        self.scheduler.address = self.worker.transceiver.address
        self.cache = CacheManager(groups, block, self.pool)
        self.reserving = set()  # the requests for which vLLM holds blocks back from other loads
        self.scheduler.bind(self.cache, SimpleNamespace(_inflight_prefills=self.reserving))
        self.requests = {}
        self.sent, self.received, self.failed = [], [], []

    def add(self, id, prompt, params, **fields):
        defaults = dict.fromkeys(("prompt_embeds", "prompt_is_token_ids", "lora_request"))
        defaults |= {"mm_features": [], "skip_reading_prefix_cache": False, "arrival_time": 0.0, "max_tokens": 1}
        defaults |= {"abort_immediately": False, "cache_salt": None, "block_hashes": [], "trace_headers": None}
        request = self.requests[id] = VllmRequest(
            **defaults | fields,
            request_id=id,
            kv_transfer_params=params,
            prompt_token_ids=list(prompt),
            _all_token_ids=list(prompt),
            num_prompt_tokens=len(prompt),
            num_computed_tokens=0,
            num_preemptions=0,
        )
        request.update_block_hashes()
        self.scheduler.add(request)
        return request

    def compute(self, request, num_tokens, before_layer=lambda layer: None):
        """One step, which brings the request to `num_tokens`."""
        start = request.num_computed_tokens
        if not start:
            self.scheduler.num_external_tokens(request, 0)
            self.scheduler.allocated(request, (), 0)
        request.blocks = self.cache.allocate(request, start, num_tokens)
        self.step({request.request_id: num_tokens - start})
        for layer, (kind, blocks) in enumerate(zip(self.kinds, request.blocks, strict=True)):
            self.worker.marker.begin_layer(f"layer.{layer}")
            before_layer(layer)
            if kind == "state":
                self.pool[blocks[-1], 0] = num_tokens
            else:
                for t, token in enumerate(request.all_token_ids[start:num_tokens], start):
                    self.pool[blocks[t // self.block], t % self.block] = token + 1
        self.worker.marker.end_step()
        request.num_computed_tokens = num_tokens

    def preempt(self, request):
        self.cache.free(request)
        request.num_computed_tokens = 0
        request.num_preemptions += 1

    def prefill(self, id, prompt, **fields):
        """The kv_transfer_params of the answer."""
        request = self.add(id, prompt, dict(PREFILL), **fields)
        for num_tokens in range(request.num_prompt_tokens, request.num_prompt_tokens + request.max_tokens):
            self.compute(request, num_tokens)
        self.kept, params = self.finish(request, "FINISHED_LENGTH_CAPPED")
        self.step()
        return params

    def admit(self, request, computed=0):
        external = self.scheduler.num_external_tokens(request, computed)
        request.num_computed_tokens = computed + external
        request.blocks = self.cache.allocate(request, computed + external, computed + external)
        self.scheduler.allocated(request, request.blocks, external)
        if external:
            self.reserving.add(request)
        return external

    def finish(self, request, status="FINISHED_ABORTED"):
        request.status = SimpleNamespace(name=status)
        blocks = self.cache.allocate(request, request.num_computed_tokens, 0)
        kept, params = self.scheduler.finish(request, blocks)
        if not kept:
            self.cache.free(request)
        return kept, params

    def step(self, scheduled=None):
        self.commands = self.scheduler.take_commands(scheduled or {}) or StepCommands()
        self.worker.identity.begin_step(self.scheduler.identity.step)
        self.worker.run(pickle.loads(pickle.dumps(self.commands)))
        sent, received, failed = self.worker.poll() or ((), (), ())
        report = SimpleNamespace(misses=self.worker.missed.take(), side_ends=self.worker.side.take_ends())
        self.scheduler.update(
            SimpleNamespace(finished_sending=sent, finished_recving=received, kv_connector_worker_meta=report)
        )
        for id in sent:
            self.cache.free(self.requests[id])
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

    def recomputes(self):
        """The cause of each since the last call."""
        return [record["outcome"] for record in self.scheduler.take_records()]

    def cached(self, request, kind, positions):
        blocks = request.blocks[self.kinds.index(kind)]
        return [int(self.pool[blocks[t // self.block], t % self.block]) - 1 for t in positions]


def step_until(condition, *engines):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(0.001)
        for engine in engines:
            engine.step()
