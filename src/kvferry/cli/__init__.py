"""The `kvferry` command."""

import importlib
import io
import logging
import os
import pkgutil
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from kvferry.cli import commands
from kvferry.errors import KVFerryError, UsageError


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"kvferry {version('kvferry')}")
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    """Move KV caches from prefill to decode. KVFERRY_LOG=info or debug says more."""
    level = os.environ.get("KVFERRY_LOG", "warning").upper()
    if level not in logging.getLevelNamesMapping():
        raise UsageError(f"KVFERRY_LOG is {level.lower()!r}; use debug, info, warning or error")
    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("kvferry").setLevel(level)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's names, in an ASCII locale
    app = typer.Typer(callback=_options, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for module in pkgutil.iter_modules(commands.__path__):
        command = importlib.import_module(f"{commands.__name__}.{module.name}").command
        app.command(module.name)(command)
    try:
        app(prog_name="kvferry")
    except KVFerryError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
