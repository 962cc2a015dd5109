"""Shows a sweep's results in the terminal, and writes its report files."""

import json
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kvferry.tools.sweep.plan import label
from kvferry.tools.sweep.report import advice, text
from kvferry.tools.sweep.report.page import page
from kvferry.tools.sweep.report.results import all_results, best_env, best_results
from kvferry.tools.sweep.report.summary import Summary, summarize
from kvferry.tools.sweep.store import Store


def report(root: Path) -> bool:
    """Returns whether every cell passed."""
    summary = summarize(root)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    files = {
        "results.json": json.dumps(all_results(summary), indent=2) + "\n",
        "results.best.json": json.dumps(best_results(summary), indent=2) + "\n",
        "best.env": best_env(summary),
        "report.html": page(summary),
    }
    try:
        for name, content in files.items():
            Store(root).write(name, content)
    finally:  # A read-only directory still shows, and a lost terminal still gets its files.
        _show(summary, console)
    console.print(f"\nIn {root}: {', '.join(files)}", soft_wrap=True)
    return summary.passed


def _show(summary: Summary, console: Console) -> None:
    def say(line: str, style: str = "") -> None:
        console.print(line, style=style, soft_wrap=True)

    headline, *reasons = advice.recommendation(summary)
    say(headline, "bold")
    say("\n".join([*reasons, ""]))
    say(text.subtitle(summary))
    say(text.LEGEND, "dim")
    for combination in summary.combinations:
        columns = (
            Column(name, justify="right" if name in text.NUMERIC else "left", overflow="fold") for name in text.COLUMNS
        )
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for series in combination.series:
            for point in series.points:
                table.add_row(*map(Text, text.row(point)), style="" if point.cell.status == "PASS" else "red")
        say(f"\n{label(combination.backend)}", "bold")
        console.print(table)
        for line in text.failures(combination):
            say(line, "red")
        for line in text.warnings(combination):
            say(f"warning: {line}", "yellow")
        say("\n".join(advice.best_set(combination.verdict)), "green" if combination.verdict else "red")
    for problem in summary.problems:
        say(f"warning: {problem}", "yellow")
