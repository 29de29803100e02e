"""Exact nearest neighbours by dot product, one block of scores at a time."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from embedsmith.errors import UserError
from embedsmith.progress import progress

# Queries and passages in one block of scores. Rows whose length is a power of two collide in a CPU's cache.
_CPU_BLOCK = (1024, 25040)
_GPU_BLOCK = (4096, 65536)
_QUERIES_ON_DEVICE = 32768
_ROWS_IN_CACHE = 16
_GROUP_SIZE = 8
_REJECTED = 1e36


def top_k(
    queries: np.ndarray,
    passages: np.ndarray,
    k: int,
    device: str | torch.device | None = None,
    *,
    among: np.ndarray | None = None,
    ceilings: np.ndarray | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's `min(k, passages)` best fp32 scores and their rows in `passages`, best first.

    Both arrays may be memory maps. `among` limits the search to those rows. With `ceilings`, one for each
    query, passages that score above it are passed over; places left unfilled have score -inf and row -1.
    """
    rows = np.arange(len(passages)) if among is None else np.asarray(among, dtype=np.int64)
    k = min(k, len(rows))
    scores, indices = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
    if not scores.size:
        return scores, indices
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    height, width = _CPU_BLOCK if target.type == "cpu" else _GPU_BLOCK
    height, width = min(height, len(queries)), min(width, len(rows))
    with torch.no_grad(), _full_precision(), progress("Searching", len(queries) * len(rows)) as advance:
        buffer = torch.empty(height * width, dtype=torch.float32, device=target)
        for first in range(0, len(queries), _QUERIES_ON_DEVICE):
            slab = slice(first, first + _QUERIES_ON_DEVICE)
            asked = _loaded(queries[slab], target)
            limits = None if ceilings is None else torch.tensor(ceilings[slab, None]).to(asked)
            best = asked.new_full((len(asked), k), -math.inf)
            best_at = torch.zeros_like(best, dtype=torch.int64)
            for start in range(0, len(rows), width):
                part = slice(start, start + width)
                block = _loaded(passages[part if among is None else rows[part]], target)
                for top in range(0, len(asked), height):
                    tile = slice(top, top + height)
                    shape = (len(asked[tile]), len(block))
                    found = torch.mm(asked[tile], block.T, out=buffer[: math.prod(shape)].view(shape))
                    if limits is not None:
                        _reject_above(found, limits[tile])
                    values, at = _best(found, k)
                    best[tile], kept = torch.cat([best[tile], values], 1).topk(k, sorted=False)
                    best_at[tile] = torch.cat([best_at[tile], at + start], 1).gather(1, kept)
                    advance(found.numel())
            best_at, by_row = best_at.sort(1)
            best, order = best.gather(1, by_row).sort(dim=1, descending=True, stable=True)
            scores[slab], indices[slab] = best.cpu().numpy(), rows[best_at.gather(1, order).cpu().numpy()]
    if ceilings is not None:
        unfilled = scores < -_REJECTED / 2
        scores[unfilled], indices[unfilled] = -np.inf, -1
    return scores, indices


def _reject_above(scores: torch.Tensor, limits: torch.Tensor) -> None:
    """By arithmetic on floats, which a CPU vectorises as it does not masked_fill."""
    step = _ROWS_IN_CACHE if scores.is_cpu else len(scores)
    spare = torch.empty_like(scores[:step])
    for part, limit in zip(scores.split(step), limits.split(step), strict=True):
        part.sub_(torch.gt(part, limit, out=spare[: len(part)]), alpha=_REJECTED)


def _best(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's `k` best scores, in no order, and their columns.

    Columns are dealt into groups. The k best scores lie in the k groups with the highest maxima, and
    finding maxima costs far less than selecting.
    """
    height, width = scores.shape
    depth = min(_GROUP_SIZE, width // (2 * k))
    if depth < 3:
        values, columns = scores.topk(min(k, width), sorted=False)
        return values, columns
    groups = width // depth
    maxima = scores[:, : depth * groups].unflatten(1, (depth, groups)).amax(1)
    _, chosen = _best(maxima, k)
    members = chosen[:, None, :] + groups * torch.arange(depth, device=scores.device)[:, None]
    left_over = torch.arange(depth * groups, width, device=scores.device).expand(height, -1)
    columns = torch.cat([members.flatten(1), left_over], 1)
    values, kept = scores.gather(1, columns).topk(k, sorted=False)
    return values, columns.gather(1, kept)


def _loaded(vectors: np.ndarray, device: torch.device) -> torch.Tensor:
    tensor = torch.from_numpy(np.require(vectors, np.float32, ["C", "W"])).to(device)
    if not tensor.sum().isfinite():
        raise UserError("The model gave vectors that hold NaN or infinity. Check its weights and precision.")
    return tensor


@contextmanager
def _full_precision() -> Iterator[None]:
    """Training may have let CUDA round fp32 products to TF32."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
