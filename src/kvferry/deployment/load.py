"""Reads a deployment from a file, from a description of each side, or from both."""

from dataclasses import replace
from pathlib import Path

from kvferry.allowed_sources import AllowedSources
from kvferry.deployment.description import ROLES, ROUTING_KEYS, Deployment, Side
from kvferry.deployment.engines import read_side
from kvferry.deployment.formats import outline_of
from kvferry.deployment.formats.one_side import section_of
from kvferry.deployment.nixl_plugin import choose_plugin
from kvferry.deployment.schema import Reader
from kvferry.deployment.section import Outline, Section
from kvferry.deployment.transfer_backend import choose_backend
from kvferry.deployment.turns import check_turn_settings, turn_warnings
from kvferry.deployment.yaml_file import load_yaml
from kvferry.errors import UsageError


def load_deployment(
    path: Path | None,
    backend: str | None = None,
    context: str | None = None,
    generation: str | None = None,
    nixl_plugin: str | None = None,
) -> Deployment:
    """Raises one UsageError that lists all the problems.

    `context` and `generation` are each a worker's own file or its command line, and replace the worker's settings in
    `path`. With none of the three, there is one worker of each kind. `backend` and `nixl_plugin` override the
    sides' own.
    """
    arguments = {role: text for role, text in zip(ROLES, (context, generation), strict=True) if text is not None}
    if path is None and len(arguments) == 1:
        raise UsageError("with no file, give both --context and --generation")
    reader = Reader()
    if path is None:
        outline = Outline({role: Section(role, "trtllm", f"{role}_servers", {}) for role in ROLES})
    else:
        outline = outline_of(reader, load_yaml(path))
    separate = {role: section_of(role, text) for role, text in arguments.items()}

    sides, notices = {}, list(outline.notices)
    notices += [notice for section in separate.values() for notice in section.notices]
    for role in ROLES:
        absent = Section(role, "trtllm", f"{role}_servers", {}, num_instances=int(role in separate))
        side = read_side(reader, outline.sections.get(role, absent))
        if role in separate:
            side = _with_workers(side, read_side(reader, separate[role]), notices)
        _check_allowed_sources(reader, side)
        check_turn_settings(reader, side)
        sides[role] = side
        notices += side.notices
    if "generation" not in outline.sections | separate:
        reader.error("generation_servers", "is missing; for the file of one worker, use --context and --generation")
    elif not sides["generation"].servers.num_instances:
        reader.error(sides["generation"].path_of("num_instances"), "must be at least 1 worker")
    running = [side for side in sides.values() if side.servers.num_instances]
    notices += turn_warnings(running)
    chosen, backend_notices = choose_backend(reader, running, backend)
    plugin = choose_plugin(reader, running, chosen, nixl_plugin, is_backend_overridden=bool(backend))

    models = list(dict.fromkeys(section.model for section in separate.values() if section.model))
    if len(models) > 1:
        notices.append(f"warning: the sides name different models, {' and '.join(models)}; one is used for both")
    if models and outline.service.model not in (None, *models):
        notices.append(f"warning: the file's model, {outline.service.model}, gives way to {models[0]} on both sides")
    service = replace(outline.service, model=models[0]) if models else outline.service
    source = str(path) if path and not separate else "the deployment"
    reader.finish(source)
    return Deployment(
        source=source,
        service=service,
        settings=outline.settings,
        sides=sides,
        backend=chosen,
        backend_notices=backend_notices,
        nixl_plugin=plugin.name,
        plugin_notices=plugin.notices,
        is_plugin_inherited=plugin.is_inherited,
        notices=tuple(dict.fromkeys(notices)),
        benchmark_tokens=outline.benchmark_tokens,
    )


def _check_allowed_sources(reader: Reader, side: Side) -> None:
    try:
        AllowedSources(side.servers.cache_transceiver_config.allowed_sources or ())
    except UsageError as error:
        reader.error(side.path_of("cache_transceiver_config.allowed_sources"), str(error))


def _with_workers(routed: Side, workers: Side, notices: list[str]) -> Side:
    """`workers`, with the count, the addresses and the router that the file gives to their side."""
    replaced = sorted({setting.name.partition(".")[0] for setting in routed.worker_settings()})
    if replaced:
        notices.append(f"--{workers.role} replaces the file's settings of those workers: {', '.join(replaced)}")
    routing = {key: setting for key, setting in routed.settings.items() if key.partition(".")[0] in ROUTING_KEYS}
    if not routing and routed.servers.num_instances == 1:
        return workers
    servers = replace(workers.servers, **{key: getattr(routed.servers, key) for key in ROUTING_KEYS})
    return replace(workers, servers=servers, settings=workers.settings | routing)
