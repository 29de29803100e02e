"""PDF pages rendered as a corpus of images, each with its text."""

import io
import logging
import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from embedsmith.artifacts import Output, Summary
from embedsmith.documents.corpus import describe_skipped
from embedsmith.documents.document import Skipped, Unreadable
from embedsmith.documents.folder import Source, list_corpus
from embedsmith.documents.guard import guarded
from embedsmith.errors import UserError
from embedsmith.formats import beir, corpora
from embedsmith.formats.images import MAX_IMAGE_PIXELS
from embedsmith.formats.spool import PassageSpool
from embedsmith.progress import progress
from embedsmith.records import ImagePassage

log = logging.getLogger(__name__)

_POINTS_PER_INCH = 72
_JPEG_QUALITY = 92
_LONGEST_SIDE = 65_000  # of a JPEG


def render(
    pdfs: str,
    folder: Path,
    dpi: int = 144,
    text: bool = True,
    corpus_id: str | None = None,
    overwrite: bool = False,
) -> Summary:
    """Write a BEIR corpus or, given a `corpus_id`, an AutoModel corpus folder. Ids read `manual.pdf#3`."""
    listing = list_corpus(pdfs, [".pdf"], outputs=[folder])
    sources = [source for source in listing.sources if source.kind == "pdf"]
    skipped = [entry for entry in listing.skipped if entry.file.lower().endswith(".pdf")]

    def build(scratch: Path) -> Summary:
        passages = PassageSpool()
        with progress("Rendering", len(sources)) as advance:
            for source in sources:
                try:
                    for number, page in enumerate(_pages(source, dpi, text), 1):
                        passages.add(f"{source.name}#{number}", page)
                except Unreadable as error:
                    skipped.append(Skipped(source.name, str(error)))
                advance(1)
        if not passages:
            raise UserError(
                f"{listing.root} holds no PDF that can be read. {describe_skipped(skipped)}".strip()
            )
        if skipped:
            log.warning("Skipped %d: %s", len(skipped), describe_skipped(skipped))
        if corpus_id:
            corpora.write_corpus(corpora.Corpus(corpus_id, passages), scratch)
        else:
            beir.write_passages(passages.items(), scratch)
        return {"pages": len(passages), "skipped": len(skipped)}

    names = [corpora.METADATA, "train.parquet"] if corpus_id else ["corpus.jsonl", "images"]
    inputs = [[(source.name, source.digest) for source in sources], dpi, text, corpus_id]
    return Output(folder, "render", names, overwrite).produce(inputs, build)


def _pages(source: Source, dpi: int, with_text: bool) -> Iterator[ImagePassage]:
    path = source.path.absolute()
    for index in count():
        arguments = path, source.digest, index, dpi, MAX_IMAGE_PIXELS
        if not (page := guarded(_page, *arguments, kind="pdf", size=path.stat().st_size)):
            return
        yield ImagePassage.of(page[0], page[1] if with_text else "")


@lru_cache(1)
def _opened(path: Path, digest: str) -> Any:
    from embedsmith.documents.pdf import open_pdf

    pdf = open_pdf(path.read_bytes())
    pdf.init_forms()  # or filled-in fields are left blank
    return pdf


def _page(path: Path, digest: str, index: int, dpi: int, pixels: int) -> tuple[bytes, str] | None:
    """A page's JPEG and text, or None past the last."""
    from pypdfium2 import PdfiumError

    from embedsmith.documents.pdf import page_lines

    if index == len(pdf := _opened(path, digest)):
        return None
    try:
        page = pdf[index]
        width, height = page.get_size()
        largest = min(math.sqrt(0.98 * pixels / (width * height)), _LONGEST_SIDE / max(width, height))
        image = page.render(min(dpi / _POINTS_PER_INCH, largest)).to_pil()
        image.save(encoded := io.BytesIO(), "JPEG", quality=_JPEG_QUALITY)
        return encoded.getvalue(), "\n".join(page_lines(page))
    except PdfiumError:
        raise Unreadable(f"damaged from page {index + 1} on") from None
