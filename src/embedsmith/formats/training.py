"""Training data in any supported format, read as one checked `TrainingSet`."""

import logging
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError, did_you_mean
from embedsmith.formats.corpora import Corpus, joined
from embedsmith.formats.examples import Dataset, Example, ids, rejected
from embedsmith.formats.hub import is_hub
from embedsmith.formats.normalized import Bundle
from embedsmith.formats.sources import locate
from embedsmith.hashing import digest, fingerprint
from embedsmith.lazy import Chain, Lazy, keyed
from embedsmith.records import Instructions, Question, QuestionColumns, TrainingSet, column, pick_questions

log = logging.getLogger(__name__)

Entry = str | Path | Mapping[str, Any]
Sources = Entry | Sequence[Entry]

_COLUMNS = ("id", "text", "positives", "negatives", "origin", "corpus_id", "extra")


def read_training_set(sources: Sources, seed: int = 42) -> TrainingSet:
    """One question for each row. As in AutoModel, Hub sources come first and inline ones last.

    A corpus-ID file with no rows, such as an empty val.json, gives a set with no questions.
    """
    return as_training_set(*(_sampled(*entry, seed) for entry in sorted(entries(sources), key=_turn)))


def _sampled(name: str, limit: int | None, seed: int) -> Dataset | Bundle:
    """AutoModel samples a bundle by another generator than it does other sources."""
    source = locate(name)
    data = source.mapped() if source.mapped else source.read()
    count = len(data.questions if isinstance(data, Bundle) else data.examples)
    if limit is not None and limit > count:
        log.warning("%s has %d rows, fewer than num_samples; all are used", name, count)
    elif limit is not None and isinstance(data, Bundle):
        import numpy as np

        order = np.random.default_rng(seed).permutation(count)
        data.questions = pick_questions(data.questions, order[:limit].tolist())
    elif isinstance(data, Dataset):
        data = data.sampled(limit, seed)
    return data


def source_digest(sources: Sources) -> str:
    """A hash of everything that `read_training_set` would read, corpora included."""
    return fingerprint(
        [
            [_turn((name, limit)), limit, [(file.name, digest(file)) for file in locate(name).files]]
            for name, limit in entries(sources)
        ]
    )


def as_training_set(*datasets: Dataset | Bundle) -> TrainingSet:
    """Check every id and join the corpora. An id that names two texts becomes `<corpus_id>/<id>`."""
    corpora = [corpus for dataset in datasets for corpus in dataset.corpora.values()]
    instructions: dict[str, Instructions] = {}
    for corpus in corpora:
        wanted = corpus.instructions
        if wanted != Instructions() and instructions.setdefault(corpus.id, wanted) != wanted:
            raise UserError(
                f"Two corpora called '{corpus.id}' have different instructions. Change one corpus_id."
            )
    passages, renamed = joined(corpora)
    remaining = iter(renamed)
    parts = []
    for dataset in datasets:
        questions = _stored(dataset) if isinstance(dataset, Bundle) else _questions(dataset)
        parts.append(_renamed(questions, dict(zip(dataset.corpora, remaining, strict=False))))
    if len(parts) == 1:
        return TrainingSet(passages, parts[0], instructions)
    if any(isinstance(dataset, Bundle) for dataset in datasets):
        columns = {name: Chain(column(part, name) for part in parts) for name in _COLUMNS}
        return TrainingSet(passages, QuestionColumns(columns), instructions)
    return TrainingSet(passages, list(chain(*parts)), instructions)


def _questions(dataset: Dataset) -> list[Question]:
    questions, dropped = [], 0
    for example in dataset.examples:
        positives = list(dict.fromkeys(ids(example.positives)))
        negatives = [reference["id"] for reference in example.negatives if not rejected(reference)]
        dropped += len(example.negatives) - len(negatives)
        _check(example, dataset.corpora, negatives)
        origin = example.origin
        extra = {key: value for key, value in example.extra.items() if (key, value) != ("origin", origin)}
        questions.append(
            Question(example.id, example.question, positives, negatives, origin, example.corpus_id, extra)
        )
    if dropped:
        log.warning("Dropped %d negatives scored -Infinity: the miner had rejected them", dropped)
    return questions


def _stored(bundle: Bundle) -> Sequence[Question]:
    known = {name: keyed(corpus.passages).rows.__contains__ for name, corpus in bundle.corpora.items()}
    fields = (column(bundle.questions, name) for name in ("corpus_id", "positives", "negatives"))
    for row, (corpus_id, positives, negatives) in enumerate(zip(*fields, strict=True)):
        if not (positives and corpus_id in known and all(map(known[corpus_id], positives + negatives))):
            _check(bundle.example(row), bundle.corpora, negatives)
    return bundle.questions


def _renamed(questions: Sequence[Question], names: Mapping[str, Mapping[str, str]]) -> Sequence[Question]:
    """`names` holds each corpus's new ids."""
    if not any(names.values()):
        return questions
    columns = {name: column(questions, name) for name in _COLUMNS}

    def renaming(field: str) -> Sequence[list[str]]:
        corpus_ids, listed = columns["corpus_id"], columns[field]
        return Lazy(
            lambda row: [names[corpus_ids[row]].get(key, key) for key in listed[row]], range(len(listed))
        )

    return QuestionColumns(columns | {field: renaming(field) for field in ("positives", "negatives")})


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


def entries(sources: Sources) -> list[tuple[str, int | None]]:
    """Each source's name and `num_samples`."""
    found = []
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
        found.append((str(name), limit))
    if not found:
        raise UserError("The list of training data is empty. Name at least one source.")
    return found


def _turn(entry: tuple[str, int | None]) -> int:
    return 0 if is_hub(entry[0]) else 2 if entry[0].lower().endswith((".jsonl", ".tsv", ".csv")) else 1
