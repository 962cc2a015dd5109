"""From logits to a token."""

import random
from collections.abc import Sequence

import torch

from kvferry.engines.rooms import SampledToken
from kvferry.engines.transformers.settings import Sampling

_GREEDY_BELOW = 1e-5


def with_logprobs(token: int, logits: torch.Tensor, num_top: int | None) -> SampledToken:
    """They are the model's own, before any sampling setting."""
    if num_top is None:
        return SampledToken(token)
    logprobs = logits.float().log_softmax(0)
    values, ids = logprobs.topk(min(num_top, len(logprobs)))
    return SampledToken(token, float(logprobs[token]), list(zip(ids.tolist(), values.tolist(), strict=True)))


def sample(logits: torch.Tensor, sampling: Sampling, generated: Sequence[int]) -> int:
    """Choose the next token. The draw depends only on the seed and the position, so any process makes the same."""
    logits = logits.to(torch.float32, copy=True)
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
    if generated and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = torch.bincount(torch.tensor(generated, device=logits.device), minlength=len(logits))
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * counts.clamp(max=1)
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())

    top_k = sampling.top_k if 0 < sampling.top_k < len(logits) else len(logits)
    top_logits, tokens = logits.topk(top_k)
    cumulative = (top_logits / sampling.temperature).softmax(0).cumsum(0)
    last = min(int(torch.count_nonzero(cumulative < sampling.top_p)), top_k - 1)
    draw = random.Random(f"{sampling.seed} {len(generated)}").random() * float(cumulative[last])
    return int(tokens[int(torch.count_nonzero(cumulative[:last] < draw))])
