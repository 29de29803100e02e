"""PDF pages as paragraphs, with headings from the bookmarks and without running headers and footers."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

import pypdfium2 as pdfium

from embedsmith.documents.document import Block, Unreadable

_EDGE_LINES = 2
_NEARBY_PAGES = 4
_CONTENTS_LINE = re.compile(r"(?:\. ?){6}\s*[\divxlc]+$")
_SENTENCE_END = tuple(".:!?。：！？")
_NUMBERING = re.compile(r"^(?:(?:chapter|appendix|part) \w+\.?|\d+(?:\.\d+)*\.?|[a-z](?:\.\d+)+\.?) ")


def open_pdf(data: bytes) -> pdfium.PdfDocument:
    try:
        return pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        locked = error.err_code == pdfium.raw.FPDF_ERR_PASSWORD
        raise Unreadable("a PDF that needs a password" if locked else "a damaged PDF") from None


def read_pdf(data: bytes) -> tuple[str, list[Block]]:
    pdf = open_pdf(data)
    try:
        pages = [page_lines(page) for page in pdf]
        headings = _bookmarks(pdf)
        title = pdf.get_metadata_value("Title").strip()
    finally:
        pdf.close()
    if not any(pages):
        raise Unreadable("a scanned PDF with no text in it: run OCR on it first")
    if re.search(r"^untitled|^microsoft \w+ - |\.\w{3,4}$", title, re.IGNORECASE):
        title = ""  # what the program that made it left there
    return title, list(_blocks(_without_running_lines(pages, headings), headings))


def page_lines(page: pdfium.PdfPage) -> list[str]:
    text = page.get_textpage().get_text_bounded()
    page.close()
    text = re.sub("[\x02\ufffe]", "", text)  # PDFium's marks for a hyphen that broke a word
    return [line for raw in text.splitlines() if (line := " ".join(raw.split()))]


def _bookmarks(pdf: pdfium.PdfDocument) -> dict[int, dict[str, int]]:
    """For each page, the level of each heading on it."""
    headings: dict[int, dict[str, int]] = defaultdict(dict)
    for mark in pdf.get_toc():
        if (place := mark.get_dest()) is not None and (index := place.get_index()) is not None:
            headings[index].setdefault(_heading_key(mark.get_title()) or "\0", mark.level + 1)
    return headings


def _heading_key(line: str) -> str:
    return re.sub(r"\W+", "", _NUMBERING.sub("", " ".join(line.lower().split())))


def _without_running_lines(pages: list[list[str]], headings: dict[int, dict[str, int]]) -> list[list[str]]:
    """Drop a line at a page's edge if two nearby pages have it there too, the page number aside."""

    def keys(index: int, line: str) -> set[tuple[str, int]]:
        if re.fullmatch(r"[ivxl]{1,6}", line):
            return {("", 0)}
        counted = {
            ((line[: number.start()] + line[number.end() :]).strip(), int(number[0]) - index)
            for number in re.finditer(r"^\d{1,5}(?![\d.])|(?<![\d.])\d{1,5}(?=$| ?/| of | [-|])", line[:120])
        }
        return {(line, 0), *counted}

    def edge(lines: list[str]) -> set[int]:
        depth = min(_EDGE_LINES, (len(lines) + 1) // 3)
        return {*range(depth), *range(len(lines) - depth, len(lines))}

    at_edge = [{at: keys(index, lines[at]) for at in edge(lines)} for index, lines in enumerate(pages)]
    on_page = [set().union(*found.values()) for found in at_edge]
    numbering = Counter(offset for found in on_page for offset in {offset for _, offset in found if offset})
    kept = []
    for index, lines in enumerate(pages):
        nearby = on_page[max(0, index - _NEARBY_PAGES) : index + _NEARBY_PAGES + 1]
        running = {key for key in on_page[index] if sum(key in found for found in nearby) >= 3}
        # The outermost line also goes if it carries the page number, as "3.2. Section name 17" does.
        numbered = {key for key in on_page[index] if numbering[key[1]] >= max(10, len(pages) / 2)}
        drop = {
            at
            for at, found in at_edge[index].items()
            if (found & running and _heading_key(lines[at]) not in headings.get(index, ()))
            or (found & numbered and at == len(lines) - 1 and len(lines[at]) < 100)
        }
        kept.append([line for at, line in enumerate(lines) if at not in drop])
    return kept


def _with_levels(lines: list[str], unseen: dict[str, int]) -> Iterator[tuple[str, int]]:
    """Each line with its level. A heading that runs over up to three lines becomes one."""
    at = 0
    while at < len(lines):
        spans = (
            span for span in (1, 2, 3) if unseen and _heading_key(" ".join(lines[at : at + span])) in unseen
        )
        span = next(spans, 0)
        line = " ".join(lines[at : at + (span or 1)])
        if not _CONTENTS_LINE.search(line):
            yield line, unseen.pop(_heading_key(line)) if span else 0
        at += span or 1


def _blocks(pages: list[list[str]], headings: dict[int, dict[str, int]]) -> Iterator[Block]:
    widths = sorted(len(line) for lines in pages for line in lines)
    full_line = 0.8 * widths[len(widths) * 3 // 4] if widths else 0
    parts: list[str] = []
    first_page = 1
    for index, lines in enumerate(pages):
        for line, level in _with_levels(lines, dict(headings.get(index, {}))):
            if parts and (level or (parts[-1] == "\n" and parts[-2].endswith(_SENTENCE_END))):
                yield Block("".join(parts).strip(), 0, first_page)
                parts = []
            if level:
                yield Block(line, level, index + 1)
                continue
            if not parts:
                first_page = index + 1
            elif line[0] in "•–▪":
                parts[-1] = "\n"
            unspaced = "\u3000" <= line[-1] <= "\u9fff" or "\uff00" <= line[-1] <= "\uffef"
            parts += [line, "\n" if len(line) < full_line else "" if unspaced else " "]
        if parts and parts[-2].endswith(_SENTENCE_END):
            parts[-1] = "\n"
    if parts:
        yield Block("".join(parts).strip(), 0, first_page)
