"""Training without labels: queries learn to rank the base model's passage vectors as a teacher does.

The teacher adds word matches (BM25) and this corpus's word associations (LSA) to the base model's score.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from embedsmith.search.lexical import Bm25, Latent, terms
from embedsmith.train.batch import Batch, Phase, Step
from embedsmith.train.examples import Examples

# All four are in units of the spread of the base model's scores, which differs tenfold among models.
_BM25_WEIGHT = 3.0
_LATENT_WEIGHT = 3.5
_TEACHER_TEMPERATURE = 0.6
_STUDENT_TEMPERATURE = 0.5


class Teacher:
    """`passage_vectors` and `query_vectors` are the base model's."""

    def __init__(
        self,
        passages: Sequence[str],
        queries: Sequence[str],
        passage_vectors: np.ndarray,
        query_vectors: np.ndarray,
        device: torch.device,
    ) -> None:
        passage_terms = terms(passages)
        self._bm25, self._latent = Bm25(passage_terms), Latent(passage_terms)
        self._terms, self._queries = terms(queries), query_vectors
        self.index = torch.from_numpy(np.array(passage_vectors)).to(device)
        self._latent_index = torch.from_numpy(self._latent.passages).to(device)
        sample = np.linspace(0, len(queries) - 1, 128).astype(int)
        self.spread = float(self._dense(sample).std(1).mean())

    def scores(self, rows: np.ndarray) -> Tensor:
        """`[rows, passages]`, in spreads."""
        words = [self._terms[row] for row in rows]
        bm25 = torch.from_numpy(np.stack([self._bm25.scores(each) for each in words])).to(self.index)
        latent = torch.from_numpy(self._latent.vectors(words)).to(self.index) @ self._latent_index.T
        bm25 /= bm25.amax(1, keepdim=True).clamp(min=1e-9)
        return self._dense(rows) / self.spread + _BM25_WEIGHT * bm25 + _LATENT_WEIGHT * latent

    def _dense(self, rows: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(self._queries[rows])).to(self.index) @ self.index.T


def by_teacher(
    examples: Examples, rows: Sequence[int], teacher: Teacher, *, queries_per_step: int, seed: int
) -> Phase:
    """One pass over the questions `rows`, which are the teacher's queries in the same order."""
    count = math.ceil(len(rows) / queries_per_step)
    scale = 1 / (teacher.spread * _STUDENT_TEMPERATURE)

    def step(chosen: np.ndarray) -> list[Batch]:
        return [
            Batch(
                texts=examples.queries([examples.questions[rows[index]] for index in chosen]),
                score=lambda vectors: vectors @ teacher.index.T * scale,
                target=(teacher.scores(chosen) / _TEACHER_TEMPERATURE).softmax(1),
                weight=torch.full((len(chosen),), 1 / len(chosen)),
            )
        ]

    def make_epoch(epoch: int) -> list[Step]:
        order = np.random.default_rng([seed, epoch]).permutation(len(rows))
        return [partial(step, chosen) for chosen in np.array_split(order, count)]

    description = (
        f"{len(rows):,} cut-out queries, each ranking all {len(teacher.index):,} passages as a teacher does"
    )
    return Phase(description, 1, count, make_epoch)
