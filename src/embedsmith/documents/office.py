"""The zipped formats: DOCX, PPTX and EPUB."""

import io
import posixpath
import re
import zipfile
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree

from embedsmith.documents.document import Block, Unreadable
from embedsmith.documents.folder import most_unpacked
from embedsmith.documents.html import read_markup, read_page

KINDS = ("docx", "pptx", "epub")

_SELF_CLOSED = re.compile(rb"<(?:title|script|style|a)\b[^<>]*/>")


def unpacked_size(data: bytes) -> int:
    """Refuses an archive that must not be given to the readers below."""
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise Unreadable("protected by a password, or in the old Office format: save a plain copy")
    size = sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist())
    if size > (limit := most_unpacked(len(data))):
        raise Unreadable(f"it unpacks to more than {limit >> 20} MB: split it")
    return size


def read_docx(data: bytes) -> tuple[str, list[Block]]:
    import mammoth

    levels = [f"p[style-name='heading {level}'] => h{level + 1}:fresh" for level in range(1, 6)]
    styles = "\n".join(["p[style-name='Title'] => h1:fresh", *levels])
    html = mammoth.convert_to_html(io.BytesIO(data), style_map=styles, convert_image=lambda _: []).value
    return "", read_markup(html)


def read_pptx(data: bytes) -> tuple[str, list[Block]]:
    """Each slide is a section under its title, with the speaker's notes. The first slide names the deck."""
    from pptx import Presentation

    blocks, title = [], ""
    for number, slide in enumerate(Presentation(io.BytesIO(data)).slides, 1):
        head = slide.shapes.title
        heading = " ".join(head.text.split()) if head is not None else ""
        title = heading if number == 1 else title
        texts = list(_shape_texts(shape for shape in slide.shapes if shape != head))
        if slide.has_notes_slide and slide.notes_slide.notes_text_frame is not None:
            texts.append(slide.notes_slide.notes_text_frame.text)
        if heading:
            blocks.append(Block(heading, 1, number))
        blocks += [Block(text.replace("\v", "\n").strip(), 0, number) for text in texts if text.strip()]
    return title, blocks


def _shape_texts(shapes: Any) -> Iterator[str]:
    from pptx.enum.shapes import PP_PLACEHOLDER as kinds

    for shape in shapes:
        if shape.is_placeholder and shape.placeholder_format.type in (
            kinds.FOOTER,
            kinds.SLIDE_NUMBER,
            kinds.DATE,
        ):
            continue
        if shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield "\n".join(" | ".join(cell.text for cell in row.cells) for row in shape.table.rows)
        elif hasattr(shape, "shapes"):
            yield from _shape_texts(shape.shapes)


def read_epub(data: bytes) -> tuple[str, list[Block]]:
    """The pages of a book in reading order."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    if "META-INF/rights.xml" in archive.namelist():
        raise Unreadable("an EPUB under copy protection")
    container = ElementTree.fromstring(archive.read("META-INF/container.xml"))
    package_path = container.findall(".//{*}rootfile")[0].attrib["full-path"]
    package = ElementTree.fromstring(archive.read(package_path))
    files = {item.get("id"): unquote(item.attrib["href"]) for item in package.iterfind(".//{*}item")}
    blocks = []
    for name in dict.fromkeys(files[entry.get("idref")] for entry in package.iterfind(".//{*}itemref")):
        page = archive.read(posixpath.normpath(posixpath.join(posixpath.dirname(package_path), name)))
        # XHTML may write <title/> or <script/>, which an HTML parser would leave open to the end.
        blocks += read_page(_SELF_CLOSED.sub(b"", page))[1]
    return " ".join(package.findtext(".//{*}title", "").split()), blocks
