"""Query and passage pairs to scores."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from embedsmith.errors import UserError
from embedsmith.models.model import Advance, TextModel


class Ranked(NamedTuple):
    position: int  # in the passages given
    score: float


class Reranker(TextModel):
    """A cross-encoder. Scores are raw logits: higher is better, and they compare only within a model."""

    kind = "reranker"

    def score(self, pairs: Sequence[tuple[str, str]], advance: Advance = lambda _: None) -> np.ndarray:
        """One float32 score for each (query, passage)."""
        return self._run_all(pairs, self.tokenizer.pairs, advance)[:, 0]

    def rank(self, query: str, passages: Sequence[str], top_k: int | None = None) -> list[Ranked]:
        """The passages' positions and scores, best first."""
        if isinstance(passages, str):
            raise UserError("Pass a list of passages, as in [text].")
        scores = self.score([(query, passage) for passage in passages])
        return [
            Ranked(int(index), float(scores[index])) for index in np.argsort(-scores, kind="stable")[:top_k]
        ]
