"""Which ranks a worker tries, when it is asked for its KV path."""

import asyncio

import pytest

from kvferry import TransceiverConfig
from kvferry.engines.kv_path import Question, find_unreachable
from kvferry.serve.http import bind


@pytest.mark.parametrize("has_list", [False, True])
def test_allowed_sources_need_list_only_the_rank_that_requests_name(has_list):
    with bind("127.0.0.1", 0) as a, bind("127.0.0.1", 0) as b, bind("127.0.0.1", 0) as c:
        named, listed, unlisted = (f"127.0.0.1:{closed.getsockname()[1]}" for closed in (a, b, c))
        config = TransceiverConfig(allowed_sources=[listed] if has_list else None)
        found = asyncio.run(find_unreachable(Question([named], [listed, unlisted, "no address"]), config))
    assert ("allowed_sources" if has_list else "refused") in found[named]
    assert "refused" in found[listed]
    assert found.keys() == {named, listed, "no address"} | (set() if has_list else {unlisted})
