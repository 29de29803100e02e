"""A batch's gradients, exact whatever the memory and the number of ranks.

The ranks share out the texts by tokens, and all compute the same loss from the joined outputs. A pack whose
activations do not fit is run without them, and again once the gradient of its outputs is known.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from embedsmith import distributed
from embedsmith.models.device import to_device
from embedsmith.models.lanes import count_lanes, in_lanes
from embedsmith.models.model import TextModel
from embedsmith.models.packing import output_rows
from embedsmith.train.batch import Batch

_MOST_WEIGHTS_IN_LANES = 400_000_000  # each lane holds gradients of its own


@dataclass
class Runner:
    model: TextModel
    tokens_in_memory: int  # on each rank, the tokens whose activations may be alive at once
    lockstep: bool = False  # sharded weights: every rank must make the same series of passes
    random: bool = False  # dropout is on, so a repeated pass must draw what the first one drew

    def backward(self, batch: Batch, seed: int = 0) -> tuple[Tensor, Tensor]:
        """Add this rank's part of the gradients. Returns the weighted loss and accuracy."""
        packs, kept, lanes = self._packs(batch)
        results = self._forward(batch, packs, seed, kept, lanes)
        outputs, starts = self._joined(batch, packs, results)
        logits = batch.logits(outputs.requires_grad_())
        weight = to_device(batch.weight, outputs.device)
        loss = batch.losses(logits) @ weight
        upstream, *of_heads = torch.autograd.grad(loss, [outputs, *batch.heads])
        _accumulate(batch.heads, [whole / distributed.size() for whole in of_heads])  # the ranks add up
        weights = [weight for weight in self.model.network.parameters() if weight.requires_grad]

        def backward(index: int) -> Sequence[Tensor | None]:
            result = results[index] if index >= kept else self._pass(batch, packs, index, seed, True)
            if not result.requires_grad:  # all that these texts pass through is frozen
                return ()
            rows = to_device(output_rows(starts, packs[index]), upstream.device)
            direction = upstream[rows] if packs[index] else torch.zeros_like(result)
            if lanes > 1:
                return torch.autograd.grad(result, weights, direction, allow_unused=True)
            result.backward(direction)
            return ()

        # The lanes' gradients are added here, in a fixed order, so that a run repeats bit for bit.
        for gradients in in_lanes(backward, reversed(range(len(packs))), lanes):
            _accumulate(weights, gradients)
        return loss.detach(), (batch.ranks(logits) == 1).float() @ weight

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        packs, _, lanes = self._packs(batch)
        results = self._forward(batch, packs, 0, len(packs), lanes)
        return batch.logits(self._joined(batch, packs, results)[0])

    def _packs(self, batch: Batch) -> tuple[list[list[int]], int, int]:
        """This rank's packs, the first whose activations are kept, and how many run at once.

        An empty pack only keeps step with the other ranks.
        """
        network = self.model.network
        lengths = [len(text.ids) for text in batch.texts]
        lanes = count_lanes(network.device, min(sum(lengths) // distributed.size(), self.tokens_in_memory))
        if self.lockstep or self.random or self._trained_weights > _MOST_WEIGHTS_IN_LANES:
            lanes = 1
        budget = min(self.model.pack_tokens, self.tokens_in_memory // lanes)
        plans = []
        for share in balance(lengths, distributed.size()):
            packs = network.plan([batch.texts[index] for index in share], budget, lanes)
            plans.append([[share[index] for index in pack] for pack in packs])
        mine = plans[distributed.rank()]
        plans = plans if self.lockstep else [mine]
        sizes = np.zeros(max(map(len, plans)), int)
        for packs in plans:
            tokens = [sum(lengths[index] for index in pack) for pack in packs]
            sizes[: len(packs)] = np.maximum(sizes[: len(packs)], tokens)
        fitting = max(1, int((sizes[::-1].cumsum() <= self.tokens_in_memory).sum()))
        return mine + [[]] * (len(sizes) - len(mine)), len(sizes) - fitting, lanes

    @cached_property
    def _trained_weights(self) -> int:
        return sum(weight.numel() for weight in self.model.network.parameters() if weight.requires_grad)

    def _forward(
        self, batch: Batch, packs: list[list[int]], seed: int, kept: int, lanes: int
    ) -> list[Tensor]:
        indices = range(len(packs))
        return list(
            in_lanes(lambda index: self._pass(batch, packs, index, seed, index >= kept), indices, lanes)
        )

    def _pass(self, batch: Batch, packs: list[list[int]], index: int, seed: int, keep: bool) -> Tensor:
        network = self.model.network
        if self.random:
            torch.manual_seed(hash((seed, distributed.rank(), index)))
        with torch.set_grad_enabled(keep):
            pack = network.pack([batch.texts[text] for text in packs[index] or [0]])
            return network(pack)

    def _joined(
        self, batch: Batch, packs: list[list[int]], results: list[Tensor]
    ) -> tuple[Tensor, np.ndarray]:
        outputs, starts = self.model.in_order(batch.texts, packs, results)
        if distributed.size() > 1:
            dist.all_reduce(outputs)
        return outputs, starts


def _accumulate(weights: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    for weight, gradient in zip(weights, gradients, strict=False):
        if gradient is not None:
            weight.grad = gradient.to_dense() if weight.grad is None else weight.grad.add_(gradient)


def balance(lengths: list[int], ranks: int) -> list[list[int]]:
    """Deal out texts, longest first, each to the rank with the fewest tokens so far."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += lengths[index]
    return shares
