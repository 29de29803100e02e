"""From a path or URI to the files that it stands for, and from those to examples."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from embedsmith.errors import UserError
from embedsmith.formats import beir, corpora, corpus_json, normalized
from embedsmith.formats.corpora import HUB_METADATA, Corpus
from embedsmith.formats.examples import Dataset, Example
from embedsmith.formats.hub import is_hub, local_path
from embedsmith.formats.images import image_files
from embedsmith.formats.inline import read_inline
from embedsmith.formats.tables import json_rows, read_json, read_rows


@dataclass(frozen=True, slots=True)
class Source:
    """`files` is everything that `read` depends on. `mapped`, where there is one, leaves the rows on disk."""

    format: str
    files: list[Path]
    read: Callable[[], Dataset]
    mapped: Callable[[], normalized.Bundle] | None = None


def locate(name: str | Path, corpus_folders: list[Path] | None = None) -> Source:
    """`corpus_folders` stand in for those that a corpus-ID file names."""
    path = local_path(name)
    if not path.exists():
        raise UserError(f"There is no training data at {path}. Check the path.")
    if path.is_dir():
        return _folder(path, str(name).rstrip("/"))
    if not path.is_file():
        raise UserError(f"{path} is a pipe or a device, and the data is read twice. Save it as a file.")
    if path.suffix.lower() == ".arrow":
        raise UserError(f"{path} is one shard. Name its bundle: the folder with {normalized.METADATA} in it.")
    if path.name == normalized.METADATA and normalized.is_bundle(path.parent):
        return _bundle(path.parent)
    if path.parent.name.lower() == "qrels":
        return _judged(path.parent.parent, path.stem)
    folders = (corpus_folders or corpus_json.corpus_folders(path)) if path.suffix.lower() == ".json" else None
    if folders is not None:
        tables = [corpora.corpus_files(folder) for folder in folders]
        files = [path, *(file for group in tables for file in corpora.with_images(*group))]
        return Source("corpus-ID JSON", files, partial(_read_corpus_json, path, tables))
    return Source("inline", [path, *image_files(path)], partial(read_inline, path))


def _folder(path: Path, name: str) -> Source:
    if beir.is_collection(path):
        return _judged(path, "train")
    if normalized.is_bundle(path):
        return _bundle(path)
    if subsets := [_subset_files(file.parent, path, name) for file in sorted(path.rglob(HUB_METADATA))]:
        files = [file for queries, corpus in subsets for file in (*queries, *corpora.with_images(*corpus))]
        return Source("Hub subsets", files, partial(_read_subsets, subsets))
    if is_hub(name) and len(tables := corpora.train_tables(path)) == 1:
        return locate(tables[0])
    raise UserError(
        f"{name} is a folder with neither qrels/ (BEIR) nor {HUB_METADATA} (AutoModel's Hub layout). "
        "Name the training file in it."
    )


def _bundle(folder: Path) -> Source:
    mapped = partial(normalized.read_bundle, folder)
    return Source("Normalized Arrow", normalized.bundle_files(folder), lambda: mapped().dataset(), mapped)


def _judged(folder: Path, split: str) -> Source:
    return Source("BEIR", beir.collection_files(folder, split), partial(_read_judged, folder, split))


def _read_judged(folder: Path, split: str) -> Dataset:
    """Grades above 0 are positives, best first; the other judged passages are negatives."""
    collection = beir.read_collection(folder, split)
    corpus = Corpus(folder.resolve().name, collection.passages)
    examples = []
    for query_id, grades in collection.qrels.items():
        judged = sorted((key for key in grades if key in corpus.passages), key=lambda key: -grades[key])
        if positives := [{"id": key} for key in judged if grades[key] > 0]:
            negatives = [{"id": key} for key in judged if grades[key] <= 0]
            details, place = collection.metadata.get(query_id, {}), f"{folder}, query '{query_id}'"
            text = collection.queries[query_id]
            examples.append(Example(query_id, text, corpus.id, positives, negatives, details, place))
    return Dataset({corpus.id: corpus}, examples)


def _read_corpus_json(path: Path, tables: list[list[Path]]) -> Dataset:
    content = read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("data"), list):
        raise UserError(f'{path} names a corpus but has no "data" list. Put its rows there.')
    dataset = Dataset({}, [], {key: value for key, value in content.items() if key not in ("corpus", "data")})
    for files in tables:
        _add_corpus(dataset, corpora.read_corpus_files(*files), files[0])
    only = next(iter(dataset.corpora)) if len(dataset.corpora) == 1 else ""
    for index, row in enumerate(json_rows(content, path)):
        dataset.examples.append(corpus_json.read_example(row, f"{path.name}:{index}", only))
    return dataset


def _add_corpus(dataset: Dataset, corpus: Corpus, metadata_file: Path) -> None:
    first = dataset.corpora.setdefault(corpus.id, corpus)
    if first is not corpus and first.passages.items() != corpus.passages.items():
        raise UserError(
            f"{metadata_file}: another corpus is also called '{corpus.id}'. Change its corpus_id."
        )


def _subset_files(folder: Path, root: Path, name: str) -> tuple[list[Path], list[Path]]:
    """A subset's query tables, and its metadata and corpus tables."""
    inside = list(folder.rglob("*"))
    of_corpus = {path for path in inside if "corpus" in corpora.words_in(path.relative_to(folder))}
    queries = corpora.train_tables(folder, set(inside) - of_corpus)
    passages = corpora.train_tables(folder, of_corpus)
    if not passages and folder.parent.name != "snapshots":
        # `push_to_hub` gives the config <subset>_corpus a folder of its own, beside the subset's.
        beside = f"{name if folder == root else folder}_corpus"
        passages = corpora.train_tables(local_path(beside))
    if not queries:
        raise UserError(f"{folder} has no questions. Add queries.parquet, with question and pos_doc columns.")
    return queries, [folder / HUB_METADATA, *passages]


def _read_subsets(subsets: list[tuple[list[Path], list[Path]]]) -> Dataset:
    dataset = Dataset({}, [])
    for queries, files in subsets:
        _add_corpus(dataset, corpus := corpora.read_corpus_files(*files), files[0])
        for index, row in enumerate(row for table in queries for row in read_rows(table, ("question",))):
            row.values.pop("corpus_id", None)
            dataset.examples.append(
                corpus_json.read_example(row, f"{files[0].parent.name}:{index}", corpus.id)
            )
    return dataset
