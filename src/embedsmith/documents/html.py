"""HTML as headings and paragraphs. Markdown, reST, DOCX and EPUB come this way too."""

import re
from itertools import accumulate

from selectolax.lexbor import LexborHTMLParser, LexborNode

from embedsmith.documents.document import Block, Unreadable

MAX_NESTING = 250

_NEVER_TEXT = "script, style, noscript, template, svg, iframe, object, select, rt, a.headerlink"
_FURNITURE = (
    "nav, body > footer, [role=navigation], [role=banner], [role=contentinfo], [role=search], "
    "div.navheader, div.navfooter, div.toc, div.toctree-wrapper, div.footer, div#footer, .breadcrumbs"
)
_HEADINGS = {f"h{level}": level for level in range(1, 7)}
_BLOCKS = {
    "address", "article", "aside", "blockquote", "body", "button", "caption", "center", "dd", "details",
    "div", "dl", "dt", "fieldset", "figcaption", "figure", "footer", "form", "header", "hr", "li", "main",
    "ol", "p", "section", "summary", "table", "tbody", "td", "tfoot", "th", "thead", "tr", "ul",
}  # fmt: skip
_CONTAINER = re.compile(
    rb"<(/?)(?:div|ul|ol|dl|blockquote|section|article|table|main|nav)[\s>]", re.IGNORECASE
)
_TOO_DEEP = f"its markup is nested more than {MAX_NESTING} deep"
_MENU_LINKS = 4
_MENU_SHARE = 0.85
_SPACES = re.compile(r"[ \t\r\n\f\xa0]+")


def read_page(data: bytes) -> tuple[str, list[Block]]:
    """The title and content of a web page, without its menus."""
    tree = _parse(data, declared_charset=True)
    title = tree.css_first("head > title")
    for node in [*tree.css(_FURNITURE), *filter(_is_menu, tree.css("ul, ol"))]:
        node.decompose(recursive=False)
    mains = tree.css("main, [role=main]")
    blocks = _blocks(mains[0] if len(mains) == 1 else tree.body)
    if any("\ufffd" in block.text for block in blocks) and "\ufffd".encode() not in data and _not_utf8(data):
        raise Unreadable("unknown encoding: save it as UTF-8, or declare its charset")
    return (" ".join(title.text().split()) if title else ""), blocks


def read_markup(html: str, without: str = "") -> list[Block]:
    """The content of HTML that a converter wrote, less what the CSS selector `without` matches."""
    tree = _parse(html.encode(errors="ignore"), declared_charset=False)
    for node in tree.css(without) if without else ():
        node.decompose(recursive=False)
    return _blocks(tree.body)


def _parse(data: bytes, declared_charset: bool) -> LexborHTMLParser:
    # Parsing takes time in the square of the depth, so a rough count comes first.
    steps = (-1 if closes else 1 for closes in _CONTAINER.findall(data))
    if max(accumulate(steps, lambda depth, step: max(0, depth + step), initial=0)) > 20 * MAX_NESTING:
        raise Unreadable(_TOO_DEEP)
    return LexborHTMLParser(data, encoding=declared_charset)


def _not_utf8(data: bytes) -> bool:
    return "\ufffd" in data.decode(errors="replace")


def _blocks(root: LexborNode | None) -> list[Block]:
    if root is None:
        return []
    for node in root.css(_NEVER_TEXT):
        node.decompose(recursive=False)
    return _Walk(0).over(root)


class _Walk:
    def __init__(self, depth: int) -> None:
        self.blocks: list[Block] = []
        self.pending: list[str] = []
        self.depth = depth

    def over(self, node: LexborNode) -> list[Block]:
        self._children(node)
        self._end_paragraph()
        return self.blocks

    def _children(self, node: LexborNode) -> None:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise Unreadable(_TOO_DEEP)
        for child in node.iter(include_text=True):
            tag = child.tag or ""
            if tag == "-text":
                self.pending.append(_SPACES.sub(" ", child.text_content or ""))
            elif tag == "br":
                self.pending.append("\n")
            elif tag in _BLOCKS or tag in _HEADINGS or tag == "pre":
                self._end_paragraph()
                self._block(tag, child)
                self._end_paragraph()
            else:
                self._children(child)
        self.depth -= 1

    def _block(self, tag: str, node: LexborNode) -> None:
        if tag in _HEADINGS:
            self._add(self._one_line(node), _HEADINGS[tag])
        elif tag == "pre":
            self._add(node.text().strip("\n").rstrip())
        elif tag in ("ul", "ol", "table") and not node.css_first("h1, h2, h3, h4, h5, h6"):
            parts = _Walk(self.depth).over(node)
            self._add("\n".join(part.text for part in parts))
        elif tag == "li":
            parts = _Walk(self.depth).over(node)
            if parts and not parts[0].level:
                parts[0] = Block(f"- {parts[0].text}")
            self.blocks += parts
        elif tag == "dd" and self.blocks and not self.blocks[-1].level and len(self.blocks[-1].text) < 200:
            parts = _Walk(self.depth).over(node)
            if parts and not parts[0].level:  # a term stays with its definition
                parts[0] = Block(f"{self.blocks.pop().text}\n{parts[0].text}")
            self.blocks += parts
        elif tag == "tr" and not node.css_first("table, h1, h2, h3, h4, h5, h6"):
            self._add(" | ".join(self._one_line(cell) for cell in node.iter()).strip(" |"))
        else:
            self._children(node)

    def _one_line(self, node: LexborNode) -> str:
        return " ".join(" ".join(block.text for block in _Walk(self.depth).over(node)).split())

    def _end_paragraph(self) -> None:
        if self.pending:
            lines = (" ".join(line.split()) for line in "".join(self.pending).split("\n"))
            self._add("\n".join(filter(None, lines)))
            self.pending.clear()

    def _add(self, text: str, level: int = 0) -> None:
        if text.strip():
            self.blocks.append(Block(text, level))


def _is_menu(node: LexborNode) -> bool:
    """A list of little but links, unless a sentence leads up to it: "These regions are supported:"."""
    links = node.css("a[href]")
    before = node.prev
    if before is not None and before.is_empty_text_node:
        before = before.prev
    if len(links) < _MENU_LINKS or (before is not None and before.text().rstrip().endswith((":", "："))):
        return False
    linked = sum(len("".join(link.text().split())) for link in links)
    return linked >= _MENU_SHARE * len("".join(node.text().split()))
