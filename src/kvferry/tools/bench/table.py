"""The printed table: a line for each figure, with the rate first where there is one."""

import textwrap
from collections.abc import Callable

from kvferry.tools.bench.figure import Figure

WIDTH = 100
# A layout is the lines of a heading, and then the line of one figure. Their fields are those of `_cells`.
_PLAIN = ("{value:>12}  {name:<39}{notes}",)
_TIMES = (
    "      median                                         p90         p99         max  samples",
    "{value:>12}  {name:<30}{p90_ms:>9} ms{p99_ms:>9} ms{max_ms:>9} ms{samples:>9}",
)
_LAYOUTS = {
    "latency": _TIMES,
    "calls": ("  {tokens} tokens", *_TIMES),
    "bandwidth": (
        "  via {via}; the ceiling is {ceiling}",
        "        rate  case                       of ceiling       ceiling        size    fragment",
        "{gb_s:>7} GB/s  {name:<26}{value:>11}{ceiling_gb_s:>9} GB/s{mib:>8} MiB{fragment_bytes:>10} B",
    ),
    "compare": (
        "  {case}: fragments of {fragment_bytes} B",
        "        rate  kvferry / other                  other's rate     ratio  via",
        "{gb_s:>7} GB/s  {comparison:<31}{peer_gb_s:>9} GB/s{value:>10}  {via}",
    ),
}
# A plain line shows a detail by its key: `idle_ms` as "idle 5 ms", and `in_flight` as "5 in flight".
_UNITS = {"ms": "ms", "mb": "MB", "mib": "MiB"}


class Table:
    """Gives each line to `say` at once, so that a run that is interrupted has shown all that it measured."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._layout: tuple[str, ...] = _PLAIN
        self._heading: list[str] = []

    def write(self, text: str) -> None:
        self._say(textwrap.fill(text, WIDTH, subsequent_indent="    ", break_on_hyphens=False))

    def begin_row(self, row: str, backend: str | None) -> None:
        self._layout = _LAYOUTS.get(row, _PLAIN)
        self._heading = []
        self._say(f"\n{row} ({backend})" if backend else f"\n{row}")

    def add(self, figure: Figure) -> None:
        *heading, line = (template.format_map(_cells(figure)) for template in self._layout)
        if heading != self._heading:
            self._heading = heading
            for text in heading:
                self.write(text)
        self.write(line)


def _cells(figure: Figure) -> dict[str, str]:
    cells = {key: _format(value) for key, value in figure.detail.items()}
    cells["notes"] = ", ".join(_note(key, text) for key, text in cells.items() if not key.endswith("_fragments"))
    cells["value"] = f"{_format(figure.value)} {figure.unit:<2}"
    cells["name"] = figure.name.removesuffix(", share of the ceiling")
    cells["case"], _, cells["comparison"] = figure.name.partition(", ")
    return cells


def _note(key: str, text: str) -> str:
    *words, last = key.split("_")
    return " ".join([*words, text, _UNITS[last]] if last in _UNITS else [text, *words, last])


def _format(value: float | str) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
