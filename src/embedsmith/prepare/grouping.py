"""Which documents must stay on one side of a split."""

import re
import unicodedata
import zlib
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np

from embedsmith.errors import UserError
from embedsmith.formats.tables import read_json
from embedsmith.prepare.generated import Document

# In scripts without spaces, a character stands for a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")
_RUN = 5
_CONTAINED = 0.6
_CANDIDATES = 3
_FEWEST_SAMPLED = 16
_SAMPLED_BELOW = np.uint64(1 << 61)  # an eighth of all hashes
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def group_documents(documents: Sequence[Document], group_files: Sequence[Path] = ()) -> list[list[Document]]:
    """Join documents that share a file, are declared duplicates, or repeat most of one another's text."""
    parents: dict[Hashable, Hashable] = {}

    def root(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = parents[parent]
            node = parents[node]
        return node

    def link(first: Hashable, *others: Hashable) -> None:
        for other in others:
            parents[root(other)] = root(first)

    documents = sorted(documents, key=lambda document: document.names)
    for number, document in enumerate(documents):
        link(number, *map(_normal, document.names + document.duplicate_of))
    for pair in near_duplicates([document.text for document in documents]):
        link(*pair)
    known = {_normal(name) for document in documents for name in document.names}
    for path in group_files:
        for names in _listed_groups(path, known):
            link(*names)
    groups: dict[Hashable, list[Document]] = {}
    for number, document in enumerate(documents):
        groups.setdefault(root(number), []).append(document)
    return list(groups.values())


def near_duplicates(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Pairs in which most of the shorter text's runs of five words recur in the longer.

    A text is compared only with the few longer ones that hold most of a sample of its runs, so the work
    stays linear however many copies or shared footers there are.
    """
    if not texts:
        return
    runs = [_runs(text) for text in texts]
    longest_first = sorted(range(len(texts)), key=lambda number: -len(runs[number]))
    samples = [
        runs[number][: max(_FEWEST_SAMPLED, int(runs[number].searchsorted(_SAMPLED_BELOW)))]
        for number in longest_first
    ]
    sizes = [len(sample) for sample in samples]
    _, first, slot = np.unique(np.concatenate(samples), return_index=True, return_inverse=True)
    holders = np.repeat(longest_first, sizes)[first][slot]
    for number, held_by in zip(longest_first, np.split(holders, np.cumsum(sizes)[:-1]), strict=True):
        if not len(others := held_by[held_by != number]):
            continue
        others, votes = np.unique(others, return_counts=True)
        for other in others[np.argsort(-votes, kind="stable")[:_CANDIDATES]]:
            nearest = runs[other].take(runs[other].searchsorted(runs[number]), mode="clip")
            if np.mean(nearest == runs[number]) >= _CONTAINED:
                yield number, int(other)


def _runs(text: str) -> np.ndarray:
    """Sorted distinct hashes of the text's runs of words, blind to markup, line breaks and case."""
    words = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
    hashes = np.fromiter(map(zlib.crc32, map(str.encode, words)), np.uint64, len(words))
    length = min(_RUN, len(words))
    runs = np.zeros(len(words) - length + 1 if words else 0, np.uint64)
    for offset in range(length):
        runs = (runs + hashes[offset : offset + len(runs)]) * _MIXER
    runs.sort()
    return runs[np.append(True, runs[1:] != runs[:-1])[: len(runs)]]


def _normal(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./")


def _listed_groups(path: Path, known: set[str]) -> list[list[str]]:
    """The groups in a groups_json file. A listed path matches the longest document name that ends it."""
    content = read_json(path)
    try:
        sections = [content[method] for method in ("exact", "fuzzy", "semantic") if method in content]
        listed = [
            [_normal(name).split("/") for name in names]
            for section in sections
            for names in (section.get("groups") or section.get("clusters") or {}).values()
        ]
    except (AttributeError, TypeError):
        sections = []
    if not sections:
        raise UserError(
            f'{path} must read {{"exact", "fuzzy" or "semantic": {{"groups": {{id: [paths]}}}}}}.'
        )
    groups = []
    for paths in listed:
        endings = (("/".join(parts[start:]) for start in range(len(parts))) for parts in paths)
        matches = (next((ending for ending in each if ending in known), None) for each in endings)
        if names := [name for name in matches if name]:
            groups.append(names)
    if listed and not groups:
        raise UserError(f"No path in {path} matches a document's file_name. Correct the paths in it.")
    return groups
