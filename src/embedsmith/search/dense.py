"""Exact nearest neighbours by dot product, one block of scores at a time.

A GPU multiplies fp16 ten times as fast as fp32. So in a very large search, fp16 products with fp32 sums pick
each block's candidates, with some to spare, and only those are scored in fp32. That can change the result
only among passages whose scores agree to within the rounding, about 1e-5 for unit vectors.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from embedsmith.errors import UserError
from embedsmith.models.device import autocast, has_bf16, pick_device, within_memory
from embedsmith.models.lanes import ahead
from embedsmith.progress import progress

# Queries on the device at once; queries and passages in one block of scores.
_CPU_SIZES = (32768, 1024, 25040)  # rows whose length is a power of two collide in a CPU's cache
_GPU_SIZES = (524288, 2048, 262144)
_FEWEST_PASSAGES = 1024
_FLOPS_WORTH_SCREENING = 1e14  # two seconds of an H100 in fp32
_MOST_SCREENED = 128  # best passages for each query
_SPARE = 16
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
    target = pick_device(device)
    most_queries, height, most_passages = _CPU_SIZES if target.type == "cpu" else _GPU_SIZES
    large = 2 * queries.size * len(rows) >= _FLOPS_WORTH_SCREENING

    def load(part: slice) -> Tensor:
        return _loaded(passages[part if among is None else rows[part]], target)

    def search(width: int) -> None:
        """A lower `width` takes as many fewer queries too."""
        step = most_queries * width // most_passages
        parts = [slice(start, start + width) for start in range(0, len(rows), width)]
        for first in range(0, len(queries), step):
            chosen: slice | np.ndarray = slice(first, first + step)
            for screen in (large and k <= _MOST_SCREENED and has_bf16(target), False):
                asked = _loaded(queries[chosen], target)
                limits = None if ceilings is None else torch.tensor(ceilings[chosen][:, None]).to(asked)
                blocks = ahead(load, parts, depth=int(target.type == "cuda"))
                scores[chosen], at, unsure = _scan(asked, limits, blocks, k, height, screen, advance)
                indices[chosen], chosen = rows[at], first + np.flatnonzero(unsure)
                if not len(chosen):
                    break

    with torch.no_grad(), _full_precision(target), progress("Searching", len(queries) * len(rows)) as advance:
        within_memory(search, most_passages, _FEWEST_PASSAGES)
    if ceilings is not None:
        unfilled = scores < -_REJECTED / 2
        scores[unfilled], indices[unfilled] = -np.inf, -1
    return scores, indices


def _scan(
    asked: Tensor,
    limits: Tensor | None,
    blocks: Iterator[Tensor],
    k: int,
    height: int,
    screen: bool,
    advance: Callable[[int], None],
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The best scores in order, their places among all `blocks`, and the queries that screening failed."""
    best = asked.new_full((len(asked), k), -math.inf)
    best_at = torch.zeros_like(best, dtype=torch.int64)
    unsure = torch.zeros(len(asked), dtype=torch.bool, device=asked.device)
    screen, start = screen and _fits_fp16(asked), 0
    for block in blocks:
        if not start:
            buffer = asked.new_empty(min(height, len(asked)) * len(block))
        rounded = block.half() if screen and _fits_fp16(block) else None
        for top in range(0, len(asked), height):
            tile = slice(top, top + height)
            some, limit = asked[tile], None if limits is None else limits[tile]
            found = buffer[: len(some) * len(block)].view(len(some), -1)
            if rounded is None:
                values, at = _best(_below(torch.mm(some, block.T, out=found), limit), k)
            else:
                torch.mm(some.half(), rounded.T, out_dtype=torch.float32, out=found)
                rough, at = _best(_below(found, limit), k + _SPARE)
                values = _below(torch.bmm(block[at], some.unsqueeze(2)).squeeze(2), limit)
                unsure[tile] |= ((values < -_REJECTED / 2) & (rough > -_REJECTED / 2)).sum(1) > _SPARE
            best[tile], kept = torch.cat([best[tile], values], 1).topk(k, sorted=False)
            best_at[tile] = torch.cat([best_at[tile], at + start], 1).gather(1, kept)
            advance(found.numel())
        start += len(block)
    best_at, by_row = best_at.sort(1)
    best, order = best.gather(1, by_row).sort(dim=1, descending=True, stable=True)
    return best.cpu().numpy(), best_at.gather(1, order).cpu().numpy(), unsure.cpu().numpy()


def _fits_fp16(vectors: Tensor) -> bool:
    return 1e-2 < float(torch.linalg.vector_norm(vectors, math.inf)) < 6e4


def _below(scores: Tensor, limits: Tensor | None) -> Tensor:
    """`scores`, with those above their row's limit rejected in place."""
    if limits is None:
        return scores
    if not scores.is_cpu:
        return scores.masked_fill_(scores > limits, -_REJECTED)
    spare = torch.empty_like(scores[:_ROWS_IN_CACHE])  # a CPU vectorises arithmetic, and not masked_fill
    for part, limit in zip(scores.split(_ROWS_IN_CACHE), limits.split(_ROWS_IN_CACHE), strict=True):
        part.sub_(torch.gt(part, limit, out=spare[: len(part)]), alpha=_REJECTED)
    return scores


def _best(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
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


def _loaded(vectors: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.require(vectors, np.float32, ["C", "W"])).to(device)
    if not tensor.sum().isfinite():
        raise UserError("The model gave vectors that hold NaN or infinity. Check its weights and precision.")
    return tensor


@contextmanager
def _full_precision(device: torch.device) -> Iterator[None]:
    """The caller may have let CUDA round fp32 products to TF32, or turned autocast on."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with autocast(device, enabled=False):
            yield
    finally:
        matmul.fp32_precision = before
