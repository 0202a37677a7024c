"""Every link within the repository leads somewhere, and every page can be found."""

import re

import pytest

from tests.docs.manual import FENCED, PAGES, ROOT


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    """Each relative link's file and anchor."""
    for link in re.findall(r"\]\((?!\w+:)(.*?)\)", prose(path)):
        name, _, anchor = link.partition("#")
        yield (path.parent / name).resolve() if name else path, anchor


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_links_and_anchors_resolve(path):
    for target, anchor in links(path):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target.name


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert set(others) <= {target for target, _ in links(readme)}


def test_pages_that_the_source_names_exist():
    folders = "benchmarks", "compression", "configs", "engine_patches", "gateway", "tests"
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*")):
        if path.suffix in (".py", ".yaml", ".json", ".js", ".html"):
            for name in re.findall(r"\bdocs/[\w-]+\.md", path.read_text()):
                assert (ROOT / name).exists(), path
