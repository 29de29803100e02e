"""Search by words: BM25, and latent semantic analysis over the same terms."""

import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

import numpy as np
import Stemmer
from bm25s.stopwords import STOPWORDS_EN
from scipy import sparse

from embedsmith.records import text_of

# Scripts written without spaces are indexed by single characters and by pairs of them.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"([{_UNSPACED}]+)|([^\W{_UNSPACED}]{{2,}})")
_STOP_WORDS = frozenset(STOPWORDS_EN)
_K1, _B = 1.5, 0.75
_LATENT_DIMENSIONS = 256


def terms(texts: Iterable[str]) -> Iterator[list[str]]:
    stemmer = Stemmer.Stemmer("english", 100_000)
    for text in texts:
        found = _TERM.findall(text_of(text).casefold())
        each = stemmer.stemWords([word for _, word in found if word and word not in _STOP_WORDS])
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
        self.passages = _unit(matrix @ directions)
        self._directions = np.ascontiguousarray(directions * index.idf[:, None])

    def vectors(self, counts: sparse.csr_array) -> np.ndarray:
        """For queries as `Bm25.counts` gives them."""
        return _unit(counts @ self._directions)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
