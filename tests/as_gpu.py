"""A CPU that takes the paths of a GPU with bf16: autocast, torch's variable-length attention, fp16 products.

Only the innermost CUDA kernels are stood in for, under their real schemas and with their argument checks.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from itertools import pairwise
from unittest.mock import patch

import torch

from embedsmith.models import attention, device, network
from embedsmith.search import dense
from embedsmith.train import memory


def _texts(query, key, value, offsets, longest, causal, scale, window_size_left, window_size_right):
    """For each text: its rows, its states as `[heads, tokens, size]`, and its attention weights."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    assert offsets.dtype == torch.int32 and offsets.diff().max() <= longest and offsets[-1] == len(query)
    left, right = window_size_left, 0 if causal else window_size_right
    for start, end in pairwise(offsets.tolist()):
        rows, groups = slice(start, end), query.shape[1] // key.shape[1]
        q, k, v = (
            each[rows].double().repeat_interleave(times, 1).transpose(0, 1)
            for each, times in ((query, 1), (key, groups), (value, groups))
        )
        ahead = torch.arange(end - start) - torch.arange(end - start)[:, None]
        hidden = (ahead < -left) & (left >= 0) | (ahead > right) & (right >= 0)
        yield rows, q, k, v, (q @ k.mT * scale).masked_fill(hidden, -torch.inf).softmax(2)


def _forward(query, key, value, offsets, _, longest, __, dropout, causal, debug, *, scale, **window):
    out = torch.empty_like(query)
    for rows, _, _, v, weights in _texts(query, key, value, offsets, longest, causal, scale, **window):
        out[rows] = (weights @ v).transpose(0, 1)
    return out, torch.zeros(query.shape[1], len(query)), *(torch.zeros(2) for _ in range(3))


def _backward(upstream, query, key, value, out, lse, offsets, _, longest, __, dropout, causal, *rng, **rest):
    results, scale = [torch.empty_like(each) for each in (query, key, value)], rest["scale"]
    for rows, q, k, v, weights in _texts(query, key, value, offsets, longest, causal, **rest):
        of_out = upstream[rows].double().transpose(0, 1)
        of_weights = of_out @ v.mT
        of_scores = weights * (of_weights - (of_weights * weights).sum(2, keepdim=True)) * scale
        for result, each in zip(results, (of_scores @ k, of_scores.mT @ q, weights.mT @ of_out), strict=True):
            result[rows] = each.unflatten(0, (result.shape[1], -1)).sum(1).transpose(0, 1)
    return tuple(results)


def _mm(left, right, out_dtype, *, out):
    assert left.dtype == right.dtype == torch.float16 and out.dtype == out_dtype == torch.float32
    assert out.shape == (len(left), right.shape[1])
    return torch.mm(left.float(), right.float(), out=out)


@contextmanager
def as_gpu():
    with ExitStack() as stack:
        kernels = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        kernels.impl("_flash_attention_forward", _forward, "CPU")
        kernels.impl("_flash_attention_backward", _backward, "CPU")
        kernels.impl("mm.dtype_out", _mm, "CPU")
        for module in (device, network, dense, memory):
            stack.enter_context(patch.object(module, "has_bf16", lambda _: True))
        stack.enter_context(patch.object(attention, "_has_kernel", lambda v: v.dtype == torch.bfloat16))
        yield "cpu"


def gpu_or_stand_in():
    """Gives the device to use."""
    return nullcontext("cuda") if device.has_bf16(device.pick_device()) else as_gpu()
