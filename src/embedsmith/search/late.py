"""Search for any embedder: by dot product for single vectors, by MaxSim for token vectors."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from embedsmith.models.device import pick_device
from embedsmith.progress import progress
from embedsmith.search.dense import top_k
from embedsmith.search.maxsim import maxsim

# Tokens of the queries and of the passages that are on the device at once.
_QUERY_TOKENS = 16384
_PASSAGE_TOKENS = 65536
_MOST_PASSAGES = 1024


class Vectors(NamedTuple):
    """One model's vectors for some queries and for the rows of a corpus's windows."""

    queries: np.ndarray
    passages: np.ndarray
    device: str | None = None

    def nearest(self, asked: list[int], k: int) -> tuple[np.ndarray, np.ndarray]:
        return nearest(self.queries[asked], self.passages, k, self.device)


def best_rows(
    vectors: Vectors, asked: list[int], owners: Sequence[str], k: int, reach: int = 0
) -> dict[int, dict[str, tuple[float, int]]]:
    """Each query's `k` best owners with their best score and row. The search deepens until it has them."""
    found: dict[int, dict[str, tuple[float, int]]] = {}
    reach = max(reach, k)
    while asked:
        for at, scores, rows in zip(asked, *vectors.nearest(asked, reach), strict=True):
            hits = found[at] = {}
            for score, row in zip(scores.tolist(), rows.tolist(), strict=True):
                hits.setdefault(owners[row], (score, row))
                if len(hits) == k:
                    break
        asked = [at for at in asked if len(found[at]) < k and reach < len(owners)]
        reach *= 4
    return found


def nearest(
    queries: np.ndarray,
    passages: np.ndarray,
    k: int,
    device: str | torch.device | None = None,
    *,
    among: np.ndarray | None = None,
    ceilings: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """As `dense.top_k`, for token vectors too."""
    if passages.ndim == 2:
        return top_k(queries, passages, k, device, among=among, ceilings=ceilings)
    rows = np.arange(len(passages)) if among is None else np.asarray(among, np.int64)
    target = pick_device(device)
    k, passages = min(k, len(rows)), passages[rows]
    best, best_at = np.full((len(queries), k), -np.inf, np.float32), np.full((len(queries), k), -1)
    with progress("Searching", len(queries) * len(rows)) as advance:
        for slab in _blocks(queries, _QUERY_TOKENS):
            asked = _loaded(queries[slab], target)
            values, places = (torch.from_numpy(each[slab]).to(target) for each in (best, best_at))
            for part in _blocks(passages, _PASSAGE_TOKENS, _MOST_PASSAGES):
                found = maxsim(*asked, *_loaded(passages[part], target))
                if ceilings is not None:
                    found[found > torch.tensor(ceilings[slab, None]).to(found)] = -math.inf
                at = torch.from_numpy(rows[part]).to(target).expand_as(found)
                # A stable sort leaves ties in the order of the rows, and the unfilled places as they are.
                values, order = torch.cat([values, found], 1).sort(dim=1, descending=True, stable=True)
                values, places = values[:, :k], torch.cat([places, at], 1).gather(1, order[:, :k])
                advance(found.numel())
            best[slab], best_at[slab] = values.cpu().numpy(), places.cpu().numpy()
    return best, best_at


def scores(query: np.ndarray, passages: np.ndarray) -> np.ndarray:
    """One query's score for each of a few passages."""
    if passages.ndim == 2:
        return passages @ query
    return np.array([(tokens @ query.T).max(0).sum() for tokens in passages], np.float32)


def _blocks(texts: np.ndarray, tokens: int, most: float = math.inf) -> Iterator[slice]:
    start = used = 0
    for end, text in enumerate(texts, 1):
        used += len(text)
        if used >= tokens or end - start >= most or end == len(texts):
            yield slice(start, end)
            start, used = end, 0


def _loaded(texts: np.ndarray, device: torch.device) -> tuple[torch.Tensor, list[int]]:
    return torch.from_numpy(np.concatenate(list(texts))).to(device), [len(text) for text in texts]
