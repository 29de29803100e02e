"""Results with one row for each text. Needs no torch.

Single vectors are a float matrix. Token vectors are a one-dimensional array of `[tokens, size]` arrays, so
both kinds are counted, sliced and picked from alike.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from embedsmith.records import Role

if TYPE_CHECKING:
    from embedsmith.models.tokenizing import Encoded

Run = Callable[[Sequence["Encoded"]], np.ndarray]


def blank_rows(count: int, size: int, by_token: bool) -> np.ndarray:
    return np.empty(count, object) if by_token else np.empty((count, size), np.float32)


def split_rows(vectors: np.ndarray, lengths: Sequence[int]) -> np.ndarray:
    """Token vectors that lie text after text, as a view for each text."""
    ends = np.cumsum(lengths, dtype=np.int64)
    return np.fromiter(
        (vectors[end - n : end] for n, end in zip(lengths, ends, strict=True)), object, len(ends)
    )


def all_finite(rows: np.ndarray) -> bool:
    return all(np.isfinite(each).all() for each in (rows if rows.dtype == object else [rows]))


def by_role(runs: Mapping[Role, Run]) -> Run:
    """One function of a run for passages and, where a model has two towers, another for queries."""
    if "query" not in runs:
        return runs["passage"]

    def run(texts: Sequence["Encoded"]) -> np.ndarray:
        is_query = np.array([text.is_query for text in texts], bool)
        rows: dict[Role, np.ndarray] = {
            "query": np.flatnonzero(is_query),
            "passage": np.flatnonzero(~is_query),
        }
        parts = [runs[role]([texts[row] for row in some]) for role, some in rows.items() if len(some)]
        return np.concatenate(parts)[np.argsort(np.concatenate(list(rows.values())))]

    return run
