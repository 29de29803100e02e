"""What is embedded of a corpus: whole passages or, where most text would go unread, their chunks."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from embedsmith.documents.chunking import MIN_TOKENS, Chunker
from embedsmith.documents.document import Block, Document
from embedsmith.errors import UserError
from embedsmith.formats.spool import Shelf
from embedsmith.progress import progress
from embedsmith.records import ImagePassage, texts_of

if TYPE_CHECKING:
    from embedsmith.models.tokenizing import TextTokenizer

LongDocuments = Literal["auto", "chunk", "truncate"]

LONGEST_CHUNK = 512

_SAMPLE = 500
_CHARS_PER_TOKEN = 16  # no chunk is longer than this allows
# A title cannot be told from the text that follows it, so a passage's first words stand for it.
_OPENING = re.compile(r"\S{1,40}(?:[ \t]+\S{1,40}(?!\S)){0,9}")
_HEADING = re.compile(r"(#{1,6}) +(\S.*)")


@dataclass(frozen=True)
class Windows:
    """`texts[row]` is all or part of the passage `owners[row]`. Rows are in the order of the ids."""

    texts: Sequence[str]
    owners: Sequence[str]
    chunked: bool = False
    tokens: int = 0  # the length of a chunk
    beyond: float = 0.0  # the share of the corpus's text that lies past that length


def whole(passages: Mapping[str, str]) -> Windows:
    keys = sorted(passages)  # so that the corpus's order cannot settle ties
    return Windows(texts_of(passages, keys), keys)


def windows(passages: Mapping[str, str], tokenizer: "TextTokenizer", mode: LongDocuments = "auto") -> Windows:
    """With "auto", passages are cut when over half of their text lies beyond the length of a chunk.

    That length is the model's own, and at most 512 tokens. A passage that fits stays exactly as it is.
    """
    uncut = whole(passages)
    tokens = min(tokenizer.spec.passage_max_length, LONGEST_CHUNK)
    room = tokens - tokenizer.overhead("passage")
    if room < MIN_TOKENS:
        if mode == "chunk":
            raise UserError(f"A chunk needs {MIN_TOKENS} tokens beside its prefix. Raise passage_max_length.")
        return uncut
    sample = uncut.texts[:: -(-len(passages) // _SAMPLE) or 1]
    beyond = sum(_unread(text, tokenizer, room) for text in sample) / max(1, sum(map(len, sample)))
    if mode == "truncate" or (mode == "auto" and beyond <= 0.5):
        return Windows(uncut.texts, uncut.owners, False, tokens, beyond)

    chunker, texts, owners = Chunker(tokenizer.backend, room), Shelf[str](), []
    with progress(f"Cutting {len(passages):,} long documents into chunks", len(passages)) as advance:
        for key, text in zip(uncut.owners, uncut.texts, strict=True):
            chunks = chunker.split(_document(text)) if _unread(text, tokenizer, room) else []
            pieces = [chunk.text for chunk in chunks] or [text]
            for piece in pieces:
                texts.append(piece)
            owners += [key] * len(pieces)
            advance(1)
    return Windows(texts, owners, True, tokens, beyond)


def _unread(text: str, tokenizer: "TextTokenizer", room: int) -> int:
    """The characters after the first `room` tokens. An image is never cut."""
    if isinstance(text, ImagePassage):
        return 0
    for reach in (room * _CHARS_PER_TOKEN // 3, room * _CHARS_PER_TOKEN):  # the first is enough for most text
        offsets = tokenizer.backend.encode(text[:reach], add_special_tokens=False).offsets
        if len(offsets) > room:
            return max(1, len(text) - offsets[room][0])
        if len(text) <= reach:
            return 0
    return len(text) - reach


def _document(text: str) -> Document:
    """The opening as the title, then paragraphs. A Markdown heading is carried onto the chunks under it."""
    opening = _OPENING.search(text)
    blocks = []
    for paragraph in re.split(r"\n\s*\n", text[opening.end() :] if opening else ""):
        if heading := _HEADING.fullmatch(paragraph := paragraph.strip()):
            blocks.append(Block(heading[2], len(heading[1])))
        elif paragraph:
            blocks.append(Block(paragraph))
    return Document("", blocks, opening[0] if opening else "")
