"""Save training data in any supported format without losing a file that is already there."""

import filecmp
import logging
from collections.abc import Collection as Paths
from dataclasses import replace
from pathlib import Path

from embedsmith.errors import UserError
from embedsmith.formats.beir import write_collection
from embedsmith.formats.copies import question_key
from embedsmith.formats.corpus_json import write_with_corpora
from embedsmith.formats.examples import Dataset, rejected, unused
from embedsmith.formats.inline import write_inline, write_pairs
from embedsmith.formats.training import as_training_set
from embedsmith.records import Collection, TrainingSet
from embedsmith.storage import scratch_path, sync

log = logging.getLogger(__name__)

FORMATS = ("json", "jsonl", "csv", "tsv", "beir")


def output_format(path: Path) -> str:
    """The format that a name asks for: its suffix, or a BEIR folder when it has none."""
    name = path.suffix.lower().removeprefix(".") or "beir"
    if name not in FORMATS and not path.is_dir():
        raise UserError(f"Cannot write {path}. End it in .json, .jsonl, .csv or .tsv, or name a BEIR folder.")
    return "beir" if path.is_dir() else name


def _inode(path: Path) -> tuple[int, int]:
    return (status := path.stat()).st_dev, status.st_ino


def _check_replaceable(path: Path, overwrite: bool, inputs: set[tuple[int, int]]) -> None:
    if path.is_file() and _inode(path) in inputs:
        raise UserError(f"{path} is part of the input. Choose another output.")
    if path.is_dir() or (blocked := next((folder for folder in path.parents if folder.is_file()), None)):
        raise UserError(f"{path if path.is_dir() else blocked} is in the way. Choose another output.")
    if path.exists() and not overwrite:
        raise UserError(f"{path} is already there. Choose another output, or add --overwrite.")


def write_dataset(
    dataset: Dataset, path: Path, overwrite: bool = False, inputs: Paths[Path] = (), split: str = "train"
) -> None:
    """Check the ids, then write the format that `path` asks for. No file in `inputs` is ever replaced."""
    kind, training_set = output_format(path), as_training_set(dataset)
    rows = [
        replace(row, negatives=[item for item in row.negatives if not rejected(item)])
        for row in dataset.examples
    ]
    dataset, path = replace(dataset, examples=rows), path.resolve() if kind == "beir" else path
    protected = set(map(_inode, inputs))
    entry = path / "corpus.jsonl" if kind == "beir" else path
    _check_replaceable(entry, overwrite, protected)
    with scratch_path(path.parent) as scratch:
        scratch.mkdir()
        if kind == "json":
            write_with_corpora(dataset, path, scratch)
        elif kind == "beir":
            write_collection(_judged(training_set), scratch / path.name, split)
        elif kind == "jsonl":
            write_inline(dataset, scratch / path.name)
        else:
            write_pairs(dataset, scratch / path.name, "," if kind == "csv" else "\t")
        moves = {
            file: path.parent / file.relative_to(scratch) for file in scratch.rglob("*") if file.is_file()
        }
        for file, target in moves.items():  # a killed run has left files equal to these
            same = target.is_file() and filecmp.cmp(file, target, shallow=False)
            _check_replaceable(target, overwrite or same, protected)
        sync(*moves)
        if len(moves) > 1:  # readers start from this file, so it goes first and comes last
            entry.unlink(missing_ok=True)
        for file, target in sorted(moves.items(), key=lambda move: (move[1] == entry, move[1])):
            target.parent.mkdir(parents=True, exist_ok=True)
            file.replace(target)
    named = {key for question in training_set.questions for key in (*question.positives, *question.negatives)}
    if kind not in ("json", "beir") and (left := len(training_set.passages) - len(named)):
        log.warning("%s leaves out the %d passages that no row names; .json and BEIR keep them", path, left)


def _judged(training_set: TrainingSet) -> Collection:
    """Rows with one question text become one query. Positives get grade 1 and negatives grade 0."""
    collection = Collection(training_set.passages, {}, {})
    query_ids: dict[str, str] = {}
    taken: set[str] = set()
    for question in training_set.questions:
        if (text := question_key(question.text)) not in query_ids:
            query_id = query_ids[text] = unused(question.id, taken)
            collection.queries[query_id], collection.qrels[query_id] = question.text, {}
            origin = {} if question.origin == "user" else {"origin": question.origin}
            collection.metadata[query_id] = question.extra | origin
        grades = collection.qrels[query_ids[text]]
        grades |= dict.fromkeys(question.positives, 1)
        grades |= {key: 0 for key in question.negatives if key not in grades}
    return collection
