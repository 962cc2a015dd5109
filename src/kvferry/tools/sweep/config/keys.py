"""The keys of a sweep's config file: those of TensorRT-LLM's cache transceiver harness, and a few more."""

from dataclasses import dataclass, field
from typing import Annotated, ClassVar, Literal

from kvferry.deployment.schema import Positive, Range
from kvferry.tools.sweep.plan import EnvironmentSet

Layout = Literal["HND", "NHD"]
Ranks = Annotated[int, Range(1, 256)]
Seconds = Annotated[float, Range(0.1, 10**6)]


@dataclass(frozen=True)
class Slurm:
    job_time: str
    job_name: str = "kvferry-sweep"
    partition: str = ""
    account: str = ""
    extra_sbatch: tuple[str, ...] = ()
    extra_args: str = ""


@dataclass(frozen=True)
class Hardware:
    gpus_per_node: Annotated[int, Range(0, 256)] | None = None
    memory: Literal["auto", "gpu", "host"] = "auto"


@dataclass(frozen=True)
class Environment:
    work_dir: str = ""
    python: str = ""
    container_image: str = ""
    container_mount: str = ""
    kvferry_wheel_path: str = ""
    kvferry_repo: str = ""
    build_wheel: bool | None = None

    INERT: ClassVar = ("trtllm_repo", "trtllm_wheel_path", "cuda_architectures")


@dataclass(frozen=True)
class MatrixEntry:
    backend: str
    runtime: Literal["kvferry", "PYTHON", "CPP"] = "kvferry"
    nixl_plugin: str = ""

    SLIPS: ClassVar = {"plugin": "nixl_plugin", "nixl_backend": "nixl_plugin"}


@dataclass(frozen=True)
class Matrix:
    combinations: tuple[MatrixEntry, ...]
    request_lengths: tuple[Positive, ...]
    num_requests_per_length: Annotated[int, Range(1, 10**5)] = 8
    warmup_requests: Annotated[int, Range(0, 10**5)] = 2

    ALIASES: ClassVar = {"combos": "combinations"}
    INERT: ClassVar = ("cache_manager_versions",)


@dataclass(frozen=True)
class KVCache:
    model: str = ""
    num_layers: Annotated[int, Range(1, 4096)] | None = None
    num_kv_heads: Positive | None = None
    head_dim: Positive | None = None
    dtype: Literal["FP8", "HALF", "BF16"] | None = None
    tokens_per_block: Positive = 32
    ctx_tokens_per_block: Positive | None = None
    gen_tokens_per_block: Positive | None = None
    layout: Layout = "HND"
    ctx_layout: Layout | None = None
    gen_layout: Layout | None = None
    max_tokens_in_buffer: Positive | None = None
    bounce_size_mb: Annotated[int, Range(0, 2**20)] | None = None


@dataclass(frozen=True)
class Parallel:
    ctx_tp: Ranks = 1
    ctx_pp: Ranks = 1
    gen_tp: Ranks = 1
    gen_pp: Ranks = 1


@dataclass(frozen=True)
class Run:
    rounds: Annotated[int, Range(1, 1000)] | None = None
    timeout_per_cell_s: Seconds = 60.0
    max_sweep_s: Seconds = 180.0
    capture_proto_info: str = "true"


@dataclass(frozen=True)
class File:
    test_matrix: Matrix
    kv_cache: KVCache
    parallel: Parallel
    ucx_env_sweep: tuple[EnvironmentSet, ...]
    slurm: Slurm | None = None
    environment: Environment | None = None
    hardware: Hardware = field(default_factory=Hardware)
    run: Run = field(default_factory=Run)
