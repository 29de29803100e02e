"""Queries alone are encoded, and learn to rank passage vectors that stay fixed."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from embedsmith.lazy import keyed
from embedsmith.records import TrainingSet, column
from embedsmith.train.batch import Batch, Phase, Step
from embedsmith.train.examples import Examples

MOST_PASSAGES = 32_768  # that a step ranks; a larger corpus is sampled

Ranking = Callable[[np.ndarray], tuple[Tensor, Tensor]]
"""For places in the phase's rows: the vectors that they rank, and each one's target over those."""


def by_index(
    examples: Examples,
    rows: Sequence[int],
    ranking: Ranking,
    description: str,
    *,
    scale: float,
    queries_per_step: int,
    epochs: int,
    seed: int,
) -> Phase:
    count = math.ceil(len(rows) / queries_per_step)

    def step(chosen: np.ndarray) -> list[Batch]:
        index, target = ranking(chosen)
        return [
            Batch(
                texts=examples.queries([examples.questions[rows[place]] for place in chosen]),
                score=lambda vectors: vectors * scale @ index.T,
                target=target,
                weight=torch.full((len(chosen),), 1 / len(chosen)),
            )
        ]

    def make_epoch(epoch: int) -> list[Step]:
        order = np.random.default_rng([seed, epoch]).permutation(len(rows))
        return [partial(step, chosen) for chosen in np.array_split(order, count)]

    return Phase(description, epochs, count, make_epoch)


def asked_first(data: TrainingSet, rows: Sequence[int], seed: int) -> list[str]:
    """Passage ids in a random order: all that the questions `rows` ask for, then others up to the limit."""
    rng, positives, ids = (
        np.random.default_rng(seed),
        column(data.questions, "positives"),
        keyed(data.passages).ids,
    )
    chosen = dict.fromkeys(key for place in rng.permutation(len(rows)) for key in positives[rows[place]])
    for row in rng.permutation(len(ids)):
        if len(chosen) >= MOST_PASSAGES:
            break
        chosen.setdefault(ids[row])
    return list(chosen)


def labelled_ranking(
    examples: Examples, rows: Sequence[int], keys: list[str], vectors: np.ndarray, device: torch.device
) -> Ranking:
    """Each question ranks the first passages of `keys`, and its step's positives wherever those stand."""
    places = {key: place for place, key in enumerate(keys)}
    shared = torch.tensor(vectors[:MOST_PASSAGES], device=device)

    def ranking(chosen: np.ndarray) -> tuple[Tensor, Tensor]:
        wanted = [[places[key] for key in examples.known[rows[at]] if key in places] for at in chosen]
        beyond = sorted({place for each in wanted for place in each if place >= len(shared)})
        columns = {place: len(shared) + number for number, place in enumerate(beyond)}
        target = torch.zeros(len(chosen), len(shared) + len(beyond))
        for row, each in zip(target, wanted, strict=True):
            row[[columns.get(place, place) for place in each]] = 1 / len(each)
        return torch.cat([shared, torch.tensor(vectors[beyond], device=device)]), target

    return ranking
