"""The request, and the two instances, that stand for a deployment."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import inf

from kvferry.deployment.description import Deployment, Side, differs
from kvferry.deployment.model import Model
from kvferry.deployment.schema import Reader
from kvferry.errors import KVFerryError, UsageError
from kvferry.models.geometry import CacheGroup, Geometry
from kvferry.models.resolve import load_config
from kvferry.tools.check.unused_settings import unused_settings
from kvferry.tools.synthetic.oracle import Request
from kvferry.tools.synthetic.rank_host import Instance
from kvferry.tools.synthetic.sharding import ShardingSpec

_LEAST_CHUNKS = 3


@dataclass(frozen=True)
class Scenario:
    sending: Instance
    receiving: Instance
    request: Request
    chunk_tokens: int | None
    """The tokens in a prefill chunk, if the transfer streams."""
    generation_first: bool
    notices: tuple[str, ...]
    second_hit: int
    """The tokens already cached when the request travels once more. 0: it does not."""
    engines: tuple[str, str]
    """Whose layout and rules the context and the generation side follow."""
    num_sending_instances: int
    """How many instances like `sending` the deployment has."""
    num_receiving_instances: int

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
        num_senders, num_receivers = sender.topology.dp, receiver.topology.dp
        trips = range(max(num_senders, num_receivers))
        return [(sender.holders(trip % num_senders), receiver.holders(trip % num_receivers)) for trip in trips]

    @property
    def sent(self) -> Request:
        """All that a sender holds."""
        return Request(self.request.tokens, self.request.seed)


def build_scenario(deployment: Deployment, model_name: str | None, num_tokens: int, device: str) -> Scenario:
    """Raises UsageError if a side cannot start, and KVFerryError if the two can exchange no cache."""
    model_name = model_name or deployment.service.model
    if not model_name:
        raise UsageError("the deployment names no model: pass --model with a preset, a folder or a hub id")
    config = load_config(model_name)
    notices = [*deployment.notices, *deployment.backend_notices, *deployment.plugin_notices]
    if deployment.missing_settings:
        notices.insert(0, deployment.missing_settings)
    context, generation = deployment.sides.values()

    reader = Reader()
    instances = {}
    for side in deployment.running_sides:
        model = side.model(config)
        instance = _instance(reader, side, model, num_tokens)
        transfer = deployment.transceiver_config(side)
        if transfer.allowed_sources is not None:
            notices.append("allowed_sources is well formed, but is not applied: the check's ranks run on this machine")
        instances[side.role] = replace(instance, device=device, config=replace(transfer, allowed_sources=None))
        notices += [f"warning: {path}: {text}" for path, text in side.warnings(model)]
    reader.finish(f"with {config.name}, {deployment.source}")
    receiving = instances["generation"]
    if "context" not in instances:
        notices.append("there are no context servers, so a one-rank sender stands in")
        one_rank = replace(
            receiving.side, tp=1, pp=1, cp=1, attention_dp=False, attention_tp=1, cp_interleave=None, stages=()
        )
        context, sending = generation, replace(receiving, side=one_rank)
    else:
        sending = instances["context"]
        mismatches = [*context.mismatches(generation, config), *generation.mismatches(context, config)]
        if context.model_identity != generation.model_identity:
            mismatches.append(differs("model_identity", context.model_identity, generation.model_identity))
        if mismatches:
            raise KVFerryError("\n  ".join(["the sides can exchange no cache:", *mismatches]))
        notices += [f"warning: {text}" for text in generation.peer_warnings(context)]
    notices += _model_notices(context, generation, sending.geometry, receiving.geometry)

    # Block reuse is on by default. A side that does not ask for it gets the whole request moved first, and then a hit.
    hit = _prefix_hit(generation, receiving.side.block, num_tokens)
    asks_for_reuse = "kv_cache_config.enable_block_reuse" in generation.settings
    if asks_for_reuse and not hit and generation.servers.kv_cache_config.enable_block_reuse:
        notices.append(
            f"a third of {num_tokens} tokens is too short for a prefix hit, so block reuse needs more --tokens"
        )
    absent_layers = tuple(n for n in receiving.geometry.draft_layers if n not in sending.geometry.draft_layers)
    request = Request(num_tokens, start=hit if asks_for_reuse else 0, absent_layers=absent_layers)
    if deployment.service.bounded_replay_on_generation:
        request = _replayed(request, receiving.geometry.groups)
        if all(group.window for group in receiving.geometry.groups):
            notices.append("warning: every cache has a window, so bounded_replay_on_generation leaves nothing to move")
    _refuse_short_windows(sending, receiving, request, context.servers.max_seq_len)

    chunk_tokens = None
    if context.streams:
        chunk_tokens = min(context.servers.max_num_tokens or num_tokens, -(-num_tokens // _LEAST_CHUNKS))
    notices += unused_settings(deployment, config, context.streams)
    return Scenario(
        sending=sending,
        receiving=replace(receiving, salt=1),
        request=request,
        chunk_tokens=chunk_tokens,
        generation_first=deployment.service.schedule_style == "generation_first",
        notices=tuple(dict.fromkeys(notices)),
        second_hit=hit if not asks_for_reuse and hit < (request.stop or num_tokens) else 0,
        engines=(context.ENGINE, generation.ENGINE),
        num_sending_instances=_num_instances(context),
        num_receiving_instances=_num_instances(generation),
    )


def _num_instances(side: Side) -> int:
    return side.servers.num_instances * side.num_dp_groups // side.attention_dp_size


def _instance(reader: Reader, side: Side, model: Model, num_tokens: int) -> Instance:
    """One instance of a side. What would keep it from starting goes to `reader`."""
    servers, layout = side.servers, side.layout(model)
    tp, cp = servers.tensor_parallel_size, servers.context_parallel_size
    if servers.cp_config.cp_type == "ULYSSES":  # Its ranks split heads, as tensor parallelism does.
        tp, cp = tp * cp, 1
    sharding = ShardingSpec(
        tp=tp * side.attention_dp_size,
        pp=servers.pipeline_parallel_size,
        cp=cp,
        attention_dp=servers.enable_attention_dp or side.attention_dp_size > 1,
        attention_tp=tp if side.attention_dp_size > 1 else 1,
        cp_interleave=layout.cp_interleave,
        stages=layout.stages,
        block=layout.tokens_per_block,
        layout=layout.order,
        block_major=layout.block_major,
    )
    for path, text in side.errors(model):
        reader.error(path, text)
    try:
        sharding.check(model.geometry)
    except UsageError as error:
        key = "pp_partition" if "pp_partition" in side.settings else "pipeline_parallel_size"
        reader.error(side.path_of(key), str(error))
    return Instance(model.geometry, sharding, num_tokens)


def _model_notices(context: Side, generation: Side, sent: Geometry, received: Geometry) -> Iterator[str]:
    """What the check simplifies, or takes from the checkpoint."""
    yield from (*sent.notices, *received.notices)
    if sent.stand_in:
        yield f"the preset {sent.name} has stand-in dimensions: its family is right, its sizes may not be"
    if max(_num_instances(context), _num_instances(generation)) > 1:
        yield "the instances of a section are alike, so one of each is checked"
    for side, geometry in ((context, sent), (generation, received)):
        speculative = side.servers.speculative_config
        if speculative and speculative.decoding_type.upper() != "MTP":
            yield f"{side.role} speculates with {speculative.decoding_type}; a draft cache is checked only for MTP"
        if side.servers.kv_cache_config.dtype == "auto" and geometry.kv_dtype.startswith(("fp8", "nvfp4")):
            yield f"the cache's dtype auto means {geometry.kv_dtype}, from {geometry.kv_dtype_source}"
    if sent.draft_layers != received.draft_layers:
        counts = f"{len(sent.draft_layers)} on context, {len(received.draft_layers)} on generation"
        yield f"MTP layers differ ({counts}), so those that one side lacks do not move"


def _prefix_hit(generation: Side, tokens_per_block: int, num_tokens: int) -> int:
    """A third of the prompt, where block reuse is on. Partial reuse ends it inside a block."""
    cache = generation.servers.kv_cache_config
    if not cache.enable_block_reuse:
        return 0
    hit = num_tokens // 3
    if cache.enable_partial_reuse:
        return min(hit | 1, num_tokens - 1)
    return hit - hit % tokens_per_block


def _replayed(request: Request, groups: tuple[CacheGroup, ...]) -> Request:
    """Generation recomputes a tail as long as the widest window, or a quarter, and so rebuilds the windowed caches."""
    tail = max((group.window + 1 for group in groups if group.window), default=request.tokens)
    stop = request.tokens - min(tail, request.tokens // 4)
    exclude = tuple((group.name, cache.role) for group in groups if group.window for cache in group.caches)
    return replace(request, stop=stop, exclude=exclude)


def _refuse_short_windows(sending: Instance, receiving: Instance, request: Request, max_seq_len: int | None) -> None:
    """A request that fits in every window would pass, and hide that longer ones cannot."""
    kept, wanted = _windows(sending.geometry, ()), _windows(receiving.geometry, request.exclude)
    longest_prompt = (max_seq_len or inf) - 1
    for (layer, role), wanted_window in wanted.items():
        window = kept.get((layer, role))
        if window and window < min(wanted_window or inf, longest_prompt):
            raise KVFerryError(
                f"prompts of over {window} tokens cannot arrive: context keeps only that window of layer {layer}, and "
                f"generation wants {wanted_window or 'all'}; give both the same kv_cache_config.max_attention_window"
            )


def _windows(geometry: Geometry, exclude: tuple[tuple[str, str], ...]) -> dict[tuple[int, str], int | None]:
    """By layer and role."""
    windows: dict[tuple[int, str], int | None] = {}
    for group in geometry.groups:
        for cache in group.caches:
            if (group.name, cache.role) not in exclude:
                windows |= {(layer, cache.role): group.window for layer in cache.layers}
    return windows
