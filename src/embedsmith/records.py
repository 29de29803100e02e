"""The data that stages pass around."""

import hashlib
from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["query", "passage"]

Origin = Literal["user", "llm", "cutout"]
"""Who wrote a question: it came with the user's data, a language model wrote it, or it was cut from text."""


def content_id(text: str) -> str:
    """The id of a passage that has none of its own. Equal texts get equal ids, as in NVIDIA's recipe."""
    return "d_" + hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclass(slots=True)
class Question:
    """A query with the ids of the passages that answer it and of some that do not."""

    id: str
    text: str
    positives: list[str]
    negatives: list[str] = field(default_factory=list)
    origin: Origin = "user"
    corpus_id: str = ""
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Instructions:
    """What a corpus asks to have put before its queries and passages."""

    query: str = ""
    passage: str = ""


@dataclass(slots=True)
class TrainingSet:
    """Questions and the whole corpus that they search. Every id that a question names is in `passages`."""

    passages: dict[str, str]
    questions: list[Question]
    instructions: dict[str, Instructions] = field(default_factory=dict)  # by corpus_id


@dataclass(slots=True)
class Collection:
    """A corpus with judged queries: `qrels[query id][passage id]` is the grade."""

    passages: dict[str, str]
    queries: dict[str, str]
    qrels: dict[str, dict[str, int]]
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)  # by query id; may hold "origin"
