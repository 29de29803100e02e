"""What a training step consists of, and its loss."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from embedsmith.models.device import to_device
from embedsmith.models.spec import ModelSpec
from embedsmith.models.tokenizing import Encoded
from embedsmith.search.maxsim import maxsim


@dataclass
class Batch:
    """Queries that are scored together. Every way of training is a choice of these fields."""

    texts: Sequence[Encoded]  # each is encoded once, however many queries use it
    score: Callable[[Tensor], Tensor]  # the texts' outputs to logits, [queries, candidates]
    target: Tensor  # [queries, candidates]: each row is a distribution, from labels or from a teacher
    weight: Tensor  # [queries]: each one's share of the step's loss
    allowed: Tensor | None = None  # [queries, candidates]: false where a candidate must not be a negative
    # In place of the cross entropy: what `score` gives, and `target`, to a loss for each weight.
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    heads: Sequence[Tensor] = ()  # trained weights outside the network that `score` uses

    def logits(self, outputs: Tensor) -> Tensor:
        logits = self.score(outputs)
        if self.allowed is None:
            return logits
        return logits.masked_fill(to_device(~self.allowed, logits.device), -torch.inf)

    def losses(self, logits: Tensor) -> Tensor:
        """Each query's loss."""
        target = to_device(self.target, logits.device)
        if self.loss:
            return self.loss(logits, target)
        return -(target * logits.log_softmax(1).masked_fill(target == 0, 0)).sum(1)

    def ranks(self, logits: Tensor) -> Tensor:
        """Where each query's most wanted candidate stands, from 1. Ties count against it."""
        if self.loss:  # nothing is ranked, so nothing counts as a hit
            return torch.full(self.weight.shape, torch.inf, device=logits.device)
        target = to_device(self.target, logits.device)
        best, place = target.max(1, keepdim=True)
        return 1 + ((logits >= logits.gather(1, place)) & (target < best)).sum(1)


def all_pairs(
    spec: ModelSpec, texts: Sequence[Encoded], count: int, temperature: float
) -> Callable[[Tensor], Tensor]:
    """A `score` of each of the first `count` texts against all the others: the dot product, or MaxSim."""
    if not spec.by_token:
        return lambda vectors: vectors[:count] @ vectors[count:].T / temperature
    lengths = [len(text.ids) for text in texts]
    split = sum(lengths[:count])
    return lambda tokens: (
        maxsim(tokens[:split], lengths[:count], tokens[split:], lengths[count:]) / temperature
    )


def squared_distance(outputs: Tensor, target: Tensor) -> Tensor:
    return (outputs - target).square().sum(1)


def cosine_distance(outputs: Tensor, target: Tensor) -> Tensor:
    return 1 - torch.cosine_similarity(outputs, target)


Step = Callable[[], list[Batch]]
"""Builds the batches of one update when it is due. Their gradients add up."""


@dataclass
class Phase:
    """Epochs of steps that follow from the data and the seed alone, so a run can resume at any of them."""

    description: str
    epochs: int
    steps_per_epoch: int
    make_epoch: Callable[[int], list[Step]]
    by_passage: bool = False  # such a phase has learning rates of its own


class Plan:
    """Phases, one after the other, with their epochs counted through."""

    def __init__(self, *phases: Phase) -> None:
        self.phases = phases
        self._epochs = [(phase, epoch) for phase in phases for epoch in range(phase.epochs)]
        self._starts = [0, *accumulate(phase.steps_per_epoch for phase, _ in self._epochs)]
        self._made: dict[int, list[Step]] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def epoch(self, step: int) -> int:
        return bisect_right(self._starts, step) - 1

    def phase(self, step: int) -> Phase:
        return self._epochs[self.epoch(step)][0]

    def batches(self, step: int) -> list[Batch]:
        epoch = self.epoch(step)
        if epoch not in self._made:
            phase, number = self._epochs[epoch]
            self._made = {epoch: phase.make_epoch(number)}
            assert len(self._made[epoch]) == phase.steps_per_epoch
        return self._made[epoch][step - self._starts[epoch]]()
