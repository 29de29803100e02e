"""Remove what a corpus repeats: headers and footers, duplicate chunks, and copies in other formats."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby

import numpy as np

from embedsmith.documents.document import Block, Document

# Of a document saved in several formats, the copy that is read most faithfully stays.
_FIDELITY = ("markdown", "html", "docx", "rst", "epub", "pptx", "table", "text", "pdf")
_FURNITURE_DOCUMENTS = 5
_FURNITURE_SHARE = 0.8
_CONTENTS_LINES = 5
_SHINGLE = 5
_OWN_MEANING_CHARS = 200
_COPY_SHARE = 0.7
_WORD = re.compile(r"[\u2e80-\u9fff\u0e00-\u0eff]|[^\W_\u2e80-\u9fff\u0e00-\u0eff]+")


def words_of(text: str) -> list[str]:
    """Lower-case words without punctuation. In scripts that have no spaces, each character is one."""
    return _WORD.findall(text.lower())


def drop_contents(document: Document) -> int:
    """Drop each run of paragraphs that only lists the document's own headings."""
    headings = {tuple(words_of(block.text)) for block in document.blocks if block.level}
    if len(headings) < _CONTENTS_LINES:
        return 0

    def lists_headings(block: Block) -> bool:
        return not block.level and all(
            tuple(words_of(line[:300])) in headings for line in block.text.split("\n")
        )

    kept: list[Block] = []
    for listing, members in groupby(document.blocks, lists_headings):
        run = list(members)
        if not listing or sum(block.text.count("\n") + 1 for block in run) < _CONTENTS_LINES:
            kept += run
    dropped, document.blocks = len(document.blocks) - len(kept), kept
    return dropped


def drop_furniture(documents: Sequence[Document]) -> int:
    """Drop the paragraphs that open or close nearly all documents of one folder, keeping one of each."""
    folders = defaultdict(list)
    for document in documents:
        folders[posixpath.dirname(document.name.partition("#")[0]), document.kind].append(document)
    dropped = 0
    for members in folders.values():
        counts = Counter(text for member in members for text in {block.text for block in member.blocks})
        enough = max(_FURNITURE_DOCUMENTS, _FURNITURE_SHARE * len(members))
        kept: set[str] = set()
        for member in members:
            blocks = member.blocks
            own = [at for at, block in enumerate(blocks) if counts[block.text] < enough]
            if not own:
                continue
            first, last = own[0], own[-1] + 1
            while first and blocks[first - 1].level:
                first -= 1
            # A short last line such as "Required: No" may be the only answer that its page gives.
            edges = [
                *range(first),
                *(at for at in range(last, len(blocks)) if not _is_field(blocks[at].text)),
            ]
            gone = {at for at in edges if blocks[at].text in kept and blocks[at].text != member.title}
            kept.update(blocks[at].text for at in edges)
            member.blocks = [block for at, block in enumerate(blocks) if at not in gone]
            dropped += len(gone)
    return dropped


def _is_field(text: str) -> bool:
    return re.search(r"^[\w ]{1,24}: \S.{0,24}$", text, re.MULTILINE) is not None


def drop_duplicates(documents: Sequence[Document]) -> int:
    """Drop repeated chunks, set each document's `duplicate_of`, and return how many chunks went.

    Within one format only equal chunks go, since two versions of a text may differ in one word that matters.
    A copy in another format is cut at other places, so there a chunk goes if its wording is already present.
    """
    ordered = sorted((doc for doc in documents if doc.chunks), key=lambda doc: _FIDELITY.index(doc.kind))
    if not ordered:
        return 0
    shingles = [np.unique(_shingles(words_of(document.text))) for document in ordered]
    sizes = np.array([len(hashes) for hashes in shingles])
    known, first_seen = np.unique(np.concatenate(shingles), return_index=True)
    owners = np.repeat(np.arange(len(ordered)), sizes)[first_seen]
    seen: set[str] = set()
    dropped = 0
    for index, document in enumerate(ordered):
        others, shared = np.unique(owners[np.searchsorted(known, shingles[index])], return_counts=True)
        smaller = np.minimum(sizes[others], sizes[index])
        originals = others[(others != index) & (shared >= np.maximum(_COPY_SHARE * smaller, 8))]
        document.duplicate_of = sorted(ordered[other].name for other in originals)
        converted = any(ordered[other].kind != document.kind for other in originals)
        sources = np.array([other for other in others if ordered[other].kind != document.kind], dtype=int)
        kept = []
        for chunk in document.chunks:
            # A short body takes its meaning from its title: "Warranty: two years".
            key = " ".join((chunk.body if len(chunk.body) >= _OWN_MEANING_CHARS else chunk.text).split())
            if key not in seen and not (converted and _is_copy(chunk.body, known, owners, sources)):
                seen.add(key)
                kept.append(chunk)
        dropped += len(document.chunks) - len(kept)
        document.chunks = kept
    return dropped


def _is_copy(text: str, known: np.ndarray, owners: np.ndarray, sources: np.ndarray) -> bool:
    """Whether nearly all its words, and every number in a sentence, lie in phrases that `sources` have."""
    words = words_of(text)
    hashes = _shingles(words)
    if not len(hashes):
        return False
    found = np.isin(owners[np.searchsorted(known, hashes).clip(max=len(known) - 1)], sources)
    covered = np.convolve(found, np.ones(_SHINGLE)) > 0
    new = {word for word, old in zip(words, covered, strict=True) if not old}
    figures = set(re.findall(r"(?:(?<=[^\W\d][ :])|(?<=[$€£¥]))\d+\b(?!\.\d+\.)", text))
    return covered.mean() >= 0.9 and not new & figures


def _shingles(words: list[str]) -> np.ndarray:
    """A hash of each run of five words."""
    hashes = np.fromiter(map(hash, words), np.int64, len(words))
    count = max(0, len(words) - _SHINGLE + 1)
    runs = np.zeros(count, np.int64)
    for offset in range(_SHINGLE):
        runs = runs * 1_000_003 + hashes[offset : offset + count]
    return runs
