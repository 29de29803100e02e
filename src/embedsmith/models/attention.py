"""Attention over texts laid end to end: torch's variable-length kernel on a GPU, grouped SDPA elsewhere."""

import inspect
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import varlen
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "embedsmith_packed"  # transformers takes any name with "flash" in it for its own kernel

_KERNEL_SHARES_HEADS = "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters  # not in torch 2.11


@dataclass(frozen=True)
class Boundaries:
    """Where the texts of a pack lie. The lengths stay on the host, so reading them never waits for a GPU."""

    lengths: tuple[int, ...]
    offsets: Tensor  # int32, one more than there are texts
    longest: int  # a compiled block reads only this and `offsets`, or it would be compiled for each pack


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    boundaries: Boundaries | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, tokens, size]` and returns `[1, tokens, heads, size]`, as transformers expects."""
    if boundaries is None or attention_mask is not None:
        raise NotImplementedError("the model does not hand the text boundaries to its attention")
    if any(others.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise NotImplementedError("the model changes its attention scores")
    causal = module.is_causal if is_causal is None else is_causal
    reach = -1
    if sliding_window is not None:  # the distances that transformers' own masks allow
        reach = sliding_window - 1 if causal else module.config.sliding_window
    window = (reach, 0 if causal else reach)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if _has_kernel(value) and not dropout:
        return varlen_attention(query, key, value, boundaries, scaling, window).unsqueeze(0), None
    if torch.compiler.is_dynamo_compiling():
        raise NotImplementedError("this attention cannot use the variable-length kernel")
    if value.is_cuda:  # of SDPA's kernels for fp32 or masks, only the slow one shares heads
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    return grouped_attention(query, key, value, boundaries, scaling, window, dropout).unsqueeze(0), None


def varlen_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Boundaries,
    scale: float | None,
    window: tuple[int, int],
) -> Tensor:
    """`window` is how far a token sees to the left and to the right; -1 is without limit."""
    # Rotary embeddings and norms return fp32 under autocast, and the kernel is not autocast itself.
    query, key = query.to(value.dtype), key.to(value.dtype)
    options: dict[str, Any] = {"scale": scale, "window_size": window}
    if _KERNEL_SHARES_HEADS:
        options["enable_gqa"] = True
    else:
        key, value = _for_each_head(key, query), _for_each_head(value, query)
    longest, offsets = boundaries.longest, boundaries.offsets
    result = varlen.varlen_attn(query, key, value, offsets, offsets, longest, longest, **options)
    assert isinstance(result, Tensor)
    return result


def grouped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    boundaries: Boundaries,
    scale: float | None,
    window: tuple[int, int],
    dropout: float = 0.0,
) -> Tensor:
    """One SDPA call for each run of texts of equal length."""
    runs = [(len(list(run)), length) for length, run in groupby(boundaries.lengths)]
    sizes = [count * length for count, length in runs]
    reach, causal = window[0], window[1] == 0
    results = []
    # split, unlike slicing, costs one copy in the backward pass however many pieces there are
    for shape, *states in zip(runs, query.split(sizes), key.split(sizes), value.split(sizes), strict=True):
        mask = None
        if 0 <= reach < shape[1] - 1:
            mask = (
                torch.ones(shape[1], shape[1], dtype=torch.bool, device=query.device)
                .triu(-reach)
                .tril(window[1])
            )
        queries, keys, values = (each.unflatten(0, shape).transpose(1, 2) for each in states)
        result = scaled_dot_product_attention(
            queries,
            keys,
            values,
            attn_mask=mask,
            dropout_p=dropout,
            is_causal=causal and mask is None,
            scale=scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )
        results.append(result.transpose(1, 2).flatten(0, 1))
    return results[0] if len(results) == 1 else torch.cat(results)


def _has_kernel(value: Tensor) -> bool:
    size = value.shape[-1]
    return value.is_cuda and value.dtype == torch.bfloat16 and size % 8 == 0 and size <= 256


def _for_each_head(states: Tensor, query: Tensor) -> Tensor:
    groups = query.shape[1] // states.shape[1]
    return states if groups == 1 else states.repeat_interleave(groups, 1)


AttentionInterface.register(NAME, packed_attention)
