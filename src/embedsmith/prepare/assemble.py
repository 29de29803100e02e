"""Prep's data: generated and labelled questions over one corpus, split, and written under NVIDIA's names."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from embedsmith.formats.beir import write_collection
from embedsmith.formats.copies import known_positives, passage_key
from embedsmith.formats.corpora import Corpus, write_corpus
from embedsmith.formats.corpus_json import write_examples
from embedsmith.formats.examples import Dataset, Example, ids, unused
from embedsmith.formats.spool import PassageSpool
from embedsmith.formats.training import as_training_set
from embedsmith.layout import Layout
from embedsmith.lazy import Keyed, keyed
from embedsmith.prepare.split import Split
from embedsmith.records import Collection, TrainingSet, content_id

_CORPUS = "corpus"
_UNMINED = "train.json"
_LAYOUT = Layout(Path())
_MINED, _DEV, _TEST = _LAYOUT.train_data.name, _LAYOUT.dev_data.name, _LAYOUT.eval_data.name
_UNROLLED = _MINED.replace(".json", "_unrolled.json")
NAMES = (_CORPUS, _UNMINED, _MINED, _UNROLLED, _DEV, _TEST)


@dataclass(slots=True)
class Prepared:
    corpus: Corpus
    train: Dataset
    dev: Dataset
    test: Dataset
    held_out: set[str]
    dropped: Counter[str]


def merge_labelled(corpus: Corpus, labelled: TrainingSet, keep_negatives: bool = True) -> list[Example]:
    """Add the user's passages to `corpus`, under its ids where it has the text; return their questions."""
    if corpus.passages:
        assert isinstance(corpus.passages, PassageSpool)
        names = _added(corpus.passages, labelled.passages)
    else:
        corpus.passages, names = labelled.passages, {}
    instructions = {labelled.instructions.get(question.corpus_id) for question in labelled.questions}
    if len(instructions) == 1 and (only := instructions.pop()):
        corpus.metadata |= {"query_instruction": only.query, "passage_instruction": only.passage}

    def references(keys: Sequence[str]) -> list[dict[str, str]]:
        return [{"id": name} for name in dict.fromkeys(names.get(key, key) for key in keys)]

    return [
        Example(
            question.id,
            question.text,
            corpus.id,
            references(question.positives),
            references(question.negatives if keep_negatives else []),
            question.extra | {"origin": question.origin},
        )
        for question in labelled.questions
    ]


def _added(corpus: PassageSpool, passages: Mapping[str, str]) -> dict[str, str]:
    """Add what is new in `passages`, and return the ids in `corpus` of those not there under their own."""
    strangers = [key for key, text in passages.items() if corpus.get(key) != text]
    if not strangers:
        return {}
    wanted = {passage_key(passages[key]) for key in strangers}
    known = {same: key for key in reversed(corpus.ids) if (same := passage_key(corpus[key])) in wanted}
    names, taken = {}, set(corpus)
    for key in strangers:
        if (same_text := known.get(passage_key(text := passages[key]))) is not None:
            names[key] = same_text
        else:
            names[key] = unused(content_id(text) if key in taken else key, taken)
            corpus.add(names[key], text)
    return names


def finished(corpus: Corpus, split: Split, dropped: Counter[str]) -> Prepared:
    """Give every question an id of its own, and strike held-out passages from listed training negatives."""
    datasets = {}
    for part, examples in split.questions.items():
        taken: set[str] = set()
        own = {number: unused(row.id, taken) for number, row in enumerate(examples) if row.id}
        rows = [
            replace(
                row,
                id=own.get(number) or unused(f"q{number}", taken),
                corpus_id=corpus.id,
                negatives=[
                    item for item in row.negatives if part != "train" or item["id"] not in split.held_out
                ],
                extra=row.extra if row.id or part == "test" else {"origin": row.origin},
            )
            for number, row in enumerate(examples)
        ]
        datasets[part] = Dataset({corpus.id: corpus}, rows)
    return Prepared(corpus, datasets["train"], datasets["dev"], datasets["test"], split.held_out, +dropped)


def write_prepared(data: Prepared, mined: Dataset, folder: Path, content_ids_in_eval: bool) -> None:
    write_corpus(data.corpus, folder / _CORPUS)
    files = {_UNMINED: data.train, _MINED: mined, _UNROLLED: mined.unrolled(), _DEV: data.dev}
    for name, dataset in files.items():
        write_examples(dataset, folder / name, {data.corpus.id: f"./{_CORPUS}/"})
    if data.test.examples:
        names = _test_ids(data.corpus.passages, content_ids_in_eval)
        write_collection(_test_collection(data.test, names), folder / _TEST, group_ids=content_ids_in_eval)


def remove_empty_test_folder(folder: Path) -> None:
    """An earlier run's test set leaves its folders behind when its files go."""
    for path in (folder / _TEST / "qrels", folder / _TEST):
        if path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _test_ids(passages: Mapping[str, str], keep: bool) -> Sequence[str]:
    """d0, d1... as in NVIDIA's recipe, unless some passage came with an id."""
    keep = keep or any(key != content_id(text) for key, text in passages.items())
    return list(passages) if keep else [f"d{number}" for number in range(len(passages))]


def _test_collection(test: Dataset, names: Sequence[str]) -> Collection:
    """A copy of a relevant passage is relevant too."""
    training_set = as_training_set(test)
    corpus = keyed(training_set.passages)
    collection = Collection(Keyed(names, corpus.in_order), {}, {})
    for example, known in zip(test.examples, known_positives(training_set), strict=True):
        collection.queries[example.id] = example.question
        relevant = (*ids(example.positives), *sorted(known))
        collection.qrels[example.id] = {names[corpus.rows[key]]: 1 for key in relevant}
        collection.metadata[example.id] = example.extra
    return collection
