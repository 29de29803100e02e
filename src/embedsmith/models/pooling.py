"""Token states to one vector for each text, or with colbert for each token, in fp32."""

import torch
from torch import Tensor

from embedsmith.models.packing import Pack


def pool(states: Tensor, pack: Pack, mode: str) -> Tensor:
    """`states` is `[texts, longest, width]`, or `[1, tokens, width]` when packed."""
    if mode == "colbert":
        return (states.squeeze(0) if pack.packed else states.flatten(0, 1)[pack.slots]).float()
    states = states.float()
    if pack.slots is None or not pack.packed:
        if mode == "max":
            return states.masked_fill(~pack.pooled.unsqueeze(-1), -torch.inf).amax(1)
        return (states * _weights(pack.pooled, mode).unsqueeze(-1)).sum(1)

    states = states.squeeze(0)
    owners = pack.slots // pack.pooled.shape[1]
    result = states.new_zeros(len(pack.pooled), states.shape[1])
    if mode == "max":
        states = states.masked_fill(~pack.pooled.flatten()[pack.slots].unsqueeze(-1), -torch.inf)
        return result.scatter_reduce(
            0, owners.unsqueeze(-1).expand_as(states), states, "amax", include_self=False
        )
    return result.index_add(
        0, owners, states * _weights(pack.pooled, mode).flatten()[pack.slots].unsqueeze(-1)
    )


def _weights(pooled: Tensor, mode: str) -> Tensor:
    """Every mode but max is a weighted sum of the tokens."""
    weights = pooled.float()
    if mode == "weightedmean":
        weights = weights * torch.ones_like(weights).cumsum(1)
    total = weights.sum(1, keepdim=True)
    if mode == "cls":
        return weights * (weights.cumsum(1) == 1)
    if mode == "lasttoken":
        return weights * (weights.cumsum(1) == total)
    if mode == "sum":
        return weights
    return weights / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
