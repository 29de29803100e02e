"""From a listing of files to chunked documents."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from embedsmith.documents.chunking import Chunker
from embedsmith.documents.document import Documents, Skipped
from embedsmith.documents.repeats import drop_contents, drop_duplicates, drop_furniture
from embedsmith.progress import progress

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Removed:
    repeated_paragraphs: int = 0
    duplicate_chunks: int = 0


def chunk_documents(documents: Documents, chunker: Chunker) -> Removed:
    """Give each document its chunks. Ready-made passages have no blocks, and stay as they are."""
    paragraphs = blocks = 0
    for at, document in enumerate(documents):
        if dropped := drop_contents(document):
            documents[at] = document
        paragraphs, blocks = paragraphs + dropped, blocks + len(document.blocks)
    furniture = drop_furniture(documents)
    with progress("Chunking", blocks - furniture) as advance:
        for at, document in enumerate(documents):
            if document.passage_id is None:
                document.chunks = chunker.split(document)
                documents[at] = document
                advance(len(document.blocks))
    return Removed(paragraphs + furniture, drop_duplicates(documents))


def describe_skipped(skipped: Sequence[Skipped], most: int = 3) -> str:
    """The commonest reasons, each with one file as an example."""
    example = {reason: file for file, reason in reversed(skipped)}
    counts = Counter(reason for _, reason in skipped)
    parts = [
        f"{example[reason]}{f' and {count - 1} more' if count > 1 else ''} ({reason})"
        for reason, count in counts.most_common(most)
    ]
    return "; ".join(parts) + ("; and others" if len(counts) > most else "")
