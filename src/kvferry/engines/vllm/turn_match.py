"""How much of a turn's offer prefill can use for a prompt."""

from collections.abc import Sequence
from typing import Any

from kvferry.engines.ticket import Ticket
from kvferry.engines.vllm import prefixes
from kvferry.engines.vllm.groups import KVCacheGroup, can_step_back, common_block_size


def num_loadable(request: Any, ticket: Ticket, groups: Sequence[KVCacheGroup], vllm_config: Any) -> int:
    """The whole offer if the prompt continues it, or else the whole blocks that the two share.

    Windows and state hold only the offer's end, so they come whole or not at all. A last token is left to sample from.
    """
    num_tokens = min(prefixes.num_shared(request, ticket, vllm_config), request.num_prompt_tokens - 1)
    if num_tokens == ticket.num_tokens:
        return num_tokens
    if not can_step_back(groups):
        return 0
    block_size = common_block_size(groups)
    num_tokens -= num_tokens % block_size
    # An item's tokens may attend to each other both ways, so none is cut in two.
    for position in sorted((feature.mm_position for feature in request.mm_features), key=lambda p: -p.offset):
        if position.offset < num_tokens < position.offset + position.length:
            num_tokens = position.offset - position.offset % block_size
    return int(num_tokens)
