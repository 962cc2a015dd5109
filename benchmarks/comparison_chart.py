"""Draws docs/comparison.svg from the two tables of rates in docs/comparison.md."""

import math
import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = ["#0072b2", "#009e73", "#d55e00", "#999999", "#cc79a7"]
WIDTH, HEIGHT, LEFT, TOP = 340, 220, 50, 40


def panel(title, table):
    """Both axes are logarithmic. A table has a fragment size in each column, and a contender in each row."""
    (_, *sizes), _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    powers = [math.log2(int(size.split()[0])) + {"B": 0, "KiB": 10, "MiB": 20}[size.split()[1]] for size in sizes]
    xs = [LEFT + WIDTH * (power - powers[0]) / (powers[-1] - powers[0]) for power in powers]
    logs = [math.log10(float(cell)) for row in rows for cell in row[1:] if cell]
    low, high = math.floor(min(logs)), max(logs) + 0.2

    def y(rate):
        return round(TOP + HEIGHT * (high - math.log10(rate)) / (high - low), 1)

    yield f'<text x="{LEFT}" y="24" font-size="13" font-weight="bold">{title}: GB/s by fragment size</text>'
    for rate in (10**power for power in range(low, math.floor(high) + 1)):
        yield f'<path d="M{LEFT} {y(rate)}h{WIDTH}" stroke="#ddd"/>'
        yield f'<text x="{LEFT - 6}" y="{y(rate) + 4:.1f}" text-anchor="end">{rate:g}</text>'
    for x, size in zip(xs, sizes, strict=True):
        yield f'<text x="{x:.1f}" y="{TOP + HEIGHT + 18}" text-anchor="middle">{size}</text>'
    for number, ((name, *cells), colour) in enumerate(zip(rows, COLOURS, strict=False)):
        points = " ".join(f"{x:.1f},{y(float(cell))}" for x, cell in zip(xs, cells, strict=True) if cell)
        stroke = f'fill="none" stroke="{colour}" stroke-width="2"' + ' stroke-dasharray="5 3"' * ("`" not in name)
        left, line = LEFT + number % 2 * 170, TOP + HEIGHT + 42 + number // 2 * 16
        yield f'<polyline points="{points}" {stroke}/><path d="M{left} {line - 4}h20" {stroke}/>'
        yield f'<text x="{left + 26}" y="{line}">{name.replace("`", "")}</text>'


def main():
    page = (DOCS / "comparison.md").read_text()
    tables = re.findall(r"^## ([^\n]+)\n(?:(?!^## ).)*?^(\| GB/s .*?)\n\n", page, re.MULTILINE | re.DOTALL)
    lines = ['<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 860 345" font-family="sans-serif" font-size="11">']
    lines.append('<rect width="860" height="345" fill="white"/>')
    for number, (title, table) in enumerate(tables):
        lines += [f'<g transform="translate({430 * number})">', *panel(title, table), "</g>"]
    (DOCS / "comparison.svg").write_text("\n".join([*lines, "</svg>\n"]))


if __name__ == "__main__":
    main()
