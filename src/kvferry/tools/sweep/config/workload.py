"""Checks a config's `kv_cache`, `parallel` and `hardware` sections against each other and against this host."""

from kvferry.deployment.schema import Reader
from kvferry.errors import UsageError
from kvferry.models.geometry import Geometry, plain_geometry
from kvferry.models.resolve import CacheOptions, load_geometry
from kvferry.tools.sweep.config.keys import File, KVCache
from kvferry.tools.sweep.plan import Workload
from kvferry.tools.synthetic.memory import free_host_bytes, num_torch_gpus
from kvferry.tools.synthetic.pool import pool_bytes
from kvferry.tools.synthetic.sharding import ShardingSpec

_DTYPES = {"FP8": "float8_e4m3fn", "HALF": "float16", "BF16": "bfloat16"}
_SIZES = ("num_layers", "num_kv_heads", "head_dim")


def read_workload(file: File, longest: int, local: bool, reader: Reader, notices: list[str]) -> Workload | None:
    """Returns None only if `reader` holds an error."""
    cache, matrix = file.kv_cache, file.test_matrix
    geometry = _geometry(cache, reader, notices) if cache else None
    if cache and cache.max_tokens_in_buffer and longest > cache.max_tokens_in_buffer:
        text = f"{longest} tokens do not fit in kv_cache.max_tokens_in_buffer ({cache.max_tokens_in_buffer})"
        reader.error("test_matrix.request_lengths", text)
    if cache and cache.bounce_size_mb == 0:
        notices.append("kv_cache.bounce_size_mb is 0, but kvferry always stages network transfers, in its default ring")
    if file.parallel is None:
        return None
    context, generation = (_side(file, prefix, geometry, reader) for prefix in ("ctx", "gen"))
    if not (cache and matrix and geometry):
        return None
    workload = Workload(
        geometry,
        context,
        generation,
        memory=file.hardware.memory,
        staging_mb=cache.bounce_size_mb or None,
        requests=matrix.num_requests_per_length,
        warmups=matrix.warmup_requests,
    )
    if local and longest:
        _check_this_host(workload, longest, reader)
    return workload


def _geometry(cache: KVCache, reader: Reader, notices: list[str]) -> Geometry | None:
    dtype = _DTYPES.get(cache.dtype or "")
    for key in _SIZES:
        if (getattr(cache, key) is None) != bool(cache.model):
            text = "contradicts kv_cache.model; remove one" if cache.model else "is missing, and no model stands for it"
            reader.error(f"kv_cache.{key}", text)
    if cache.model:
        options = CacheOptions(kv_dtype="fp8" if cache.dtype == "FP8" else dtype or "auto")
        try:
            geometry = load_geometry(cache.model, options)
        except UsageError as error:
            reader.error("kv_cache.model", str(error))
            return None
        notices += geometry.all_notices
        return geometry
    if not (cache.num_layers and cache.num_kv_heads and cache.head_dim):
        return None
    name = f"{cache.num_layers} layers x {cache.num_kv_heads} heads x {cache.head_dim} {cache.dtype or 'HALF'}"
    return plain_geometry(name, cache.num_layers, cache.num_kv_heads, cache.head_dim, dtype or _DTYPES["HALF"])


def _side(file: File, prefix: str, geometry: Geometry | None, reader: Reader) -> ShardingSpec:
    cache = file.kv_cache or KVCache()
    tp, pp = getattr(file.parallel, f"{prefix}_tp"), getattr(file.parallel, f"{prefix}_pp")
    block = getattr(cache, f"{prefix}_tokens_per_block") or cache.tokens_per_block
    side = ShardingSpec(tp=tp, pp=pp, block=block, layout=getattr(cache, f"{prefix}_layout") or cache.layout)
    gpus = file.hardware.gpus_per_node
    if gpus and tp * pp > gpus:
        text = f"{tp * pp} ranks do not fit hardware.gpus_per_node ({gpus})"
        reader.error(f"parallel.{prefix}_tp x {prefix}_pp", text)
    splits = {("head", cache.num_kv_heads or 1)}
    if geometry:
        splits = {(c.split, c.axes[c.split]) for group in geometry.groups for c in group.caches if c.split}
    for axis, size in sorted(splits):
        if size % tp and tp % size:
            reader.error(f"parallel.{prefix}_tp", f"{tp} ranks cannot share {size} {axis}s evenly")
    layers = geometry.layers if geometry else cache.num_layers
    if layers and pp > layers:
        reader.error(f"parallel.{prefix}_pp", f"{layers} layers cannot fill {pp} pipeline stages")
    return side


def _check_this_host(workload: Workload, longest: int, reader: Reader) -> None:
    """A GPU refuses a pool that is too large, but the kernel would grant it and later kill a process."""
    on_gpu = workload.memory != "host" and num_torch_gpus() > 0
    if workload.memory == "gpu" and not on_gpu:
        reader.error("hardware.memory", "is gpu, but torch is missing or finds no GPU on this host")
    if on_gpu:
        return
    room = free_host_bytes()
    needed = 2 * workload.geometry.nbytes(longest)  # a lower bound, which unlike `pool_bytes` is quick at any size
    if needed <= room:
        needed = sum(pool_bytes(workload.geometry, workload.side(role), n, longest) for role, n in workload.ranks)
    if needed > room:
        text = f"pools for {longest} tokens take {needed / 2**30:,.1f} GiB; this host has {room / 2**30:.1f} GiB free"
        reader.error("test_matrix.request_lengths", text)
