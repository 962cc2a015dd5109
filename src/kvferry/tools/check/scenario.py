"""The request, and the two instances, that stand for a deployment."""

import re
from dataclasses import dataclass, replace
from math import inf

from kvferry.deployment.deployment import SECTIONS, Deployment
from kvferry.deployment.schema import Reader
from kvferry.deployment.serving_keys import Servers
from kvferry.errors import KVFerryError, UsageError
from kvferry.models.geometry import CacheGroup
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import CacheOptions, geometry_of, load_config
from kvferry.tools.synthetic.pool import Request
from kvferry.tools.synthetic.rank_host import Instance
from kvferry.tools.synthetic.sharding import ShardingSpec

_LEAST_CHUNKS = 3
_AFFECTING = re.compile(
    r"""model | dtype | schedule_style | bounded_replay_on_generation | num_instances | enable_chunked_prefill
    | (tensor|pipeline|context)_parallel_size | pp_partition | enable_attention_dp | (.*\.)?kv_cache_dtype
    | (cp|speculative|cache_transceiver)_config\..* | kv_cache_config\.(?!max_tokens|free_gpu).*""",
    re.VERBOSE,
)
_NO_CACHE_KEYS = ("router.", "cuda_graph_config.", "pytorch_backend_config.")


@dataclass(frozen=True)
class Scenario:
    sending: Instance
    receiving: Instance
    request: Request
    chunk: int | None
    """The tokens in a prefill chunk, if the transfer streams."""
    generation_first: bool
    notices: tuple[str, ...]
    second_hit: int = 0
    """The tokens already cached when the request travels once more. 0: it does not."""

    @property
    def trips(self) -> list[tuple[Request, list[int], list[int]]]:
        """Each request, whose seed is the trip's number, with its sending and its receiving ranks."""
        routes = self.routes
        trips = [(replace(self.request, seed=number), *route) for number, route in enumerate(routes)]
        if self.second_hit:
            trips.append((replace(self.request, seed=len(routes), start=self.second_hit), *routes[0]))
        return trips

    @property
    def routes(self) -> list[tuple[list[int], list[int]]]:
        """The sending and the receiving ranks of each trip. The request travels until every DP group has had it."""
        sender, receiver = self.sending.side, self.receiving.side
        sources, sinks = (side.tp if side.attention_dp else 1 for side in (sender, receiver))
        return [(sender.holders(n % sources), receiver.holders(n % sinks)) for n in range(max(sources, sinks))]

    @property
    def sent(self) -> Request:
        """All that a sender holds."""
        return Request(self.request.tokens, self.request.seed)


def build_scenario(deployment: Deployment, model: str | None, tokens: int, device: str) -> Scenario:
    if not (model := model or deployment.service.model):
        raise UsageError("the file names no model: pass --model with a preset, a folder or a hub id")
    config, notices = load_config(model), list(deployment.notices)
    context, generation = deployment.context, deployment.generation
    if not context.num_instances:
        notices.append("there are no context servers, so a one-rank sender stands in")
        context = replace(
            generation,
            tensor_parallel_size=1,
            pipeline_parallel_size=1,
            context_parallel_size=1,
            pp_partition=(),
            enable_attention_dp=False,
        )
    reader = Reader()
    sending, receiving = (
        _instance(reader, deployment, name, servers, config, tokens, device)
        for name, servers in zip(SECTIONS, (context, generation), strict=True)
    )
    reader.finish(f"with {config.name}, the file")
    if sending.geometry.stand_in:
        notices.append(f"the preset {config.name} has stand-in dimensions: its family is right, its sizes may not be")
    if max(context.num_instances, generation.num_instances) > 1:
        notices.append("the instances of a section are alike, so one of each is checked")
    for name, servers in zip(SECTIONS, (context, generation), strict=True):
        if servers.speculative_config and (kind := servers.speculative_config.decoding_type).upper() != "MTP":
            notices.append(f"{name} speculates with {kind}; a draft cache is checked only for MTP")

    layers = sending.geometry.layers
    # Block reuse is on by default. A file that does not ask for it gets the whole request moved first, and then a hit.
    hit = _prefix_hit(generation, tokens)
    asked = any(f"{path}kv_cache_config.enable_block_reuse" in deployment.given for path in ("", f"{SECTIONS[1]}."))
    request = Request(
        tokens,
        start=hit if asked else 0,
        absent_layers=tuple(range(layers + context.mtp_layers, layers + generation.mtp_layers)),
    )
    if asked and not hit and generation.kv_cache_config.enable_block_reuse:
        notices.append(f"a third of {tokens} tokens is too short for a prefix hit, so block reuse needs more --tokens")
    if context.mtp_layers != generation.mtp_layers:
        counts = f"{context.mtp_layers} on context, {generation.mtp_layers} on generation"
        notices.append(f"MTP layers differ ({counts}), so those that one side lacks do not move")
    if deployment.service.bounded_replay_on_generation:
        request = _replayed(request, receiving.geometry.groups)
        if all(group.window for group in receiving.geometry.groups):
            notices.append("warning: every cache has a window, so bounded_replay_on_generation leaves nothing to move")
    _refuse_short_windows(sending, receiving, request, context.max_seq_len)
    streams = context.enable_chunked_prefill or context.cache_transceiver_config.enable_pipelined_transfer
    chunk = min(context.max_num_tokens or tokens, -(-tokens // _LEAST_CHUNKS)) if streams else None
    unknown = {key for key in map(_bare, deployment.guessed) if not key.startswith(_NO_CACHE_KEYS)}
    if unused := [key for key in _keys_without_effect(deployment, streams) if key not in unknown]:
        notices.append(f"these keys do not affect the transfer: {', '.join(unused)}")
    if unknown:
        notices.append(f"the check does not know these keys, and leaves them out: {', '.join(sorted(unknown))}")
    generation_first = deployment.service.schedule_style == "generation_first"
    second_hit = hit if not asked and hit < (request.stop or tokens) else 0
    return Scenario(sending, replace(receiving, salt=1), request, chunk, generation_first, tuple(notices), second_hit)


def _instance(
    reader: Reader, deployment: Deployment, name: str, servers: Servers, config: ModelConfig, tokens: int, device: str
) -> Instance:
    cache = servers.kv_cache_config
    options = CacheOptions(
        servers.dtype, cache.dtype, cache.mamba_ssm_cache_dtype, servers.mtp_layers, cache.max_attention_window
    )
    tp, cp = servers.tensor_parallel_size, servers.context_parallel_size
    if servers.cp_config.cp_type == "ULYSSES":  # Its ranks split heads, as tensor parallelism does.
        tp, cp = tp * cp, 1
    side = ShardingSpec(
        tp,
        servers.pipeline_parallel_size,
        cp,
        servers.enable_attention_dp,
        stages=servers.pp_partition,
        block=servers.tokens_per_block,
        block_major=True,
    )
    geometry = geometry_of(config, options)
    try:
        side.check(geometry)
    except UsageError as error:
        reader.error(f"{name}.{'pp_partition' if servers.pp_partition else 'pipeline_parallel_size'}", str(error))
    return Instance(geometry, side, tokens, device, deployment.transceiver_config(servers))


def _prefix_hit(generation: Servers, tokens: int) -> int:
    """A third of the prompt, where block reuse is on. Partial reuse ends it inside a block."""
    if not generation.kv_cache_config.enable_block_reuse:
        return 0
    hit, block = tokens // 3, generation.tokens_per_block
    return min(hit | 1, tokens - 1) if generation.kv_cache_config.enable_partial_reuse else hit // block * block


def _replayed(request: Request, groups: tuple[CacheGroup, ...]) -> Request:
    """Generation recomputes a tail as long as the widest window, or a quarter, and so rebuilds the windowed caches."""
    tail = max((group.window + 1 for group in groups if group.window), default=request.tokens)
    stop = request.tokens - min(tail, request.tokens // 4)
    exclude = tuple((group.name, cache.role) for group in groups if group.window for cache in group.caches)
    return replace(request, stop=stop, exclude=exclude)


def _refuse_short_windows(sending: Instance, receiving: Instance, request: Request, max_seq_len: int | None) -> None:
    """A request that fits in every window would pass, and hide that longer ones cannot."""
    kept = {(layer, c.role): g.window for g in sending.geometry.groups for c in g.caches for layer in c.layers}
    for group in receiving.geometry.groups:
        for cache in (cache for cache in group.caches if (group.name, cache.role) not in request.exclude):
            for layer in cache.layers:
                window = kept.get((layer, cache.role))
                if window and window < min(group.window or inf, (max_seq_len or inf) - 1):
                    raise KVFerryError(
                        f"prompts of over {window} tokens cannot arrive: context keeps only that window of layer "
                        f"{layer}, and generation wants {group.window or 'all'}; "
                        "give both the same kv_cache_config.max_attention_window"
                    )


def _bare(path: str) -> str:
    return re.sub(rf"^({'|'.join(SECTIONS)})\.|\[\d+\]", "", path)


def _keys_without_effect(deployment: Deployment, streams: bool) -> list[str]:
    typed = {key for key in map(_bare, deployment.given) if not _AFFECTING.fullmatch(key)}
    if any(servers.use_cuda_graph is not None for servers in (deployment.context, deployment.generation)):
        typed.add("use_cuda_graph" if "use_cuda_graph" in typed else "cuda_graph_config")
    typed = {key for key in typed if not key.startswith("cuda_graph_config.")}
    return sorted({*map(_bare, deployment.inert), *typed} - ({"max_num_tokens"} if streams else set()))
