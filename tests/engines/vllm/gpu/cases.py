"""The pairs that run on a GPU."""

from dataclasses import dataclass, field

from tests.engines.vllm.servers import ferry, several

EAGER = "--enforce-eager"
FLASH = "--attention-backend=FLASH_ATTN"
TRITON = "--attention-backend=TRITON_ATTN"
GDN = "--gdn-prefill-backend=triton"
NGRAM = '--speculative-config={"method":"ngram","num_speculative_tokens":3,"prompt_lookup_max":3}'
DRAFT = '--speculative-config={"method":"draft_model","model":"MODEL","num_speculative_tokens":%d}'
CHUNK = 256
IN_CHUNKS = f"--max-num-scheduled-tokens={CHUNK}"
STATE_IN_CHUNKS = f"{IN_CHUNKS} --block-size={CHUNK}"
CHUNKED_GROUPS = {"VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE": "1"}
NO_CUTE = {"VLLM_KIMI_K3_GEMM_AR": "0"}  # or the model imports CuTe DSL
OFFLOADER = {
    "kv_connector": "OffloadingConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"cpu_bytes_to_use": 1 << 30},
}


@dataclass(frozen=True)
class Side:
    flags: str = ""
    environment: dict = field(default_factory=dict)
    connector: dict = field(default_factory=ferry)


@dataclass(frozen=True)
class Case:
    """MODEL in a flag stands for the model's folder."""

    model: str
    flags: str = EAGER
    prefill: Side = field(default_factory=Side)
    decode: Side = field(default_factory=Side)
    invariant: bool = False
    """Runs with VLLM_BATCH_INVARIANT=1, which vLLM has for no recurrent state and not for every kernel."""
    parts: tuple = ()
    """Words that must be among the cache's groups and roles."""

    @property
    def in_chunks(self):
        return IN_CHUNKS in self.flags

    @property
    def pads(self):
        """Where a request's first step has one token, as after a load, vLLM pads it with drafts for another kernel."""
        return NGRAM in self.decode.flags


def both(**fields):
    return {"prefill": Side(**fields), "decode": Side(**fields)}


CASES = {
    "default": Case("llama", FLASH, invariant=True),
    "gdn": Case("gdn", f"{EAGER} {GDN}", parts=("ssm", "conv")),
    "gdn-decode-speculates": Case("gdn", f"{EAGER} {GDN} {STATE_IN_CHUNKS}", decode=Side(NGRAM), parts=("ssm", "conv")),
    "kda": Case("kda", f"{EAGER} {STATE_IN_CHUNKS}", **both(environment=NO_CUTE), parts=("ssm", "conv", "latent")),
    "kda-decode-speculates": Case(
        "kda", f"{EAGER} {STATE_IN_CHUNKS}", Side(environment=NO_CUTE), Side(NGRAM, NO_CUTE), parts=("ssm", "conv")
    ),
    "mamba2": Case("mamba2", f"{EAGER} {STATE_IN_CHUNKS}", parts=("ssm", "conv")),
    "mamba2-decode-speculates": Case("mamba2", f"{EAGER} {STATE_IN_CHUNKS}", decode=Side(NGRAM), parts=("ssm", "conv")),
    "nixl": Case("llama", f"{EAGER} {FLASH}", **both(connector=ferry(backend="nixl")), invariant=True),
    "layouts": Case(
        "llama",
        f"{EAGER} {FLASH}",
        Side(environment={"VLLM_KV_CACHE_LAYOUT": "HND", "VLLM_USE_V2_MODEL_RUNNER": "0"}),
        Side("--block-size=64", {"VLLM_KV_CACHE_LAYOUT": "NHD"}),
        invariant=True,
    ),
    "fp8": Case("llama", f"{EAGER} --kv-cache-dtype=fp8"),
    "mla": Case("mla", parts=("latent",)),
    "window": Case("window", f"{EAGER} {TRITON}", invariant=True, parts=("window",)),
    "window-decode-drafts": Case("window", f"{EAGER} {TRITON} {IN_CHUNKS}", decode=Side(NGRAM), parts=("window",)),
    "llama4": Case("llama4", f"{EAGER} {FLASH} {IN_CHUNKS}", decode=Side("--block-size=64")),
    "llama4-groups": Case(
        "llama4", f"{EAGER} {FLASH} {IN_CHUNKS}", **both(environment=CHUNKED_GROUPS), parts=("chunk",)
    ),
    # The backend that vLLM picks on Hopper when Gemma has images.
    "gemma3": Case("gemma3", f"{EAGER} {IN_CHUNKS} --attention-backend=TRITON_FLASH_ATTN", parts=("window",)),
    "gemma4": Case("gemma4", f"{EAGER} {TRITON}", invariant=True, parts=("window",)),
    "longcat": Case("longcat", parts=("self_attn.0", "self_attn.1")),
    "minimax-m3": Case(
        "minimax-m3",
        f"{EAGER} --block-size=128 --kv-cache-dtype=fp8",
        **both(environment={"ALSO_IMPORT": "stand_ins"}),
        parts=("indexer_k",),
    ),
    "draft-depths": Case("llama", f"{EAGER} {FLASH} {IN_CHUNKS}", Side(DRAFT % 1), Side(DRAFT % 3)),
    # vLLM 0.32 sets these scales in every page at its first step, which on decode comes after a load.
    "int8-per-token": Case(
        "llama", f"{EAGER} {TRITON} --kv-cache-dtype=int8_per_token_head", decode=Side("--block-size=64")
    ),
    "opaque": Case(
        "llama",
        f"{EAGER} {FLASH}",
        **both(environment={"ALSO_IMPORT": "unknown_layout", "UNKNOWN_SPEC": "Attention"}),
        invariant=True,
        parts=("pages", "last_page"),
    ),
    "sleep": Case("llama", f"{EAGER} {FLASH} --enable-sleep-mode", invariant=True),
    "offloading": Case(
        "llama",
        f"{EAGER} {FLASH}",
        Side(connector=several(ferry(), OFFLOADER)),
        Side(connector=several(OFFLOADER, ferry())),
        invariant=True,
    ),
}
