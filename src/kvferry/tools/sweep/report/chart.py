"""Bandwidth against request length for one combination, as SVG."""

import math
from html import escape

from kvferry.tools.sweep.report.summary import Combination
from kvferry.tools.sweep.report.text import cell_name, number

_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#8c6d31", "#7b61c9", "#7f7f7f")
_DASHES = ("none", "7 4", "2 3")
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM = 560, 56, 520, 28, 250
_FAILURE_ROW_HEIGHT = 18


def stroke(index: int) -> str:
    """The attributes that tell the `index`-th environment set from the others."""
    turn, colour = divmod(index, len(_COLOURS))
    return f'stroke="{_COLOURS[colour]}" stroke-dasharray="{_DASHES[turn % len(_DASHES)]}" stroke-width="2"'


def chart(combination: Combination, lengths: tuple[int, ...]) -> str:
    """A failed cell breaks its set's line, and gets a cross in a row below the axis."""
    passed = [p.cell.rate or 0 for series in combination.series for p in series.points if p.cell.status == "PASS"]
    ticks = _ticks(max(passed, default=0) or 1)

    def x(length: int) -> float:
        span = math.log(lengths[-1] / lengths[0])
        fraction = math.log(length / lengths[0]) / span if span else 0.5
        return round(_LEFT + 24 + (_RIGHT - _LEFT - 48) * fraction, 1)

    def y(rate: float) -> float:
        return round(_BOTTOM - (_BOTTOM - _TOP) * rate / ticks[-1], 1)

    parts = [_text(4, 14, "GB/s a rank", "start")]
    for tick in ticks:
        parts.append(f'<path class="grid" d="M{_LEFT} {y(tick)}H{_RIGHT}"/>')
        parts.append(_text(_LEFT - 8, y(tick) + 4, f"{tick:g}", "end"))
    next_label_x = 0.0
    for length in lengths:
        if x(length) >= next_label_x:
            parts.append(_text(x(length), _BOTTOM + 18, f"{length:,}", "middle"))
            next_label_x = x(length) + 52
    row_y = _BOTTOM + 22
    for index, series in enumerate(combination.series):
        if series.failures:
            row_y += _FAILURE_ROW_HEIGHT
            parts.append(_text(_LEFT - 8, row_y, "failed", "end", "bad"))
        path, command = "", "M"
        for cell in (point.cell for point in series.points):
            at, name = x(cell.length), escape(cell_name(cell))
            if cell.status == "PASS":
                path += f"{command}{at} {y(cell.rate or 0)}"
                title = f"<title>{name}: {number(cell.rate)} GB/s</title>"
                parts.append(f'<circle cx="{at}" cy="{y(cell.rate or 0)}" r="3.5" {stroke(index)}>{title}</circle>')
            else:
                cross = f"M{at - 5} {row_y - 9}l10 10m0 -10l-10 10"
                title = f"<title>{name}: {cell.status}. {escape(cell.reason)}</title>"
                parts.append(f'<path class="cross" d="{cross}" {stroke(index)}>{title}</path>')
            command = "L" if cell.status == "PASS" else "M"
        parts.append(f'<path d="{path}" fill="none" {stroke(index)}/>')
    parts.append(_text((_LEFT + _RIGHT) / 2, row_y + 18, "request length in tokens (log scale)", "middle"))
    described = 'role="img" aria-label="Bandwidth against request length"'
    return f'<svg class="chart" viewBox="0 0 {_WIDTH} {row_y + 26}" {described}>{"".join(parts)}</svg>'


def _ticks(top: float) -> list[float]:
    """Round values from 0 to `top` or just above."""
    power = 10.0 ** math.floor(math.log10(top / 5))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * 5 >= top)
    return [index * step for index in range(math.ceil(top / step) + 1)]


def _text(x: float, y: float, text: str, anchor: str, kind: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" class="{kind}">{text}</text>'
