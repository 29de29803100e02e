"""Search by words: BM25, and latent semantic analysis over the same terms."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from typing import Any, Self

import numpy as np
import Stemmer
from scipy import sparse

from embedsmith.records import text_of
from embedsmith.search.compact import unit

# Scripts written without spaces are indexed by single characters and by pairs of them.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"([{_UNSPACED}]+)|([^\W{_UNSPACED}]{{2,}})")
_ASCII_TERM = re.compile(r"\w\w+", re.ASCII)  # the same terms in ASCII text, found several times as fast
_STOP_WORDS = (  # Lucene's
    "a an and are as at be but by for if in into is it no not of on or such that the their then there these "
    "they this to was will with"
)
_K1, _B = 1.5, 0.75
_LATENT_DIMENSIONS = 256


class _Stems(dict[str, str]):
    """Each word's stem, worked out once. A stop word's is empty."""

    def __init__(self) -> None:
        super().__init__(dict.fromkeys(["", *_STOP_WORDS.split()], ""))
        self._stem = Stemmer.Stemmer("english", 0).stemWord

    def __missing__(self, word: str) -> str:
        stem = self[word] = self._stem(word)
        return stem


def terms(texts: Iterable[str]) -> Iterator[list[str]]:
    stem = _Stems().__getitem__
    for passage in texts:
        text = text_of(passage).casefold()
        found = [] if text.isascii() else _TERM.findall(text)
        words = _ASCII_TERM.findall(text) if text.isascii() else [word for _, word in found]
        each = list(filter(None, map(stem, words)))
        for run in (run for run, _ in found if run):
            each += [*run, *(run[start : start + 2] for start in range(len(run) - 1))]
        yield each


class Bm25:
    """Lucene's BM25. The passages stream through, so that only their numbers are held."""

    def __init__(self, passages: Iterable[list[str]]) -> None:
        self._ids: dict[str, int] = defaultdict(count().__next__)
        counts = self._counted(map(self._ids.__getitem__, words) for words in passages)
        lengths = counts.sum(1)
        weights = counts.tocsc()
        passages_with = np.diff(weights.indptr)
        self.idf = np.log1p((len(lengths) - passages_with + 0.5) / (passages_with + 0.5)).astype(np.float32)
        weights.data /= (
            weights.data + (_K1 * (1 - _B + _B * lengths / (lengths.mean() or 1)))[weights.indices]
        )
        weights.data *= np.repeat(self.idf, passages_with)
        self.weights = weights  # [passages, terms]

    def arrays(self) -> dict[str, Any]:
        """The index, for `np.savez`."""
        parts = {name: getattr(self.weights, name) for name in ("data", "indices", "indptr", "shape")}
        return parts | {"idf": self.idf, "terms": np.frombuffer(" ".join(self._ids).encode(), np.uint8)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        index = cls.__new__(cls)
        index._ids = dict(zip(arrays["terms"].tobytes().decode().split(" "), count()))
        parts = arrays["data"], arrays["indices"], arrays["indptr"]
        index.idf, index.weights = arrays["idf"], sparse.csc_array(parts, tuple(arrays["shape"]))
        return index

    def counts(self, queries: Iterable[list[str]]) -> sparse.csr_array:
        """`[queries, terms]`. Words that no passage has are left out."""
        return self._counted([self._ids[word] for word in words if word in self._ids] for words in queries)

    def scores(self, query: list[str]) -> np.ndarray:
        """The query's score for every passage."""
        row = self.counts([query])
        return self.weights[:, row.indices] @ row.data

    def _counted(self, texts: Iterable[Iterable[int]]) -> sparse.csr_array:
        columns, starts = array("i"), array("q", [0])
        for numbers in texts:
            columns.extend(numbers)
            starts.append(len(columns))
        places = np.array(columns), np.array(starts, np.int32 if len(columns) < 2**31 else np.int64)
        shape = len(starts) - 1, len(self._ids) or 1
        counts = sparse.csr_array((np.ones(len(columns), np.float32), *places), shape)
        counts.sum_duplicates()
        return counts


class Latent:
    """Cosines of BM25's vectors in their main directions, where words that go together count as alike."""

    def __init__(self, index: Bm25) -> None:
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd

        matrix = normalize(index.weights.tocsr())
        size = max(1, min(_LATENT_DIMENSIONS, min(matrix.shape) // 4))
        directions = randomized_svd(matrix, size, n_iter=2, random_state=0)[2].T
        self.passages = unit(matrix @ directions)
        self._directions = np.ascontiguousarray(directions * index.idf[:, None])

    def vectors(self, counts: sparse.csr_array) -> np.ndarray:
        """For queries as `Bm25.counts` gives them."""
        return unit(counts @ self._directions)
