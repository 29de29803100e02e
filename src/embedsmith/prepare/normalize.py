"""`embedsmith data normalize`: training data as a Normalized Arrow bundle, which AutoModel reads too."""

import hashlib
import io
import json
import logging
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.formats import normalized
from embedsmith.formats.corpora import OCR_COLUMNS, Corpus, has_images
from embedsmith.formats.examples import Example, ids, rejected
from embedsmith.formats.images import decode_image, image_format
from embedsmith.formats.normalized import METADATA
from embedsmith.formats.sources import locate
from embedsmith.formats.tables import read_json, record_batches
from embedsmith.formats.training import Entry, as_training_set, entries, source_digest
from embedsmith.hashing import fingerprint
from embedsmith.progress import progress
from embedsmith.records import ImagePassage, text_of
from embedsmith.storage import STATE_DIR, atomic, exclusive, write_json

log = logging.getLogger(__name__)

_STATE = Path(STATE_DIR, "normalize.json")
_STATE_VERSION = 1
_HEADER: dict[str, Any] = {"format": normalized.FORMAT, "version": normalized.VERSION}

Metadata = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """All that decides a source's files, beside the source itself."""

    samples_per_shard: int = 10_000
    docs_per_shard: int = 10_000
    seed: int = 42
    max_samples: int | None = None
    jpeg_quality: int = 95
    whole_corpus: bool = False

    @property
    def shard_sizes(self) -> Metadata:
        return {"samples_per_shard": self.samples_per_shard, "docs_per_shard": self.docs_per_shard}


def normalize(
    sources: Sequence[Entry],
    folder: Path,
    options: Options,
    *,
    resume: bool = False,
    append: bool = False,
    only: int | None = None,
    finalize: bool = False,
    workers: int = 1,
) -> Metadata:
    """Write each source to a folder of its own, then the bundle's metadata, which is returned.

    With `only`, just that source is written; `finalize` then writes the metadata alone.
    """
    given: list[Entry] = [
        name if limit is None else {"path": name, "num_samples": limit} for name, limit in entries(sources)
    ]
    if only is not None and not 0 <= only < len(given):
        raise UserError(f"--source-index is {only}, but the sources are numbered 0 to {len(given) - 1}.")
    continued = append or ((resume or finalize) and (folder / METADATA).exists())
    earlier = _recorded_sources(folder) if continued else []
    listed = [record["source_entry"] for record in earlier]
    if append:
        listed += [entry for entry in given if entry not in listed]
        wanted = [listed.index(entry) for entry in given]
    elif listed and listed != given:
        raise UserError(
            f"{folder} was made from other sources. Use --append to add to it, or another folder."
        )
    else:
        listed, wanted = given, list(range(len(given)))
    wanted = wanted if only is None else [wanted[only]]
    if not (resume or append or finalize):
        _require_empty(folder if only is None else _source_folder(folder, wanted[0]))
    places = [(listed[index], _source_folder(folder, index), options) for index in dict.fromkeys(wanted)]
    jobs = [(*place, stamp) for place in places if (stamp := _unfinished(*place))]
    if finalize and jobs:
        raise UserError(f"{jobs[0][1]} is not finished. Run its --source-index, with --resume.")
    if workers > 1 and len(jobs) > 1:
        with ProcessPoolExecutor(min(workers, len(jobs)), get_context("spawn")) as pool:
            list(pool.map(_write_source, *zip(*jobs, strict=True)))
    else:
        for job in jobs:
            _write_source(*job)
    if only is not None:
        return normalized.read_metadata(_source_folder(folder, wanted[0]))
    try:
        return _write_bundle(listed, earlier, folder, options)
    except UserError:
        for index in range(len(earlier), len(listed)) if append else ():  # they would block the next append
            shutil.rmtree(_source_folder(folder, index))
        raise


def _source_folder(bundle: Path, index: int) -> Path:
    return bundle / "sources" / f"source-{index:05d}"


def _recorded_sources(folder: Path) -> list[Metadata]:
    if not normalized.is_bundle(folder):
        raise UserError(
            f"There is no bundle at {folder} to add to. Name one, or a new folder without --append."
        )
    records = normalized.read_metadata(folder).get("sources")
    if not isinstance(records, list) or not all(
        isinstance(record, dict)
        and "source_entry" in record
        and folder / str(record.get("path")) == _source_folder(folder, index)
        for index, record in enumerate(records)
    ):
        raise UserError(f"{folder / METADATA} lists no sources/source-00000 and onward. Choose a new folder.")
    return records


def _require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.glob("[!.]*"))):
        raise UserError(
            f"{folder} is already there and not an empty folder. Choose another, "
            "or use --resume to finish a bundle or --append to add sources to one."
        )


def _unfinished(entry: Entry, folder: Path, options: Options) -> str | None:
    """The source's fingerprint, if there is work left. What was begun from other input is never replaced."""
    stamp = fingerprint([source_digest(entry), asdict(options)])
    state = read_json(folder / _STATE) if (folder / _STATE).is_file() else None
    if any(folder.glob("[!.]*")) and state != {"version": _STATE_VERSION, "fingerprint": stamp}:
        raise UserError(
            f"{folder} was made from other data than {entry} now holds, with other options, or by another "
            "tool. Delete that folder to make it again, or choose another output."
        )
    try:
        normalized.bundle_files(folder)
    except UserError:
        return stamp
    return None


def _write_source(entry: Entry, folder: Path, options: Options, stamp: str) -> None:
    [(name, limit)] = entries(entry)
    dataset = locate(name).read().sampled(limit, options.seed)
    size, dataset.examples = len(dataset.examples), dataset.examples[: options.max_samples]
    if not as_training_set(dataset).questions:
        raise UserError(f"{name} gives no questions. Leave it out.")
    named: dict[str, set[str]] = defaultdict(set)
    for example in dataset.examples:
        example.negatives = [item for item in example.negatives if not rejected(item)]
        named[example.corpus_id].update(ids(example.positives), ids(example.negatives))
    with exclusive(folder, "normalize"):
        write_json(folder / _STATE, {"version": _STATE_VERSION, "fingerprint": stamp})
        for leftover in folder.rglob(".partial-*"):
            leftover.unlink()
        shards = _write_questions(dataset.examples, folder, options.samples_per_shard)
        corpora = [_write_corpus(dataset.corpora[key], named[key], folder, options) for key in sorted(named)]
        counts = {
            "dataset_size": size,
            "max_samples": options.max_samples,
            "num_records": len(dataset.examples),
        }
        contents = {"train_shards": shards, "corpora": corpora}
        write_json(
            folder / METADATA, _HEADER | {"data_dir_list": [entry]} | counts | options.shard_sizes | contents
        )


def _write_questions(examples: Sequence[Example], folder: Path, size: int) -> list[str]:
    import pyarrow as pa

    references = pa.list_(pa.struct({"id": pa.string()}))
    columns = dict.fromkeys(("question_id", "question", "corpus_id"), pa.string())
    columns |= dict.fromkeys(("pos_doc", "neg_doc"), references)
    if any(example.origin != "user" for example in examples):
        columns["origin"] = pa.string()  # ours alone; AutoModel passes over it

    def cells(row: Example) -> tuple[Any, ...]:
        listed = (
            [{"id": key} for key in keys] for keys in (dict.fromkeys(ids(row.positives)), ids(row.negatives))
        )
        return (row.id, row.question, row.corpus_id, *listed, row.origin)[: len(columns)]

    shards = _write_shards(examples, cells, pa.schema(columns), folder, "train/train", size)
    complete = {"version": 1, "shards": [Path(name).name for name in shards], "num_records": len(examples)}
    write_json(folder / "train" / ".complete.json", complete)
    return shards


def _write_corpus(corpus: Corpus, named: set[str], folder: Path, options: Options) -> Metadata:
    import pyarrow as pa

    keys = [key for key in corpus.passages if options.whole_corpus or key in named]
    if left := len(corpus.passages) - len(keys):
        log.info(
            "Leaving out %d passages of '%s' that no row names; --whole-corpus keeps them", left, corpus.id
        )
    columns = {"id": pa.string(), "text": pa.string(), "image_jpeg": pa.binary()}
    schema = pa.schema(columns | dict.fromkeys(OCR_COLUMNS, pa.string()))
    first, second = (corpus.ocr.get(name, {}) for name in OCR_COLUMNS)

    def cells(key: str) -> tuple[Any, ...]:
        passage, image = corpus.passages[key], b""
        if isinstance(passage, ImagePassage):
            image = _jpeg(
                passage.read(), options.jpeg_quality, f"The image '{key}' of the corpus '{corpus.id}'"
            )
        return key, text_of(passage), image, first.get(key, ""), second.get(key, "")

    slug = re.sub(r"[^A-Za-z0-9_.-]+", "-", corpus.id).strip(".-")[:48] or "corpus"
    stem = f"corpus/{slug}-{hashlib.sha256(corpus.id.encode()).hexdigest()[:16]}/corpus"
    shards = _write_shards(
        keys, cells, schema, folder, stem, options.docs_per_shard, has_images(corpus.passages)
    )
    metadata = {**corpus.metadata, "corpus_id": corpus.id}
    return {"corpus_id": corpus.id, "metadata": metadata, "num_docs": len(keys), "shards": shards}


def _jpeg(image: bytes, quality: int, place: str) -> bytes:
    """A JPEG is kept as it is: encoding it again would only lose detail."""
    if image_format(image, place) == "jpeg":
        return image
    decode_image(image, place).save(encoded := io.BytesIO(), "JPEG", quality=quality)
    return encoded.getvalue()


def _write_shards(
    items: Sequence[Any],
    cells: Callable[[Any], tuple[Any, ...]],
    schema: Any,
    folder: Path,
    stem: str,
    size: int,
    images: bool = False,
) -> list[str]:
    """A shard appears only when it is whole, so one that is there is kept."""
    import pyarrow as pa

    names = []
    with progress(f"Writing {len(items):,} rows to {folder / stem}-*.arrow", len(items)) as advance:
        for number, start in enumerate(range(0, len(items), size)):
            names.append(f"{stem}-{number:05d}.arrow")
            part = items[start : start + size]
            if (folder / names[-1]).is_file():
                advance(len(part))
                continue
            with atomic(folder / names[-1]) as partial, pa.ipc.new_stream(str(partial), schema) as writer:
                for batch in record_batches(map(cells, part), schema, images):
                    writer.write_batch(batch)
                    advance(len(batch))
    return names


def _write_bundle(
    listed: Sequence[Entry], earlier: list[Metadata], folder: Path, options: Options
) -> Metadata:
    folders = [_source_folder(folder, index) for index in range(len(listed))]
    parts = list(map(normalized.read_metadata, folders))
    if any(
        count > 1
        for count in Counter(each["corpus_id"] for part in parts for each in part["corpora"]).values()
    ):
        normalized.merged_corpora(
            [each for source in folders for each in normalized.read_corpora(source)], folder
        )
    sources = [
        {
            "source_index": index,
            "source_name": Path(entries(entry)[0][0]).stem,
            "source_key": hashlib.sha1(
                json.dumps(entry, sort_keys=True).encode(), usedforsecurity=False
            ).hexdigest(),
            "source_entry": entry,
            **(earlier[index] if index < len(earlier) else {}),
            "path": source.relative_to(folder).as_posix(),
            "num_records": part["num_records"],
        }
        for index, (entry, source, part) in enumerate(zip(listed, folders, parts, strict=True))
    ]
    counts = {"data_dir_list": listed, "num_records": sum(part["num_records"] for part in parts)}
    metadata = _HEADER | counts | options.shard_sizes | {"sources": sources}
    write_json(folder / METADATA, metadata)
    return metadata
