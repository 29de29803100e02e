"""MaxSim: for each token of a query its best dot product with a token of the passage, summed."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedsmith.models.device import to_device, within_memory
from embedsmith.models.packing import plan_packs

# Tokens of the queries and of the passages in one block of products.
_CPU_BLOCK = (1024, 2048)
_GPU_BLOCK = (8192, 32768)
_FEWEST_TOKENS = 512


def maxsim(
    queries: Tensor, query_lengths: Sequence[int], passages: Tensor, passage_lengths: Sequence[int]
) -> Tensor:
    """`[queries, passages]`, of token vectors that lie text after text.

    Only one block of the tokens' products exists at a time, and the gradient keeps only each best token.
    """
    if torch.is_grad_enabled() and (queries.requires_grad or passages.requires_grad):
        best = _BestProducts.apply(queries, passages, passage_lengths)
    else:
        best = _best_products(queries, passages, passage_lengths, None)
    lengths = to_device(np.array(query_lengths), best.device)
    return torch.segment_reduce(best, "sum", lengths=lengths, unsafe=True)  # its check would wait for a GPU


def _best_products(queries: Tensor, passages: Tensor, lengths: Sequence[int], where: Tensor | None) -> Tensor:
    """`[query tokens, passages]`. `where` receives the row in `passages` of each one's best token."""
    height, width = _CPU_BLOCK if queries.is_cpu else _GPU_BLOCK
    return within_memory(
        partial(_in_blocks, queries, passages, lengths, where, height), width, _FEWEST_TOKENS
    )


def _in_blocks(
    queries: Tensor, passages: Tensor, lengths: Sequence[int], where: Tensor | None, height: int, width: int
) -> Tensor:
    sizes = np.asarray(lengths)
    starts = sizes.cumsum() - sizes
    best = queries.new_empty(len(queries), len(sizes))
    for pack in plan_packs(lengths, width, padded=True):
        # A passage is padded with its own last token, which changes no maximum and needs no mask.
        offsets = np.minimum(np.arange(sizes[pack[0]]), sizes[pack, None] - 1)
        rows, columns = (
            to_device(each, best.device) for each in (starts[pack, None] + offsets, np.array(pack))
        )
        block = passages.index_select(0, rows.flatten())
        for top in range(0, len(queries), height):
            tile = slice(top, top + height)
            if where is None:
                best[tile, columns] = (block @ queries[tile].T).unflatten(0, rows.shape).amax(1).T
            else:
                best[tile, columns], at = (queries[tile] @ block.T).unflatten(1, rows.shape).max(2)
                where[tile, columns] = rows.gather(1, at.T).T
    return best


class _BestProducts(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, passages: Tensor, lengths: Sequence[int]) -> Tensor:
        where = torch.empty(len(queries), len(lengths), dtype=torch.int64, device=queries.device)
        best = _best_products(queries, passages, lengths, where)
        context.save_for_backward(queries, passages, where)
        return best

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor, None]:
        queries, passages, where = context.saved_tensors
        with torch.enable_grad():  # a bag's weighted sum of rows, whose own gradient is the passages'
            table = passages.detach().requires_grad_()
            of_queries = torch.nn.functional.embedding_bag(
                where, table, mode="sum", per_sample_weights=upstream.contiguous()
            )
        return of_queries.detach(), torch.autograd.grad(of_queries, table, queries)[0], None
