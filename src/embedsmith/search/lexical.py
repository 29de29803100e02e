"""Search by words: BM25, and latent semantic analysis over the same terms."""

import re
from collections.abc import Sequence

import bm25s
import numpy as np
import Stemmer

# Scripts written without spaces are indexed by single characters and by pairs of them.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_TERM = re.compile(rf"([{_UNSPACED}]+)|([^\W{_UNSPACED}]{{2,}})")
_STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
_LATENT_DIMENSIONS = 256


def terms(texts: Sequence[str]) -> list[list[str]]:
    stemmer = Stemmer.Stemmer("english", 100_000)
    result = []
    for text in texts:
        found = _TERM.findall(text.casefold())
        each = stemmer.stemWords([word for _, word in found if word and word not in _STOP_WORDS])
        for run in (run for run, _ in found if run):
            each += [*run, *(run[start : start + 2] for start in range(len(run) - 1))]
        result.append(each)
    return result


class Bm25:
    def __init__(self, passages: list[list[str]]) -> None:
        self._size = len(passages)
        self._index = bm25s.BM25()
        self._index.index(passages if any(passages) else [["_"]] * self._size, show_progress=False)

    def scores(self, query: list[str]) -> np.ndarray:
        """The query's score for every passage."""
        return self._index.get_scores(query) if query else np.zeros(self._size, np.float32)


class Latent:
    """Cosines of TF-IDF vectors in their main directions, where words that go together count as alike."""

    def __init__(self, passages: list[list[str]]) -> None:
        from sklearn.feature_extraction.text import TfidfVectorizer
        from sklearn.utils.extmath import randomized_svd

        self._weights = TfidfVectorizer(
            analyzer=list, sublinear_tf=True, dtype=np.float32, max_features=200_000
        )
        matrix = self._weights.fit_transform(passages if any(passages) else [["_"]] * len(passages))
        size = max(1, min(_LATENT_DIMENSIONS, min(matrix.shape) // 4))
        self._directions = np.ascontiguousarray(randomized_svd(matrix, size, n_iter=4, random_state=0)[2].T)
        self.passages = _unit(matrix @ self._directions)

    def vectors(self, queries: list[list[str]]) -> np.ndarray:
        return _unit(self._weights.transform(queries) @ self._directions)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-9)
