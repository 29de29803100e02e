"""Which passages or questions are the same, and so which passages are known to answer a question."""

import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import xxhash

from embedsmith.lazy import Lazy, keyed
from embedsmith.records import Question, TrainingSet, column

if TYPE_CHECKING:
    import numpy as np

_REMEMBERED = 1 << 16


def passage_key(text: str) -> bytes:
    """Equal for texts that differ only in spacing, letter case or Unicode form."""
    return xxhash.xxh3_128_digest(_folded(text).encode())


def question_key(text: str) -> str:
    """Equal for questions that differ only in spacing, letter case, Unicode form or closing punctuation."""
    return _folded(text).rstrip(" ?!.。")


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def first_equal(keys: Iterable[bytes]) -> "np.ndarray":
    """For each of these 16-byte keys, the position of the first that equals it."""
    import numpy as np

    _, first, slot = np.unique(np.fromiter(keys, "S16"), return_index=True, return_inverse=True)
    return first[slot]


def first_copies(passages: Mapping[str, str]) -> "np.ndarray":
    """For each passage, the position of the first with the same `passage_key`. Do not alter it."""
    corpus = keyed(passages)
    if (name := ("first copies", len(corpus))) not in corpus.derived:
        corpus.derived[name] = first_equal(map(passage_key, corpus.in_order))
    return corpus.derived[name]


def question_numbers(questions: Sequence[Question]) -> Sequence[int]:
    """For each question, the number of its `question_key`, counted from 0 in order of appearance."""
    numbers: dict[int, int] = {}
    hashes = (hash(question_key(text)) for text in column(questions, "text"))
    return array("q", (numbers.setdefault(each, len(numbers)) for each in hashes))


class Answers(Set[str]):
    """The ids `named` and those of all their copies. Only listing them takes a pass over the corpus."""

    def __init__(self, named: frozenset[str], known: "KnownPositives") -> None:
        self.named, self._known = named, known

    @cached_property
    def keys(self) -> frozenset[bytes | None]:
        return frozenset(map(self._known.key_of, self.named))

    def __contains__(self, key: object) -> bool:
        return key in self.named or self._known.key_of(key) in self.keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._known.with_copies(self.named))

    def __len__(self) -> int:
        return len(self._known.with_copies(self.named))


class KnownPositives(Lazy[Answers]):
    """For each question, every passage known to answer it.

    That is its own positives, those of rows with the same text, and every duplicate of any of those.
    """

    def __init__(self, training_set: TrainingSet) -> None:
        self._passages = passages = keyed(training_set.passages)
        self.key_of = lru_cache(_REMEMBERED)(
            lambda key: passage_key(passages[key]) if key in passages else None
        )
        numbers, positives = (
            question_numbers(training_set.questions),
            column(training_set.questions, "positives"),
        )
        first, later = array("q"), defaultdict[int, list[int]](list)
        for row, number in enumerate(numbers):
            (first if number == len(first) else later[number]).append(row)

        @lru_cache(_REMEMBERED)
        def answers(number: int) -> Answers:
            rows = (first[number], *later.get(number, ()))
            return Answers(frozenset(key for row in rows for key in positives[row]), self)

        super().__init__(answers, numbers)

    def with_copies(self, named: Iterable[str]) -> list[str]:
        passages, firsts = self._passages, first_copies(self._passages)
        originals = sorted({int(firsts[passages.rows[key]]) for key in named})
        return [passages.ids[row] for first in originals for row in (first, *self._copies.get(first, ()))]

    @cached_property
    def _copies(self) -> dict[int, list[int]]:
        copies = defaultdict(list)
        for row, first in enumerate(first_copies(self._passages).tolist()):
            if row != first:
                copies[first].append(row)
        return copies


def known_positives(training_set: TrainingSet) -> KnownPositives:
    return KnownPositives(training_set)
