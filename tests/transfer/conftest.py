import logging
from contextlib import ExitStack, suppress
from functools import cache

import pytest

import kvferry as kf
from kvferry.backends.nixl.agent import Agent
from tests.transfer.process import Process
from tests.transfer.rig import Rank, until
from tests.transfer.tap import Tap

_LIBRARIES = [pytest.param(name, marks=pytest.mark.slow) for name in ("nixl", "ucx")]


@pytest.fixture(autouse=True)
def nixl_before_ucxx(request):
    """NIXL and UCXX each bring a copy of UCX, and every test that loads UCXX has "ucx" in its name.

    If UCXX's copy is loaded first, a peer's death later crashes the process in `ucs_rcache_region_invalidate`.
    """
    if "ucx" in request.node.name:
        _load_nixl()


@cache
def _load_nixl():
    with suppress(kf.BackendError):
        Agent("UCX", True, None).close()


@pytest.fixture(params=["shm", "staged", "tcp", *_LIBRARIES])
def backend(request):
    if reason := _why_not(request.param):
        pytest.skip(reason)
    return request.param


@cache
def _why_not(backend):
    try:
        Rank(backend).ferry.close()
    except kf.BackendError as error:
        if backend not in ("nixl", "ucx"):
            raise
        return str(error)


@pytest.fixture(autouse=True)
def no_swallowed_exception(caplog):
    """The event loop survives a callback that raises, and only logs it."""
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.exc_info] == []


@pytest.fixture
def log(caplog):
    caplog.set_level(logging.DEBUG, "kvferry")
    return caplog


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def rank(stack):
    def make(*arguments, **options):
        rank = Rank(*arguments, **options)
        stack.enter_context(rank.ferry)
        return rank

    return make


@pytest.fixture
def pair(rank):
    return lambda *arguments, **options: (rank(*arguments, **options), rank(*arguments, **options))


@pytest.fixture
def instance(rank):
    def make(backend="shm", tp=2, attention_dp=False, **options):
        topology = kf.Topology(tp=tp, attention_dp=attention_dp)
        ranks = [rank(backend, topology, **options)]
        ranks += [rank(backend, topology, number, ranks[0].address, **options) for number in range(1, tp)]
        until(lambda: all(len(rank.ferry.dump()["ranks"]) == tp for rank in ranks))
        return ranks

    return make


@pytest.fixture
def process(stack):
    def make(**options):
        child = Process(**options)
        stack.callback(child.kill)
        return child

    return make


@pytest.fixture
def tap(monkeypatch):
    return Tap(monkeypatch)
