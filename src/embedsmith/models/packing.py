"""Tokenized texts to the tensors of one forward pass, under a token budget."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embedsmith.models.attention import Boundaries
from embedsmith.models.device import to_device
from embedsmith.models.tokenizing import Encoded

_MOST_PADDING = 0.1


@dataclass(frozen=True)
class Pack:
    inputs: dict[str, Any]  # for the transformers model
    pooled: Tensor  # [texts, longest], true at the tokens that pooling reads
    slots: Tensor | None = None  # each token's place in the flattened `pooled`; a traced graph has none
    packed: bool = False
    images: dict[str, Any] = field(default_factory=dict)  # the model's arguments for the texts' images


def plan_packs(lengths: Sequence[int], budget: int, padded: bool, lanes: int = 1) -> list[list[int]]:
    """Group texts, longest first, into passes of at most `budget` tokens. A longer text goes alone.

    For several `lanes`, packs are of even size and give each lane as many, though one text may overhang.
    """
    order = np.argsort(-np.asarray(lengths), kind="stable")
    if lanes > 1 and not padded:
        sizes = np.asarray(lengths)[order]
        count = math.ceil(sizes.sum() / budget / lanes) * lanes
        places = (sizes.cumsum() - sizes / 2) * count // sizes.sum()
        return [pack.tolist() for pack in np.split(order, np.flatnonzero(np.diff(places)) + 1)]
    packs: list[list[int]] = []
    used = longest = 0
    for index in order.tolist():
        cost = longest if padded else lengths[index]
        wasteful = padded and used > budget / 4 and lengths[index] < longest * (1 - 2 * _MOST_PADDING)
        if not packs or used + cost > budget or wasteful:
            packs.append([])
            used, longest = 0, lengths[index]
            cost = longest
        packs[-1].append(index)
        used += cost
    return packs


def make_pack(
    texts: Sequence[Encoded], device: torch.device, *, pad_id: int, first_position: int | None
) -> Pack:
    """Lay `texts` end to end with positions counted from `first_position`, or pad them when that is None."""

    def tensor(array: np.ndarray, dtype: torch.dtype = torch.int64) -> Tensor:
        return to_device(torch.from_numpy(array).to(dtype), device)

    lengths = np.array([len(text.ids) for text in texts])
    columns = np.arange(lengths.max())
    real = columns < lengths[:, None]
    skipped = np.minimum([text.unpooled for text in texts], lengths - 1)
    pooled = tensor(real & (columns >= skipped[:, None]), torch.bool)
    flat = {"input_ids": np.concatenate([text.ids for text in texts])}
    if types := [text.types for text in texts if text.types is not None]:
        flat["token_type_ids"] = np.concatenate(types)

    slots = np.flatnonzero(real)
    if first_position is None:
        inputs: dict[str, Any] = {"attention_mask": tensor(real)}
        for name, values in flat.items():
            grid = np.full(real.shape, pad_id if name == "input_ids" else 0)
            grid[real] = values
            inputs[name] = tensor(grid)
        return Pack(inputs, pooled, tensor(slots))

    flat["position_ids"] = slots % len(columns) + first_position
    inputs = {name: tensor(values[None]) for name, values in flat.items()}
    offsets = tensor(np.concatenate([[0], lengths.cumsum()]), torch.int32)
    inputs["boundaries"] = Boundaries(tuple(lengths.tolist()), offsets, len(columns))
    return Pack(inputs, pooled, tensor(slots), packed=True)


def output_starts(texts: Iterable[Encoded], by_token: bool) -> np.ndarray:
    """The rows between which each text's outputs lie."""
    return np.cumsum([0, *(len(text.ids) if by_token else 1 for text in texts)])


def output_rows(starts: np.ndarray, indices: Sequence[int]) -> np.ndarray:
    """The rows of the texts `indices`, where text n has those from `starts[n]` up to `starts[n + 1]`."""
    chosen = np.asarray(indices, np.int64)
    counts = starts[chosen + 1] - starts[chosen]
    return np.repeat(starts[chosen] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
