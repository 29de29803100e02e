"""Remove what a corpus repeats: headers and footers, duplicate chunks, and copies in other formats."""

import posixpath
import re
from collections import Counter, defaultdict
from itertools import groupby

import numpy as np

from embedsmith.documents.document import Block, Document, Documents
from embedsmith.documents.shingles import RUN, first_holders, shingle_sets, shingles

# Of a document saved in several formats, the copy that is read most faithfully stays.
_FIDELITY = ("markdown", "html", "docx", "rst", "epub", "pptx", "table", "text", "pdf")
_FURNITURE_DOCUMENTS = 5
_FURNITURE_SHARE = 0.8
_CONTENTS_LINES = 5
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


def drop_furniture(documents: Documents) -> int:
    """Drop the paragraphs that open or close nearly all documents of one folder, keeping one of each."""
    folders = defaultdict(list)
    for number, document in enumerate(documents):
        if document.passage_id is None:
            folders[posixpath.dirname(document.name.partition("#")[0]), document.kind].append(number)
    dropped = 0
    for members in (members for members in folders.values() if len(members) >= _FURNITURE_DOCUMENTS):
        counts = Counter(
            each for number in members for each in {hash(block.text) for block in documents[number].blocks}
        )
        enough = max(_FURNITURE_DOCUMENTS, _FURNITURE_SHARE * len(members))
        kept: set[str] = set()
        for number in members if max(counts.values(), default=0) >= enough else ():
            member = documents[number]
            blocks = member.blocks
            own = [at for at, block in enumerate(blocks) if counts[hash(block.text)] < enough]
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
            documents[number] = member
            dropped += len(gone)
    return dropped


def _is_field(text: str) -> bool:
    return re.search(r"^[\w ]{1,24}: \S.{0,24}$", text, re.MULTILINE) is not None


def drop_duplicates(documents: Documents) -> int:
    """Drop repeated chunks, set each document's `duplicate_of`, and return how many chunks went.

    Within one format only equal chunks go, since two versions of a text may differ in one word that matters.
    A copy in another format is cut at other places, so there a chunk goes if its wording is already present.
    """
    ordered = sorted(
        (_FIDELITY.index(document.kind), at, document.name)
        for at, document in enumerate(documents)
        if document.chunks and document.passage_id is None
    )
    sets = shingle_sets(words_of(documents[at].text) for _, at, _ in ordered)
    kinds, sizes = np.array([kind for kind, _, _ in ordered]), np.array([len(hashes) for hashes in sets])
    seen: set[int] = set()
    dropped = 0
    for index, owners in enumerate(first_holders(sets)):
        kind, at, _ = ordered[index]
        document = documents[at]
        others, shared = np.unique(owners[owners != index], return_counts=True)
        originals = others[shared >= np.maximum(_COPY_SHARE * np.minimum(sizes[others], sizes[index]), 8)]
        converted = sets[index][kinds[owners] != kind] if (kinds[originals] != kind).any() else None
        kept = []
        for chunk in document.chunks:
            # A short body takes its meaning from its title: "Warranty: two years".
            key = hash(
                " ".join((chunk.body if len(chunk.body) >= _OWN_MEANING_CHARS else chunk.text).split())
            )
            if key not in seen and (converted is None or not _is_copy(chunk.body, converted)):
                seen.add(key)
                kept.append(chunk)
        if len(originals) or len(kept) < len(document.chunks):
            dropped += len(document.chunks) - len(kept)
            document.chunks, document.duplicate_of = kept, sorted(ordered[other][2] for other in originals)
            documents[at] = document
    return dropped


def _is_copy(text: str, known: np.ndarray) -> bool:
    """Whether nearly all its words, and every number in a sentence, lie in the sorted shingles `known`."""
    words = words_of(text)
    if len(words) < RUN:
        return False
    hashes = shingles(words)
    covered = np.convolve(known.take(known.searchsorted(hashes), mode="clip") == hashes, np.ones(RUN)) > 0
    new = {word for word, old in zip(words, covered, strict=True) if not old}
    figures = set(re.findall(r"(?:(?<=[^\W\d][ :])|(?<=[$€£¥]))\d+\b(?!\.\d+\.)", text))
    return covered.mean() >= 0.9 and not new & figures
