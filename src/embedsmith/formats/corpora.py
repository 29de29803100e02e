"""AutoModel's corpus folders: merlin_metadata.json beside tables of texts or images."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.formats.images import image_files, passage_from
from embedsmith.formats.spool import PassageSpool
from embedsmith.formats.tables import SUFFIXES, Row, as_list, read_json, read_rows, record_batches
from embedsmith.lazy import Chain, Keyed, pick
from embedsmith.records import ImagePassage, Instructions, text_of, texts_of
from embedsmith.storage import write_json

METADATA = "merlin_metadata.json"
HUB_METADATA = "dataset_metadata.json"
OCR_COLUMNS = ("nr_ocr", "complex_ocr")

_TEXT, _PAGES, _PAGES_WITH_TEXT = "TextQADataset", "ColPaliDataset", "WikiSSNQDataset"
_PAGE_LISTS = "DocMatixDataset"
# The columns that each class must have, its ids first.
_COLUMNS = {
    _TEXT: ("id", "text"),
    _PAGES: ("image_filename", "image"),
    _PAGES_WITH_TEXT: ("docid", "text", "image"),
    _PAGE_LISTS: ("images",),
}
_NOT_TABLES = (METADATA, HUB_METADATA, "source_config.json", "dataset_info.json", "dataset_infos.json")


@dataclass(slots=True)
class Corpus:
    """`folder` is where AutoModel could load it from; None when it has to be written out first."""

    id: str
    passages: Mapping[str, str]
    metadata: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None
    ocr: Mapping[str, Mapping[str, str]] = field(default_factory=dict)  # by column, then id; only passed on

    @property
    def instructions(self) -> Instructions:
        row = Row(f"the metadata of corpus '{self.id}'", self.metadata)
        return Instructions(row.text("query_instruction"), row.text("passage_instruction"))


def joined(corpora: Sequence[Corpus]) -> tuple[Mapping[str, str], list[dict[str, str]]]:
    """A view of all their passages, and each one's ids that had to become `<corpus_id>/<id>`."""
    if len(corpora) == 1:
        return corpora[0].passages, [{}]
    texts = Chain(texts_of(corpus.passages) for corpus in corpora)
    rows: dict[str, int] = {}
    renamed: list[dict[str, str]] = [{} for _ in corpora]
    start = 0
    for corpus, names in zip(corpora, renamed, strict=True):
        for row, key in enumerate(corpus.passages, start):
            name = key
            while (first := rows.setdefault(name, row)) != row and texts[first] != texts[row]:
                name = names[key] = f"{corpus.id}/{name}"
        start += len(corpus.passages)
    return Keyed(list(rows), pick(texts, array("q", rows.values()))), renamed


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
        example = f'{{"class": "{_TEXT}", "corpus_id": "{folder.name}"}}'
        raise UserError(f"{folder} has no {METADATA}. Add one that holds {example}.")
    lists = _metadata(folder / METADATA)[1] == _PAGE_LISTS
    return [folder / METADATA, *train_tables(folder, _images_config(folder) if lists else None)]


def with_images(metadata_file: Path, *tables: Path) -> list[Path]:
    """These files, and the image files that they name."""
    named = [] if _metadata(metadata_file)[1] == _TEXT else tables
    images = (file for table in named for file in image_files(table, ("image", "images", "file_name")))
    return [metadata_file, *tables, *images]


def _images_config(folder: Path) -> list[Path] | None:
    """The files that the data set card lists for the config `images`, if there is such a card."""
    import yaml
    from huggingface_hub import metadata_load

    if not (card := folder / "README.md").is_file():
        return None
    try:
        configs = {each["config_name"]: each for each in (metadata_load(card) or {}).get("configs", [])}
        if not (listed := configs.get("images", {}).get("data_files")):
            return None
        entries = [each if isinstance(each, dict) else {"path": each} for each in as_list(listed)]
        patterns = [
            p for each in entries if each.get("split", "train") == "train" for p in as_list(each["path"])
        ]
        return [file for pattern in patterns for file in folder.glob(pattern)]
    except (yaml.YAMLError, ValueError, KeyError, TypeError, NotImplementedError):
        raise UserError(
            f"Cannot read the data_files of the config 'images' in {card}. Correct them."
        ) from None


def _metadata(path: Path) -> tuple[dict[str, Any], str]:
    metadata = read_json(path)
    if not isinstance(metadata, dict):
        raise UserError(f"{path} must hold one JSON object, with a corpus_id.")
    if (kind := str(metadata.get("class", _TEXT))) not in _COLUMNS:
        raise UserError(f"{path}: there is no class '{kind}'. Use one of {', '.join(_COLUMNS)}.")
    return metadata, kind


def read_corpus_files(metadata_file: Path, *tables: Path) -> Corpus:
    metadata, kind = _metadata(metadata_file)
    if metadata.get("ids_only"):
        raise UserError(
            f"{metadata_file} says ids_only: its texts are in another data set. Restore them with the data "
            "set's own preparation script, and name the JSON file that it writes."
        )
    if not tables:
        raise UserError(
            f"{metadata_file.parent} has no passages. "
            f"Add train.parquet, with the columns {', '.join(_COLUMNS[kind])}."
        )
    corpus_id = Row(str(metadata_file), metadata).required("corpus_id")
    passages = PassageSpool()
    ocr = {name: PassageSpool() for name in OCR_COLUMNS if kind != _TEXT}
    for row, key, passage in _passages(kind, tables):
        if not passages.add(key, passage):
            raise UserError(
                f"{row.place}: the id '{key}' already names another text or image. Make ids unique."
            )
        for name, texts in ocr.items():
            if isinstance(value := row.get(name), str):
                texts.add(key, value)
    folder = metadata_file.parent if metadata_file.name == METADATA else None
    return Corpus(
        corpus_id, passages, metadata, folder, {name: texts for name, texts in ocr.items() if texts}
    )


def _passages(kind: str, tables: Sequence[Path]) -> Iterator[tuple[Row, str, str]]:
    columns = _COLUMNS[kind]
    rows = ((table.parent, row) for table in tables for row in read_rows(table, columns))
    for number, (folder, row) in enumerate(rows):
        if kind != _TEXT and "file_name" in row.values:  # a Hugging Face image folder
            row.values.setdefault("image", row.values["file_name"])
        for name in columns:
            if name not in row.values:
                row.required(name)
        if kind == _TEXT:
            yield row, row.required("id"), row.text("text")
        elif kind == _PAGE_LISTS:
            for index, image in enumerate(as_list(row.get("images"))):
                yield row, f"{number}_{index}", passage_from("", image, folder, row.place)
        else:
            text = row.text("text") if "text" in columns else ""
            yield row, row.required(columns[0]), passage_from(text, row.get("image"), folder, row.place)


def has_images(passages: Mapping[str, str]) -> bool:
    return any(isinstance(passage, ImagePassage) for passage in texts_of(passages))


def write_corpus(corpus: Corpus, folder: Path) -> None:
    """Of AutoModel's image classes, the one that is written is the one that keeps both text and image."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    kind = _PAGES_WITH_TEXT if has_images(corpus.passages) else _TEXT
    write_json(folder / METADATA, {**corpus.metadata, "corpus_id": corpus.id, "class": kind})
    rows: Iterable[tuple[Any, ...]] = corpus.passages.items()
    schema = pa.schema(dict.fromkeys(_COLUMNS[kind][:2], pa.string()))
    if kind != _TEXT:
        image = {"image": pa.struct({"bytes": pa.binary(), "path": pa.string()})}
        features = {"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})}
        schema = pa.schema([*schema, *(image | dict.fromkeys(corpus.ocr, pa.string())).items()], features)
        rows = (
            (
                key,
                text_of(passage),
                {"bytes": passage.read()} if isinstance(passage, ImagePassage) else None,
                *(texts.get(key, "") for texts in corpus.ocr.values()),
            )
            for key, passage in rows
        )
    with pq.ParquetWriter(folder / "train.parquet", schema) as writer:
        for batch in record_batches(rows, schema, images=kind != _TEXT):
            writer.write_batch(batch)
