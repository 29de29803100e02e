"""From a listing of files to chunked documents."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from embedsmith.documents.chunking import Chunker
from embedsmith.documents.document import Document, Skipped
from embedsmith.documents.repeats import drop_contents, drop_duplicates, drop_furniture
from embedsmith.progress import progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Removed:
    repeated_paragraphs: int
    duplicate_chunks: int


def chunk_documents(documents: Sequence[Document], chunker: Chunker) -> Removed:
    """Give each document its chunks. Ready-made passages stay as they are."""
    own = [document for document in documents if document.passage_id is None]
    paragraphs = sum(map(drop_contents, own)) + drop_furniture(own)
    with progress("Chunking", sum(len(document.blocks) for document in own)) as advance:
        for document in own:
            document.chunks = chunker.split(document)
            advance(len(document.blocks))
    return Removed(paragraphs, drop_duplicates(own))


def describe_skipped(skipped: Sequence[Skipped], most: int = 3) -> str:
    """The commonest reasons, each with one file as an example."""
    example = {reason: file for file, reason in reversed(skipped)}
    counts = Counter(reason for _, reason in skipped)
    parts = [
        f"{example[reason]}{f' and {count - 1} more' if count > 1 else ''} ({reason})"
        for reason, count in counts.most_common(most)
    ]
    return "; ".join(parts) + ("; and others" if len(counts) > most else "")
