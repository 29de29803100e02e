"""Plain text, Markdown and reST as headings and paragraphs."""

import re
import textwrap
from collections.abc import Iterator
from itertools import pairwise

from embedsmith.documents.document import Block, Unreadable
from embedsmith.documents.html import read_markup

_RULE = re.compile(r"""\s*([=\-*~^"#+])\1{2,}\s*""")
_NUMBERED = re.compile(r"(?:(?:Chapter|Appendix)\s\w+\.|(\d+(?:\.\d+)+)\.?)\s+\S.{0,70}(?<![.,;:])")
_LIST_ITEM = re.compile(r"\s*(?:[-*+•·|]|\d+(?:\.\d+)*[.)]|\(?[a-z]\))\s")
_WRAPPED_WIDTHS = range(45, 121)
_FRONT_MATTER = re.compile(r"\A---\n((?:[\w-]+:.*\n)(?:.*\n){0,100}?)(?:---|\.\.\.)\n")
_HTML_TAGS = (
    "a|abbr|b|blockquote|br|caption|center|code|col|colgroup|dd|del|details|div|dl|dt|em|figcaption|figure|"
    "font|h[1-6]|hr|i|iframe|img|input|ins|kbd|li|mark|nav|ol|p|picture|pre|s|script|section|small|source|"
    "span|strong|style|sub|summary|sup|svg|path|table|tbody|td|tfoot|th|thead|tr|tt|u|ul|var|video"
)
_PLACEHOLDER = re.compile(rf"<(?!/?(?:{_HTML_TAGS})[\s/>]|!--)", re.IGNORECASE)


def decode(data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"unknown encoding (line {line} is not UTF-8): save it as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Unreadable(f"binary data or UTF-16 (line {line} has a NUL): if it is text, save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_plain(text: str) -> tuple[str, list[Block]]:
    return read_markdown(text) if re.match(r"\s*#{1,2} \S.*\n\s*\n", text) else read_paragraphs(text)


def read_paragraphs(text: str) -> tuple[str, list[Block]]:
    """Paragraphs between blank lines. Underlined and numbered lines are headings."""
    rules: list[str] = []
    paragraphs = (paragraph for paragraph in re.split(r"\n\s*\n", text) if paragraph.strip())
    blocks = [block for paragraph in paragraphs for block in _plain_blocks(paragraph, rules)]
    if len(blocks) > 1 and not blocks[0].level and _looks_like_title(blocks[0].text):
        return blocks[0].text, blocks
    return "", blocks


def _plain_blocks(paragraph: str, rules: list[str]) -> Iterator[Block]:
    lines = textwrap.dedent(paragraph.replace("\xa0", " ")).strip("\n").rstrip().split("\n")
    if _RULE.fullmatch(lines[0]):
        lines = lines[1:]
    if len(lines) > 1 and _RULE.fullmatch(lines[1]) and len(lines[0]) < 150:
        rule = lines[1].strip()[0]
        if rule not in rules:
            rules.append(rule)
        yield Block(" ".join(lines[0].split()), rules.index(rule) + 1)
        lines = lines[2:]
    elif len(lines) == 1 and not rules and (numbered := _NUMBERED.fullmatch(paragraph.strip("\n"))):
        yield Block(" ".join(lines[0].split()), (numbered[1] or "").count(".") + 1)
        return
    if lines:
        yield Block(_unwrapped(lines))


def _looks_like_title(text: str) -> bool:
    return len(text) <= 100 and "\n" not in text and text[-1] not in ".,;:!。，；：！" and text[0].isalnum()


def _unwrapped(lines: list[str]) -> str:
    """Join lines that were broken only to fit the page."""
    parts = [lines[0].strip()]
    for before, line in pairwise(lines):
        wrapped = len(before) in _WRAPPED_WIDTHS and not _LIST_ITEM.match(line)
        parts.append(f" {line.strip()}" if wrapped else f"\n{line.rstrip()}")
    return "".join(parts)


def read_markdown(text: str) -> tuple[str, list[Block]]:
    import cmarkgfm

    title = ""
    if front := _FRONT_MATTER.match(text):
        named = re.search(r"^title:(.*)$", front[1], re.MULTILINE)
        title, text = named[1].strip(" \"'") if named else "", text[front.end() :]
    options = cmarkgfm.Options.CMARK_OPT_UNSAFE  # keeps inline HTML, which is only ever parsed for its text
    html = cmarkgfm.markdown_to_html_with_extensions(text, options, ["table"])
    return title, read_markup(_PLACEHOLDER.sub("&lt;", html))  # <bucket-name> is text, not a tag


def read_rst(text: str) -> tuple[str, list[Block]]:
    from docutils.core import publish_parts

    settings = {
        "file_insertion_enabled": False,
        "raw_enabled": False,
        "report_level": 3,
        "warning_stream": False,
        "halt_level": 5,
        "doctitle_xform": False,
        "syntax_highlight": "none",
        "line_length_limit": len(text) + 1,
        "embed_stylesheet": False,
        "_disable_config": True,
    }
    html = publish_parts(_without_sphinx(text), writer="html5", settings_overrides=settings)["body"]
    # An error message quotes the text that could not be parsed; that part of it stays.
    return "", read_markup(html, without=".system-messages, .system-message > p")


_ROLE = re.compile(r":[\w:.+-]{1,40}:`~?([^`<]{1,300}?)(?:\s?<[^`>]{1,300}>)?`")
_DIRECTIVE = re.compile(r"^( *)\.\. ([\w:-]+)::[ ]*(.*)\n((?:\1 +:[\w-]+:.*\n)*)", re.MULTILINE)
_CODE_DIRECTIVES = {"code", "code-block", "sourcecode", "doctest", "testcode", "productionlist", "math"}
_SILENT_DIRECTIVES = {"toctree", "index", "highlight", "include", "literalinclude", "raw", "contents"}
_DOCUTILS_DIRECTIVES = {"list-table", "table", "image", "figure", "parsed-literal", "role", "meta"}


def _without_sphinx(text: str) -> str:
    """Rewrite roles and directives as plain reST, since docutils drops the text of those it does not know."""

    def directive(match: re.Match[str]) -> str:
        indent, name, argument = match[1], match[2], match[3]
        if name in _DOCUTILS_DIRECTIVES:
            return match[0]
        if name in _SILENT_DIRECTIVES:
            return f"{indent}.. {name}\n"  # a comment, which takes the indented lines with it
        if name in _CODE_DIRECTIVES:
            return f"{indent}::\n\n"
        return f"{indent}{argument}\n\n"

    return _ROLE.sub(r"\1", _DIRECTIVE.sub(directive, text))
