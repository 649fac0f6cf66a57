"""The manual's links, and mentions of its pages elsewhere. These need no server."""

import re

from harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
SOURCES = ("charts/**/*.yaml", "config/**/*.yaml", "crds/*.yaml", "e2e/harness/**/*.py", "src/**/*.rs")


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"(?m)^#+ (.+)$", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield link, (page.parent / path).resolve() if path else page, anchor


def test_relative_links_and_anchors_resolve():
    broken = [
        f"{page.relative_to(ROOT)}: {link}"
        for page in PAGES
        for link, target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert set(ROOT.glob("docs/**/*.md")) - {target for _, target, _ in links(index)} == {index}


def test_pages_that_the_code_names_exist():
    texts = (file.read_text() for pattern in SOURCES for file in ROOT.glob(pattern))
    named = {path for text in texts for path in re.findall(r"\bdocs/[\w/-]+\.(?:md|svg)", text)}
    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []
