"""The settings of an engine, and of each request to it."""

import math
import re
import secrets
from dataclasses import dataclass, field

from kvferry import Topology, TransceiverConfig
from kvferry.errors import UsageError


def check_device(device: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", device):
        raise UsageError(f"the device is {device!r}; use auto, cpu, cuda or cuda:N")


@dataclass(frozen=True)
class ModelSource:
    """Where a model and its tokenizer come from: a hub id or a folder."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class EngineSettings:
    """What an engine loads, where it runs, and its limits."""

    source: ModelSource
    device: str = "auto"
    dtype: str = "auto"
    """`auto` is the checkpoint's on a GPU, and float32 on a CPU, where 16-bit arithmetic is often emulated."""
    topology: Topology = field(default_factory=Topology)
    transfer: TransceiverConfig | None = field(default_factory=TransceiverConfig)
    """None for an engine that prefills and decodes by itself, and so needs no pool."""
    tokens_per_block: int = 32
    pool_tokens: int = 8192
    max_seq_len: int | None = None
    max_batch_size: int = 64
    chunk_tokens: int | None = None
    model_identity: str | None = None
    """Two engines that state the same one pair, whatever their checkpoints."""

    def __post_init__(self) -> None:
        check_device(self.device)

    @property
    def num_shards(self) -> int:
        """How many ranks run one copy of the model."""
        return 1 if self.topology.attention_dp else self.topology.tp

    @property
    def num_pool_blocks(self) -> int:
        return math.ceil(self.pool_tokens / self.tokens_per_block)


@dataclass(frozen=True)
class Sampling:
    """How to choose a request's tokens, and when to stop. The default is greedy."""

    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    seed: int = field(default_factory=lambda: secrets.randbits(63))
    ignore_eos: bool = False
    logprobs: int | None = None
    """If given, each token comes with its log-probability and with those of this many likeliest tokens."""
    prompt_logprobs: int | None = None
    """The same for the prompt's tokens but the first. Only an engine that computes the prompt has them."""
