"""Distillation that needs no labels: the student takes on the teacher's vectors and its rankings.

The projection runs from the teacher to the student and is solved for, not learnt. So the student starts
close to its targets, no step is spent on a new layer, and what is trained is exactly what is served.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from embedsmith.lazy import pick
from embedsmith.records import Role, column, texts_of
from embedsmith.train.batch import Batch, Phase, Step, cosine_distance
from embedsmith.train.by_index import MOST_PASSAGES, asked_first
from embedsmith.train.distill.teacher import Teacher
from embedsmith.train.examples import Examples

_QUERIES_PER_STEP = 64
_MOST_PASSAGES_PER_STEP = 16
_ENOUGH_QUERIES, _MOST_EPOCHS = 4096, 4
_QUERIES_FOR_THE_FIT = 1024
_TEMPERATURE = 0.6  # in units of the spread of a model's scores, which differs tenfold among models
# Beside a query's ranking loss. The cosine's gradient is the smaller by about the ranking's scale.
_QUERY_WEIGHT, _PASSAGE_WEIGHT = 6.0, 18.0
_REACHED = 0.4  # queries rank the passages where they will be: about this far towards their targets


@dataclass(frozen=True)
class Projection:
    """Carries a teacher's vectors of one role to where the student's lie, with their mean and spread."""

    centre: Tensor
    matrix: Tensor
    offset: Tensor

    def __call__(self, vectors: Tensor) -> Tensor:
        return normalize((vectors - self.centre) @ self.matrix + self.offset)


def fit_projections(*pairs: tuple[Tensor, Tensor]) -> list[Projection]:
    """One for each (teacher's, student's) vectors of the same texts. They share a rotation.

    A wider teacher keeps its principal directions. The rotation (orthogonal Procrustes) leaves the angles
    among the teacher's centred vectors as they are, and brings them nearest to the student's.
    """
    theirs, ours = (torch.cat([each - each.mean(0) for each in side]) for side in zip(*pairs, strict=True))
    principal = torch.linalg.eigh(theirs.T @ theirs).eigenvectors[:, -ours.shape[1] :]
    left, _, right = torch.linalg.svd(principal.T @ (theirs.T @ ours), full_matrices=False)
    rotation = principal @ left @ right
    result = []
    for teacher, student in pairs:
        centre, offset = teacher.mean(0), student.mean(0)
        scale = (student - offset).norm() / ((teacher - centre) @ rotation).norm().clamp(min=1e-9)
        result.append(Projection(centre, rotation * scale, offset))
    return result


def by_ranking(
    examples: Examples,
    teacher: Teacher,
    embed: Callable[[Sequence[str], Role], np.ndarray],
    device: torch.device,
    *,
    epochs: int | None,
    seed: int,
) -> Phase:
    """`embed` gives the base model's vectors."""

    def tensor(array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=device)

    queries = column(examples.questions, "text")
    keys = asked_first(examples.data, range(len(queries)), seed)[:MOST_PASSAGES]
    passages = texts_of(examples.data.passages, keys)
    teacher_index = tensor(teacher(passages, "passage")(list(range(len(keys)))))
    teacher_queries = teacher(queries, "query")
    sample = np.random.default_rng(seed).permutation(len(queries))[:_QUERIES_FOR_THE_FIT].tolist()
    base_index, teacher_sample = tensor(embed(passages, "passage")), tensor(teacher_queries(sample))
    for_queries, for_passages = fit_projections(
        (teacher_sample, tensor(embed(pick(queries, sample), "query"))), (teacher_index, base_index)
    )
    targets = for_passages(teacher_index)
    index = normalize(base_index.lerp(targets, _REACHED))
    teacher_scale, scale = _scale(teacher_sample, teacher_index), _scale(for_queries(teacher_sample), index)

    def step(rows: list[int], shown: list[int]) -> list[Batch]:
        questions, count = [examples.questions[row] for row in rows], len(rows)
        vectors = tensor(teacher_queries(rows))
        wanted = (vectors @ teacher_index.T * teacher_scale).log_softmax(1)
        pulls = torch.tensor([_QUERY_WEIGHT] * count + [_PASSAGE_WEIGHT] * len(shown), device=device)

        def loss(outputs: Tensor, target: Tensor) -> Tensor:
            ranked = (outputs[:count] @ index.T * scale).log_softmax(1)
            divergence = (wanted.exp() * (wanted - ranked)).sum(1)
            return pulls * cosine_distance(outputs, target) + pad(divergence, (0, len(shown)))

        texts = examples.queries(questions) + examples.passages([(questions[0], keys[at]) for at in shown])
        target = torch.cat([for_queries(vectors), targets[shown]])
        weight = torch.full((len(texts),), 1 / len(texts))
        return [Batch(texts, lambda outputs: outputs, target, weight, loss=loss)]

    steps = math.ceil(len(queries) / _QUERIES_PER_STEP)
    each_epoch = min(len(keys), steps * _MOST_PASSAGES_PER_STEP)
    order = np.random.default_rng(seed).permutation(len(keys))

    def make_epoch(epoch: int) -> list[Step]:
        rng = np.random.default_rng([seed, epoch])
        shown = rng.permutation(np.roll(order, -epoch * each_epoch)[:each_epoch])
        parts = (np.array_split(each, steps) for each in (rng.permutation(len(queries)), shown))
        return [partial(step, rows.tolist(), places.tolist()) for rows, places in zip(*parts, strict=True)]

    epochs = epochs or min(_MOST_EPOCHS, math.ceil(_ENOUGH_QUERIES / len(queries)))
    description = (
        f"a teacher model's vectors and rankings of {len(queries):,} queries, {len(keys):,} passages"
    )
    return Phase(description, epochs, steps, make_epoch)


def _scale(queries: Tensor, passages: Tensor) -> float:
    spread = (queries[:128] @ passages.T).std(1, correction=0).mean()
    return 1 / (_TEMPERATURE * max(float(spread), 1e-6))
