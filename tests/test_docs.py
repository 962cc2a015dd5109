"""The examples in the manual run, and its links and its list of settings hold."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvferry as kf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, tmp_path):
    result = subprocess.run([sys.executable, "-c", python_of(page)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_library_example():
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "two_ranks.py"], text=True)
    assert output == "Status.DONE {'first_token': 13} shm [1. 1. 1. 1. 2. 2. 2. 2.]\n"


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links and [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [field.name for field in dataclasses.fields(kf.TransceiverConfig) if f"`{field.name}`" not in page] == []
