"""Rankings to learn from when there are no labels.

The teacher adds word matches (BM25) and this corpus's word associations (LSA) to the base model's score.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embedsmith.search.lexical import Bm25, Latent, terms

# In units of the spread of the base model's scores, which differs tenfold among models.
_BM25_WEIGHT = 4.0
_LATENT_WEIGHT = 3.0


class Teacher:
    """`passage_vectors` and `query_vectors` are the base model's. `word_weight` scales what words add."""

    def __init__(
        self,
        passages: Sequence[str],
        queries: Sequence[str],
        passage_vectors: np.ndarray,
        query_vectors: np.ndarray,
        device: torch.device,
        word_weight: float = 1.0,
    ) -> None:
        self._bm25, self._word_weight = Bm25(terms(passages)), word_weight
        self._latent, self._counts = Latent(self._bm25), self._bm25.counts(terms(queries))
        self.index = torch.tensor(passage_vectors, device=device)
        self.queries = torch.tensor(query_vectors, device=device)
        self._latent_index = torch.from_numpy(self._latent.passages).to(device)
        sample = np.linspace(0, len(queries) - 1, 256).astype(int)
        self.spread = max(float((self.queries[sample] @ self.index.T).std(1, correction=0).mean()), 1e-6)

    def scores(self, rows: np.ndarray) -> Tensor:
        """`[rows, passages]`, in spreads."""
        counts = self._counts[rows]
        scores = torch.from_numpy((counts.sign() @ self._bm25.weights.T).toarray()).to(self.index)
        scores *= self._word_weight * _BM25_WEIGHT / scores.amax(1, keepdim=True).clamp(min=1e-9)
        latent = torch.from_numpy(self._latent.vectors(counts)).to(self.index)
        scores.addmm_(latent, self._latent_index.T, alpha=self._word_weight * _LATENT_WEIGHT)
        return scores.addmm_(self.queries[rows], self.index.T, alpha=1 / self.spread)

    def target(self, rows: np.ndarray) -> Tensor:
        return self.scores(rows).softmax(1)
