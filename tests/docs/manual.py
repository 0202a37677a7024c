"""Reads the manual's sections, tables and examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def page(name):
    return (ROOT / "docs" / name).read_text()


def section(name, title):
    """The text from a heading up to the next one."""
    return re.search(rf"^#+ {title}\n(.*?)(?=^#+ |\Z)", page(name), re.M | re.S)[1]


def rows(name, title):
    """The cells of a section's table rows, without the header."""
    lines = re.findall(r"^\| .*(?=\n(?!\|-))", section(name, title), re.M)
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]


def table(name, title):
    """A section's table, as its second column by its first, without backticks."""
    cells = [(row[0].strip("`"), row[1].strip("`")) for row in rows(name, title)]
    assert len(dict(cells)) == len(cells), "a row is doubled"
    return dict(cells)


def quoted(text):
    """What stands in backticks, outside examples."""
    return re.findall(r"`([^`\n]+)`", FENCED.sub("", text))


def examples(language):
    blocks = [block for path in PAGES for block in FENCED.findall(path.read_text())]
    return [code for kind, code in blocks if kind == language]
