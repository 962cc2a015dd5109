"""A side in TensorRT-LLM's keys, which are also those of kvferry's own serving file."""

from dataclasses import dataclass, fields, replace
from typing import cast

from kvferry.deployment.description import PoolLayout, Setting, Side
from kvferry.deployment.model import Model
from kvferry.deployment.schema import Reader, same
from kvferry.deployment.section import Section, settings_of
from kvferry.deployment.serving_keys import Servers, Service
from kvferry.errors import UsageError
from kvferry.host_port import split_host_port
from kvferry.models.dtypes import KvDtype
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import CacheOptions

_CACHE_DTYPE = "kv_cache_config.dtype"
_OLD_CACHE_DTYPES = ("kv_cache_dtype", "pytorch_backend_config.kv_cache_dtype")
_SERVICE_KEYS = {field.name for field in fields(Service)}


@dataclass(frozen=True, kw_only=True)
class TrtllmSide(Side):
    ENGINE = "TensorRT-LLM"

    @property
    def streams(self) -> bool:
        return self.servers.enable_chunked_prefill or self.servers.cache_transceiver_config.enable_pipelined_transfer

    def layout(self, model: Model) -> PoolLayout:
        return PoolLayout(self.servers.tokens_per_block, "HND", block_major=True, stages=self.servers.pp_partition)

    def cache_options(self, config: ModelConfig) -> CacheOptions:
        options = super().cache_options(config)
        if self.servers.speculative_config and self.servers.speculative_config.use_mtp_vanilla:
            return replace(options, draft_layers=self.servers.mtp_draft_len)
        return options


def read(reader: Reader, section: Section) -> Side:
    keys = reader.fold(section.keys, section.path, Servers.ALIASES)
    for key, value in keys.items():
        if key in section.inherited and not same(value, section.inherited[key]):
            reader.error(section.prefix + key, f"differs from the top-level {key}, which both sections inherit")
        elif key in _SERVICE_KEYS:
            reader.error(section.prefix + key, "belongs at the top level")
    inherited, inherited_settings = _read_keys(reader, section.inherited, "")
    servers, settings = _read_keys(reader, keys, section.prefix)
    from_top = {field.name: getattr(inherited, field.name) for field in fields(Servers)}
    servers = replace(servers, **{key: value for key, value in from_top.items() if key in section.inherited})
    settings = inherited_settings | settings

    if servers.use_cuda_graph is None and "cuda_graph_config" in keys | section.inherited:
        servers = replace(servers, use_cuda_graph=servers.cuda_graph_config is not None)
        path = section.prefix + "cuda_graph_config"
        settings["use_cuda_graph"] = Setting(path, "cuda_graph_config", servers.use_cuda_graph)
    if section.num_instances is not None:
        servers = replace(servers, num_instances=section.num_instances)
    elif servers.urls and "num_instances" not in settings:
        servers = replace(servers, num_instances=len(servers.urls))
    servers = _with_old_cache_dtype(reader, servers, settings)
    _check_urls(reader, section.prefix, servers)
    _check_sizes(reader, section.prefix, servers, settings)
    return TrtllmSide(
        role=section.role, path=section.path, servers=servers, settings=settings, environment=section.environment
    )


def repeats_sparse_attention(written: object, config: ModelConfig) -> bool:
    """Whether a `sparse_attention_config` names the model's own algorithm, and contradicts none of its sizes."""
    if not isinstance(written, dict):
        return False
    own = {config.model_type, config.model_type.removesuffix("_text")}
    if config.get("compress_ratios", "compress_rates"):
        own.add("deepseek_v4")
    elif config.get("index_head_dim"):
        own.add("dsa")
    elif config.get("sparse_attention_config"):
        own.add("minimax_m3")
    if str(written.get("algorithm")).lower() not in own:
        return False
    for key, value in written.items():
        name = "sliding_window" if key == "window_size" else key
        models = config.get(name, f"sparse_attention_config.{name}")
        if value is not None and models is not None and not same(value, models):
            return False
    return True


def _read_keys(reader: Reader, keys: dict[str, object], prefix: str) -> tuple[Servers, dict[str, Setting]]:
    relative = Reader()
    servers = relative.read(Servers, keys)
    reader.adopt_errors(relative, prefix)
    return servers, settings_of(relative, prefix)


def _with_old_cache_dtype(reader: Reader, servers: Servers, settings: dict[str, Setting]) -> Servers:
    """Carries the old spellings over to `kv_cache_config.dtype`, in the result and in `settings`."""
    cache = servers.kv_cache_config
    for key in _OLD_CACHE_DTYPES:
        old = settings.pop(key, None)
        if old is None or old.value in ("auto", cache.dtype):
            continue
        if cache.dtype == "auto":
            cache = replace(cache, dtype=cast(KvDtype, old.value))
            settings[_CACHE_DTYPE] = old
        else:
            reader.error(old.path, f"is {old.value}, but another key makes the cache's dtype {cache.dtype}")
    return replace(servers, kv_cache_config=cache)


def _check_urls(reader: Reader, prefix: str, servers: Servers) -> None:
    urls = servers.urls
    if urls and len(urls) != servers.num_instances:
        reader.error(f"{prefix}urls", f"has {len(urls)} entries, but num_instances is {servers.num_instances}")
    for index, url in enumerate(urls):
        if not _is_host_port(url):
            reader.error(f"{prefix}urls[{index}]", f"must be host:port, but is {url!r}")
        elif url in urls[:index]:
            reader.error(f"{prefix}urls[{index}]", f"{url} is listed twice")


def _is_host_port(url: str) -> bool:
    try:
        _, port = split_host_port(url)
    except UsageError:
        return False
    return port > 0


def _check_sizes(reader: Reader, prefix: str, servers: Servers, settings: dict[str, Setting]) -> None:
    num_stages = servers.pipeline_parallel_size
    if servers.pp_partition and len(servers.pp_partition) != num_stages:
        reader.error(f"{prefix}pp_partition", f"needs an entry for each of the {num_stages} pipeline stages")
    block = servers.kv_cache_config.tokens_per_block
    if block != servers.tokens_per_block and "kv_cache_config.tokens_per_block" in settings:
        reader.error(f"{prefix}cp_config.tokens_per_block", f"differs from kv_cache_config.tokens_per_block ({block})")
