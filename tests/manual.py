"""The README and the pages under docs/, taken apart."""

from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def tokens(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text(encoding="utf-8"))


def blocks(page, *languages):
    """The language, first line number and text of each fenced block in one of `languages`."""
    fences = [token for token in tokens(page) if token.type == "fence" and token.info in languages]
    return [(fence.info, fence.map[0] + 1, fence.content) for fence in fences]


def inline(page, kind):
    return [child for token in tokens(page) for child in token.children or () if child.type == kind]
