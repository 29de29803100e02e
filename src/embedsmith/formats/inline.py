"""Training rows that hold their passages: AutoModel's inline JSONL, and tables of pairs."""

import ast
import csv
import json
import math
import re
import warnings
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.formats.corpora import Corpus
from embedsmith.formats.examples import Dataset, Example, Reference, ids, rejected
from embedsmith.formats.images import as_data_url, passage_from
from embedsmith.formats.spool import PassageSpool
from embedsmith.formats.tables import Row, as_list, as_text, read_rows, write_jsonl
from embedsmith.records import ImagePassage, content_id

INLINE = "__inline__"

# AutoModel's names come first; the others are those of sentence-transformers, FlagEmbedding and Tevatron.
_QUERY = ("query", "question", "anchor")
_POSITIVE = (
    *("pos_doc", "positive", "positives", "pos", "positive_passages"),
    *("passage", "document", "context", "answer"),
)
_NEGATIVE = re.compile(r"(neg_docs?|negatives?|neg|negative_(?:passage|doc)s?|hard_negatives?)(_?\d+)?")
_LABEL = ("label", "relevance", "relevant", "score")
_QUESTION_ID = ("question_id", "id", "query_id")
_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
_SHARED_NEGATIVES = 100
_QUOTED = re.compile("|".join(rf"{mark}[^{mark}\\\n]*(?:\\.[^{mark}\\\n]*)*{mark}" for mark in "'\""))
_LIST = re.compile(rf"\[(?:(?:{_QUOTED.pattern})[,\s]*)*\]")


def read_inline(path: Path) -> Dataset:
    dataset = Dataset({}, [])
    spools: dict[str, PassageSpool] = defaultdict(PassageSpool)
    irrelevant: dict[tuple[str, str], list[Reference]] = defaultdict(list)
    for index, (place, values) in enumerate(read_rows(path, _QUERY)):
        row = Row(place, {_standard(name): value for name, value in values.items()})
        question, corpus_id = row.required(*_QUERY), row.text("corpus_id") or INLINE
        if corpus_id not in dataset.corpora:
            dataset.corpora[corpus_id] = Corpus(corpus_id, spools[corpus_id])
        positive = next((name for name in _POSITIVE if name in row.values), None)
        # Tables of questions about images store them as bytes, beside an answer that is no passage.
        if row.get("image") and (
            not positive or (positive == "answer" and not isinstance(row.get("image"), str))
        ):
            positive = "image"
            row.values[positive] = {"image": row.values[positive]}
        if positive is None:
            raise UserError(
                f"{row.place}: there is no 'pos_doc' field (found: {', '.join(row.values)}). "
                "Give that name to the passage that answers the query."
            )
        negative = [name for name in row.values if _NEGATIVE.fullmatch(name)]
        passages = spools[corpus_id]
        positives = _references(row, positive, passages, path)
        if not negative and _labelled_irrelevant(row):
            irrelevant[corpus_id, question] += positives
            continue
        negatives = [item for name in negative for item in _references(row, name, passages, path)]
        used = {"", "query", "question", "anchor", "question_id", "corpus_id", positive, *negative}
        extra = {key: value for key, value in row.values.items() if key not in used}
        question_id = row.text(*_QUESTION_ID) or f"{path.name}:{index}"
        dataset.examples.append(
            Example(question_id, question, corpus_id, positives, negatives, extra, row.place)
        )
    if not dataset.examples:
        raise UserError(f"{path} holds no query with a relevant passage.")
    _share_out(irrelevant, dataset.examples)
    return dataset


def _share_out(irrelevant: dict[tuple[str, str], list[Reference]], examples: list[Example]) -> None:
    """Each row of a query gets its negatives. Of very many it gets a share, or memory would go by pairs."""
    rows = defaultdict(list)
    for example in examples if irrelevant else ():
        rows[example.corpus_id, example.question].append(example)
    for key, negatives in irrelevant.items():
        turns = cycle(negatives)
        for example in rows[key]:
            share = max(_SHARED_NEGATIVES, math.ceil(len(negatives) / len(rows[key])))
            example.negatives += islice(turns, min(share, len(negatives)))


@lru_cache(256)
def _standard(name: str) -> str:
    """A field that we read, however it is spelled ("Neg Doc 1"); any other keeps its name."""
    plain = re.sub(r"[\s-]+", "_", name.strip().lower())
    known = plain in (*_QUERY, *_POSITIVE, *_LABEL, *_QUESTION_ID) or _NEGATIVE.fullmatch(plain)
    return plain if known else name


def _labelled_irrelevant(row: Row) -> bool:
    """A table of (query, passage, label) lists its negatives as rows labelled 0."""
    name = next((name for name in _LABEL if name in row.values), None)
    label = str(row.values[name]).strip().lower() if name else "1"
    with suppress(ValueError):
        if not math.isnan(value := _WORDS[label] if label in _WORDS else float(label.replace(",", "."))):
            return value <= 0
    raise UserError(
        f"{row.place}: '{name}' is '{label[:40]}'. Write 1 for a relevant passage and 0 for an "
        "irrelevant one, or rename the field if it means something else."
    )


def _references(row: Row, name: str, passages: PassageSpool, path: Path) -> list[Reference]:
    value = row.values[name]
    if isinstance(value, str) and path.suffix.lower() in (".csv", ".tsv"):
        value = _list_in_cell(value, row.place, name)
    references = []
    for item in as_list(value):
        details: Reference = {}
        if isinstance(item, dict):
            image = item if item.keys() == {"bytes", "path"} else item.get("image")
            if "text" not in item and not image:
                raise UserError(
                    f"{row.place}: an item of '{name}' has no text. Passages named by id need a .json file "
                    'of the form {"corpus": {"path": ...}, "data": [...]}.'
                )
            document = Row(row.place, item)
            details = {"score": item["score"]} if "score" in item else {}
            text = as_text(item.get("text"), row.place, name)
            text = f"{title} {text}" if (title := document.text("title")) else text
            item = passage_from(text, image, path.parent, row.place)
        if (passage := as_text(item, row.place, name)).strip():
            passages.add(key := content_id(passage), passage)
            references.append({"id": key, **details})
    return references


def _list_in_cell(cell: str, place: str, name: str) -> Any:
    """A list of texts is saved as JSON, by pandas as `['a', 'b']`, and by datasets as `['a' 'b']`."""
    if cell.startswith("[{'") and cell.endswith("}]") and "'text': " in cell:
        raise UserError(f"{place}: '{name}' holds a list of records, which a cell cannot. Save it as JSONL.")
    if _LIST.fullmatch(cell):
        with suppress(ValueError):
            return json.loads(cell)
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return list(map(ast.literal_eval, _QUOTED.findall(cell)))
    return cell


def _texts(dataset: Dataset, example: Example) -> tuple[list[str], list[str]]:
    passages = dataset.corpora[example.corpus_id].passages
    negatives = [reference for reference in example.negatives if not rejected(reference)]
    return [passages[key] for key in ids(example.positives)], [passages[key] for key in ids(negatives)]


def write_inline(dataset: Dataset, path: Path) -> None:
    def item(passage: str) -> object:
        if isinstance(passage, ImagePassage):
            return {"text": passage.text, "image": as_data_url(passage.read())}
        return passage

    def row(example: Example) -> dict[str, Any]:
        positives, negatives = (list(map(item, passages)) for passages in _texts(dataset, example))
        fields = {
            "question_id": example.id,
            "query": example.question,
            "pos_doc": positives,
            "neg_doc": negatives,
        }
        corpus = {} if example.corpus_id == INLINE else {"corpus_id": example.corpus_id}
        return fields | corpus | {key: value for key, value in example.extra.items() if key not in fields}

    write_jsonl(path, map(row, dataset.examples))


def write_pairs(dataset: Dataset, path: Path, separator: str) -> None:
    """One line for each positive, with the question's negatives in numbered columns."""
    width = max((len(_texts(dataset, example)[1]) for example in dataset.examples), default=0)
    origins = ["origin"] * any(example.origin != "user" for example in dataset.examples)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter=separator)
        writer.writerow(
            ["question_id", *origins, "query", "pos_doc", *(f"neg_doc_{n + 1}" for n in range(width))]
        )
        for example in dataset.examples:
            positives, negatives = _texts(dataset, example)
            if any(isinstance(passage, ImagePassage) for passage in (*positives, *negatives)):
                raise UserError(f"{path.name} cannot hold images. Write .json, .jsonl or a BEIR folder.")
            start = [example.id, *(example.origin for _ in origins), example.question]
            padding = [""] * (width - len(negatives))
            writer.writerows([*start, positive, *negatives, *padding] for positive in positives)
