"""Small models and their deployments as plain data, with the cache that each must have. This needs no SGLang."""

from dataclasses import dataclass

TOKENS = 150
STATE_HEADS, STATE_DIM, STATE_SIZE, TAPS = 12, 4, 8, 3
ROPE = 64
DRAFT_PREFIX = "eagle3."


@dataclass(frozen=True)
class Model:
    layers: str = "ffff"
    """A letter for each: full attention, window, recurrent state, both f and r, or DSA with a shared indexer."""
    attention: str = "mha"
    heads: int = 6
    dim: int = 16
    """Of a key, or of the latent without RoPE."""
    value_dim: int = 16
    dtype: str = "bfloat16"
    packed: bool = False
    """DeepSeek's FP8 rows."""
    fp4_indexer: bool = False
    window: int = 37
    window_heads: int | None = None
    state: str | None = None
    groups: int = 6
    """Mamba2's groups, or gated delta's key heads."""
    draft: "Model | None" = None

    def numbers(self, kinds):
        return [layer for layer, kind in enumerate(self.layers) if kind in kinds]

    def num_heads(self, layer):
        return self.window_heads if self.window_heads and self.layers[layer] == "w" else self.heads

    @property
    def latent_width(self):
        return self.dim + self.dim // 128 * 4 + 2 * ROPE if self.packed else self.dim + ROPE

    @property
    def index_width(self):
        return 64 if self.fp4_indexer else 128

    @property
    def conv_channels(self):
        """In the order in which the model's convolution takes them."""
        inner, side = STATE_HEADS * STATE_DIM, self.groups * STATE_SIZE
        if self.state == "mamba2":
            return {"conv.x": inner, "conv.b": side, "conv.c": side}
        side = inner if self.state == "kda" else side
        return {"conv.q": side, "conv.k": side, "conv.v": inner}

    def shapes(self):
        shapes = {}
        for layer in self.numbers("fwbs"):
            if self.attention == "mha":
                shapes[layer, "key"] = {"token": TOKENS, "head": self.num_heads(layer), "dim": self.dim}
                shapes[layer, "value"] = {"token": TOKENS, "head": self.num_heads(layer), "dim": self.value_dim}
            else:
                shapes[layer, "latent"] = {"token": TOKENS, "dim": self.latent_width}
        for layer in self.numbers("f") if self.attention == "dsa" else ():
            shapes[layer, "indexer_k"] = {"token": TOKENS, "dim": self.index_width}
            shapes[layer, "indexer_k_scale"] = {"token": TOKENS, "dim": 4}
        for layer in self.numbers("rb"):
            shapes |= {(layer, role): {"channel": width, "tap": TAPS} for role, width in self.conv_channels.items()}
            state_size = STATE_DIM if self.state == "kda" else STATE_SIZE
            shapes[layer, "ssm"] = {"head": STATE_HEADS, "dim": STATE_DIM, "state": state_size}
        for (layer, role), shape in self.draft.shapes().items() if self.draft else ():
            shapes[len(self.layers) + layer, DRAFT_PREFIX + role] = shape
        return shapes


@dataclass(frozen=True)
class Side:
    page: int = 16
    tp: int = 1
    pp: int = 1
    layout: str = "nhd"
    window_pool: bool = True
    """If not, window layers keep all their tokens in the plain pool."""
    rotates: bool = False
    """Whether the indexer's kernel applies the Hadamard transform."""
