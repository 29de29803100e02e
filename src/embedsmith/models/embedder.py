"""Texts to vectors."""

from collections.abc import Sequence

import numpy as np

from embedsmith.errors import UserError
from embedsmith.models.model import Advance, TextModel
from embedsmith.records import Role


class Embedder(TextModel):
    """A bi-encoder. The dot product of a query's vector and a passage's is their score."""

    kind = "embedder"

    def encode_queries(self, texts: Sequence[str]) -> np.ndarray:
        """One float32 row for each text."""
        return self.encode(texts, "query")

    def encode_passages(self, texts: Sequence[str]) -> np.ndarray:
        """One float32 row for each text."""
        return self.encode(texts, "passage")

    def encode(self, texts: Sequence[str], role: Role, advance: Advance = lambda _: None) -> np.ndarray:
        if isinstance(texts, str):
            raise UserError("Pass a list of texts, as in [text].")
        return self._run_all(texts, lambda block: self.tokenizer.texts(block, role), advance)
