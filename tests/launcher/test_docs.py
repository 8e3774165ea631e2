"""The docs are whole, current and short. tests/release runs their examples."""

import re

import pytest

from support import ROOT, WORKLOADS, docs_tables

PAGES = sorted([ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *WORKLOADS.glob("*/README.md")])
GUIDES = sorted((ROOT / "docs/guides").glob("*.md"))


def name_of(page):
    return str(page.relative_to(ROOT))


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.S | re.M)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page).lower(), re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", [*PAGES, *GUIDES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for link in re.findall(r'(?:\]\(|<img src=")([^)":]+)[)"]', prose_of(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", (ROOT / "README.md").read_text(), re.M)
    assert sorted(listed) == sorted(map(name_of, (ROOT / "docs").rglob("*.md")))


def test_the_generated_tables_are_current():
    stale = list(map(name_of, docs_tables.stale_pages()))
    assert stale == [], "A help text or a config key has changed. Run scripts/docs-tables."


def test_every_generated_table_is_on_a_page():
    text = "".join(page.read_text() for page in PAGES)
    assert {name for _, name, _ in docs_tables.BLOCK.findall(text)} == docs_tables.tables().keys()


def test_a_stale_table_is_replaced_and_the_prose_is_kept():
    page = "Before\n<!-- generated: config.container -->\n`old` | Gone\n<!-- end -->\nAfter\n"
    filled = docs_tables.filled(page)
    assert "`runtime` | `pyxis` or `apptainer`. Default: `pyxis`.\n" in filled
    assert "`old`" not in filled and filled.startswith("Before\n") and filled.endswith("After\n")
    with pytest.raises(ValueError, match="There is no table"):
        docs_tables.filled(page.replace("container", "containers"))


def test_the_manual_stays_under_30000_words():
    """Counted as by `wc -w`. To add to a full manual, take something else out."""
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    assert sum(len(page.read_text().split()) for page in pages) < 30_000
