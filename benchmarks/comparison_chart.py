"""Draws docs/comparison.svg from the tables of rates in docs/performance.md.

python -m benchmarks.comparison_chart
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
TABLE = re.compile(r"^\| [^|]+, rate in GB/s \|.*?(?=\n\n)", re.MULTILINE | re.DOTALL)
UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20}
COLOURS = ["#0072b2", "#009e73", "#cc79a7", "#d55e00", "#777777"]
PANEL_WIDTH, PANEL_HEIGHT = 430, 365
LEFT, TOP, WIDTH, HEIGHT = 50, 40, 350, 220  # of the plot, within its panel


def text(x: float, y: float, content: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" {style}>{content}</text>'


def read_table(table: str) -> tuple[str, list[str], dict[str, dict[str, float]]]:
    """The title, the fragment sizes, and each library's rates by fragment size."""
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines())
    title, *sizes = header
    rates = {}
    for name, *cells in rows:
        by_size = {size: float(cell.replace(",", "")) for size, cell in zip(sizes, cells, strict=True) if cell}
        rates[name.replace("`", "")] = by_size
    return title, sizes, rates


def log_bytes(size: str) -> float:
    number, unit = size.split()
    return math.log2(int(number) * UNITS[unit])


def panel(table: str) -> Iterator[str]:
    """Both axes are logarithmic. kvferry's lines are solid, and the others dashed."""
    title, sizes, rates = read_table(table)
    first, last = log_bytes(sizes[0]), log_bytes(sizes[-1])
    logs = [math.log10(rate) for by_size in rates.values() for rate in by_size.values()]
    low, high = math.floor(min(logs)), max(logs) + 0.2

    def x(size: str) -> float:
        return LEFT + WIDTH * (log_bytes(size) - first) / (last - first)

    def y(rate: float) -> float:
        return TOP + HEIGHT * (high - math.log10(rate)) / (high - low)

    yield text(LEFT, 24, title, style='font-size="13" font-weight="bold"')
    for power in range(low, math.floor(high) + 1):
        rate = 10**power
        yield f'<path d="M{LEFT} {y(rate):.1f}h{WIDTH}" stroke="#ddd"/>'
        yield text(LEFT - 6, y(rate) + 4, f"{rate:,g}", "end")
    for size in sizes:
        yield text(x(size), TOP + HEIGHT + 18, size, "middle")
    yield text(LEFT + WIDTH / 2, TOP + HEIGHT + 35, "Fragment size", "middle")
    for number, (name, by_size) in enumerate(rates.items()):
        dashes = "none" if name.startswith("kvferry") else "5 3"
        stroke = f'fill="none" stroke="{COLOURS[number]}" stroke-width="2" stroke-dasharray="{dashes}"'
        points = " ".join(f"{x(size):.1f},{y(rate):.1f}" for size, rate in by_size.items())
        yield f'<polyline points="{points}" {stroke}/>'
        column, row = divmod(number, 3)
        legend_x, legend_y = LEFT + 180 * column, TOP + HEIGHT + 60 + 16 * row
        yield f'<path d="M{legend_x} {legend_y - 4}h20" {stroke}/>'
        yield text(legend_x + 26, legend_y, name)


def draw(page: str) -> str:
    tables = TABLE.findall(page)
    width = PANEL_WIDTH * len(tables)
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {PANEL_HEIGHT}" font-family="sans-serif">',
        f'<rect width="{width}" height="{PANEL_HEIGHT}" fill="white"/>',
    ]
    for number, table in enumerate(tables):
        lines += [f'<g transform="translate({PANEL_WIDTH * number})" font-size="11">', *panel(table), "</g>"]
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    (DOCS / "comparison.svg").write_text(draw((DOCS / "performance.md").read_text()))
