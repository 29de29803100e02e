"""What every reader gives: a document as headings and paragraphs, and the chunks cut from it."""

from dataclasses import dataclass, field
from typing import NamedTuple

from embedsmith.formats.spool import Shelf


class Unreadable(Exception):
    """A file that gives no document. The message is the reason that the user sees."""


class Damaged(Unreadable):
    """The message is a parser's own complaint."""


class Block(NamedTuple):
    text: str
    level: int = 0
    """0 for a paragraph, a list or a table; 1 and up for a heading."""
    page: int | None = None


class Chunk(NamedTuple):
    text: str
    """Exactly what gets embedded: `title`, a separator, then `body`."""
    title: str
    body: str
    start: int = 0
    end: int = 0
    """Offsets in the words of the document's text."""
    page: int | None = None
    image: bytes = b""
    """The file of a ready-made passage that is an image."""


@dataclass(slots=True)
class Document:
    name: str
    """The path in the corpus; for a row of a table, the table's path, `#` and the row's id or number."""
    blocks: list[Block]
    title: str = ""
    kind: str = ""
    """The format that it was read from."""
    passage_id: str | None = None
    """Set for a ready-made passage, which is neither cut nor dropped."""
    chunks: list[Chunk] = field(default_factory=list)
    duplicate_of: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        if self.passage_id is not None:
            return self.chunks[0].text
        return "\n\n".join(block.text for block in self.blocks)


Documents = list[Document] | Shelf[Document]
"""A document that is changed must be put back, as it may be a copy."""


class Skipped(NamedTuple):
    file: str
    reason: str
