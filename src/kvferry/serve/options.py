"""What the command line adds to a serving file."""

from dataclasses import dataclass, field
from pathlib import Path

from kvferry.deployment.deployment import Deployment
from kvferry.deployment.serving_keys import Servers
from kvferry.engines.transformers.settings import Source

ROLES = ("context", "generation")
_OLD_DTYPE_KEYS = ("kv_cache_dtype", "pytorch_backend_config.kv_cache_dtype")


@dataclass(frozen=True)
class Options:
    deployment: Deployment
    config: Path | None
    model: str
    engine: str
    device: str
    attach: bool = False
    api_key: str | None = field(default=None, repr=False)
    vllm_arguments: tuple[str, ...] = ()

    @property
    def sections(self) -> dict[str, Servers]:
        """Role -> its servers, for the roles that have any."""
        both = zip(ROLES, (self.deployment.context, self.deployment.generation), strict=True)
        return {role: servers for role, servers in both if servers.num_instances}

    @property
    def disaggregated(self) -> bool:
        return "context" in self.sections

    @property
    def served_name(self) -> str:
        """What clients call the model."""
        names = (self.value(role, "served_model_name") for role in reversed(ROLES))
        return str(next(filter(None, names), self.model))

    def written(self, role: str) -> dict[str, tuple[str, object]]:
        """Key -> its path in the file and its value, for what the file says that applies to one role."""
        others = tuple(f"{other}_servers" for other in ROLES if other != role)
        keys = (self.deployment.given | self.deployment.inert).items()
        written = {
            path.removeprefix(f"{role}_servers.").partition("[")[0]: (path.partition("[")[0], value)
            for path, value in keys
            if not path.startswith(others)
        }
        for key in _OLD_DTYPE_KEYS:
            if (old := written.pop(key, None)) and old[1] != "auto":
                written["kv_cache_config.dtype"] = old
        return written

    def value(self, role: str, key: str) -> object:
        """None where the file does not say."""
        return self.written(role).get(key, ("", None))[1]

    def source(self, role: str) -> Source:
        revision = self.value(role, "revision")
        return Source(self.model, str(revision) if revision else None, self.sections[role].trust_remote_code)
