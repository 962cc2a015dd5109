"""What the command line adds to a serving file."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from kvferry import TransceiverConfig
from kvferry.config import environment_settings
from kvferry.deployment.description import ROLES, Deployment, Setting, Side
from kvferry.deployment.model import Model
from kvferry.deployment.schema import Reader
from kvferry.deployment.serving_keys import Servers
from kvferry.engines.transformers.settings import ModelSource
from kvferry.errors import UsageError
from kvferry.models.model_config import ModelConfig
from kvferry.models.resolve import geometry_of, load_config

DRAIN_TIMEOUT_S = 25  # Kubernetes kills after 30
STEP_TIMEOUT_S = 300  # as in vLLM and SGLang, whose first step may compile kernels
_API_FLAGS = ("--chat-template", "--reasoning-parser", "--tool-call-parser", "--enable-auto-tool-choice")


@dataclass(frozen=True)
class Options:
    deployment: Deployment
    deployment_arguments: tuple[str, ...]
    """The flags from which it was read, for workers to read it again. Empty for the defaults."""
    model: str
    engine: str
    device: str
    attach: bool = False
    api_key: str | None = field(default=None, repr=False)
    engine_arguments: tuple[str, ...] = ()
    """Appended to the command of each vLLM or SGLang worker."""
    role: str | None = None
    """That of the only worker to start. The other side may then run another engine."""
    kv_port: int | None = None
    """That of the first rank. The others' count up from it."""
    drain_timeout_s: int = DRAIN_TIMEOUT_S
    step_timeout_s: int = STEP_TIMEOUT_S

    @property
    def own_sides(self) -> list[Side]:
        """Those whose settings this command must honour."""
        return [side for side in self.deployment.running_sides if self.role in (None, side.role)]

    @property
    def sections(self) -> dict[str, Servers]:
        """Role -> its servers, for the roles that have any."""
        return {side.role: side.servers for side in self.deployment.running_sides}

    @property
    def disaggregated(self) -> bool:
        return "context" in self.sections

    @property
    def served_name(self) -> str:
        """What clients call the model."""
        names = (self.value(role, "served_model_name") for role in reversed(ROLES))
        return str(next(filter(None, names), self.model))

    @cached_property
    def model_config(self) -> ModelConfig | None:
        """The model's config.json, read on first use. None if it cannot be had, as on a host that only prints."""
        try:
            return load_config(self.model)
        except UsageError:
            return None

    def model_of(self, side: Side) -> Model | None:
        """None if there is no config, or if kvferry cannot work out its cache, which the engine may still run."""
        if self.model_config is None:
            return None
        with suppress(UsageError):
            return side.model(self.model_config)
        with suppress(UsageError):  # The side's dtype may not suit the model, which the engine's rules then say.
            return Model(self.model_config, geometry_of(self.model_config))
        return None

    def check_model(self, reader: Reader, side: Side, model: Model | None) -> list[str]:
        """What holds for every engine's command. Returns notices; errors go to `reader`."""
        if model is None:
            return [f"the cache of {self.model} is not known here, so the flags are not checked against it"]
        if side.servers.pp_partition and sum(side.servers.pp_partition) != model.geometry.layers:
            reader.error(side.path_of("pp_partition"), f"must add up to the model's {model.geometry.layers} layers")
        return [f"warning: {self.model} is a preset, which has no weights; pass --model"] if model.is_preset else []

    def settings(self, role: str) -> dict[str, Setting]:
        """By key, all that the user wrote and that applies to one role."""
        return self.deployment.settings | self.deployment.sides[role].settings

    def value(self, role: str, key: str) -> object:
        """None where the user does not say."""
        setting = self.settings(role).get(key)
        return setting.value if setting else None

    def api_flags(self, side: Side) -> dict[str, object]:
        """Those of a side's own that shape its engine's API. They count only where requests are relayed to it."""
        engines = {other.ENGINE.lower() for other in self.deployment.running_sides}
        if engines not in ({"vllm"}, {"sglang"}) or not (self.attach or self.engine in engines):
            return {}
        return {flag: side.settings[flag].value for flag in _API_FLAGS if flag in side.settings}

    def model_identity(self, role: str) -> str | None:
        return self.deployment.sides[role].model_identity

    def transceiver_config(self, role: str, host: str) -> TransceiverConfig:
        """That of a worker whose HTTP server listens on `host`."""
        host = environment_settings().get("host", host)
        return self.deployment.transceiver_config(self.deployment.sides[role], host, self.kv_port or 0)

    def transfer_settings(self, role: str, host: str) -> dict[str, object]:
        """Those of a vLLM or SGLang worker that differ from kvferry's defaults, and that it does not inherit."""
        config, inherited = self.transceiver_config(role, host), environment_settings()
        changed = {
            name: value
            for name, value in vars(config).items()
            if value != getattr(TransceiverConfig, name) and name not in inherited
        }
        if model_identity := self.model_identity(role):
            changed["model_identity"] = model_identity
        return changed

    def source(self, role: str) -> ModelSource:
        revision = self.value(role, "revision")
        return ModelSource(self.model, str(revision) if revision else None, self.sections[role].trust_remote_code)
