"""A disaggregated deployment, read from a TensorRT-LLM serving file."""

import os
from dataclasses import dataclass, fields, replace
from pathlib import Path

from kvferry.config import TransceiverConfig
from kvferry.deployment.schema import Reader, join, nearest, same
from kvferry.deployment.serving_keys import Servers, Service
from kvferry.deployment.yaml_file import load_yaml
from kvferry.errors import UsageError
from kvferry.host_port import split_host_port

SECTIONS = ("context_servers", "generation_servers")
_VARIABLES = {f"TRTLLM_USE_{name.upper()}_KVCACHE": name for name in ("nixl", "ucx", "mooncake", "mpi")}
_REFUSED = ("mooncake", "mpi")
_INSTEAD = "write NIXL or UCX for a fabric, or DEFAULT to take the fastest that works"


@dataclass(frozen=True)
class Deployment:
    service: Service
    context: Servers
    generation: Servers
    backend: str
    """kvferry's name for the backend that both sides use."""
    notices: tuple[str, ...]
    """What the user should be told, once."""
    given: dict[str, object]
    """Key path -> value, for each typed key that the file sets. An inherited key has its top-level path."""
    inert: dict[str, object]
    """The same for the keys that have no field here."""
    guessed: frozenset[str] = frozenset()
    """The paths in `inert` that are not known at all."""

    def transceiver_config(self, servers: Servers) -> TransceiverConfig:
        block = servers.cache_transceiver_config
        config = TransceiverConfig(
            backend=self.backend,
            timeout_s=block.kv_transfer_timeout_ms / 1000,
            bounded_replay_on_generation=self.service.bounded_replay_on_generation,
        )
        return replace(config, staging_mb=block.kv_cache_bounce_size_mb or config.staging_mb)


def load_deployment(path: Path, backend: str | None = None) -> Deployment:
    """Raises one UsageError that lists all of the file's problems. `backend` overrides the file's."""
    return read_deployment(load_yaml(path), str(path), backend)


def read_deployment(document: dict[str, object], source: str, backend: str | None = None) -> Deployment:
    """The same from a mapping as `load_yaml` returns it, with scalars as text."""
    reader = Reader()
    top = reader.fold(document, "", Servers.ALIASES)
    own = {field.name for field in fields(Service)} | Service.INERT
    service = reader.read(Service, {key: value for key, value in top.items() if key in own})
    shared = {key: value for key, value in top.items() if key not in own and key not in SECTIONS}
    for key in list(shared):
        if near := nearest(key, [*own, *SECTIONS], 0.8):
            reader.error(key, f"unknown key; did you mean {near}?")
            del shared[key]
    inherited = reader.read(Servers, shared)
    context, generation = (_section(reader, name, top.get(name), shared, inherited) for name in SECTIONS)
    if top.get("generation_servers") is None:
        hint = "; this looks like a file for `kvferry sweep`" if "test_matrix" in top else ""
        reader.error("generation_servers", f"is missing{hint}")
    elif not generation.num_instances:
        reader.error("generation_servers.num_instances", "must be at least 1")
    notices: list[str] = []
    running = {name: s for name, s in zip(SECTIONS, (context, generation), strict=True) if s.num_instances}
    chosen = _backend(reader, running, backend, notices)
    reader.finish(source)
    told = tuple(dict.fromkeys(notices))
    return Deployment(service, context, generation, chosen, told, reader.given, reader.inert, frozenset(reader.guessed))


def _section(reader: Reader, name: str, written: object, shared: dict[str, object], inherited: Servers) -> Servers:
    if not isinstance(written, dict):
        if written is not None:
            reader.error(name, "must be a mapping of keys to values")
        return Servers(num_instances=int(written is not None))
    keys = reader.fold(written, name, Servers.ALIASES)
    for key in keys:
        if key in shared and not same(keys[key], shared[key]):
            reader.error(join(name, key), f"differs from the top-level {key}, which both sections inherit")
        elif key in {field.name for field in fields(Service)}:
            reader.error(join(name, key), "belongs at the top level")
    servers = reader.read(Servers, keys, name)
    servers = replace(servers, **{f.name: getattr(inherited, f.name) for f in fields(Servers) if f.name in shared})
    keys |= shared
    if servers.use_cuda_graph is None and "cuda_graph_config" in keys:
        servers = replace(servers, use_cuda_graph=servers.cuda_graph_config is not None)
    if servers.urls and "num_instances" not in keys:
        servers = replace(servers, num_instances=len(servers.urls))
    _check_section(reader, name, servers)
    return _with_old_dtype(reader, name, servers)


def _with_old_dtype(reader: Reader, name: str, servers: Servers) -> Servers:
    cache = servers.kv_cache_config
    for key, dtype in (
        ("kv_cache_dtype", servers.kv_cache_dtype),
        ("pytorch_backend_config.kv_cache_dtype", servers.pytorch_backend_config.kv_cache_dtype),
    ):
        if cache.dtype == "auto":
            cache = replace(cache, dtype=dtype)
        elif dtype not in ("auto", cache.dtype):
            reader.error(join(name, key), f"is {dtype}, but another key makes the cache's dtype {cache.dtype}")
    return replace(servers, kv_cache_config=cache)


def _is_host_port(url: str) -> bool:
    try:
        _, port = split_host_port(url)
    except UsageError:
        return False
    return port > 0


def _check_section(reader: Reader, name: str, servers: Servers) -> None:
    urls, stages = servers.urls, servers.pipeline_parallel_size
    if urls and len(urls) != servers.num_instances:
        reader.error(f"{name}.urls", f"has {len(urls)} entries, but num_instances is {servers.num_instances}")
    for index, url in enumerate(urls):
        if not _is_host_port(url):
            reader.error(f"{name}.urls[{index}]", f"must be host:port, but is {url!r}")
        elif url in urls[:index]:
            reader.error(f"{name}.urls[{index}]", f"{url} is listed twice")
    if servers.pp_partition and len(servers.pp_partition) != stages:
        reader.error(f"{name}.pp_partition", f"needs an entry for each of the {stages} pipeline stages")
    block = servers.kv_cache_config.tokens_per_block
    if block != servers.tokens_per_block and any(
        join(path, "kv_cache_config.tokens_per_block") in reader.given for path in (name, "")
    ):
        reader.error(f"{name}.cp_config.tokens_per_block", f"differs from kv_cache_config.tokens_per_block ({block})")


def _backend(reader: Reader, sections: dict[str, Servers], override: str | None, notices: list[str]) -> str:
    variables = {variable: name for variable, name in _VARIABLES.items() if os.environ.get(variable) == "1"}
    named: dict[str, str] = {}
    for section, servers in sections.items():
        block, path = servers.cache_transceiver_config, f"{section}.cache_transceiver_config.backend"
        if block.transceiver_runtime == "CPP":
            notices.append("transceiver_runtime is CPP, but kvferry has a single runtime; the named backend runs")
        name = (block.backend or "auto").lower()
        if name in _REFUSED:
            reader.error(path, f"kvferry has no {block.backend} backend; {_INSTEAD}")
        elif override is not None:
            if name not in ("auto", "default", override.lower()):
                notices.append(f"--backend {override} overrides the file's backend {block.backend}")
        elif name == "default":
            variable, named[path] = next(iter(variables.items()), ("", "auto"))
            if named[path] in _REFUSED:
                reader.error(path, f"is DEFAULT, and {variable}=1 asks for a backend that kvferry lacks; unset it")
            elif variable:
                notices.append(f"backend DEFAULT means {named[path]}, because {variable}=1")
        else:
            named[path] = name
            if block.backend is None:
                notices.append("no cache_transceiver_config names a backend, so it is auto")
    choices = [override.lower()] if override else sorted(set(named.values()) - {"auto"}) or ["auto"]
    if len(choices) > 1:
        reader.error(list(named)[-1], f"the two sides must use one backend, but name {' and '.join(choices)}")
    if override or any(servers.cache_transceiver_config.backend != "DEFAULT" for servers in sections.values()):
        notices.extend(
            f"warning: {variable}=1 is set, but the backend is {choices[0]}; only backend DEFAULT consults it"
            for variable, name in variables.items()
            if name != choices[0]
        )
    return choices[0]
