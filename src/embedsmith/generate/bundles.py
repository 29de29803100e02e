"""What one record is about: a document, or a bundle of them, with the questions written for it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from embedsmith.documents.document import Chunk, Document
from embedsmith.errors import UserError, did_you_mean
from embedsmith.generate.config import SdgConfig
from embedsmith.lazy import Lazy
from embedsmith.records import Origin


class Segment(NamedTuple):
    """A chunk under the number that questions cite, which counts from 1 through the bundle."""

    id: int
    chunk: Chunk
    document: Document


class Hop(NamedTuple):
    segment_ids: list[int]
    summary: str = ""


@dataclass(slots=True)
class Pair:
    question: str
    hops: list[Hop]
    origin: Origin
    query_type: str
    answer: str = ""
    reasoning_type: str | None = None
    complexity: int | None = None
    style: str | None = None
    simple: bool = False
    """Written to the simple prompt, so it has no answer for the judge's rubric."""
    duplicate: bool = False
    evaluation: dict[str, Any] | None = None

    @property
    def segment_ids(self) -> list[int]:
        return sorted({number for hop in self.hops for number in hop.segment_ids})

    def passes(self, threshold: float) -> bool:
        return not self.duplicate and (
            not self.evaluation or self.evaluation["overall"]["score"] >= threshold
        )


@dataclass(slots=True, eq=False)
class Bundle:
    documents: list[Document]
    segments: list[Segment] = field(init=False)
    pairs: list[Pair] = field(default_factory=list)
    concepts: dict[str, list[dict[str, str]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        chunks = ((chunk, document) for document in self.documents for chunk in document.chunks)
        self.segments = [Segment(number, *entry) for number, entry in enumerate(chunks, 1)]


def make_bundles(documents: Sequence[Document], config: SdgConfig) -> Sequence[Bundle]:
    """The manifest's bundles, then the other documents in order. Each is made anew when it is asked for."""
    if not config.multi_doc:
        return Lazy(lambda document: Bundle([document]), documents)
    left = {document.name: number for number, document in enumerate(documents)}
    empty = {number for number, document in enumerate(documents) if not document.chunks}
    groups = []
    manifest = config.multi_doc_manifest
    for number, names in enumerate(_read_manifest(manifest) if manifest else [], 1):
        place = f"{manifest}, bundle {number}"
        if len(names) > config.max_docs_per_bundle:
            raise UserError(f"{place} has {len(names)} documents. Split it, or raise max_docs_per_bundle.")
        groups.append([_take(name, left, place, config) for name in names])
    rest = [number for number in left.values() if number not in empty]
    groups += [rest[start : start + config.bundle_size] for start in range(0, len(rest), config.bundle_size)]
    groups += [[number] for number in left.values() if number in empty]
    return Lazy(lambda group: Bundle([documents[number] for number in group]), groups)


def _take(path: str, left: dict[str, int], place: str, config: SdgConfig) -> int:
    name = PurePosixPath(path.replace("\\", "/")).as_posix()
    root = Path(config.corpus_dir or "").expanduser().resolve()
    if name not in left and Path(path).resolve().is_relative_to(root):
        name = Path(path).resolve().relative_to(root).as_posix()
    if name not in left:
        raise UserError(
            f"{place}: '{path}' is not a document that was read, or is in an earlier bundle."
            + did_you_mean(name, left)
        )
    return left.pop(name)


def _read_manifest(path: Path) -> list[list[str]]:
    from embedsmith.formats.tables import read_json
    from embedsmith.yaml_files import read_yaml

    value = read_json(path) if path.suffix.lower() == ".json" and path.is_file() else read_yaml(path)
    entries = value.get("bundles") if isinstance(value, dict) else value
    if not isinstance(entries, list):
        raise UserError(f"{path} must hold a list of bundles, such as [[a.md, b.md], [c.md, d.md]].")
    bundles: list[Any] = [entry.get("docs") if isinstance(entry, dict) else entry for entry in entries]
    for number, names in enumerate(bundles, 1):
        if not (names and isinstance(names, list) and all(isinstance(name, str | int) for name in names)):
            raise UserError(f"{path}, bundle {number} must be a list of paths, or {{docs: [paths]}}.")
    return [[str(name) for name in names] for names in bundles]
