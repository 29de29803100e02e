"""Matryoshka training: the first dimensions of a vector are trained to be a vector too."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from embedsmith.errors import UserError
from embedsmith.train.batch import Batch, Phase, Step


def trained_sizes(wanted: Sequence[int], dimension: int) -> list[int]:
    """Largest first. The whole vector is always among them, or its last dimensions would go untrained."""
    if max(wanted) > dimension:
        raise UserError(
            f"matryoshka_dims has {max(wanted)}, but this model's vectors have {dimension} dimensions. "
            "Name smaller sizes."
        )
    return sorted({dimension, *wanted}, reverse=True)


def nested_phase(phase: Phase, sizes: Sequence[int], unit: bool) -> Phase:
    def step(plain: Step) -> list[Batch]:
        return [nested(batch, sizes, unit) for batch in plain()]

    return replace(phase, make_epoch=lambda epoch: [partial(step, each) for each in phase.make_epoch(epoch)])


def nested(batch: Batch, sizes: Sequence[int], unit: bool = True) -> Batch:
    """`batch` with its texts encoded once and its loss averaged over `sizes`. `unit`: normalise each cut."""

    def cut(outputs: Tensor, size: int) -> Tensor:
        # Zeros keep the width, so the cut still multiplies whatever the whole vector did.
        kept = normalize(outputs[:, :size]) if unit else outputs[:, :size]
        return pad(kept, (0, outputs.shape[1] - size))

    def loss(logits: Tensor, _: Tensor) -> Tensor:
        return torch.cat([batch.losses(part) for part in logits.chunk(len(sizes))])

    return replace(
        batch,
        score=lambda outputs: torch.cat([batch.logits(cut(outputs, size)) for size in sizes]),
        target=batch.target if batch.loss else batch.target.repeat(len(sizes), 1),
        weight=batch.weight.repeat(len(sizes)) / len(sizes),
        allowed=None,
        loss=loss if batch.loss else None,
    )
