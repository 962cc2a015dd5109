"""report.html: one file, with no script and nothing to fetch."""

from collections.abc import Iterable
from html import escape
from importlib.resources import files
from string import Template

from kvferry.tools.sweep.plan import label
from kvferry.tools.sweep.report import advice, text
from kvferry.tools.sweep.report.chart import chart, stroke
from kvferry.tools.sweep.report.series import Point
from kvferry.tools.sweep.report.summary import Combination, Summary


def page(summary: Summary) -> str:
    statuses = [point.cell.status for series in summary.series for point in series.points]
    headline, *reasons = advice.recommendation(summary)
    return Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8")).substitute(
        outcome=f"{statuses.count('PASS')} of {len(statuses)} cells passed",
        kind="good" if summary.passed else "bad",
        setting=escape(text.subtitle(summary)),
        headline=escape(headline),
        reasons=_lines(reasons, ""),
        problems=_lines(summary.problems, "warn"),
        sections="\n".join(_section(combination, summary.lengths) for combination in summary.combinations),
        legend=escape(text.LEGEND),
    )


def _section(combination: Combination, lengths: tuple[int, ...]) -> str:
    headline, *details = advice.best_set(combination.verdict)
    keys = "".join(
        f'<li><svg width="26" height="10"><path d="M0 5H26" {stroke(index)}/></svg> <b>{escape(series.set.name)}</b> '
        f"{escape(series.longest.transport and f'over {series.longest.transport}')}"
        f"<br><code>{escape(text.variables(series.set))}</code></li>"
        for index, series in enumerate(combination.series)
    )
    bodies = "".join(f"<tbody>{''.join(map(_row, series.points))}</tbody>" for series in combination.series)
    return f"""<section>
<h2>{escape(label(combination.backend))}</h2>
{_lines([headline], "good" if combination.verdict else "bad")}{_lines(details, "")}
<div class="plot">{chart(combination, lengths)}<ul>{keys}</ul></div>
{_lines(text.failures(combination), "bad")}{_lines(text.warnings(combination), "warn")}
<div class="wide"><table><thead><tr>{_cells("th", text.COLUMNS)}</tr></thead>{bodies}</table></div>
</section>"""


def _row(point: Point) -> str:
    return f'<tr class="{"" if point.cell.status == "PASS" else "bad"}">{_cells("td", text.row(point))}</tr>\n'


def _cells(tag: str, values: Iterable[str]) -> str:
    kinds = (' class="n"' if column in text.NUMERIC else "" for column in text.COLUMNS)
    return "".join(f"<{tag}{kind}>{escape(value)}</{tag}>" for kind, value in zip(kinds, values, strict=True))


def _lines(lines: Iterable[str], kind: str) -> str:
    return "".join(f'<p class="{kind}">{escape(line.strip())}</p>' for line in lines)
