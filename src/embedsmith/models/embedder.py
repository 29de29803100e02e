"""Texts to vectors."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from embedsmith.errors import UserError
from embedsmith.hashing import fingerprint
from embedsmith.models.folder import write_router
from embedsmith.models.model import Advance, TextModel
from embedsmith.models.source import TOWERS, has_two_towers, resolve_model
from embedsmith.models.tokenizing import Encoded
from embedsmith.records import Role


class Embedder(TextModel):
    """A bi-encoder. The dot product of a query's vector and a passage's is their score.

    With colbert pooling, each text's row is an array of token vectors, and the score is MaxSim.
    """

    kind = "embedder"

    @classmethod
    def load(
        cls,
        name: str | Path,
        device: str | torch.device | None = None,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> "Embedder":
        folder = resolve_model(name)
        if not has_two_towers(folder) or options.get("trainable"):
            return super().load(name, device, trust_remote_code, **options)
        towers = (
            Embedder.load(folder / each, device, trust_remote_code, **options) for each in TOWERS.values()
        )
        return TwoTowers(next(towers), next(towers), folder)

    def tower(self, role: Role) -> "Embedder":
        """The model that embeds this role."""
        return self

    def encode_queries(self, texts: Sequence[str]) -> np.ndarray:
        """One float32 row for each text."""
        return self.encode(texts, "query")

    def encode_passages(self, texts: Sequence[str]) -> np.ndarray:
        """One float32 row for each text or `ImagePassage`."""
        return self.encode(texts, "passage")

    def encode(self, texts: Sequence[str], role: Role, advance: Advance = lambda _: None) -> np.ndarray:
        if isinstance(texts, str):
            raise UserError("Pass a list of texts, as in [text].")
        return self._run_all(texts, lambda block: self.tokenizer.texts(block, role), advance)


class TwoTowers(Embedder):
    """Other weights and Dense layers for queries than for passages. `network` is the passages'."""

    def __init__(self, query: Embedder, passage: Embedder, folder: Path) -> None:
        super().__init__(passage.network, passage.tokenizer, folder)
        self._towers = {"query": query, "passage": passage}
        inputs = {
            (each.spec.changed(dense=()), each.dimension, each.tokenizer.backend.to_str())
            for each in (query, passage)
        }
        if len(inputs) > 1:
            raise UserError(
                f"The two models in {folder} differ in their tokenizer, settings or vector size. "
                "Name one of its subfolders."
            )

    def tower(self, role: Role) -> Embedder:
        return self._towers[role]

    @cached_property
    def identity(self) -> str:
        return fingerprint([tower.identity for tower in self._towers.values()])

    def save(self, folder: Path) -> None:
        for role, name in TOWERS.items():
            self.tower(role).save(folder / name)
        write_router(folder)

    def encode(self, texts: Sequence[str], role: Role, advance: Advance = lambda _: None) -> np.ndarray:
        return self.tower(role).encode(texts, role, advance)

    def run(self, texts: Sequence[Encoded], advance: Advance = lambda _: None) -> torch.Tensor:
        rows = [
            [row for row, text in enumerate(texts) if text.is_query == (role == "query")]
            for role in self._towers
        ]
        outputs = [
            tower.run([texts[row] for row in some], advance)
            for tower, some in zip(self._towers.values(), rows, strict=True)
        ]
        return self.in_order(texts, rows, outputs)[0]
