from collections import Counter

import pytest
import torch

from kvferry.engines.transformers.sampler import sample
from kvferry.engines.transformers.settings import Sampling

LOGITS = torch.tensor([0.1, 0.5, 0.15, 0.25]).log()


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 1}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01, 0.25, 0.0225, 0.0625]),
        ({"temperature": 1, "top_k": 3}, [0, 0.5, 0.15, 0.25]),
        ({"temperature": 1, "top_p": 0.6}, [0, 0.5, 0, 0.25]),
        ({"temperature": 1, "logit_bias": {1: -100}}, [0.1, 0, 0.15, 0.25]),
        ({"temperature": 0}, [0, 1, 0, 0]),
    ],
)
def test_draws_follow_the_distribution(options, weights):
    counts = Counter(sample(LOGITS, Sampling(1, seed=seed, **options), []) for seed in range(1500))
    assert set(counts) == {token for token, weight in enumerate(weights) if weight}
    assert [counts[token] / 1500 for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.04)


def test_penalties_count_generated_tokens():
    assert sample(LOGITS, Sampling(1, presence_penalty=0.5), [1, 1]) == 1
    assert sample(LOGITS, Sampling(1, frequency_penalty=0.5), [1, 1]) == 3
    assert sample(LOGITS, Sampling(1, presence_penalty=1), [1]) == 3
