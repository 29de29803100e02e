"""AutoModel's Normalized Arrow bundles, read in place through memory maps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any, get_args

from embedsmith.errors import UserError
from embedsmith.formats.corpora import Corpus, joined
from embedsmith.formats.examples import Dataset, Example
from embedsmith.formats.tables import read_json
from embedsmith.lazy import Chain, Keyed, Lazy
from embedsmith.records import ImagePassage, Origin, Question, QuestionColumns

FORMAT = "nemo_automodel_normalized_vl_retrieval_arrow"
VERSION = 1
METADATA = "metadata.json"

_ORIGINS = get_args(Origin)


@dataclass(slots=True)
class Bundle:
    """Questions whose ids are not yet checked, and their corpora."""

    folder: Path
    corpora: dict[str, Corpus]
    questions: Sequence[Question]

    def example(self, row: int) -> Example:
        question = self.questions[row]
        return Example(
            question.id,
            question.text,
            question.corpus_id,
            [{"id": key} for key in question.positives],
            [{"id": key} for key in question.negatives],
            {} if question.origin == "user" else {"origin": question.origin},
            f"{self.folder}, question '{question.id}'",
        )

    def dataset(self) -> Dataset:
        return Dataset(self.corpora, list(map(self.example, range(len(self.questions)))))


def is_bundle(folder: Path) -> bool:
    """Also true of one that was left unfinished, so that reading it says so."""
    return (folder / "sources" / "source-00000").is_dir() or (
        (folder / METADATA).is_file() and any(folder.rglob("*.arrow"))
    )


def read_metadata(folder: Path) -> dict[str, Any]:
    path = folder / METADATA
    if not path.is_file():
        raise UserError(
            f"{folder} is an unfinished bundle: it has no {METADATA}. "
            "Run `embedsmith data normalize` again with --resume, or with --finalize-sources."
        )
    metadata = read_json(path)
    if not isinstance(metadata, dict) or metadata.get("format") != FORMAT:
        raise UserError(f"{path} does not describe a Normalized Arrow bundle: its format is not {FORMAT}.")
    if metadata.get("version") != VERSION:
        raise UserError(
            f"{path} has version {metadata.get('version')}, and only {VERSION} can be read. "
            "Make the bundle again with `embedsmith data normalize`."
        )
    return metadata


def bundle_files(folder: Path) -> list[Path]:
    files = [folder / METADATA]
    with _reading(folder):
        for source, metadata in _sources(folder):
            shards = [name for corpus in metadata["corpora"] for name in corpus["shards"]]
            files += [source / name for name in (METADATA, *metadata["train_shards"], *shards)]
    for file in files:
        if not file.is_file():
            raise UserError(f"The bundle {folder} lacks {file}. Copy it again, or make it again.")
    return list(dict.fromkeys(files))


def read_bundle(folder: Path) -> Bundle:
    batches: list[Any] = []
    corpora: list[Corpus] = []
    with _reading(folder):
        for source, metadata in _sources(folder):
            batches += _batches(source, metadata["train_shards"], metadata.get("num_records"))
            corpora += [_corpus(source, entry) for entry in metadata["corpora"]]
        return Bundle(folder, merged_corpora(corpora, folder), _questions(batches))


def merged_corpora(corpora: Sequence[Corpus], folder: Path) -> dict[str, Corpus]:
    """Each source of a bundle stores its own part of a corpus that several share."""
    merged = {}
    for name in dict.fromkeys(corpus.id for corpus in corpora):
        parts = [corpus for corpus in corpora if corpus.id == name]
        passages, renamed = joined(parts)
        clash = next((f"the passage '{key}'" for names in renamed for key in names), None)
        if clash or any(part.metadata != parts[0].metadata for part in parts):
            raise UserError(
                f"{folder}: two sources have a corpus called '{name}' but differ on "
                f"{clash or 'its metadata'}. "
                "Change one corpus_id, or make a bundle of each and list both for training."
            )
        merged[name] = replace(parts[0], passages=passages)
    return merged


def read_corpora(source: Path) -> list[Corpus]:
    with _reading(source):
        return [_corpus(source, entry) for entry in read_metadata(source)["corpora"]]


def _sources(folder: Path) -> list[tuple[Path, dict[str, Any]]]:
    metadata = read_metadata(folder)
    if "sources" not in metadata:
        return [(folder, metadata)]
    folders = [folder / source["path"] for source in metadata["sources"]]
    return [(source, read_metadata(source)) for source in folders]


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{folder} is not a whole Normalized Arrow bundle: a field or column is missing or of another "
            f"type ({error}). Make it again with `embedsmith data normalize`."
        ) from None


def _batches(source: Path, shards: list[str], expected: int | None) -> list[Any]:
    import pyarrow as pa

    batches = []
    for name in shards:
        try:
            with pa.memory_map(str(source / name)) as file:
                for batch in pa.ipc.open_stream(file):
                    batch.validate(full=True)
                    batches.append(batch)
        except (pa.ArrowException, OSError) as error:
            raise UserError(
                f"{source / name} is damaged ({error}). Copy it again, or make it again."
            ) from None
    if (found := sum(map(len, batches))) != expected and expected is not None:
        raise UserError(
            f"{source / METADATA} promises {expected:,} rows, and its shards hold {found:,}. "
            "Copy the bundle again, or make it again."
        )
    return batches


def _corpus(source: Path, entry: dict[str, Any]) -> Corpus:
    batches = _batches(source, entry["shards"], entry.get("num_docs"))
    ids = [key for batch in batches for key in _Strings(batch["id"])]
    passages = Keyed(ids, Chain(map(_passages, batches)))
    if len(passages.rows) < len(ids):
        repeated = next(key for row, key in enumerate(ids) if passages.rows[key] != row)
        raise UserError(
            f"{source}: the corpus '{entry['corpus_id']}' has the id '{repeated}' twice. Keep one."
        )
    return Corpus(
        entry["corpus_id"], passages, {**entry.get("metadata", {}), "corpus_id": entry["corpus_id"]}
    )


def _passages(batch: Any) -> Sequence[str]:
    texts = _Strings(batch["text"])
    if "image_jpeg" not in batch.schema.names or not (images := batch["image_jpeg"]).total_values_length:
        return texts

    def passage(row: int) -> str:
        image = images[row].as_buffer()
        return ImagePassage.of(memoryview(image), texts[row]) if image else texts[row]

    return Lazy(passage, range(len(batch)))


def _questions(batches: list[Any]) -> QuestionColumns:
    names = {"id": "question_id", "text": "question", "corpus_id": "corpus_id"}
    columns: dict[str, Sequence[Any]] = {
        field: Chain(_Strings(batch[name]) for batch in batches) for field, name in names.items()
    }
    for field, name in (("positives", "pos_doc"), ("negatives", "neg_doc")):
        columns[field] = Chain(_References(batch[name]) for batch in batches)
    known = {origin: origin for origin in _ORIGINS}
    columns["origin"] = [
        known.get(origin, "user")
        for batch in batches
        for origin in (
            _Strings(batch["origin"]) if "origin" in batch.schema.names else repeat("", len(batch))
        )
    ]
    columns["extra"] = Lazy(lambda _: {}, range(len(columns["id"])))
    return QuestionColumns(columns)


class _Strings(Lazy[str]):
    """Straight from the column's buffers, which is several times quicker than through Arrow's scalars."""

    def __init__(self, column: Any) -> None:
        import pyarrow as pa

        if column.type != pa.string() or column.null_count:
            try:
                column = column.cast(pa.string()).fill_null("")
            except pa.ArrowException:
                raise TypeError(column.type) from None
        _, offsets, data = column.buffers()
        ends, text = memoryview(offsets or b"").cast("B").cast("i"), memoryview(data or b"")
        rows = range(column.offset, column.offset + len(column))
        super().__init__(lambda row: str(text[ends[row] : ends[row + 1]], "utf-8"), rows)


class _References(Lazy[list[str]]):
    def __init__(self, column: Any) -> None:
        self._ends = ends = column.offsets.to_pylist()
        self._ids = ids = _Strings(column.values.field("id")) if len(column.values) else []
        super().__init__(lambda row: [ids[at] for at in range(ends[row], ends[row + 1])], range(len(column)))

    def __iter__(self) -> Iterator[list[str]]:
        ids = list(self._ids)
        return (ids[start:end] for start, end in pairwise(self._ends))
