"""Which documents must stay on one side of a split."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from pathlib import Path

import numpy as np

from embedsmith.documents.repeats import words_of
from embedsmith.documents.shingles import first_holders, shingle_sets
from embedsmith.errors import UserError
from embedsmith.formats.examples import ids
from embedsmith.formats.tables import read_json
from embedsmith.lazy import pick
from embedsmith.prepare.generated import Document

log = logging.getLogger(__name__)

_LEAST_SHARE = 0.02  # of the questions, for each held-out part
_MOST_SECTIONS = 10
_PASSAGES_IN_A_SECTION = 5
_CONTAINED = 0.6
_CANDIDATES = 3
_FEWEST_SAMPLED = 16
_SAMPLED_BELOW = np.uint64(1 << 61)  # an eighth of all hashes


def group_documents(
    documents: Sequence[Document], texts: Sequence[str], group_files: Sequence[Path] = ()
) -> list[list[Document]]:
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

    order = sorted(range(len(documents)), key=lambda number: documents[number].names)
    documents = [documents[number] for number in order]
    for number, document in enumerate(documents):
        link(number, *map(_normal, document.names + document.duplicate_of))
    for pair in near_duplicates(pick(texts, order)):
        link(*pair)
    known = {_normal(name) for document in documents for name in document.names} if group_files else set()
    for path in group_files:
        for names in _listed_groups(path, known):
            link(*names)
    groups: dict[Hashable, list[Document]] = {}
    for number, document in enumerate(documents):
        groups.setdefault(root(number), []).append(document)
    return list(groups.values())


def by_section(groups: list[list[Document]], held_out: int, dropped: Counter[str]) -> list[list[Document]]:
    """Where whole documents cannot fill the `held_out` parts, each section of a long one is a group."""
    weights = sorted(filter(None, (sum(len(each.questions) for each in group) for group in groups)))
    if len(weights) > held_out and sum(weights[:-1]) >= _LEAST_SHARE * held_out * sum(weights):
        return groups
    result = [part for group in groups for part in _sections(group, dropped)]
    if len(result) > len(groups):
        log.info("prep: too few documents, so held-out questions come from other sections of the same ones")
    return result


def _sections(group: list[Document], dropped: Counter[str]) -> list[list[Document]]:
    """Only its longest document is cut: the others repeat it, in places that are not known."""
    longest = max(group, key=lambda document: len(document.passage_ids))
    keys = list(dict.fromkeys(longest.passage_ids))
    questions = [question for document in group for question in document.questions]
    if (count := min(_MOST_SECTIONS, len(keys) // _PASSAGES_IN_A_SECTION)) < 2 or not questions:
        return [group]
    sections = [Document(longest.names, []) for _ in range(count)]
    homes = {key: at * count // len(keys) for at, key in enumerate(keys)}
    for key, home in homes.items():
        sections[home].passage_ids.append(key)
    for question in questions:
        first, *others = {homes.get(key) for key in ids(question.positives)}
        if first is None or others:
            dropped["citing two sections, or another version, of a document that was split"] += 1
        else:
            sections[first].questions.append(question)
    return [[section] for section in sections]


def near_duplicates(texts: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Pairs in which most of the shorter text's runs of five words recur in the longer.

    A text is compared only with the few longer ones that hold most of a sample of its runs, so the work
    stays linear however many copies or shared footers there are.
    """
    runs = shingle_sets(words_of(unicodedata.normalize("NFKC", text).casefold()) for text in texts)
    longest_first = np.argsort([-len(hashes) for hashes in runs], kind="stable").tolist()
    samples = (
        hashes[: max(_FEWEST_SAMPLED, hashes.searchsorted(_SAMPLED_BELOW))]
        for hashes in pick(runs, longest_first)
    )
    for rank, held_by in enumerate(first_holders(samples)):
        votes = Counter(longest_first[holder] for holder in held_by.tolist() if holder != rank)
        number = longest_first[rank]
        for other in sorted(votes, key=lambda other: (-votes[other], other))[:_CANDIDATES]:
            own, longer = runs[number], runs[other]
            if np.count_nonzero(
                longer.take(longer.searchsorted(own), mode="clip") == own
            ) >= _CONTAINED * len(own):
                yield number, other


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
