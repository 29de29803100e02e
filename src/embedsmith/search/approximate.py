"""Nearly exact neighbours from a faiss inverted file, for more queries than exact search pays for."""

import math

import numpy as np

from embedsmith.progress import progress

_FEWEST_QUERIES = 50_000
_FEWEST_PASSAGES = 200_000
_TRAINING_ROWS_FOR_A_CELL = 40
_CELLS_SEARCHED = 64
_ROWS_AT_ONCE = 1 << 15


def pays(queries: int, passages: int) -> bool:
    """On a CPU. Building the index takes as many dot products as some 10,000 exact queries."""
    return queries >= _FEWEST_QUERIES and passages >= _FEWEST_PASSAGES


class Approximate:
    """Holds a byte for each dimension of each passage. `among` limits it to those rows."""

    def __init__(self, passages: np.ndarray, among: np.ndarray | None = None) -> None:
        import faiss

        self._passages = passages
        rows = np.arange(len(passages)) if among is None else among
        cells = max(1, min(4 * math.isqrt(len(rows)), len(rows) // _TRAINING_ROWS_FOR_A_CELL))
        index: faiss.IndexIVF = faiss.index_factory(  # type: ignore[assignment]
            passages.shape[1], f"IVF{cells},SQ8", faiss.METRIC_INNER_PRODUCT
        )
        index.cp.min_points_per_centroid, index.nprobe = 1, _CELLS_SEARCHED
        sample = np.random.default_rng(0).permutation(rows)[: cells * _TRAINING_ROWS_FOR_A_CELL]
        with progress("Indexing", len(rows)) as advance:
            index.train(passages[np.sort(sample)])
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                part = rows[start : start + _ROWS_AT_ONCE]
                index.add_with_ids(passages[part], part)
                advance(len(part))
        self._index = index

    def top_k(
        self, queries: np.ndarray, k: int, ceilings: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Of `k` near passages, those not above the ceiling, scored exactly, in `dense.top_k`'s form."""
        _, rows = self._index.search(queries, k)
        scores = np.stack([self._passages[found] @ query for found, query in zip(rows, queries, strict=True)])
        unfilled = (rows < 0) if ceilings is None else (rows < 0) | (scores > ceilings[:, None])
        scores[unfilled], rows[unfilled] = -np.inf, -1
        order = np.argsort(-scores, axis=1, kind="stable")
        return np.take_along_axis(scores, order, 1), np.take_along_axis(rows, order, 1)
