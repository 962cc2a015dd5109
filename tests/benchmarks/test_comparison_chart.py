from benchmarks.comparison_chart import DOCS, draw


def test_the_chart_shows_the_figures_of_the_page():
    chart = draw((DOCS / "performance.md").read_text())
    assert chart == (DOCS / "comparison.svg").read_text(), "run python -m benchmarks.comparison_chart"
