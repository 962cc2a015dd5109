"""srt-slurm recipes.

Schema 1 spreads a side over `backend.<engine>_config.prefill`, `backend.prefill_environment` and
`resources.prefill_workers`. Schema 2 has it all under `roles.prefill`. A file of variants has a recipe under `base`.
"""

import os
from dataclasses import dataclass, replace

from kvferry.deployment.engines import ENGINES
from kvferry.deployment.formats.values import Node, left_out
from kvferry.deployment.schema import Reader
from kvferry.deployment.section import Outline, Section
from kvferry.deployment.serving_keys import Service

_READ = ("name", "schema", "model", "identity", "resources", "backend", "engine", "roles", "environment")
_ROLE_KEYS = ("args", "workers", "env", "extra_args", "engine")
_BACKEND_KEYS = (
    "type",
    *(f"{engine}_config" for engine in ENGINES),
    *(f"{mode}_{part}" for mode in ("prefill", "decode", "aggregated") for part in ("environment", "extra_args")),
)


@dataclass(frozen=True)
class _Role:
    """Where either schema keeps the parts of one side."""

    settings: Node
    workers: Node
    environment: Node
    extra_arguments: Node

    @property
    def has_workers(self) -> bool:
        if self.workers.value is None:
            return self.settings.value is not None
        return self.workers.value != "0"


def matches(document: dict[str, object]) -> bool:
    return any(key.lower() in ("backend", "roles", "base") and isinstance(document[key], dict) for key in document)


def outline(reader: Reader, document: dict[str, object]) -> Outline:
    top = Node(reader, document)
    if top["base"].value is None:
        return _recipe(top)
    base = _recipe(top["base"])
    variants = [key for key in document if "override_" in key.lower()]
    if not variants:
        return base
    warning = f"warning: only the base recipe is read, and none of its variants: {', '.join(variants)}"
    return replace(base, notices=(warning, *base.notices))


def _recipe(top: Node) -> Outline:
    engine = _engine(top)
    top["roles"].refuse_other_keys("prefill", "decode", "agg")
    top["backend"][f"{engine}_config"].refuse_other_keys("prefill", "decode", "aggregated")
    prefill, decode, aggregated = (_role(top, engine, name) for name in ("prefill", "decode", "agg"))
    unread = _unread_keys(top, engine)
    notices: tuple[str, ...] = ()
    if aggregated.has_workers and not (prefill.has_workers or decode.has_workers):
        notices += ("warning: the recipe is aggregated, so no cache moves; its workers count as generation",)
        decode = aggregated
    elif aggregated.settings.value is not None:
        unread.append(aggregated.settings.path)
    if decode.workers.value == "0":
        top.reader.error(decode.workers.path, "must be at least 1")
    elif not decode.has_workers:
        top.reader.error(decode.settings.path, "is missing")
    notices += left_out(unread)

    sections = {}
    for role, parts in (("context", prefill), ("generation", decode)):
        if parts.has_workers and parts.settings.value is None:
            notices += (f"warning: {parts.settings.path} is missing, so one rank with default settings stands in",)
        if parts.extra_arguments.value:
            notices += (f"warning: {parts.extra_arguments.path} is not read; if it changes the cache, move it to keys",)
        variables = parts.environment.mapping() | top["environment"].mapping()
        sections[role] = Section(
            role,
            engine,
            parts.settings.path,
            parts.settings.mapping(),
            num_instances=parts.workers.num_workers() if parts.has_workers else 0,
            environment={name: str(value or "") for name, value in variables.items()},
            in_recipe=True,
        )
    return Outline(sections, Service(_model(top)), notices=notices, benchmark_tokens=top["benchmark"]["isl"].number())


def _unread_keys(top: Node, engine: str) -> list[str]:
    """Their paths. A slip for a key that is read is an error, since the defaults would take its place."""
    top["resources"].refuse_slips("prefill_workers", "decode_workers", "agg_workers")
    unread = top.other_keys(*_READ) + top["backend"].other_keys(*_BACKEND_KEYS)
    for name in top["roles"].mapping():
        unread += top["roles"][name.lower()].other_keys(*_ROLE_KEYS)
    for name in ENGINES:
        settings = top["backend"][f"{name}_config"]
        if settings.value is not None and name != engine:
            unread.append(settings.path)
    return unread


def _engine(top: Node) -> str:
    named = top["engine"]
    if named.value is None:
        named = top["backend"]["type"]
    elif isinstance(named.value, dict):
        named = named["type"]
    configured = [name for name in ENGINES if top["backend"][f"{name}_config"].value is not None]
    # srt-slurm began as a launcher for SGLang, which is still its default.
    engine = (named.text() or next(iter(configured), "sglang")).lower()
    if engine not in ENGINES:
        top.reader.error(named.path, f"must be one of {', '.join(ENGINES)}, but is {engine!r}")
        return next(iter(configured), "trtllm")
    if configured and engine not in configured:
        top.reader.error(named.path, f"is {engine}, but the settings are under {configured[0]}_config")
    return engine


def _role(top: Node, engine: str, name: str) -> _Role:
    role, backend = top["roles"][name], top["backend"]
    mode = "aggregated" if name == "agg" else name
    settings = backend[f"{engine}_config"][mode]
    if role.value is not None:
        if role["engine"].value not in (None, engine):
            top.reader.error(role["engine"].path, "is not supported; describe the side with --context or --generation")
        if settings.value is not None:
            top.reader.error(settings.path, f"describes the same workers as {role.path}; keep one of them")
        workers = role["workers"] if role["workers"].value is not None else replace(role["workers"], value="1")
        return _Role(role["args"], workers, role["env"], role["extra_args"])
    workers = top["resources"][f"{name}_workers"]
    return _Role(settings, workers, backend[f"{mode}_environment"], backend[f"{mode}_extra_args"])


def _model(top: Node) -> str | None:
    """`model.path` is a hub id after `hf:`, a folder, or an alias that only the cluster knows."""
    path = top["model"]["path"].text()
    if path and (path.startswith("hf:") or os.path.isdir(path)):
        return path.removeprefix("hf:")
    return top["identity"]["model"]["repo"].text() or path
