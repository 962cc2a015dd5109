"""`kvferry serve`"""

import os
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvferry.cli.notices import tell
from kvferry.errors import UsageError

if TYPE_CHECKING:
    from kvferry.deployment.description import Deployment
    from kvferry.serve.options import Options

_SIDE_HELP = "The {} workers' own file, or their `vllm serve ...` or `sglang serve ...` line in quotes."


class EngineName(StrEnum):
    transformers = "transformers"
    vllm = "vllm"
    sglang = "sglang"


class Role(StrEnum):
    context = "context"
    generation = "generation"


def command(
    invocation: typer.Context,
    config: Annotated[
        Path | None, typer.Option("--config", "-c", help="The serving file. Without one: a worker of each kind.")
    ] = None,
    context: Annotated[str | None, typer.Option(help=_SIDE_HELP.format("context"))] = None,
    generation: Annotated[str | None, typer.Option(help=_SIDE_HELP.format("generation"))] = None,
    model: Annotated[str | None, typer.Option(help="A hub id or a folder. Overrides the file's.")] = None,
    host: Annotated[str | None, typer.Option(help="Overrides the file's hostname, by default localhost.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Overrides the file's, by default 8000.")] = None,
    engine: Annotated[
        EngineName, typer.Option(help="What the workers run. Sides given as vLLM's or SGLang's flags set the default.")
    ] = EngineName.transformers,
    device: Annotated[str, typer.Option(help="For transformers: auto, cpu, cuda or cuda:N.")] = "auto",
    nixl_plugin: Annotated[
        str | None, typer.Option(help="NIXL's plugin, such as LIBFABRIC. Overrides the file's.")
    ] = None,
    attach: Annotated[bool, typer.Option("--attach", help="Use the workers that run at the file's urls.")] = False,
    role: Annotated[Role | None, typer.Option(help="Run just one worker, for a front end to attach to.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the workers' commands, and stop.")] = False,
    api_key: Annotated[str | None, typer.Option(envvar="KVFERRY_API_KEY", help="Require this bearer token.")] = None,
    max_requests: Annotated[
        int | None, typer.Option(min=1, help="Requests in flight, by default 256; further ones get 429.")
    ] = None,
    kv_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="The first rank's KV port. Further ranks count up from it.")
    ] = None,
    drain_timeout: Annotated[
        int | None, typer.Option(min=0, help="Seconds for requests to end after SIGTERM, by default 25.")
    ] = None,
    step_timeout: Annotated[
        int | None, typer.Option(min=1, help="Seconds after which a forward pass has hung, by default 300.")
    ] = None,
    access_log: Annotated[bool, typer.Option(help="Write a line for each request to standard error.")] = True,
    engine_arguments: Annotated[
        list[str] | None, typer.Argument(help="After --: more flags for vllm serve or sglang serve.")
    ] = None,
) -> None:
    """Start context workers, generation workers and an OpenAI-compatible front end."""
    from kvferry.engines import require

    require("serve", "aiohttp", "prometheus_client", "torch", "transformers")
    from kvferry.cli.plugin_trial import with_usable_plugin
    from kvferry.deployment.load import load_deployment
    from kvferry.engines.transformers.settings import check_device
    from kvferry.serve.access_log import configure as configure_access_log
    from kvferry.serve.drain import Drain, run_until_signalled
    from kvferry.serve.http import bind
    from kvferry.serve.launcher import run_service
    from kvferry.serve.options import DRAIN_TIMEOUT_S, STEP_TIMEOUT_S, Options
    from kvferry.serve.plan import plan
    from kvferry.serve.supervisor import LAUNCHED
    from kvferry.serve.validation import validate

    check_device(device)
    deployment = load_deployment(config, context=context, generation=generation, nixl_plugin=nixl_plugin)
    if not _was_given(invocation, "engine"):
        engine = _default_engine(deployment, role, attach)
    if engine_arguments and (engine == "transformers" or attach):
        raise UsageError(
            f"{engine_arguments[0]!r} is not expected: further arguments are for --engine vllm or sglang. See --help"
        )
    if device != "auto" and (engine != "transformers" or attach):
        raise UsageError("--device is for workers that the transformers engine starts")
    if attach and (role or dry_run):
        raise UsageError("--attach starts no worker, so it goes with neither --role nor --dry-run")
    if nixl_plugin and attach:
        raise UsageError("--attach starts no worker: give --nixl-plugin to each worker where it starts")
    if nixl_plugin and not deployment.context.num_instances:
        raise UsageError("--nixl-plugin has no effect: there are no context servers, so no cache moves")
    if kv_port and attach:
        raise UsageError("--attach starts no worker: give --kv-port to each worker where it starts")
    if kv_port and not deployment.context.num_instances:
        raise UsageError("--kv-port has no effect: there are no context servers, so no cache moves")
    if role and max_requests:
        raise UsageError("--max-requests is for the front end, which --role does not start")
    if role and engine != "transformers" and _was_given(invocation, "access_log"):
        raise UsageError(f"--role runs {engine}'s own server, which has no access log of kvferry's to turn on or off")
    if role and engine == "sglang" and drain_timeout is not None:
        raise UsageError("--drain-timeout has no effect on an SGLang worker, which waits for all of its requests")
    if api_key is not None and not (api_key and api_key.isascii() and api_key.isprintable()):
        raise UsageError("the API key must be printable ASCII, and not empty")
    model = model or deployment.service.model
    if not model:
        raise UsageError("no model is named: pass --model, or -c with a file that has `model`")
    if deployment.is_plugin_inherited and not (attach or dry_run):
        deployment = with_usable_plugin(deployment)
    given = {"-c": config, "--context": context, "--generation": generation, "--nixl-plugin": nixl_plugin}
    arguments = tuple(word for flag, value in given.items() if value for word in (flag, str(value)))
    options = Options(
        deployment,
        arguments,
        model,
        engine,
        device,
        attach,
        api_key,
        tuple(engine_arguments or ()),
        role,
        kv_port,
        DRAIN_TIMEOUT_S if drain_timeout is None else drain_timeout,
        step_timeout or STEP_TIMEOUT_S,
    )
    notices = validate(options)
    workers = [] if role else plan(options, notices, dry_run)
    is_launched = LAUNCHED in os.environ
    if not is_launched:
        tell(*notices)

    if role:
        _run_worker(options, role, host, port, dry_run, access_log and not is_launched)
    elif dry_run:
        print("\n".join(f"# {worker.role} worker at {worker.address}\n{worker}" for worker in workers))
    else:
        listener = bind(host or deployment.service.hostname, deployment.service.port if port is None else port)
        configure_access_log(access_log)
        drain = Drain(options.drain_timeout_s)
        run_until_signalled(run_service(options, workers, listener, max_requests or 256, drain), drain)


def _default_engine(deployment: "Deployment", role: str | None, attach: bool) -> EngineName:
    """That in whose flags the sides are written. With a role, that side counts first."""
    sides = sorted(deployment.running_sides, key=lambda side: side.role != role)
    named = [EngineName(side.ENGINE.lower()) for side in sides if side.ENGINE in ("vLLM", "SGLang")]
    if len(set(named)) > 1 and not (role or attach):
        raise UsageError(
            "the sides are written for two engines, and one command starts only one: "
            "start each side with --role and the front end with --attach, or choose one --engine for both"
        )
    return named[0] if named else EngineName.transformers


def _was_given(invocation: typer.Context, name: str) -> bool:
    source = invocation.get_parameter_source(name)
    return source is not None and source.name != "DEFAULT"


def _run_worker(
    options: "Options", role: str, host: str | None, port: int | None, dry_run: bool, access_log: bool
) -> None:
    from kvferry.config import environment_settings, is_wildcard
    from kvferry.cores import num_cores
    from kvferry.host_port import split_host_port
    from kvferry.serve import transformers_engine
    from kvferry.serve.access_log import configure as configure_access_log
    from kvferry.serve.http import bind
    from kvferry.serve.plan import plan_worker

    if role not in options.sections:
        raise UsageError(f"--role {role}: the configuration has no {role} servers")
    urls = options.sections[role].urls
    listed = split_host_port(urls[0]) if len(urls) == 1 else ("127.0.0.1", 0)
    host, port = host or listed[0], port or listed[1]
    if not port:
        raise UsageError(f"--role needs --port, unless {role}_servers.urls has exactly one entry")
    if is_wildcard(host) and options.disaggregated and not environment_settings().keys() & {"host", "advertise_host"}:
        raise UsageError(
            f"other workers cannot dial {host}: give --host, or KVFERRY_HOST, the address at which they reach this one"
        )
    worker = plan_worker(options, role, host, port, dry_run)
    if dry_run:
        print(worker)
    elif options.engine != "transformers":
        for reservation in worker.reservations:
            reservation.set_inheritable(True)
        os.execve(worker.command[0], worker.command, os.environ | worker.variables)
    else:
        num_ranks = options.deployment.sides[role].num_ranks
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, num_cores() // num_ranks)))  # before torch is imported
        listener = bind(host, port)
        settings = transformers_engine.settings(options, role, listener.getsockname()[0])
        from kvferry.serve.worker_service import run_worker

        configure_access_log(access_log)
        run_worker(settings, listener, options)
