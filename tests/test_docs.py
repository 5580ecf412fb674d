"""The manual's snippets run, its recipes load and its links lead somewhere.

A page's `python` blocks share a namespace. A `py` block is a fragment, and only has to parse.
A `yaml` block that starts with a comment such as `# recipe.yaml:` is saved under that name.
"""

import ast
import re
import sys
import types
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from recipemgr import ScheduledModifierManager
from recipemgr.modifiers.base import REGISTRY

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "benchmarks/README.md"], ids=lambda page: str(page.relative_to(ROOT))
)


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


@pytest.fixture
def registry_restored():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)


@each_page
@pytest.mark.filterwarnings("error::UserWarning:page")  # an example gives no cause for one
def test_snippets_run_and_recipes_load(page, tmp_path, monkeypatch, registry_restored):
    if page.name == "text-models.md":
        pytest.importorskip("compressed_tensors")  # it needs a newer torch than the oldest
    module = types.ModuleType("page")
    monkeypatch.setitem(sys.modules, "page", module)
    monkeypatch.chdir(tmp_path)
    for block in (token for token in tokens(page) if token.type == "fence"):
        source = "\n" * (block.map[0] + 1) + block.content  # so that errors name the page's line
        if block.info == "python":
            exec(compile(source, page, "exec"), vars(module))
        elif block.info == "py":
            ast.parse(source, page)
        elif block.info == "yaml" and re.search(r"- !\w", source):
            assert list(ScheduledModifierManager.from_yaml(source).iter_modifiers())
            if named := re.match(r"# (\w+\.yaml):", block.content):
                Path(named[1]).write_text(block.content, encoding="utf-8")


def anchors(page):
    found = tokens(page)
    titles = (found[i + 1].content for i, t in enumerate(found) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


@each_page
def test_links_lead_somewhere(page):
    inline = (child for token in tokens(page) for child in token.children or ())
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in inline)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text(encoding="utf-8")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def first_table_under(heading, page):
    section = page.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    return re.search(r"(?m)(^\|.*\n)+", section)[0]


def test_the_readme_copies_its_figures_exactly():
    copied = first_table_under("Figures", PAGES[0])
    assert copied == first_table_under("Headline figures", ROOT / "docs/figures.md")
    assert copied.count("\n") == 2 + 9
    elsewhere = PAGES[0].read_text(encoding="utf-8").replace(copied, "")
    assert re.findall(r"[\d.]+ (?:times|points|ms)\b", elsewhere) == []
