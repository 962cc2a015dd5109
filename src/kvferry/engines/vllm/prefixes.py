"""How a later prompt finds the tokens that it shares with a turn's offer, from the offer's ticket alone.

The ticket has a digest of each of many prefixes. The offer's id salts them, so no collision can be prepared.
"""

import hashlib
import itertools
import math
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np

from kvferry.engines.ticket import Ticket
from kvferry.engines.vllm import media
from kvferry.engines.vllm.identity import prompt_context

_DIGEST_BYTES = 8
_MIN_STRIDE = 16
_MAX_DIGESTS = 2048


def digest(request: Any, id: str, num_tokens: int, vllm_config: Any) -> bytes:
    """The `prefixes` of a ticket for the request's first `num_tokens` tokens."""
    return b"".join(_digests(request, id, _ends(num_tokens), vllm_config))


def num_shared(request: Any, ticket: Ticket, vllm_config: Any) -> int:
    """The length of the longest of the ticket's prefixes that the request's prompt begins with."""
    ends = [end for end in _ends(ticket.num_tokens) if end <= request.num_prompt_tokens]
    theirs, num_tokens = ticket.prefixes or b"", 0
    for index, ours in enumerate(_digests(request, ticket.id, ends, vllm_config)):
        if ours != theirs[index * _DIGEST_BYTES : (index + 1) * _DIGEST_BYTES]:
            break
        num_tokens = ends[index]
    return num_tokens


def _ends(num_tokens: int) -> list[int]:
    stride = _MIN_STRIDE
    while math.ceil(num_tokens / stride) > _MAX_DIGESTS:
        stride *= 2
    return [*range(stride, num_tokens, stride), num_tokens]


def _digests(request: Any, id: str, ends: list[int], vllm_config: Any) -> Iterator[bytes]:
    context = id, request.cache_salt, prompt_context(request, request.num_prompt_tokens)
    chain = hashlib.blake2b(repr(context).encode(), digest_size=_DIGEST_BYTES)
    tokens = np.asarray(request.all_token_ids[: max(ends, default=0)], dtype="<i8")
    features = sorted(request.mm_features, key=lambda feature: -feature.mm_position.offset)
    for start, end in itertools.pairwise([0, *ends]):
        chain.update(tokens[start:end].tobytes())
        while features and features[-1].mm_position.offset < end:
            feature = features.pop()
            # A number says nothing of an item's contents, so nothing matches from there on.
            name = secrets.token_hex() if media.numbers_media(vllm_config) else feature.identifier
            chain.update(repr((feature.mm_position.offset, name)).encode())
        yield chain.digest()
