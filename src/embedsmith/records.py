"""The data that stages pass around."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, Self

import xxhash

from embedsmith.lazy import Lazy, keyed, pick

Role = Literal["query", "passage"]

Origin = Literal["user", "llm", "cutout"]
"""Who wrote a question: it came with the user's data, a language model wrote it, or it was cut from text."""


class ImagePassage(str):
    """A passage that is an image, with or without text. It stands wherever a passage's text can.

    Its value as a string is its text and the image's digest, so equal passages compare and hash alike. That
    value is for no model or person to read: they get `text`, and the image file's bytes from `read()`.
    """

    text: str
    digest: str
    read: Callable[[], bytes]

    def __new__(cls, text: str, digest: str, read: Callable[[], bytes]) -> Self:
        passage = super().__new__(cls, f"{text}\ufffc{digest}")
        passage.text, passage.digest, passage.read = text, digest, read
        return passage

    @classmethod
    def of(cls, image: bytes | memoryview, text: str = "") -> Self:
        """From an image file's bytes, which may lie in a memory map."""
        return cls(text, xxhash.xxh3_128_hexdigest(image), lambda: bytes(image))

    def __reduce__(self) -> tuple[Any, ...]:
        return ImagePassage.of, (self.read(), self.text)


def text_of(passage: str) -> str:
    """What there is to read in a passage: nothing, for an image alone."""
    return passage.text if isinstance(passage, ImagePassage) else passage


def texts_of(passages: Mapping[str, str], ids: Sequence[str] | None = None) -> Sequence[str]:
    """The passages `ids`, or all in order, each fetched when it is asked for. Images stay images."""
    return keyed(passages).in_order if ids is None else Lazy(passages.__getitem__, ids)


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


class QuestionColumns(Lazy[Question]):
    """Questions kept as one sequence for each field. Every access builds a new `Question`."""

    def __init__(self, columns: Mapping[str, Sequence[Any]]) -> None:
        self.columns = columns
        super().__init__(
            lambda row: Question(**{name: values[row] for name, values in columns.items()}),
            range(len(columns["id"])),
        )


def column(questions: Sequence[Question], name: str) -> Sequence[Any]:
    """One field of every question. For stored questions this is far quicker than building each."""
    if isinstance(questions, QuestionColumns):
        return questions.columns[name]
    return Lazy(attrgetter(name), questions)


def pick_questions(questions: Sequence[Question], rows: Sequence[int]) -> Sequence[Question]:
    if isinstance(questions, QuestionColumns):
        return QuestionColumns({name: pick(values, rows) for name, values in questions.columns.items()})
    return [questions[row] for row in rows]


@dataclass(frozen=True, slots=True)
class Instructions:
    """What a corpus asks to have put before its queries and passages."""

    query: str = ""
    passage: str = ""


@dataclass(slots=True)
class TrainingSet:
    """Questions and the whole corpus that they search. Every id that a question names is in `passages`.

    Both may lie on disk: go through `texts_of` and `column`, and copy neither into a list.
    """

    passages: Mapping[str, str]
    questions: Sequence[Question]
    instructions: dict[str, Instructions] = field(default_factory=dict)  # by corpus_id


@dataclass(slots=True)
class Collection:
    """A corpus with judged queries: `qrels[query id][passage id]` is the grade."""

    passages: Mapping[str, str]
    queries: dict[str, str]
    qrels: dict[str, dict[str, int]]
    metadata: dict[str, dict[str, Any]] = field(default_factory=dict)  # by query id; may hold "origin"
