"""Training data in any supported format, read as one checked `TrainingSet`."""

import logging
import random
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import xxhash

from embedsmith.artifacts import digest, fingerprint
from embedsmith.errors import UserError, did_you_mean
from embedsmith.formats.corpora import Corpus
from embedsmith.formats.examples import Dataset, Example, ids, rejected
from embedsmith.formats.hub import is_hub
from embedsmith.formats.sources import locate
from embedsmith.records import Instructions, Question, TrainingSet

log = logging.getLogger(__name__)

Entry = str | Path | Mapping[str, Any]
Sources = Entry | Sequence[Entry]


def read_training_set(sources: Sources, seed: int = 42) -> TrainingSet:
    """One question for each row. As in AutoModel, Hub sources come first and inline ones last.

    A corpus-ID file with no rows, such as an empty val.json, gives a set with no questions.
    """
    datasets = []
    for name, limit in sorted(_entries(sources), key=_turn):
        dataset = locate(name).read()
        if limit is not None and limit < len(dataset.examples):
            dataset.examples = random.Random(seed).sample(dataset.examples, limit)
        elif limit is not None and limit > len(dataset.examples):
            log.warning("%s has %d rows, fewer than num_samples; all are used", name, len(dataset.examples))
        datasets.append(dataset)
    return as_training_set(*datasets)


def source_digest(sources: Sources) -> str:
    """A hash of everything that `read_training_set` would read, corpora included."""
    return fingerprint(
        [
            [_turn((name, limit)), limit, [(file.name, digest(file)) for file in locate(name).files]]
            for name, limit in _entries(sources)
        ]
    )


def as_training_set(*datasets: Dataset) -> TrainingSet:
    """Check every id and join the corpora. An id that names two texts becomes `<corpus_id>/<id>`."""
    result = TrainingSet({}, [])
    dropped = 0
    for dataset in datasets:
        renamed = {key: _join(result, corpus) for key, corpus in dataset.corpora.items()}
        for example in dataset.examples:
            positives = list(dict.fromkeys(ids(example.positives)))
            negatives = [reference["id"] for reference in example.negatives if not rejected(reference)]
            dropped += len(example.negatives) - len(negatives)
            _check(example, dataset.corpora, negatives)
            if names := renamed[example.corpus_id]:
                positives, negatives = (
                    [names.get(key, key) for key in keys] for keys in (positives, negatives)
                )
            origin = example.origin
            extra = {key: value for key, value in example.extra.items() if (key, value) != ("origin", origin)}
            question = Question(example.id, example.question, positives, negatives, origin, example.corpus_id)
            result.questions.append(replace(question, extra=extra) if extra else question)
    if dropped:
        log.warning("Dropped %d negatives scored -Infinity: the miner had rejected them", dropped)
    return result


def known_positives(training_set: TrainingSet) -> list[set[str]]:
    """For each question, every passage known to answer it. Equal sets are one object: do not alter.

    That is its own positives, those of rows with the same text, and every duplicate of any of those.
    """
    copies = {key: group for group in duplicate_groups(training_set.passages) for key in group}
    texts = [question_key(question.text) for question in training_set.questions]
    originals: dict[str, set[str]] = defaultdict(set)
    for text, question in zip(texts, training_set.questions, strict=True):
        originals[text].update(copies[key][0] if key in copies else key for key in question.positives)

    @cache
    def with_copies(keys: frozenset[str]) -> set[str]:
        return {copy for key in keys for copy in copies.get(key, (key,))}

    known = {text: with_copies(frozenset(keys)) for text, keys in originals.items()}
    return [known[text] for text in texts]


def duplicate_groups(passages: Mapping[str, str]) -> Iterable[list[str]]:
    """The ids of each text that stands in the corpus more than once, in corpus order."""
    first: dict[int, str] = {}
    groups: dict[str, list[str]] = {}
    for key, text in passages.items():
        if (original := first.setdefault(passage_key(text), key)) != key:
            groups.setdefault(original, [original]).append(key)
    return groups.values()


def passage_key(text: str) -> int:
    """Equal for texts that differ only in spacing, letter case or Unicode form."""
    return xxhash.xxh3_128_intdigest(_folded(text).encode())


def question_key(text: str) -> str:
    """Equal for questions that differ only in spacing, letter case, Unicode form or closing punctuation."""
    return _folded(text).rstrip(" ?!.。")


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _join(result: TrainingSet, corpus: Corpus) -> dict[str, str]:
    """Add a corpus, and return the ids that had to change."""
    wanted = corpus.instructions
    if wanted != Instructions() and result.instructions.setdefault(corpus.id, wanted) != wanted:
        raise UserError(
            f"Two corpora called '{corpus.id}' have different instructions. Change one corpus_id."
        )
    renamed = {}
    for key, text in corpus.passages.items():
        name = key
        while result.passages.setdefault(name, text) != text:
            name = renamed[key] = f"{corpus.id}/{name}"
    return renamed


def _check(example: Example, corpora: Mapping[str, Corpus], negatives: list[str]) -> None:
    if example.corpus_id not in corpora:
        raise UserError(
            f"{example.place}: the corpus_id '{example.corpus_id}' is not one that the corpora declare "
            f"({', '.join(corpora)}). Make the row and merlin_metadata.json agree."
        )
    if not example.positives:
        raise UserError(f"{example.place}: pos_doc is empty. Add a passage or remove the row.")
    passages = corpora[example.corpus_id].passages
    for key in (*ids(example.positives), *negatives):
        if key not in passages:
            raise UserError(
                f"{example.place}: the corpus '{example.corpus_id}' has no passage '{key[:80]}'. "
                "Correct the id, or drop such ids with `embedsmith data audit FILE --repair OUTPUT`."
            )


def _entries(sources: Sources) -> list[tuple[str, int | None]]:
    entries = []
    for entry in sources if isinstance(sources, list | tuple) else [sources]:
        values = entry if isinstance(entry, Mapping) else {"path": entry}
        for key in values.keys() - {"path", "num_samples"}:
            raise UserError(
                f"A data source has no key '{key}'.{did_you_mean(str(key), ['path', 'num_samples'])}"
            )
        name, limit = values.get("path"), values.get("num_samples")
        if not isinstance(name, str | Path) or not name:
            raise UserError(f"Cannot read the data source {entry!r}. Give a path, or {{path, num_samples}}.")
        if limit is not None and (type(limit) is not int or limit < 0):
            raise UserError(f"num_samples for {name} is {limit!r}. Give a whole number, 0 or more.")
        entries.append((str(name), limit))
    if not entries:
        raise UserError("The list of training data is empty. Name at least one source.")
    return entries


def _turn(entry: tuple[str, int | None]) -> int:
    return 0 if is_hub(entry[0]) else 2 if entry[0].lower().endswith((".jsonl", ".tsv", ".csv")) else 1
