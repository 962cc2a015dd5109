"""A checked config: what a sweep needs in order to run. The field names are the keys of the stored sweep.json."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import product
from operator import attrgetter

from msgspec import Struct
from msgspec.structs import asdict

from kvferry.deployment.nixl_plugin import BACKENDS_WITH_PLUGIN, DEFAULT_PLUGIN, PLUGIN_VARIABLE, plugin_name
from kvferry.models.geometry import Geometry
from kvferry.tools.synthetic.sharding import ShardingSpec

ROLES = ("context", "generation")


class Workload(Struct, frozen=True):
    """What every cell moves. Results are comparable only within one workload."""

    geometry: Geometry
    context: ShardingSpec
    generation: ShardingSpec
    memory: str
    staging_mb: int | None
    requests: int
    warmups: int

    def side(self, role: str) -> ShardingSpec:
        return self.context if role == "context" else self.generation

    @property
    def ranks(self) -> list[tuple[str, int]]:
        """Each role with each of its ranks, the context side first."""
        return [(role, rank) for role in ROLES for rank in self.side(role).ranks]


@dataclass(frozen=True)
class EnvironmentSet:
    name: str
    env: dict[str, str] = field(default_factory=dict)


class Cluster(Struct, frozen=True):
    """How to run under Slurm. An empty string is a setting that is not in use."""

    options: tuple[tuple[str, ...], ...]
    """The words of each #SBATCH line."""
    python: str
    """An interpreter with kvferry that the nodes can run outside the container."""
    image: str = ""
    mounts: str = ""
    repo: str = ""
    wheel: str = ""
    job_s: int = 0
    """The job's time limit, or 0 if it has none."""


class Plan(Struct, frozen=True):
    workload: Workload
    backends: tuple[str, ...]
    """A name may end in a NIXL plugin, as in `nixl:LIBFABRIC`."""
    lengths: tuple[int, ...]
    sets: tuple[EnvironmentSet, ...]
    cell_s: float
    sweep_s: float
    """The time limit for all cells of one set, over all rounds."""
    proto_info: str | None
    """The value for UCX_PROTO_INFO."""
    cluster: Cluster | None
    rounds: int = 1
    """The launches among which each cell's requests are shared."""

    def cells(self) -> list[tuple[EnvironmentSet, str, int]]:
        return list(product(self.sets, self.backends, self.lengths))

    def launches(self, round_number: int) -> list[tuple[EnvironmentSet, str]]:
        """Each set with each backend, in that round's order. Rounds count from 1.

        Every second round runs the one before it backwards, and then the order turns by one place. So neither a
        steady drift nor a place in the order favours anyone.
        """
        order = deque((env_set, backend) for backend in self.backends for env_set in self.sets)
        order.rotate(-((round_number - 1) // 2))
        return list(order if round_number % 2 else reversed(order))

    def differences(self, other: "Plan") -> list[str]:
        """Why the two plans' results are not comparable. A geometry's notes on where it came from do not count."""
        ours, theirs = (asdict(plan.workload) for plan in (self, other))
        for fields in (ours, theirs):
            fields["geometry"] = attrgetter("name", "layers", "groups")(fields["geometry"])
        found = [f"{name} differs" for name in ours if ours[name] != theirs[name]]
        if (self.cluster is None) != (other.cluster is None):
            found.append("only one of them is --local")
        return found


def swept_variables(sets: Iterable[EnvironmentSet]) -> set[str]:
    """The variables that no set inherits from outside."""
    return {"UCX_TLS"}.union(*(env_set.env for env_set in sets))


def join_backend(name: str, plugin: str) -> str:
    """An entry of `Plan.backends`. Without a plugin, each set chooses one."""
    return f"{name}:{plugin}" if plugin else name


def split_backend(backend: str) -> tuple[str, str]:
    name, _, plugin = backend.partition(":")
    return name, plugin


def plugin_of(backend: str, env_set: EnvironmentSet) -> str:
    """The `nixl_plugin` that a backend runs with in a set."""
    name, plugin = split_backend(backend)
    if name not in BACKENDS_WITH_PLUGIN:
        return DEFAULT_PLUGIN
    return plugin or plugin_name(env_set.env.get(PLUGIN_VARIABLE) or DEFAULT_PLUGIN)


def label(backend: str) -> str:
    """A combination's name: backend/runtime."""
    return f"{backend.upper()}/kvferry"
