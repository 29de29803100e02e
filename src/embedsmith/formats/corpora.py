"""AutoModel's corpus folders: merlin_metadata.json beside a table with `id` and `text` columns."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embedsmith.artifacts import write_json
from embedsmith.errors import UserError
from embedsmith.formats.tables import SUFFIXES, Row, read_json, read_rows
from embedsmith.records import Instructions

METADATA = "merlin_metadata.json"
HUB_METADATA = "dataset_metadata.json"

_TEXT_CLASS = "TextQADataset"
_NOT_TABLES = (METADATA, HUB_METADATA, "source_config.json", "dataset_info.json", "dataset_infos.json")


@dataclass(slots=True)
class Corpus:
    """`folder` is where AutoModel could load it from; None when it has to be written out first."""

    id: str
    passages: dict[str, str]
    metadata: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None

    @property
    def instructions(self) -> Instructions:
        row = Row(f"the metadata of corpus '{self.id}'", self.metadata)
        return Instructions(row.text("query_instruction"), row.text("passage_instruction"))


def train_tables(folder: Path, within: Iterable[Path] | None = None) -> list[Path]:
    """The files of a folder's train split: those named for it, or else all, in the best format present."""
    tables = [
        path
        for path in sorted(folder.rglob("*") if within is None else within)
        if path.suffix.lower() in SUFFIXES
        and path.name not in _NOT_TABLES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    named = [path for path in tables if {"train", "training"} & words_in(path.relative_to(folder))]
    for suffix in (".parquet", *SUFFIXES):
        if found := [path for path in named or tables if path.suffix.lower() == suffix]:
            return found
    return []


def words_in(path: Path) -> set[str]:
    return set(re.findall("[a-z]+", path.as_posix().lower()))


def corpus_files(folder: Path) -> list[Path]:
    """The metadata file, then the tables."""
    if not (folder / METADATA).is_file():
        example = f'{{"class": "{_TEXT_CLASS}", "corpus_id": "{folder.name}"}}'
        raise UserError(f"{folder} has no {METADATA}. Add one that holds {example}.")
    return [folder / METADATA, *train_tables(folder)]


def read_corpus_files(metadata_file: Path, *tables: Path) -> Corpus:
    metadata = read_json(metadata_file)
    if not isinstance(metadata, dict):
        raise UserError(f"{metadata_file} must hold one JSON object, with a corpus_id.")
    if metadata.get("class", _TEXT_CLASS) != _TEXT_CLASS:
        raise UserError(
            f"{metadata_file}: the class is '{metadata['class']}'. Image corpora are not supported; "
            f"use a {_TEXT_CLASS}, with id and text columns."
        )
    if metadata.get("ids_only"):
        raise UserError(
            f"{metadata_file} says ids_only: its texts are in another data set. Restore them with the data "
            "set's own preparation script, and name the JSON file that it writes."
        )
    if not tables:
        raise UserError(
            f"{metadata_file.parent} has no passages. Add train.parquet, with id and text columns."
        )
    corpus_id = Row(str(metadata_file), metadata).required("corpus_id")
    passages: dict[str, str] = {}
    for row in (row for table in tables for row in read_rows(table, ("id", "text"))):
        if "text" not in row.values:
            row.required("text")
        key, text = row.required("id"), row.text("text")
        if passages.setdefault(key, text) != text:
            raise UserError(f"{row.place}: the id '{key}' already names another text. Make ids unique.")
    return Corpus(
        corpus_id, passages, metadata, metadata_file.parent if metadata_file.name == METADATA else None
    )


def write_corpus(corpus: Corpus, folder: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    write_json(folder / METADATA, {**corpus.metadata, "corpus_id": corpus.id, "class": _TEXT_CLASS})
    columns = {"id": list(corpus.passages), "text": list(corpus.passages.values())}
    pq.write_table(
        pa.table(columns, pa.schema(dict.fromkeys(columns, pa.string()))), folder / "train.parquet"
    )
