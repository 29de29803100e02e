"""What shorter and coarser vectors cost in quality, from the vectors that eval already has."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from embedsmith.evaluate.metrics import Run, per_query
from embedsmith.evaluate.runs import Searcher
from embedsmith.search.compact import EmbeddingType, as_type, shortened
from embedsmith.search.late import Vectors

_TYPES: tuple[EmbeddingType, ...] = ("float", "int8", "binary")


def by_size(
    searcher: Searcher, vectors: Vectors, full: Run, sizes: Sequence[int] | None, normalize: bool, k: int
) -> list[dict[str, Any]]:
    """A row for each size and type, with a vector's bytes and the mean nDCG at `k`. Queries are cut alike.

    `full` is the run of the vectors as they are.
    """
    width = vectors.queries.shape[1]
    sizes = [width >> halvings for halvings in range(4)] if sizes is None else sizes
    rows = []
    for size in sorted({width, *(size for size in sizes if 0 < size < width)}, reverse=True):
        for kind in _TYPES:

            def stored(block: np.ndarray, size: int = size, kind: EmbeddingType = kind) -> np.ndarray:
                return as_type(shortened(block, size, normalize) if size < width else block, kind)

            def scored(block: np.ndarray, size: int = size, kind: EmbeddingType = kind) -> np.ndarray:
                return _signs(stored(block), size) if kind == "binary" else stored(block)

            passages = cast(np.ndarray, _Converted(vectors.passages, scored))
            smaller = Vectors(scored(vectors.queries), passages, vectors.device)
            run = full if (size, kind) == (width, "float") else searcher.search(smaller, k, note=False)
            ndcg = per_query(run, searcher.collection.qrels, [k])[f"NDCG@{k}"].mean()
            bytes_each = stored(vectors.queries[:1]).nbytes
            rows.append(
                {"dimensions": size, "type": kind, "bytes": bytes_each, "ndcg": round(float(ndcg), 5)}
            )
    return rows


def _signs(packed: np.ndarray, size: int) -> np.ndarray:
    """Dot products of these rank as the Hamming distance of the bits does."""
    bits = np.unpackbits((packed.astype(np.int16) + 128).astype(np.uint8), axis=1, count=size)
    return bits.astype(np.float32) * 2 - 1


class _Converted:
    """An array whose rows are converted as they are read, so that no second copy of a corpus is held."""

    ndim = 2

    def __init__(self, vectors: np.ndarray, convert: Callable[[np.ndarray], np.ndarray]) -> None:
        self._vectors, self._convert = vectors, convert
        self.shape = (len(vectors), convert(vectors[:1]).shape[1])

    def __len__(self) -> int:
        return len(self._vectors)

    def __getitem__(self, rows: slice) -> np.ndarray:
        return self._convert(self._vectors[rows])
