"""`kvferry bench`"""

import json
import sys
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from kvferry.cli.notices import tell
from kvferry.config import TransceiverConfig, drop_environment_settings
from kvferry.errors import KVFerryError, UsageError


def command(
    rows: Annotated[
        list[str] | None,
        typer.Option(
            "--row",
            help="planning, idle, bandwidth, latency, calls, busy, matmul, rate, streaming or faults. Repeatable. "
            "Default: all that can run.",
        ),
    ] = None,
    cases: Annotated[
        list[str] | None,
        typer.Option(
            "--case", help="same, tp2-tp1-hnd, tp8-tp1-nhd, hnd-nhd, block16-64, mla, dsv4-8k or dsv4-128k. Repeatable."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The cases' model: a preset, a folder with config.json, or a hub id.")
    ] = None,
    backends: Annotated[
        list[str] | None,
        typer.Option("--backend", help="Repeatable. Default: shm and tcp; cuda_ipc on a GPU; tcp with --connect."),
    ] = None,
    device: Annotated[str, typer.Option(help="Where both pools lie: cpu, cuda or cuda:N.")] = "cpu",
    size_mb: Annotated[
        int | None, typer.Option(min=1, max=2**17, help="MiB a transfer. Default: 256, or 4096 for cuda_ipc.")
    ] = None,
    repeats: Annotated[int | None, typer.Option(min=1, help="Timed rounds. Default: each row's own.")] = None,
    threads: Annotated[int | None, typer.Option(help="Host copy threads, for kvferry and the ceiling.")] = None,
    max_sms: Annotated[int | None, typer.Option(help="The cap on SMs for GPU copies; 0 for none.")] = None,
    chunk_mb: Annotated[int | None, typer.Option(help="MiB a staged chunk.")] = None,
    direct: Annotated[bool, typer.Option("--direct", help="Let nixl read the pools, without staging.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Compare with NIXL and Mooncake.")] = False,
    listen: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Be the sender for another machine.")] = None,
    connect: Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Receive from a listening machine.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, and the progress on stderr.")] = False,
) -> None:
    """Measure transfers between two processes, against what the machine can do."""
    from kvferry.models.resolve import load_geometry
    from kvferry.tools.bench import listener, suite
    from kvferry.tools.bench.cases import choose_cases, choose_model_cases
    from kvferry.tools.bench.pair import Settings
    from kvferry.tools.synthetic.memory import check_device
    from kvferry.tools.synthetic.rank_host import check_backend

    drop_environment_settings()
    say = partial(print, file=sys.stderr if as_json else sys.stdout, flush=True)
    config = TransceiverConfig(copy_threads=threads, max_sms=max_sms, chunk_mb=chunk_mb, direct=direct)
    settings = Settings(check_device(device), config, size_mb=size_mb, repeats=repeats, connect=connect)
    if listen:
        if settings != Settings() or rows or cases or model is not None or backends or compare or as_json:
            raise UsageError("--listen takes no other option: the machine that connects chooses what to measure")
        listener.listen(listen, lambda port: say(f"listening on {listen.rpartition(':')[0]}:{port}; Ctrl-C ends it"))
    if model is None:
        settings = replace(settings, cases=choose_cases(cases or (), size_mb))
    else:
        geometry = load_geometry(model)
        tell(*geometry.all_notices)
        model_cases = choose_model_cases(geometry, cases or (), size_mb, tell)
        settings = replace(settings, cases=model_cases, model=geometry.name)
    named = [row.lower() for row in rows or ()]
    chosen = suite.choose_rows(settings, [*named, "compare"] if compare else named)
    if (backends or direct) and not any(suite.ROWS[row].per_backend for row in chosen):
        raise UsageError(f"{'--backend' if backends else '--direct'} has no effect on {' or '.join(chosen)}")
    if direct and "compare" in chosen:
        raise UsageError("--compare chooses its own settings: leave --direct out")
    if cases and not any(suite.ROWS[row].uses_cases for row in chosen):
        raise UsageError("--case has an effect only on --row bandwidth and --compare")
    backends = [check_backend(name) for name in backends or settings.default_backends]
    report = suite.run(settings, backends, chosen, say)
    if as_json:
        print(json.dumps(report, indent=2))
    if not report["ok"]:
        failed = dict.fromkeys(error["row"] for error in report["errors"])
        raise KVFerryError(f"these rows failed: {', '.join(failed)}")
