"""Read the files of a corpus. One that cannot be read is listed with its reason."""

import gzip
import logging
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import PurePosixPath

from embedsmith.documents import html, office, text
from embedsmith.documents.document import Block, Chunk, Document, Skipped, Unreadable
from embedsmith.documents.folder import MAX_FILE_BYTES, Listing, Source, split_name
from embedsmith.errors import UserError
from embedsmith.formats import beir, tables
from embedsmith.formats.spool import NoRoom, Shelf
from embedsmith.progress import progress
from embedsmith.records import ImagePassage, text_of

log = logging.getLogger(__name__)

TEXT_COLUMNS = ("text", "content", "contents", "body", "page_content", "document", "passage", "markdown")

_CONTROLS = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f\xad\u200b\ufeff\ud800-\udfff]")


def read_documents(
    listing: Listing, min_chars: int = 0, text_column: str | None = None
) -> tuple[Shelf[Document], list[Skipped]]:
    """The documents of a listing, and everything left out of them."""
    documents = Shelf[Document]()
    skipped = list(listing.skipped)
    with progress("Reading", len(listing.sources)) as advance:
        for source in listing.sources:
            if source.kind == "passages":
                for document in _passages(source):
                    documents.append(document)
                continue
            before = len(documents), len(skipped)
            try:
                for document in _rows(source, text_column) if source.kind == "table" else [_document(source)]:
                    if not (size := len(document.text)):
                        skipped.append(Skipped(document.name, "no text in it"))
                    elif size < min_chars:
                        skipped.append(Skipped(document.name, f"shorter than min_text_length={min_chars}"))
                    else:
                        documents.append(document)
                if before == (len(documents), len(skipped)):
                    raise Unreadable("a table with no rows")
            except NoRoom:
                raise
            except Exception as error:  # parsers raise whatever they meet in a damaged file
                del documents[before[0] :], skipped[before[1] :]
                skipped.append(Skipped(source.name, _reason(error, source)))
            advance(1)
    return documents, sorted(skipped)


def _reason(error: Exception, source: Source) -> str:
    if isinstance(error, Unreadable | UserError):
        return str(error).replace(str(source.path), source.name)
    log.debug("Could not read %s", source.name, exc_info=error)
    return f"damaged, or not really {source.kind.upper()} ({type(error).__name__}: {str(error)[:100]})"


def _document(source: Source) -> Document:
    compressed = source.path.suffix.lower() == ".gz"
    with gzip.open(source.path) if compressed else source.path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1) if compressed else file.read()
    if len(data) > MAX_FILE_BYTES:
        raise Unreadable(f"it unpacks to more than {MAX_FILE_BYTES >> 20} MB: split it")
    title, blocks = _parse(source.kind, data) if data else ("", [])
    blocks = _clean(blocks)
    headed = blocks and blocks[0].level and not any(0 < each.level <= blocks[0].level for each in blocks[1:])
    if not title and not headed:
        title = _title_from_name(source.name)
    return Document(source.name, blocks, title, source.kind)


def _parse(kind: str, data: bytes) -> tuple[str, list[Block]]:
    match kind:
        case "pdf":
            from embedsmith.documents.pdf import read_pdf

            return read_pdf(data)
        case "docx":
            return office.read_docx(data)
        case "pptx":
            return office.read_pptx(data)
        case "epub":
            return office.read_epub(data)
        case "html":
            title, blocks = html.read_page(data)
            # <title> is mostly the first heading and the site's name.
            first = next((block.text for block in blocks if block.level), "")
            return first if first and first in title else title, blocks
        case "markdown":
            return text.read_markdown(text.decode(data))
        case "rst":
            return text.read_rst(text.decode(data))
    return text.read_plain(text.decode(data))


def _clean(blocks: list[Block]) -> list[Block]:
    cleaned = (block._replace(text=_CONTROLS.sub(_visible, block.text).strip()) for block in blocks)
    return [block for block in cleaned if block.text]


def _visible(control: re.Match[str]) -> str:
    return " " if control[0].isspace() else ""


def _title_from_name(name: str) -> str:
    """The file's name, where it is made of words: `travel-policy.txt`, but not `doc17.txt` or `83165`."""
    words = re.sub(r"[-_\s]+", " ", split_name(PurePosixPath(name).name)[0]).strip()
    wordy = len(re.findall(r"\b[^\W\d]{2,}\b", words)) >= 2 or re.fullmatch(r"[^\W\d]{4,}", words)
    return words if wordy else ""


def _rows(source: Source, text_column: str | None) -> Iterator[Document]:
    columns = (text_column, text_column.lower()) if text_column else TEXT_COLUMNS
    uses: Counter[str] = Counter()
    for number, row in enumerate(tables.read_rows(source.path, columns), 1):
        row = row._replace(values={name.lower(): value for name, value in row.values.items()})
        if number == 1 and not row.values.keys() & columns:
            found = ", ".join(list(row.values)[:8])
            raise Unreadable(f"a table with no '{columns[0]}' column (found: {found}): set text_column")
        key = row.get("_id", "id", "doc_id", "url")
        key = str(key if isinstance(key, str | int) else number)
        uses[key] += 1
        content = row.text(*columns).replace("\r\n", "\n")
        marked_up = re.search(r"^#{1,6} \S.*\n\n", content, re.MULTILINE)
        title, blocks = text.read_markdown(content) if marked_up else text.read_plain(content)
        title = " ".join(row.text("title").split()) or title
        name = f"{source.name}#{key}" if uses[key] == 1 else f"{source.name}#{key}#{uses[key]}"
        yield Document(name, _clean(blocks), title, "table")


def _passages(source: Source) -> Iterator[Document]:
    for row in beir.read_corpus(source.path):
        text, image = (
            text_of(row.embedded),
            row.embedded.read() if isinstance(row.embedded, ImagePassage) else b"",
        )
        chunk = Chunk(text, row.title, row.text, 0, len(text.split()), None, image)
        yield Document(f"{source.name}#{row.id}", [], row.title, source.kind, row.id, [chunk])
