"""Passage-centred batches: similar passages, every question that points at them, all scored against all."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

import numpy as np
import torch

from embedsmith.train.batch import Batch, Phase, Step
from embedsmith.train.examples import Examples

_CLUSTER = 12
_QUESTIONS_AT_ONCE = 16  # a passage with more comes round again in the same epoch
_EXACT_NEIGHBOURS = 4096

_Unit = tuple[str, list[int]]  # a passage's id and some of its questions


def by_passage(
    examples: Examples,
    rows: Sequence[int],
    embed: Callable[[list[str]], np.ndarray],
    *,
    epochs: int,
    passages_per_batch: int | None,
    negatives_per_batch: int | None,
    temperature: float,
    seed: int,
) -> Phase:
    """Train on the questions `rows`. `embed` gives the base model's vectors for passage texts."""
    asked: dict[str, dict[str, int]] = defaultdict(dict)  # rows that repeat a question count once
    for row in rows:
        for key in examples.questions[row].positives:
            asked[key].setdefault(examples.questions[row].text, row)
    keys = list(asked)
    vectors = embed([examples.data.passages[key] for key in keys])
    rounds: dict[int, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        for turn in range(math.ceil(len(asked[key]) / _QUESTIONS_AT_ONCE)):
            rounds[turn].append(index)
    # Larger sets afford more negatives for each query and still get enough steps.
    size = passages_per_batch or min(252, max(2, len(keys) // 40 // _CLUSTER) * _CLUSTER)
    negatives = size // 6 if negatives_per_batch is None else negatives_per_batch
    counts = [math.ceil(len(members) / size) for members in rounds.values()]

    def make_epoch(epoch: int) -> list[Step]:
        rng = np.random.default_rng([seed, epoch])
        steps: list[Step] = []
        for (turn, members), count in zip(rounds.items(), counts, strict=True):
            share = slice(turn * _QUESTIONS_AT_ONCE, (turn + 1) * _QUESTIONS_AT_ONCE)
            for part in np.array_split(_neighbours_together(vectors, np.array(members), rng), count):
                units = [(keys[index], list(asked[keys[index]].values())[share]) for index in part]
                steps.append(
                    partial(_batch, examples, units, size + negatives, temperature, int(rng.integers(2**31)))
                )
        return [steps[index] for index in rng.permutation(len(steps))]

    against = (
        min(size, len(keys))
        + (negatives if any(examples.questions[row].negatives for row in rows) else 0)
        - 1
    )
    return Phase(
        f"{len(rows):,} questions by passage, about {against} negatives each", epochs, sum(counts), make_epoch
    )


def _neighbours_together(vectors: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """`members` as a series of clusters: a random centre, then its nearest among those left."""
    if len(members) > _EXACT_NEIGHBOURS:  # halving along random directions keeps the time near linear
        one, other = vectors[rng.choice(members, 2, replace=False)]
        halves = np.array_split(members[np.argsort(vectors[members] @ (one - other), kind="stable")], 2)
        return np.concatenate([_neighbours_together(vectors, half, rng) for half in halves])
    points = torch.from_numpy(np.array(vectors[members]))
    free = np.ones(len(members), bool)
    clusters = []
    for centre in rng.permutation(len(members)):
        if free[centre]:
            left = np.flatnonzero(free)
            closeness = (points @ points[centre]).numpy()[left]
            clusters.append(left[np.argsort(-closeness, kind="stable")[:_CLUSTER]])
            free[clusters[-1]] = False
    last = np.flatnonzero(free)  # a centre can be crowded out of its own cluster by equal vectors
    return members[np.concatenate([*(clusters[index] for index in rng.permutation(len(clusters))), last])]


def _batch(examples: Examples, units: list[_Unit], most: int, temperature: float, seed: int) -> list[Batch]:
    rng = np.random.default_rng(seed)
    rows = list({examples.questions[row].text: row for _, rows in units for row in rows}.values())
    questions = [examples.questions[row] for row in rows]
    brought = {key: examples.questions[rows[0]] for key, rows in units}
    # Listed negatives fill the places left, the first of each question before anyone's second.
    listed = [
        [(key, questions[index]) for key in questions[index].negatives]
        for index in rng.permutation(len(rows))
    ]
    for key, question in (pair for pairs in zip_longest(*listed) for pair in pairs if pair):
        if len(brought) >= most:
            break
        brought.setdefault(key, question)

    known = torch.tensor([[key in examples.known[row] for key in brought] for row in rows])
    count = len(rows)
    return [
        Batch(
            texts=examples.queries(questions) + examples.passages([(q, key) for key, q in brought.items()]),
            score=lambda vectors: vectors[:count] @ vectors[count:].T / temperature,
            target=known / known.sum(1, keepdim=True),
            weight=torch.full((count,), 1 / count),
        )
    ]
