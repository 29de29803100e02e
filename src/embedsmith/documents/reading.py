"""Read the files of a corpus. One that cannot be read is listed with its reason."""

import gzip
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from embedsmith.documents import html, office, text
from embedsmith.documents.document import Block, Chunk, Damaged, Document, Skipped, Unreadable
from embedsmith.documents.folder import MAX_FILE_BYTES, Listing, Source, most_unpacked, split_name
from embedsmith.documents.guard import guarded
from embedsmith.errors import UserError
from embedsmith.formats import beir, tables
from embedsmith.formats.spool import NoRoom, Shelf
from embedsmith.progress import progress
from embedsmith.records import ImagePassage, text_of

TEXT_COLUMNS = ("text", "content", "contents", "body", "page_content", "document", "passage", "markdown")

_CONTROLS = re.compile("\x1b\\[[0-9;]*m|[\x00-\x08\x0b-\x1f\x7f\xad\u200b\ufeff\ud800-\udfff]")
_MARKDOWN_HEADING = re.compile(r"^ *#{1,6} \S.*\n[ \t]*\n", re.MULTILINE)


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
            except (Unreadable, UserError) as error:
                del documents[before[0] :], skipped[before[1] :]
                skipped.append(Skipped(source.name, _reason(error, source)))
            advance(1)
    return documents, sorted(skipped)


def _reason(error: Exception, source: Source) -> str:
    if isinstance(error, Damaged):
        return f"damaged, or not really {source.kind.upper()} ({error})"
    return str(error).replace(str(source.path), source.name)


def _document(source: Source) -> Document:
    title, blocks = _parsed(source.kind, data) if (data := _unpacked(source.path)) else ("", [])
    blocks = _clean(blocks)
    headed = blocks and blocks[0].level and not any(0 < each.level <= blocks[0].level for each in blocks[1:])
    if not title and not headed:
        title = _title_from_name(_plain(source.name))
    return Document(source.name, blocks, _plain(title), source.kind)


def _unpacked(path: Path) -> bytes:
    try:
        if path.suffix.lower() != ".gz":
            return path.read_bytes()
        with gzip.open(path) as file:
            data = file.read((limit := min(MAX_FILE_BYTES, most_unpacked(path.stat().st_size))) + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Unreadable(f"damaged, or cannot be opened: {error}") from None
    if len(data) > limit:
        raise Unreadable(f"it unpacks to more than {limit >> 20} MB: unpack or split it")
    return data


def _parsed(kind: str, data: bytes) -> tuple[str, list[Block]]:
    size = len(data)
    if kind in office.KINDS:
        size = guarded(office.unpacked_size, data, kind=kind, size=size)
    return guarded(_parse, kind, data, kind=kind, size=size)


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
    cleaned = (block._replace(text=_plain(block.text)) for block in blocks)
    return [block for block in cleaned if block.text]


def _plain(content: str) -> str:
    """Without control codes, and with accents joined to their letters, which macOS stores apart."""
    visible = _CONTROLS.sub(lambda control: " " * control[0].isspace(), content)
    return unicodedata.normalize("NFC", visible).strip()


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
        content = row.text(*columns).replace("\r\n", "\n").replace("\0", "")
        if len(content) > MAX_FILE_BYTES:
            raise Unreadable(f"{row.place} is larger than {MAX_FILE_BYTES >> 20} MB: split it")
        marked_up = _MARKDOWN_HEADING.search(content)
        title, blocks = _parsed("markdown", content.encode()) if marked_up else text.read_paragraphs(content)
        title = _plain(" ".join(row.text("title").split()) or title)
        name = f"{source.name}#{key}" if uses[key] == 1 else f"{source.name}#{key}#{uses[key]}"
        yield Document(name, _clean(blocks), title, "table")


def _passages(source: Source) -> Iterator[Document]:
    for row in beir.read_corpus(source.path):
        content = text_of(row.embedded)
        image = row.embedded.read() if isinstance(row.embedded, ImagePassage) else b""
        chunk = Chunk(content, row.title, row.text, 0, len(content.split()), None, image)
        yield Document(f"{source.name}#{row.id}", [], row.title, source.kind, row.id, [chunk])
