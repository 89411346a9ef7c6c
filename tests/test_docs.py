"""The code in the README and the manual runs, and the manual covers the package."""

import re
from pathlib import Path

import pytest
from matplotlib import pyplot

import graphon_mv as gmv

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text("utf-8"), {"__name__": "manual"}
    for block in BLOCK.finditer(text):
        lines_above = "\n" * text.count("\n", 0, block.start(1))
        exec(compile(lines_above + block[1], page, "exec"), namespace)
    pyplot.close("all")
    assert namespace["gmv"] is gmv


def test_the_api_page_lists_every_public_name():
    table = re.findall(r"^\|.*", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", "".join(table))) == set(gmv.__all__)
    assert all(getattr(gmv, name).__doc__ for name in gmv.__all__)


def test_the_citation_and_the_changelog_name_this_version():
    assert f"version: {gmv.__version__}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
    assert f"## {gmv.__version__}\n" in (ROOT / "CHANGELOG.md").read_text("utf-8")
