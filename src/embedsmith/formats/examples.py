"""Training rows as a file holds them, scores and extra fields included, whatever the file's format."""

import math
import random
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from embedsmith.formats.corpora import Corpus
from embedsmith.records import Origin

Reference = dict[str, Any]
"""`{"id": ...}`, perhaps with a score and other fields."""


@dataclass(slots=True)
class Example:
    id: str
    question: str
    corpus_id: str
    positives: list[Reference]
    negatives: list[Reference] = field(default_factory=list)
    extra: dict[str, Any] = field(default_factory=dict)
    place: str = ""

    @property
    def origin(self) -> Origin:
        origin = self.extra.get("origin", "user")
        return origin if origin in get_args(Origin) else "user"


@dataclass(slots=True)
class Dataset:
    """Examples whose ids are not yet checked. `header` holds a corpus-ID file's other top-level keys."""

    corpora: dict[str, Corpus]
    examples: list[Example]
    header: dict[str, Any] = field(default_factory=dict)

    @property
    def has_real_questions(self) -> bool:
        return any(example.origin != "cutout" for example in self.examples)

    def by_corpus(self) -> list["Dataset"]:
        """One data set for each corpus, sharing this one's examples."""
        return [
            Dataset({key: corpus}, [example for example in self.examples if example.corpus_id == key])
            for key, corpus in self.corpora.items()
        ]

    def sampled(self, limit: int | None, seed: int) -> "Dataset":
        """The rows that AutoModel draws for `num_samples`."""
        if limit is None or limit >= len(self.examples):
            return self
        return replace(self, examples=random.Random(seed).sample(self.examples, limit))

    def unrolled(self) -> "Dataset":
        """A row with several positives becomes the rows `<id>_0`, `<id>_1`..., with one positive each."""
        taken = {example.id for example in self.examples}
        rows = []
        for example in self.examples:
            if len(example.positives) <= 1:
                rows.append(example)
                continue
            for number, positive in enumerate(example.positives):
                row_id = unused(f"{example.id}_{number}", taken)
                extra = {"original_question_id": example.id, **example.extra}
                rows.append(replace(example, id=row_id, positives=[positive], extra=extra))
        return replace(self, examples=rows)


def unused(name: str, taken: set[str]) -> str:
    """`name`, or `name` with a suffix if it is in `taken`. The result joins `taken`."""
    result, suffix = name, len(taken)
    while result in taken:
        result, suffix = f"{name}~{suffix}", suffix + 1
    taken.add(result)
    return result


def ids(references: list[Reference]) -> list[str]:
    return [reference["id"] for reference in references]


def rejected(reference: Reference) -> bool:
    """AutoModel's miner fills a short list with candidates that it rejected, scored -Infinity."""
    score = reference.get("score")
    return isinstance(score, float) and not math.isfinite(score)
