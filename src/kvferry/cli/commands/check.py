"""`kvferry check`"""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvferry.errors import KVFerryError

_MOST_ERRORS = 8


def command(
    config: Annotated[Path, typer.Argument(help="A TensorRT-LLM disaggregated-serving YAML file.")],
    model: Annotated[str | None, typer.Option(help="A preset, a folder with config.json, or a hub id.")] = None,
    tokens: Annotated[int, typer.Option(min=1, max=2**22, help="The request's length.")] = 500,
    backend: Annotated[str | None, typer.Option(help="Overrides the file's: auto, shm, tcp, nixl, ...")] = None,
    device: Annotated[str, typer.Option(help="Where the pools lie: cpu, cuda or cuda:N.")] = "cpu",
    plan_only: Annotated[bool, typer.Option("--plan-only", help="Plan the transfer, and start no rank.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Find out whether a deployment's caches line up, by moving a request and verifying every byte."""
    from kvferry.deployment.deployment import load_deployment
    from kvferry.tools.check.plan_only import plan
    from kvferry.tools.check.result import FORMAT
    from kvferry.tools.check.run import rehearse
    from kvferry.tools.check.scenario import build_scenario
    from kvferry.tools.synthetic.memory import check_device
    from kvferry.tools.synthetic.rank_host import check_backend

    try:
        deployment = load_deployment(config, backend and check_backend(backend))
        scenario = build_scenario(deployment, model, tokens, check_device(device))
        for notice in scenario.notices:
            print(notice if notice.startswith("warning:") else f"notice: {notice}", file=sys.stderr)
        findings = plan(scenario) if plan_only else rehearse(scenario)
    except KVFerryError as error:
        if as_json:
            nothing = {"bytes_moved": 0, "backend": None, "planner": None}
            print(json.dumps({"format": FORMAT, "ok": False, **nothing, "errors": [str(error)]}, indent=2))
        raise
    print(json.dumps(findings.summary(), indent=2) if as_json else "\n".join(findings.lines()), flush=True)
    if findings.errors:
        raise KVFerryError("\n  ".join(["the request does not arrive whole:", *findings.errors[:_MOST_ERRORS]]))
