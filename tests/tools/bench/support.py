import json
import re

import pytest

from tests.cli import kvferry

FIGURE_LINE = re.compile(r" +([\d,.e-]+) (GB/s|ms|s|/s|%|x|MB) ")


def bench(*flags):
    """The JSON report of a run that succeeds, and all that it printed for people."""
    ended = kvferry("bench", "--json", *flags)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout), ended.stderr


def check_table(text, results):
    """The table fits 100 columns without wrapping, and each figure's line begins with its rate or else its value."""
    lines = [line for line in text.splitlines() if not line.startswith("kvferry: ")]
    assert max(map(len, lines)) <= 100
    table = lines[lines.index("") :]
    assert [line for line in table if re.match(r"    \S", line) and not FIGURE_LINE.match(line)] == []
    leads = [match.groups() for match in map(FIGURE_LINE.match, table) if match]
    assert len(leads) == len(results)
    for (number, unit), result in zip(leads, results, strict=True):
        assert unit == ("GB/s" if "gb_s" in result["detail"] else result["unit"])
        expected = result["detail"].get("gb_s", result["value"])
        assert float(number.replace(",", "")) == pytest.approx(expected, rel=0.01)
