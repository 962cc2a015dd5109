"""The built manual has all of the public API in its reference, and loads nothing from the network."""

import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.release import surface

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
# Objects that users reach through an attribute, and the heading that documents each.
REACHED_THROUGH = {
    "kvferry.Transfer.stats": "kvferry.transfer.transfer.Stats",
    "context.reactor": "context.reactor",
    "context.copier": "kvferry.backends.copier.Copier",
    "context.doorway": "kvferry.backends.context.Doorway",
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("mkdocs", reason="needs the docs extra, which `make docs` installs")
    folder = tmp_path_factory.mktemp("site")
    command = [sys.executable, "-m", "mkdocs", "build", "--strict", "--site-dir", folder]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder


@pytest.fixture(scope="module")
def entries(site):
    """The HTML under each heading of the reference, by its id. Signatures are left out, since they explain nothing."""
    found = {}
    for page in (site / "api").glob("*.html"):
        html = re.sub(r'<div class="[^"]*doc-signature.*?</div>|</?(a|span)\b.*?>', "", page.read_text(), flags=re.S)
        found.update(re.findall(r'<h\d id="([^"]+)".*?</h\d>(.*?)(?=<h\d|</article>)', html, re.DOTALL))
    return found


@pytest.fixture(scope="module")
def public():
    """The parameters of each public name. Attributes that a class only annotates count too."""
    described = surface.describe()
    paths = [path for path in described if path.startswith(("kvferry.", "context.")) and ".engines." not in path]
    names = {path: described[path].get("parameters", []) for path in paths}
    for module in map(importlib.import_module, surface.MODULES):
        for name in module.__all__:
            if inspect.isclass(getattr(module, name)):
                attributes = [a for a in inspect.get_annotations(getattr(module, name)) if not a.startswith("_")]
                names = {f"{module.__name__}.{name}.{attribute}": [] for attribute in attributes} | names
    return names


def headings_of(path):
    """The ids under which a name may stand: those of its other exports, and of the classes that it inherits from."""
    owner, _, name = path.rpartition(".")
    if path in REACHED_THROUGH:
        return [path, REACHED_THROUGH[path]]
    if owner not in surface.MODULES:
        return [f"{heading}.{name}" for heading in headings_with_bases(owner)]
    return [f"{module}.{name}" for module in surface.MODULES]


def headings_with_bases(path):
    owner, _, name = path.rpartition(".")
    if path in REACHED_THROUGH or owner not in surface.MODULES:
        return headings_of(path)
    bases = getattr(getattr(sys.modules[owner], name), "__mro__", ())
    return headings_of(path) + [heading for base in bases for heading in headings_of(f"{owner}.{base.__name__}")]


def undocumented(public, entries):
    def text(headings):
        return "".join(entries.get(heading, "") for heading in headings)

    missing = []
    for path, parameters in public.items():
        owner, _, name = path.rpartition(".")
        listed = owner not in surface.MODULES and f"<b><code>{name}</code></b>" in text(headings_with_bases(owner))
        if not listed and "<p>" not in text(headings_of(path)):
            missing.append(path)
        explained = text(headings_with_bases(path))
        missing += [f"{path}({name})" for name, *_ in parameters if f"<code>{name}</code>" not in explained]
    return missing


def test_every_public_name_attribute_and_argument_is_explained(public, entries):
    assert undocumented(public, entries) == []


@pytest.mark.parametrize(
    ("heading", "cut", "missing"),
    [
        ("kvferry.Transfer", "<code>id</code>", "kvferry.Transfer.id"),
        ("kvferry.Transceiver", "<code>config</code>", "kvferry.Transceiver(config)"),
        ("kvferry.Transceiver.send", "<code>aux</code>", "kvferry.Transceiver.send(aux)"),
        ("kvferry.Transceiver.poll", "<p>", "kvferry.Transceiver.poll"),
        ("kvferry.BusyError", "<p>", "kvferry.BusyError"),
        ("kvferry.planning.DryRun.plans", "<code>stop</code>", "kvferry.planning.DryRun.plans(stop)"),
        ("kvferry.transfer.transfer.Stats", "<code>nbytes</code>", "kvferry.Transfer.stats.nbytes"),
    ],
)
def test_an_explanation_that_is_cut_is_missed(public, entries, heading, cut, missing):
    assert missing in undocumented(public, entries | {heading: entries[heading].replace(cut, "")})


def test_no_page_loads_anything_from_another_host(site):
    resource = r'<(?:script|link|img|iframe)\b[^>]*\b(?:src|href)="([^"]+)"|url\(["\']?([^)"\']+)'
    files = [*site.rglob("*.html"), *site.rglob("*.css")]
    urls = {"".join(match) for file in files for match in re.findall(resource, file.read_text())}
    assert any(url.endswith(".css") for url in urls)
    assert [url for url in urls if url.startswith(("http:", "https:", "//"))] == []
