"""BEIR folders: corpus.jsonl, queries.jsonl and qrels/<split>.tsv."""

import csv
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from embedsmith.errors import UserError
from embedsmith.formats.hub import local_path
from embedsmith.formats.tables import SUFFIXES, Row, read_rows, write_jsonl
from embedsmith.records import Collection

log = logging.getLogger(__name__)

_ID = ("_id", "id")
_QUERY_ID = ("query-id", "query_id", "query id", "qid")
_PASSAGE_ID = ("corpus-id", "corpus_id", "corpus id", "doc_id", "docid")
_GRADE = ("score", "relevance", "grade")


class CorpusRow(NamedTuple):
    id: str
    title: str
    text: str

    @property
    def embedded(self) -> str:
        """The text that a model is given."""
        return f"{self.title} {self.text}".strip()


def read_corpus(path: str | Path) -> list[CorpusRow]:
    """The rows of a corpus file, or of the corpus in a BEIR folder. An exact repeat is read once."""
    path = local_path(path)
    path = _table(path, "corpus") if path.is_dir() else path
    corpus: dict[str, CorpusRow] = {}
    for row in read_rows(path, (*_ID, "text")):
        if "text" not in row.values:
            row.required("text")
        entry = CorpusRow(row.required(*_ID).strip(), row.text("title"), row.text("text"))
        if corpus.setdefault(entry.id, entry) != entry:
            raise UserError(f"{row.place}: the id '{entry.id}' already names another text. Make ids unique.")
    if not corpus:
        raise UserError(f"{path} holds no passages.")
    return list(corpus.values())


def is_collection(path: Path) -> bool:
    return (path / "qrels").is_dir()


def splits(folder: Path) -> list[str]:
    return sorted({path.stem for path in folder.glob("qrels/*") if path.suffix.lower() in SUFFIXES})


def collection_files(folder: Path, split: str) -> tuple[Path, Path, Path]:
    """The corpus, queries and qrels that `read_collection` reads."""
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name one with corpus.jsonl, queries.jsonl and qrels/.")
    corpus, queries = _table(folder, "corpus"), _table(folder, "queries")
    if split not in (found := splits(folder)):
        others = f"Its splits are: {', '.join(found)}." if found else "Add the judgments there."
        raise UserError(f"{folder} has no qrels/{split}.tsv. {others}")
    return corpus, queries, _table(folder / "qrels", split)


def read_collection(folder: str | Path, split: str = "test") -> Collection:
    """The whole corpus, and the queries that have judgments in `split`."""
    corpus_file, queries_file, qrels_file = collection_files(local_path(folder), split)
    qrels = _read_qrels(qrels_file)
    queries: dict[str, str] = {}
    metadata: dict[str, dict[str, Any]] = {}
    for row in read_rows(queries_file, (*_ID, "text")):
        if (query_id := row.required(*_ID).strip()) in qrels:
            text = row.required("text", "query", "question")
            if queries.setdefault(query_id, text) != text:
                raise UserError(f"{row.place}: the id '{query_id}' already names another query. Change it.")
            if isinstance(details := row.get("metadata"), dict) and details:
                metadata[query_id] = details
    if unknown := [query_id for query_id in qrels if query_id not in queries]:
        raise UserError(
            f"{qrels_file} judges the query '{unknown[0]}', which is not in {queries_file} "
            f"({len(unknown)} in all). Add those queries or remove their judgments."
        )
    passages = {row.id: row.embedded for row in read_corpus(corpus_file)}
    absent = [key for grades in qrels.values() for key in grades if key not in passages]
    if len(absent) == sum(map(len, qrels.values())):
        raise UserError(f"No passage that {qrels_file} names, such as '{absent[0]}', is in {corpus_file}.")
    if absent:
        message = "%s: %d judgments name passages that are not in the corpus, such as '%s'. They are misses."
        log.warning(message, qrels_file, len(absent), absent[0])
    return Collection(passages, queries, qrels, metadata)


def write_collection(
    collection: Collection, folder: Path, split: str = "test", group_ids: bool = False
) -> None:
    """`group_ids` repeats each passage's id as its `group_id`, as NVIDIA's recipe can."""
    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    write_jsonl(
        folder / "corpus.jsonl",
        (
            {"_id": key, "title": "", "text": text, "metadata": {}} | ({"group_id": key} if group_ids else {})
            for key, text in collection.passages.items()
        ),
    )
    write_jsonl(
        folder / "queries.jsonl",
        (
            {"_id": key, "text": text, "metadata": collection.metadata.get(key, {})}
            for key, text in collection.queries.items()
        ),
    )
    with (folder / "qrels" / f"{split}.tsv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow([_QUERY_ID[0], _PASSAGE_ID[0], _GRADE[0]])
        for query_id, grades in collection.qrels.items():
            writer.writerows([query_id, key, grade] for key, grade in grades.items())


def _table(folder: Path, stem: str) -> Path:
    for suffix in (".tsv", *SUFFIXES) if folder.name == "qrels" else SUFFIXES:
        if (path := folder / f"{stem}{suffix}").is_file():
            return path
    raise UserError(f"{folder} has no {stem}.jsonl. BEIR data needs corpus.jsonl, queries.jsonl and qrels/.")


def _read_qrels(path: Path) -> dict[str, dict[str, int]]:
    qrels: dict[str, dict[str, int]] = {}
    for row, query_id, passage_id, grade in _judgments(path):
        if qrels.setdefault(query_id, {}).setdefault(passage_id, grade) != grade:
            raise UserError(f"{row.place}: '{query_id}' and '{passage_id}' have two grades. Keep one.")
    if not qrels:
        raise UserError(f"{path} holds no judgments.")
    return qrels


def _judgments(path: Path) -> Iterator[tuple[Row, str, str, int]]:
    standard = (_QUERY_ID[0], _PASSAGE_ID[0], _GRADE[0])
    for row in read_rows(path, (*_QUERY_ID, *_PASSAGE_ID), headerless=standard):
        query_id, passage_id = row.required(*_QUERY_ID).strip(), row.required(*_PASSAGE_ID).strip()
        text = row.required(*_GRADE).strip()
        whole, _, fraction = text.partition(".")
        if not whole.removeprefix("-").isdecimal() or fraction.strip("0") or len(whole) > 9:
            raise UserError(
                f"{row.place}: the score '{text[:40]}' is not a whole number. "
                f"The columns are {', '.join(standard)}."
            )
        yield row, query_id, passage_id, int(whole)
