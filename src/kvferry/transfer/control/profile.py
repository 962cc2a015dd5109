"""Who a rank is, and whether it can work with a peer."""

from collections import Counter
from functools import cache
from importlib import metadata
from typing import Annotated, Any

from msgspec import Meta, Struct, structs

from kvferry.cache.layout import CacheLayout
from kvferry.cache.page_table import PageTable
from kvferry.cache.topology import Topology
from kvferry.config import TransceiverConfig
from kvferry.errors import PeerIncompatibleError, UsageError
from kvferry.planning.describer import CacheDescriber
from kvferry.planning.matching import require_equal
from kvferry.planning.rank_info import RankInfo
from kvferry.planning.registry import candidates
from kvferry.planning.selection import accept
from kvferry.transfer.control.address import host_and_port

PROBE = "probe"
FEATURES = frozenset({PROBE})
"""The additions to wire protocol 2 that this release knows."""


class Profile(Struct):
    """All that a peer needs to know of a rank. It crosses as a map, and names that are not known are ignored.

    A rank uses an addition to the protocol only with a peer that lists it in `features`. One whose own profile would be
    misread without an addition lists that in `requires`, and a peer that does not know it refuses the rank.
    """

    address: Annotated[str, Meta(max_length=2000)]
    model: str
    architecture: str | None
    facts: dict[str, Any]
    topology: Topology
    rank: Annotated[int, Meta(ge=0)]
    layout: CacheLayout
    planners: dict[str, bytes]
    describer_id: str
    backend: str
    bounded_replay_on_generation: bool
    checksums: bool
    timeout_s: Annotated[float, Meta(gt=0)]
    features: frozenset[str] = frozenset()
    requires: frozenset[str] = frozenset()
    name: Annotated[str, Meta(max_length=200)] | None = None
    version: Annotated[str, Meta(max_length=200)] | None = None  # of kvferry. This and the rest are for a probe.
    on_gpu: bool = False
    draining: bool = False
    direct: bool = False
    nixl_plugin: Annotated[str, Meta(max_length=200)] = "UCX"

    def __post_init__(self) -> None:
        if self.rank >= self.topology.size:
            raise UsageError(f"rank {self.rank} is outside {self.topology}, which has {self.topology.size} ranks")
        if self.name and not self.name.isprintable():
            raise UsageError(f"the name {self.name!r} is not printable")

    @property
    def label(self) -> str:
        """What logs and metrics call the rank. Unlike its address, it can stay the same over a restart."""
        return self.name or host_and_port(self.address)

    @property
    def title(self) -> str:
        """For a message that needs the address too."""
        return f"{self.name} ({self.address})" if self.name else self.address

    def rank_info(self) -> RankInfo:
        return RankInfo(
            self.layout,
            model=self.model,
            topology=self.topology,
            rank=self.rank,
            architecture=self.architecture,
            facts=self.facts,
            name=self.address,
        )


@cache
def _version() -> str | None:
    try:
        return metadata.version("kvferry")
    except metadata.PackageNotFoundError:
        return None


def check_table(table: PageTable, topology: Topology) -> None:
    """What can be said against a table from its own rank alone."""
    alone = topology.size // topology.dp == topology.pp
    for group in table.layout.groups:
        group.stripe(topology)
        for buffer in group.buffers if alone else ():
            for axis in buffer.form.axes:
                if axis.size < axis.total:
                    raise UsageError(
                        f"buffer of {buffer}: its shard leaves a gap: it holds {axis.size} of {axis.total} on axis "
                        f"{axis.name!r}, and under {topology} no other rank holds the rest"
                    )


class Identity:
    def __init__(self, info: RankInfo, describer: CacheDescriber, config: TransceiverConfig) -> None:
        self.info, self.describer = info, describer
        self.planners = candidates(info, config.planner)
        self._num_connections: Counter[str] = Counter()  # by peer
        self.profile = Profile(
            address=info.name,
            model=info.model,
            architecture=info.architecture,
            facts=info.facts,
            topology=info.topology,
            rank=info.rank,
            layout=info.layout,
            planners={name: planner.describe() for name, planner in self.planners.items()},
            describer_id=describer.describer_id,
            backend=config.backend,
            bounded_replay_on_generation=config.bounded_replay_on_generation,
            checksums=config.checksums,
            timeout_s=float(config.timeout_s),
            features=FEATURES,
            name=config.name,
            version=_version(),
            direct=config.direct,
            nixl_plugin=config.nixl_plugin,
        )

    def accept(self, profile: Profile, peer: RankInfo) -> list[str]:
        """The planners that can serve this peer. Raises PeerIncompatibleError if there is none."""
        ours = self.profile
        self._num_connections[peer.name] += 1
        if unknown := profile.requires - FEATURES:
            raise PeerIncompatibleError(
                f"{profile.title} needs {', '.join(sorted(unknown))}: upgrade kvferry on {ours.title}"
            )
        try:
            require_equal("describer_id", self.info, ours.describer_id, peer, profile.describer_id)
            accepted = accept(self.info, self.planners, peer, profile.planners)
            fields = ["bounded_replay_on_generation"]
            if "auto" not in (ours.backend, profile.backend):
                fields.append("backend")
            for field in fields:
                require_equal(field, self.info, getattr(ours, field), peer, getattr(profile, field))
        except ValueError as error:
            raise PeerIncompatibleError(str(error)) from error
        return accepted

    def offering(self, planners: list[str]) -> Profile:
        return structs.replace(self.profile, planners={name: self.profile.planners[name] for name in planners})

    def forget(self, peer: RankInfo) -> None:
        """A connection to `peer` has ended. Planners hear of it once the last one has."""
        self._num_connections[peer.name] -= 1
        if self._num_connections[peer.name] > 0:
            return
        del self._num_connections[peer.name]
        for planner in self.planners.values():
            planner.forget_peer(peer)
