"""The sdg stage's records, ours or NVIDIA's, read as documents with their passages and questions."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.formats.examples import Example
from embedsmith.formats.hub import local_path
from embedsmith.formats.images import passage_from
from embedsmith.formats.spool import PassageSpool, Shelf
from embedsmith.formats.tables import Row, as_list, as_text, read_json, read_rows
from embedsmith.records import content_id, text_of

MANIFEST = "generation_result.json"

_MANIFEST_VERSION = 1
_RECORD_VERSION = 1
_LONGEST_MANIFEST = 1 << 16
_FORMATS = (".json", ".jsonl", ".parquet")


@dataclass(slots=True)
class Document:
    """One record: a file, or a bundle of files."""

    names: list[str]
    passage_ids: list[str]
    duplicate_of: list[str] = field(default_factory=list)
    questions: list[Example] = field(default_factory=list)


def record_files(source: str | Path) -> list[Path]:
    """The files of records that a manifest, a file or a folder stands for."""
    path = local_path(source)
    if (path / MANIFEST).is_file():
        path /= MANIFEST
    if not path.exists():
        raise UserError(f"There is no sdg output at {path}. Run the sdg stage, or correct sdg_input_path.")
    if path.is_dir():
        files = sorted(path.glob("[!.]*"))
        found = {suffix: [file for file in files if file.suffix.lower() == suffix] for suffix in _FORMATS}
        found[".json"] = sorted(path.glob("generated_batch*.json")) or found[".json"]
        if len(kinds := [suffix for suffix in _FORMATS if found[suffix]]) != 1:
            problem = f"mixes {' and '.join(kinds)} files" if kinds else "holds no sdg records"
            raise UserError(f"{path} {problem}. Set sdg_input_path to the file of records.")
        return found[kinds[0]]
    small = path.suffix.lower() == ".json" and path.stat().st_size < _LONGEST_MANIFEST
    if not small or not isinstance(manifest := read_json(path), dict) or "output_path" not in manifest:
        return [path]
    if manifest.get("schema_version", _MANIFEST_VERSION) != _MANIFEST_VERSION:
        raise UserError(f"{path} has an unknown schema_version. Set sdg_input_path to its file of records.")
    if not (records := path.parent / str(manifest["output_path"])).is_file():
        raise UserError(f"{path} points to {records}, which is not there. Run the sdg stage again.")
    return [records]


def read_documents(
    files: Sequence[Path], quality_threshold: float, max_pos_docs: int, dropped: Counter[str]
) -> tuple[PassageSpool, list[Document], Sequence[str]]:
    """Every chunk, the documents with the questions that pass, and their texts. `dropped` counts the rest."""
    passages, texts = PassageSpool(), Shelf[str]()
    documents = []
    for folder, record in ((path.parent, row) for path in files for row in read_rows(path)):
        names = _names(record, "file_name")
        if not names or "chunks" not in record.values:
            raise UserError(
                f"{record.place} is not an sdg record: it needs file_name and chunks. "
                "Labelled pairs go in train_data_path."
            )
        if record.values.get("embedsmith_version") not in (None, _RECORD_VERSION):
            raise UserError(
                f"{record.place} was written by a newer embedsmith. Upgrade embedsmith to read it."
            )
        segments = _chunks(record, passages, folder)
        texts.append(record.text("text") or "\n".join(text_of(passages[key]) for key in segments.values()))
        document = Document(names, list(segments.values()), _names(record, "duplicate_of"))
        for pair, score in _judged_pairs(record, quality_threshold, dropped):
            cited = [as_text(item, pair.place, "segment_ids") for item in _list(pair, "segment_ids")]
            if not (question := pair.text("question")).strip():
                dropped["empty"] += 1
            elif not cited or any(segment not in segments for segment in cited):
                dropped["citing an unknown chunk"] += 1
            elif len(positives := dict.fromkeys(segments[segment] for segment in cited)) > max_pos_docs:
                dropped["citing more than max_pos_docs chunks"] += 1
            else:
                details = {key: value for key, value in pair.values.items() if key != "question"}
                details |= {"origin": pair.get("origin") or "llm", "quality_score": score, "file_name": names}
                document.questions.append(
                    Example("", question, "", [{"id": key} for key in positives], [], details)
                )
        documents.append(document)
    return passages, documents, texts


def _chunks(record: Row, passages: PassageSpool, folder: Path) -> dict[str, str]:
    """Add the record's chunks to `passages`, and return their ids by chunk_id."""
    segments: dict[str, str] = {}
    for chunk in _objects(record, "chunks"):
        text = passage_from(chunk.text("text"), chunk.get("image"), folder, chunk.place)
        key = chunk.text("passage_id") or content_id(text)
        if not passages.add(key, text):
            raise UserError(f"{chunk.place}: the passage_id '{key}' already names another text. Change it.")
        if segments.setdefault(chunk.required("chunk_id"), key) != key:
            raise UserError(f"{chunk.place}: another chunk of the record has this chunk_id. Renumber them.")
    return segments


def _judged_pairs(record: Row, threshold: float, dropped: Counter[str]) -> Iterator[tuple[Row, float | None]]:
    """Scores are matched to pairs by position. Only pairs that state their origin may go unjudged."""
    pairs = _objects(record, "deduplicated_qa_pairs")
    judged = _nested(record, "qa_evaluations")
    verdicts = _list(Row(record.place, judged), "evaluations") if isinstance(judged, dict) else []
    for position, pair in enumerate(pairs):
        score = _score(verdicts[position]) if len(verdicts) == len(pairs) else None
        if threshold <= 0 or pair.get("origin") == "cutout" or (pair.get("origin") and not verdicts):
            yield pair, score
        elif score is None:
            dropped["without a usable score from the judge"] += 1
        elif score >= threshold:
            yield pair, score
        else:
            dropped["below quality_threshold"] += 1


def _score(verdict: Any) -> float | None:
    try:
        return float(verdict["overall"]["score"])
    except (KeyError, TypeError, ValueError):
        return None


def _nested(row: Row, name: str) -> Any:
    """Parquet dumps may hold a nested value as JSON text."""
    value = row.get(name)
    try:
        return json.loads(value) if isinstance(value, str) and value[0] in "[{" else value
    except (ValueError, RecursionError):
        return value


def _list(row: Row, name: str) -> list[Any]:
    return as_list(_nested(row, name))


def _objects(row: Row, name: str) -> list[Row]:
    items = _list(row, name)
    if not all(isinstance(item, dict) for item in items):
        raise UserError(f"{row.place}: '{name}' must be a list of objects.")
    return [Row(f"{row.place}, item {number} of {name}", item) for number, item in enumerate(items, 1)]


def _names(row: Row, name: str) -> list[str]:
    return [as_text(item, row.place, name) for item in _list(row, name)]
