"""`kvferry check`"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from kvferry.cli.notices import tell
from kvferry.config import drop_environment_settings
from kvferry.errors import KVFerryError, UsageError

_MOST_ERRORS = 8
_SMALLEST, _LARGEST = 1e-6, 1e9
_SIDE_HELP = "The {} workers' own file, or their `vllm serve ...` or `sglang serve ...` line in quotes."


def command(
    config: Annotated[
        Path | None, typer.Argument(help="A TensorRT-LLM serving or Slurm benchmark file, or an srt-slurm recipe.")
    ] = None,
    context: Annotated[str | None, typer.Option(help=_SIDE_HELP.format("context"))] = None,
    generation: Annotated[str | None, typer.Option(help=_SIDE_HELP.format("generation"))] = None,
    model: Annotated[str | None, typer.Option(help="A preset, a folder with config.json, or a hub id.")] = None,
    tokens: Annotated[int, typer.Option(min=1, max=2**22, help="The request's length.")] = 500,
    backend: Annotated[str | None, typer.Option(help="Overrides the file's: auto, shm, tcp, nixl, ...")] = None,
    nixl_plugin: Annotated[
        str | None, typer.Option(help="NIXL's plugin, such as LIBFABRIC. Overrides the file's.")
    ] = None,
    device: Annotated[str, typer.Option(help="Where the pools lie: cpu, cuda or cuda:N.")] = "cpu",
    plan_only: Annotated[bool, typer.Option("--plan-only", help="Plan the transfer, and start no rank.")] = False,
    rate: Annotated[float | None, typer.Option(help="Size the links for this many requests a second.")] = None,
    link_gbps: Annotated[float | None, typer.Option(help="Size the links, each rank's at this many Gbit/s.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find out whether a deployment's caches line up, by moving a request and verifying every byte."""
    from kvferry.cli.plugin_trial import with_usable_plugin
    from kvferry.deployment.load import load_deployment
    from kvferry.tools.check.plan_only import plan
    from kvferry.tools.check.result import FORMAT
    from kvferry.tools.check.run import transfer_and_verify
    from kvferry.tools.check.scenario import build_scenario
    from kvferry.tools.check.sizing import size_links
    from kvferry.tools.synthetic.memory import check_device
    from kvferry.tools.synthetic.rank_host import check_backend

    drop_environment_settings()
    sizing = None
    try:
        if config is None and context is None and generation is None:
            raise UsageError("give a file, or each side with --context and --generation. See --help")
        for flag, value in (("--rate", rate), ("--link-gbps", link_gbps)):
            if value is not None and not _SMALLEST <= value <= _LARGEST:
                raise UsageError(f"{flag} must be a positive number from {_SMALLEST:g} to {_LARGEST:g}, not {value:g}")
        deployment = load_deployment(config, backend and check_backend(backend), context, generation, nixl_plugin)
        if nixl_plugin is None and not plan_only:
            deployment = with_usable_plugin(deployment)
        scenario = build_scenario(deployment, model, tokens, check_device(device))
        tell(*scenario.notices)
        result = plan(scenario) if plan_only else transfer_and_verify(scenario)
        if (rate or link_gbps) and not result.errors:
            planned = result if plan_only else plan(scenario)
            sizing = size_links(scenario, planned.reads, rate, link_gbps)
    except KVFerryError as error:
        if as_json:
            nothing = {"bytes_moved": 0, "backend": None, "planner": None}
            print(json.dumps({"format": FORMAT, "ok": False, **nothing, "errors": [str(error)]}, indent=2))
        raise

    summary, lines = result.summary(), list(result.lines())
    warnings = []
    if sizing:
        warnings = [f"warning: {warning}" for warning in sizing.warnings]
        if deployment.benchmark_tokens not in (None, tokens):
            warnings.append(
                f"the sizing is for --tokens {tokens}; the file's benchmark has {deployment.benchmark_tokens}"
            )
        summary |= {"notices": [*scenario.notices, *warnings], "sizing": asdict(sizing)}
        lines += ["", *sizing.lines()]
    print(json.dumps(summary, indent=2) if as_json else "\n".join(lines), flush=True)
    tell(*warnings)
    if result.errors:
        raise KVFerryError("\n  ".join(["the request does not arrive whole:", *result.errors[:_MOST_ERRORS]]))
