"""`kvferry sweep`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from kvferry.config import drop_environment_settings
from kvferry.errors import UsageError


def command(
    config: Annotated[Path, typer.Option("--config", "-c", help="The sweep's YAML file.")] = Path("sweep.yaml"),
    local: Annotated[bool, typer.Option("--local", help="Run both sides on this host, without Slurm.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the config, and print what would run.")] = False,
    work_dir: Annotated[Path | None, typer.Option(help="Where results go. A rerun resumes from there.")] = None,
    nixl_plugin: Annotated[
        str | None, typer.Option(help="NIXL's plugin, such as LIBFABRIC. Overrides the file's.")
    ] = None,
    init: Annotated[bool, typer.Option("--init", help="Write a commented config to start from.")] = False,
) -> None:
    """Find the backend and UCX environment that move KV fastest, with every byte verified."""
    from kvferry.tools.sweep import run
    from kvferry.tools.sweep.config.load import load_sweep
    from kvferry.tools.sweep.config.starter import write_starter

    drop_environment_settings()
    if init:
        if local or dry_run or work_dir or nixl_plugin is not None:
            flags = "--local, --dry-run, --work-dir and --nixl-plugin"
            raise UsageError(f"--init only writes a config; {flags} belong to running it")
        _print_notices(write_starter(config))
        print(f"Wrote {config}. Try it with: kvferry sweep -c {shlex.quote(str(config))} --local")
        return
    if not config.exists():
        raise UsageError(f"there is no {config}; name a config with -c, or write one with --init")
    plan, root, notices = load_sweep(config, local, work_dir, nixl_plugin)
    _print_notices(notices)
    if dry_run:
        print("\n".join(run.dry_run(plan, root)))
    else:
        raise typer.Exit(run.run_sweep(plan, root))


def _print_notices(notices: list[str]) -> None:
    for notice in notices:
        print(f"note: {notice}", file=sys.stderr)
