"""`kvferry report`."""

from pathlib import Path
from typing import Annotated

import typer


def command(directory: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep's work directory.")]) -> None:
    """Show a sweep's results and write its report files. Exits 1 unless every cell passed."""
    from kvferry.tools.sweep.report.write import report

    raise typer.Exit(0 if report(directory) else 1)
