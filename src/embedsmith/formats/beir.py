"""BEIR folders: corpus.jsonl, queries.jsonl and qrels/<split>.tsv."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from embedsmith.errors import UserError
from embedsmith.formats.hub import local_path
from embedsmith.formats.images import image_files, image_format, is_address, passage_from
from embedsmith.formats.spool import PassageSpool
from embedsmith.formats.tables import SUFFIXES, Row, read_rows, write_jsonl
from embedsmith.records import Collection, ImagePassage, text_of

log = logging.getLogger(__name__)

_ID = ("_id", "id")
_QUERY_ID = ("query-id", "query_id", "query id", "qid")
_PASSAGE_ID = ("corpus-id", "corpus_id", "corpus id", "doc_id", "docid")
_GRADE = ("score", "relevance", "grade")
_STANDARD = (_QUERY_ID[0], _PASSAGE_ID[0], _GRADE[0])
_TREC = (_QUERY_ID[0], "iteration", _PASSAGE_ID[0], _GRADE[0])
_NUMBER = re.compile(r"[-+]?\d{1,30}(?:[.,]\d{0,30})?(?:[Ee]\+\d\d?)?")


class CorpusRow(NamedTuple):
    id: str
    title: str
    text: str
    embedded: str
    """What a model is given: the title and the text, or an image with those."""


def read_corpus(path: str | Path) -> Iterator[CorpusRow]:
    """The rows of a corpus file, or of the corpus in a BEIR folder. An exact repeat is read once."""
    path = local_path(path)
    path = _table(path, "corpus") if path.is_dir() else path
    seen: dict[str, int] = {}
    folder, addresses = path.parent, 0
    for row in read_rows(path, (*_ID, "text")):
        image = row.get("image")
        if "text" not in row.values and not image:
            row.required("text")
        key, title, text = row.required(*_ID).strip(), row.text("title"), row.text("text")
        embedded = f"{title} {text}".strip()
        if embedded and is_address(image):
            addresses += 1
        elif image:
            embedded = passage_from(embedded, image, folder, row.place)
        if key not in seen:
            seen[key] = hash((title, embedded))
            yield CorpusRow(key, title, text, embedded)
        elif seen[key] != hash((title, embedded)):
            raise UserError(f"{row.place}: the id '{key}' already names another text. Make ids unique.")
    if not seen:
        raise UserError(f"{path} holds no passages.")
    if addresses:
        log.warning(
            "%s: %d images are addresses, which are not fetched. Their text is used.", path, addresses
        )


def is_collection(path: Path) -> bool:
    return _qrels_folder(path).is_dir()


def splits(folder: Path) -> list[str]:
    files = _qrels_folder(folder).glob("[!.]*")
    return sorted({path.stem.lower() for path in files if path.suffix.lower() in SUFFIXES})


def _qrels_folder(folder: Path) -> Path:
    return max(folder.glob("[Qq][Rr][Ee][Ll][Ss]"), default=folder / "qrels")


def collection_files(folder: Path, split: str) -> list[Path]:
    """All that `read_collection` reads: the corpus, the queries, the qrels, then any image files."""
    tables = _tables(folder, split)
    return [*tables, *image_files(tables[0])]


def _tables(folder: Path, split: str) -> tuple[Path, Path, Path]:
    if not folder.is_dir():
        raise UserError(f"{folder} is not a folder. Name one with corpus.jsonl, queries.jsonl and qrels/.")
    corpus, queries = _table(folder, "corpus"), _table(folder, "queries")
    if split.lower() not in (found := splits(folder)):
        others = f"Its splits are: {', '.join(found)}." if found else "Add the judgments there."
        raise UserError(f"{folder} has no qrels/{split}.tsv. {others}")
    return corpus, queries, _table(_qrels_folder(folder), split, ".tsv")


def read_collection(folder: str | Path, split: str = "test") -> Collection:
    """The whole corpus, and the queries that have judgments in `split`."""
    corpus_file, queries_file, qrels_file = _tables(folder := local_path(folder), split)
    qrels = _read_qrels(qrels_file)
    queries: dict[str, str] = {}
    metadata: dict[str, dict[str, Any]] = {}
    unjudged = []
    for row in read_rows(queries_file, (*_ID, "text")):
        if (query_id := row.required(*_ID).strip()) in qrels:
            text = row.required("text", "query", "question")
            if queries.setdefault(query_id, text) != text:
                raise UserError(f"{row.place}: the id '{query_id}' already names another query. Change it.")
            if isinstance(details := row.get("metadata"), dict) and details:
                metadata[query_id] = details
        else:
            unjudged.append(query_id)
    if unknown := [query_id for query_id in qrels if query_id not in queries]:
        _refuse_respelled(unknown, [*queries, *unjudged], qrels_file, queries_file)
        raise UserError(
            f"{qrels_file} judges the query '{unknown[0]}', which is not in {queries_file} "
            f"({len(unknown)} in all). Add those queries or remove their judgments."
        )
    if unjudged and len(splits(folder)) == 1:
        listed = ", ".join(unjudged[:20]) + " and others" * (len(unjudged) > 20)
        log.warning(
            "%s judges nothing for %d queries, which are left out: %s", qrels_file, len(unjudged), listed
        )
    passages = PassageSpool()
    for entry in read_corpus(corpus_file):
        passages.add(entry.id, entry.embedded)
    absent = [key for grades in qrels.values() for key in grades if key not in passages]
    _refuse_respelled(absent, passages, qrels_file, corpus_file)
    if len(absent) == sum(map(len, qrels.values())):
        raise UserError(f"No passage that {qrels_file} names, such as '{absent[0]}', is in {corpus_file}.")
    if absent:
        message = "%s: %d judgments name passages that are not in the corpus, such as '%s'. They are misses."
        log.warning(message, qrels_file, len(absent), absent[0])
    return Collection(passages, queries, qrels, metadata)


def _refuse_respelled(absent: list[str], known: Iterable[str], qrels: Path, table: Path) -> None:
    """Spreadsheets and pandas save 007 as 7, 7 as 7.0 and long numbers as 1.23457E+11, in either file."""
    numbers = {number: key for key in absent if (number := _as_number(key)) is not None}
    rounded = (key for key in numbers.values() if "e" in key.lower())
    equal = (numbers[number] for number in map(_as_number, known if numbers else ()) if number in numbers)
    if key := next(chain(rounded, equal), None):
        raise UserError(
            f"{qrels} names '{key}', and {table} spells that number in another way. A program has taken the "
            "ids for numbers: format their columns as text, and save the files again."
        )


def _as_number(text: str) -> Decimal | None:
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def write_collection(
    collection: Collection, folder: Path, split: str = "test", group_ids: bool = False
) -> None:
    """`group_ids` repeats each passage's id as its `group_id`, as NVIDIA's recipe can."""
    (folder / "qrels").mkdir(parents=True, exist_ok=True)
    write_passages(collection.passages.items(), folder, group_ids)
    write_jsonl(
        folder / "queries.jsonl",
        (
            {"_id": key, "text": text, "metadata": collection.metadata.get(key, {})}
            for key, text in collection.queries.items()
        ),
    )
    with (folder / "qrels" / f"{split}.tsv").open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t", lineterminator="\n")
        writer.writerow(_STANDARD)
        for query_id, grades in collection.qrels.items():
            writer.writerows([query_id, key, grade] for key, grade in grades.items())


def write_passages(passages: Iterable[tuple[str, str]], folder: Path, group_ids: bool = False) -> None:
    """corpus.jsonl from ids and passages, with any images as files in images/."""

    def row(key: str, passage: str) -> dict[str, Any]:
        values: dict[str, Any] = {"_id": key, "title": "", "text": text_of(passage), "metadata": {}}
        if isinstance(passage, ImagePassage):
            data = passage.read()
            values["image"] = f"images/{passage.digest}.{image_format(data)}"
            (folder / "images").mkdir(exist_ok=True)
            (folder / values["image"]).write_bytes(data)
        return values | {"group_id": key} if group_ids else values

    write_jsonl(folder / "corpus.jsonl", (row(*entry) for entry in passages))


def _table(folder: Path, stem: str, preferred: str = ".jsonl") -> Path:
    """In any letter case, as on the Windows or macOS disk that the folder may come from."""
    files = {path.name.lower(): path for path in sorted(folder.iterdir())}
    for suffix in (preferred, *SUFFIXES):
        if (path := files.get(f"{stem}{suffix}".lower())) and path.is_file():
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
    for row in read_rows(path, (*_QUERY_ID, *_PASSAGE_ID), headerless=(_STANDARD, _TREC)):
        query_id, passage_id = row.required(*_QUERY_ID).strip(), row.required(*_PASSAGE_ID).strip()
        grade = _as_number(text := row.required(*_GRADE).strip())
        if grade is None or abs(grade) >= 10**9 or grade % 1:
            raise UserError(
                f"{row.place}: the score '{text[:40]}' is not a whole number. "
                f"The columns are {', '.join(_STANDARD)}."
            )
        yield row, query_id, passage_id, int(grade)
