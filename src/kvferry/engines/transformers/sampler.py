"""From logits to a token."""

import random
from collections.abc import Sequence

import torch

from kvferry.engines.transformers.settings import Sampling

_GREEDY_BELOW = 1e-5


def sample(logits: torch.Tensor, sampling: Sampling, generated: Sequence[int]) -> int:
    """The draw depends only on the seed and the position, so it is the same in whichever process it is made."""
    logits = logits.to(torch.float32, copy=True)
    if sampling.logit_bias:
        logits[list(sampling.logit_bias)] += logits.new_tensor(list(sampling.logit_bias.values()))
    if generated and (sampling.presence_penalty or sampling.frequency_penalty):
        counts = torch.bincount(torch.tensor(generated, device=logits.device), minlength=len(logits))
        logits -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)
    if sampling.temperature < _GREEDY_BELOW:
        return int(logits.argmax())

    ranked, tokens = logits.topk(sampling.top_k if 0 < sampling.top_k < len(logits) else len(logits))
    mass = (ranked / sampling.temperature).softmax(0).cumsum(0)
    last = min(int((mass < sampling.top_p).sum()), len(mass) - 1)
    draw = random.Random(f"{sampling.seed} {len(generated)}").random() * float(mass[last])
    return int(tokens[int((mass[:last] < draw).sum())])
