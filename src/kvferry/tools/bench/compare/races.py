"""Who races whom, and by how much kvferry is meant to win."""

import logging
from collections.abc import Iterator
from importlib.util import find_spec

from kvferry.backends.context import chunk_bytes
from kvferry.backends.nixl.agent import package
from kvferry.errors import KVFerryError
from kvferry.tools.bench.cases import CASES, LLAMA, Case
from kvferry.tools.bench.compare import mooncake
from kvferry.tools.bench.compare.course import Course, Result, race
from kvferry.tools.bench.compare.namespace import isolate
from kvferry.tools.bench.compare.nixl_direct import nixl_direct
from kvferry.tools.bench.compare.nixl_gather import nixl_gather
from kvferry.tools.bench.figure import Figure
from kvferry.tools.bench.rig import MIB, Rig
from kvferry.tools.synthetic.sharding import ShardingSpec

log = logging.getLogger("kvferry")

KIB = 1024
_LARGE = {
    f"block{block}": Case(LLAMA, ShardingSpec(block=block), ShardingSpec(block=block)) for block in (512, 2048, 8192)
}
"""`same` with fragments of 1, 4 and 16 MiB. They run with it."""
_DIRECT_FROM = 32 * KIB


def compare(rig: Rig) -> Iterator[Figure]:
    """Each figure is kvferry's speed as a multiple of another contender's."""
    package()
    settings = rig.settings
    cases: dict[str, Case] = {}
    for name in settings.cases:
        cases |= {name: CASES[name]} | (_LARGE if name == "same" else {})
    usual_mb = 1024 if settings.on_gpu else 256
    nbytes = (settings.size_mb or usual_mb) * MIB
    for name, case in cases.items():
        if name not in _LARGE or case.geometry.nbytes(case.sender.block) <= nbytes:
            course = Course(case, case.request(nbytes), settings.device)
            yield from _against_nixl(rig, course, _Judge(name, course, nbytes == usual_mb * MIB))
    if "same" in cases and not settings.on_gpu:
        course = Course(cases["same"], cases["same"].request(nbytes), settings.device)
        yield from _over_tcp(rig, course, _Judge("same", course, nbytes == usual_mb * MIB))


class _Judge:
    def __init__(self, case: str, course: Course, has_targets: bool) -> None:
        self._case, self._has_targets = case, has_targets
        sizes = course.fragments()[:, -1]
        self._nbytes, self.fragment = int(sizes.sum()), int(sizes.min())

    def __call__(self, ours: Result, other: Result, at_least: float | None = None) -> Figure:
        detail: dict[str, float | str] = {
            "fragment_bytes": self.fragment,
            "gb_s": self._nbytes / ours.seconds / 1e9,
            "peer_gb_s": self._nbytes / other.seconds / 1e9,
            "via": ours.settings,
            "peer_settings": other.settings,
        }
        name, target = f"{self._case}, {ours.name} / {other.name}", at_least if self._has_targets else None
        return Figure(name, other.seconds / ours.seconds, "x", at_least=target, detail=detail)


def _against_nixl(rig: Rig, course: Course, judge: _Judge) -> Iterator[Figure]:
    on_gpu, fragment = rig.settings.on_gpu, judge.fragment
    local, staged = _kvferry(rig, course, "cuda_ipc" if on_gpu else "shm"), _kvferry(rig, course, "nixl")
    peer = nixl_direct(rig, course)
    if on_gpu:
        yield judge(local, peer, 50 if fragment <= 32 * KIB else 1.3)
        yield judge(staged, peer, 5 if fragment <= 32 * KIB else None)
    else:
        yield judge(local, peer, 10 if fragment <= 4 * KIB else 2)
        yield judge(staged, peer, 20 if fragment <= 256 else 3 if fragment <= 4 * KIB else None)
    if find_spec("torch"):
        gather = nixl_gather(rig, course, chunk_bytes(rig.settings.config, on_gpu))
        yield judge(staged, gather, 1 if on_gpu else None)
    else:
        log.warning("gather + NIXL + scatter is left out: pip install torch")
    if fragment >= _DIRECT_FROM:
        yield judge(_kvferry(rig, course, "nixl", direct=True), staged)


def _over_tcp(rig: Rig, course: Course, judge: _Judge) -> Iterator[Figure]:
    try:
        isolate(rig)
        obstacle = rig.sender.call(mooncake.obstacle) or rig.receiver.call(mooncake.obstacle)
    except KVFerryError as error:
        rig.close()
        obstacle = str(error)
    ours = _kvferry(rig, course, "tcp")
    yield judge(ours, nixl_direct(rig, course, tcp=True), 2)
    if obstacle:
        log.warning("Mooncake is left out: %s", obstacle)
    else:
        yield judge(ours, mooncake.mooncake(rig, course), 2)
    rig.close()


def _kvferry(rig: Rig, course: Course, backend: str, direct: bool = False) -> Result:
    """Timed from `receive` to DONE, so with planning and all messages. It leaves the pools open for the peers."""
    rig.open(course.case, course.request, backend=backend, direct=direct)
    (outcome,) = rig.transfer(course.request)[1]
    seconds = race(rig, course, lambda: rig.transfer(course.request)[0])
    return Result(f"{backend} with direct" if direct else backend, seconds, outcome.transport or "")
