"""A deployment, in the same terms whatever file or command line it was read from."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from kvferry.config import TransceiverConfig
from kvferry.deployment.model import Model
from kvferry.deployment.serving_keys import Servers, Service
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import CacheOptions, geometry_of

ROLES = ("context", "generation")
ROUTING_KEYS = ("num_instances", "urls", "router")
"""The keys of a side that are the router's, and say nothing about a worker."""
_SHAPING_KEYS = ("tensor_parallel_size", "pipeline_parallel_size", "context_parallel_size", "kv_cache_config", "dtype")

Problems = Iterator[tuple[str, str]]
"""Where the user wrote something, and what is wrong with it."""


@dataclass(frozen=True)
class Setting:
    """One thing that the user wrote."""

    path: str
    """Where, in full, such as `context_servers.tp_size`."""
    name: str
    """The same without the side, such as `tp_size` or `--block-size`."""
    value: object
    known: bool = True


@dataclass(frozen=True)
class PoolLayout:
    """How an engine lays its cache out on the ranks of one instance."""

    tokens_per_block: int
    order: Literal["HND", "NHD"]
    block_major: bool
    stages: tuple[int, ...] = ()
    """The layers on each pipeline stage. Empty: the first stages take the remainder."""
    cp_interleave: int | None = None


@dataclass(frozen=True, kw_only=True)
class Side:
    """The context or the generation workers. Each engine has a subclass, with its layout and its rules."""

    ENGINE: ClassVar[str]

    role: str
    path: str
    """Where the user described the side."""
    servers: Servers
    settings: dict[str, Setting]
    """By the key of `Servers` that each one sets, with dots. One that sets none is listed under its name."""
    environment: dict[str, str] = field(default_factory=dict)
    """The variables that the file or the command line sets for the workers."""
    num_dp_groups: int = 1
    """The data-parallel groups of a worker. Each has `servers.ranks` ranks."""
    attention_dp_size: int = 1
    """How many of those groups form one instance, under attention DP."""
    notices: tuple[str, ...] = ()

    @property
    def num_ranks(self) -> int:
        """Of one worker."""
        return self.servers.ranks * self.num_dp_groups

    @property
    def model_identity(self) -> str | None:
        return self.servers.cache_transceiver_config.model_identity or None

    @property
    def streams(self) -> bool:
        """Whether a context worker sends each chunk of a prompt as it is computed."""
        raise NotImplementedError

    @property
    def plugin_variable(self) -> str | None:
        """The variable by which this engine chooses NIXL's plugin, if it has one besides TensorRT-LLM's."""
        return None

    def layout(self, model: Model) -> PoolLayout:
        raise NotImplementedError

    def cache_options(self, config: ModelConfig) -> CacheOptions:
        """The settings that change what is cached, with the engine's own defaults."""
        servers, cache = self.servers, self.servers.kv_cache_config
        return CacheOptions(
            dtype=servers.dtype,
            kv_dtype=cache.dtype,
            ssm_dtype=cache.mamba_ssm_cache_dtype,
            windows=cache.max_attention_window,
            draft_tokens=servers.mtp_draft_len,
        )

    def model(self, config: ModelConfig) -> Model:
        """The model as this side would run it. Raises UsageError if its cache cannot be worked out."""
        return Model(config, geometry_of(config, self.cache_options(config)))

    def errors(self, model: Model) -> Problems:
        """What stops a worker from starting."""
        return iter(())

    def warnings(self, model: Model) -> Problems:
        """What stops a worker only in some versions of the engine, or only once it runs with kvferry."""
        return iter(())

    def mismatches(self, peer: "Side", config: ModelConfig) -> Iterator[str]:
        """Why this side could exchange no cache with the other, beyond what the planners find."""
        return iter(())

    def peer_warnings(self, peer: "Side") -> Iterator[str]:
        """Why this generation side might exchange no cache with `peer`, where the settings cannot tell."""
        return iter(())

    def path_of(self, key: str) -> str:
        """Where the user set a key, or else the side."""
        return self.settings[key].path if key in self.settings else self.path

    def worker_settings(self) -> list[Setting]:
        """Those that describe a worker. A router's file also has `backend: pytorch`, which does not."""
        ignored = (*ROUTING_KEYS, "backend")
        return [setting for key, setting in self.settings.items() if key.partition(".")[0] not in ignored]

    @property
    def is_described(self) -> bool:
        """False for a serving file's section that has only the router's keys, and inherits none about the cache."""
        if self.path != f"{self.role}_servers":
            return True
        if any(key.startswith(_SHAPING_KEYS) for key in self.settings):
            return True
        return any(setting.path.startswith(self.path) for setting in self.worker_settings())

    def variable(self, name: str) -> str | None:
        """A variable as TensorRT-LLM's workers would see it, if they were started from this environment."""
        return self.environment.get(name, os.environ.get(name))


@dataclass(frozen=True)
class Deployment:
    source: str
    """What it was read from, for messages."""
    service: Service
    settings: dict[str, Setting]
    """What the user wrote of `service`."""
    sides: dict[str, Side]
    """By role."""
    backend: str
    """kvferry's name for the backend that both sides use."""
    backend_notices: tuple[str, ...]
    """How the backend was chosen, where the user should be told."""
    nixl_plugin: str
    plugin_notices: tuple[str, ...]
    """The same for NIXL's plugin."""
    is_plugin_inherited: bool
    """Whether this shell's variable chose the plugin, perhaps for another program."""
    notices: tuple[str, ...]
    """What else the user should be told. One that begins with `warning:` is a warning."""
    benchmark_tokens: int | None = None
    """The prompts' length, where the file also describes a benchmark."""

    @property
    def context(self) -> Servers:
        return self.sides["context"].servers

    @property
    def generation(self) -> Servers:
        return self.sides["generation"].servers

    @property
    def running_sides(self) -> list[Side]:
        """Those that have any workers."""
        return [side for side in self.sides.values() if side.servers.num_instances]

    @property
    def missing_settings(self) -> str | None:
        """A warning if the file is a router's, which lists workers and says nothing else about them."""
        is_discovered = "disagg_cluster" in self.settings
        listed = [side for side in self.running_sides if side.servers.urls or is_discovered]
        roles = [side.role for side in listed if not side.is_described]
        if not roles:
            return None
        return (
            f"warning: the settings of the {' and '.join(roles)} workers are missing: this is a router's file, so one "
            f"rank with default settings stands in; give them with {' and '.join(f'--{role}' for role in roles)}"
        )

    def transceiver_config(self, side: Side, host: str = TransceiverConfig.host, port: int = 0) -> TransceiverConfig:
        block = side.servers.cache_transceiver_config
        return TransceiverConfig(
            backend=self.backend,
            host=host,
            port=port,
            timeout_s=block.kv_transfer_timeout_ms / 1000,
            staging_mb=block.kv_cache_bounce_size_mb or TransceiverConfig.staging_mb,
            nixl_plugin=self.nixl_plugin,
            allowed_sources=block.allowed_sources,
            bounded_replay_on_generation=self.service.bounded_replay_on_generation,
        )


def differs(name: str, on_context: object, on_generation: object) -> str:
    return f"{name} is {on_context or 'not set'} on context and {on_generation or 'not set'} on generation"
