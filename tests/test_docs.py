"""The examples run, and the manual's links, paths and list of settings hold."""

import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kvferry as kf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def python_of(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if python_of(page)], ids=lambda page: page.name)
def test_the_python_of_a_page_runs(page, tmp_path):
    result = subprocess.run([sys.executable, "-c", python_of(page)], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_library_example():
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "two_ranks.py"], text=True)
    assert output == "Status.DONE {'first_token': 13} shm [1. 1. 1. 1. 2. 2. 2. 2.]\n"


def test_the_scheduler_example_delivers_each_request_and_frees_every_block():
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "scheduler_loop.py"], text=True)
    first_tokens = {0: 70, 1: 233, 2: 520, 3: 605, 5: 1097, 6: 1216, 7: 1528}
    expected = ["prefill: req-4 FAILED", "prefill: 12 of 12 blocks are free"]
    for number, token in first_tokens.items():
        expected += [f"prefill: req-{number} DONE", f"decode: req-{number} has first token {token}"]
    assert sorted(re.findall("^(?:prefill|decode): .*", output, re.MULTILINE)) == sorted(expected)


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in re.findall(r"\]\((docs/[^)#]+)", (ROOT / "README.md").read_text())}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_every_path_in_the_contributors_page_exists():
    spans = re.findall(r"`([^`\s]+)`", (ROOT / "docs" / "contributing.md").read_text())
    paths = [span for span in spans if "/" in span or span.endswith((".py", ".md", ".yml", ".toml", ".h", ".cpp"))]
    assert "backends/registry.py" in paths
    assert [path for path in paths if not [*ROOT.glob(path), *(ROOT / "src" / "kvferry").glob(path)]] == []


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    assert [field.name for field in dataclasses.fields(kf.TransceiverConfig) if f"`{field.name}`" not in page] == []
