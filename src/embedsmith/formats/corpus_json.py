"""AutoModel's corpus-ID JSON: `{"corpus": {"path": ...}, "data": [rows that name passages by id]}`."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.formats.corpora import write_corpus
from embedsmith.formats.examples import Dataset, Example, Reference, unused
from embedsmith.formats.hub import written_path
from embedsmith.formats.inline import INLINE
from embedsmith.formats.tables import Row, as_list, as_text, read_json

_FIELDS = ("question_id", "question", "query", "corpus_id", "pos_doc", "neg_doc")
_CORPUS_FIRST = re.compile(r'\s*\{\s*"corpus"\s*:\s*')


def corpus_folders(path: Path) -> list[Path] | None:
    """The corpus folders that a JSON file names, or None when its rows are inline. Reads little of it."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        head = file.read(1 << 16)
    content: Any = None
    if start := _CORPUS_FIRST.match(head):
        with suppress(ValueError, RecursionError):
            content = {"corpus": json.JSONDecoder().raw_decode(head, start.end())[0]}
    if not isinstance(content, dict) or isinstance(content["corpus"], str):
        content = read_json(path)
        if not isinstance(content, dict) or "corpus" not in content or "data" not in content:
            return None
    folders = []
    for entry in as_list(content["corpus"]) or [None]:
        name = entry.get("path") if isinstance(entry, dict) else entry
        if not isinstance(name, str):
            raise UserError(f'{path}: write "corpus" as {{"path": "the corpus folder"}}, or a list of those.')
        if not (folder := written_path(name, path.parent)).is_dir():
            raise UserError(
                f"{path} names the corpus '{name}', but there is no folder {folder}. "
                "Correct the path (a relative one starts at the JSON file), or run "
                "`embedsmith data audit FILE --corpus FOLDER --repair OUTPUT`."
            )
        folders.append(folder)
    return folders


def read_example(row: Row, default_id: str, default_corpus: str) -> Example:
    return Example(
        row.text("question_id") or default_id,
        row.required("question", "query"),
        row.text("corpus_id") or default_corpus,
        _references(row, "pos_doc"),
        _references(row, "neg_doc"),
        {key: value for key, value in row.values.items() if key not in _FIELDS},
        row.place,
    )


def _references(row: Row, name: str) -> list[Reference]:
    references = []
    for item in as_list(row.get(name)):
        reference = item if isinstance(item, dict) else {"id": item}
        if type(reference.get("id")) is not str:
            if reference.get("id") is None:
                raise UserError(f'{row.place}: an item of {name} has no id. Write it as {{"id": "..."}}.')
            reference["id"] = as_text(reference["id"], row.place, name)
        references.append(reference)
    return references


def new_corpus_folders(dataset: Dataset, path: Path) -> dict[str, str]:
    """Names, beside `path`, for the corpora that have no folder yet."""
    homeless = [key for key, corpus in dataset.corpora.items() if corpus.folder is None]
    return {key: f"{path.stem}_corpus{number or ''}" for number, key in enumerate(homeless)}


def write_with_corpora(dataset: Dataset, path: Path, scratch: Path) -> None:
    """Write into `scratch` the file that will stand at `path`, and the new corpus folders beside it."""
    if INLINE in dataset.corpora:  # AutoModel refuses two corpora with one name
        name = unused(path.stem, set(dataset.corpora))
        corpora = [replace(each, id=name) if each.id == INLINE else each for each in dataset.corpora.values()]
        rows = [replace(row, corpus_id=name) if row.corpus_id == INLINE else row for row in dataset.examples]
        dataset = Dataset({corpus.id: corpus for corpus in corpora}, rows, dataset.header)
    places = new_corpus_folders(dataset, path)
    for key, corpus in dataset.corpora.items():
        if corpus.folder is None:
            write_corpus(corpus, scratch / places[key])
        else:
            places[key] = _path_from(path.parent.resolve(), corpus.folder.resolve())
    write_examples(dataset, scratch / path.name, places)


def _path_from(start: Path, folder: Path) -> str:
    """Relative where the two are near enough to be moved together."""
    near = any(folder.is_relative_to(base) and base != base.parent for base in (start, start.parent))
    return Path(os.path.relpath(folder, start) if near else folder).as_posix()


def write_examples(dataset: Dataset, path: Path, corpus_paths: Mapping[str, str]) -> None:
    """One row to a line, so that the file can be read and compared by eye."""
    encode = json.JSONEncoder(ensure_ascii=False, default=str).encode
    entries = [{"path": corpus_paths[key]} for key in dataset.corpora]
    header = {"corpus": entries[0] if len(entries) == 1 else entries, **dataset.header}
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        file.write(encode(header)[:-1] + ', "data": [')
        for number, example in enumerate(dataset.examples):
            row = {
                "question_id": example.id,
                "question": example.question,
                "corpus_id": example.corpus_id,
                "pos_doc": example.positives,
                "neg_doc": example.negatives,
            }
            extra = {key: value for key, value in example.extra.items() if key not in row}
            file.write((",\n" if number else "\n") + encode(row | extra))
        file.write("\n]}\n")
