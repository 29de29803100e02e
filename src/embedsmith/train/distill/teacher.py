"""The teacher's vectors. They are all computed before training, so the teacher takes no memory during it."""

import hashlib
import logging
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from embedsmith.errors import UserError
from embedsmith.lazy import Lazy
from embedsmith.models.embedder import Embedder
from embedsmith.models.source import read_json
from embedsmith.records import Role
from embedsmith.search.vectors import VectorCache
from embedsmith.train.config import TrainConfig

log = logging.getLogger(__name__)

Vectors = Callable[[Sequence[int]], np.ndarray]
"""From positions among some texts to their vectors."""
Teacher = Callable[[Sequence[str], Role], Vectors]

_STORED = {"query": ("queries.npy", "query_hashes"), "passage": ("docs.npy", "doc_hashes")}


def open_teacher(config: TrainConfig, student: Embedder, cache: VectorCache) -> Teacher:
    if config.teacher_vectors:
        prefix = student.spec.prefix if config.teacher_vectors_prefixed else lambda _: ""
        index = read_json(config.teacher_vectors / "index.json")
        return partial(_stored, config.teacher_vectors, index, prefix)
    model = load_teacher(config)
    if model.identity == student.identity:
        log.warning("The teacher is the student's own base model. Name a smaller one with base_model.")
    return lambda texts, role: partial(_rows, cache.encode(model, texts, role))


def load_teacher(config: TrainConfig) -> Embedder:
    assert config.teacher_model
    options = config.teacher_options.model_dump(exclude_none=True) if config.teacher_options else {}
    trusted = options.pop("trust_remote_code", config.trust_remote_code)
    model = Embedder.load(config.teacher_model, config.device, trusted, **options)
    require_one_vector(model, config.teacher_model)
    return model


def require_one_vector(model: Embedder, name: str) -> None:
    if model.spec.by_token:
        raise UserError(f"Distillation needs one vector for each text, and {name} has colbert pooling.")


def _rows(vectors: np.ndarray, rows: Sequence[int] | np.ndarray) -> np.ndarray:
    return np.asarray(vectors[rows], np.float32)


def _stored(
    folder: Path, index: Any, prefix: Callable[[Role], str], texts: Sequence[str], role: Role
) -> Vectors:
    """AutoModel's cache: two arrays, and an index from each text's SHA-256 to its row."""
    file, key = _STORED[role]
    try:
        vectors = np.load(folder / file, mmap_mode="r", allow_pickle=False)
        known = index[key]
        hashes = Lazy(lambda text: hashlib.sha256((prefix(role) + text).encode()).hexdigest(), texts)
        places = np.fromiter((known.get(each, -1) for each in hashes), np.int64, len(texts))
        if vectors.shape[1:] != (index["dim"],) or places.max() >= len(vectors):
            raise ValueError(f"its shape is {vectors.shape}")
    except (ValueError, KeyError, TypeError, AttributeError, EOFError, OSError) as error:
        raise UserError(
            f"{folder / file} does not fit index.json beside it ({error!r}). Compute the vectors again, "
            "or name the teacher model instead."
        ) from None
    if missing := int((places < 0).sum()):
        example = textwrap.shorten(texts[int(places.argmin())][:200], 80)
        raise UserError(
            f"{folder} has no vector for {missing:,} {role} texts, such as '{example}'. Compute the vectors "
            "for this data, check whether they are stored with prefixes, or name the teacher model instead."
        )
    return lambda rows: _rows(vectors, places[rows])
