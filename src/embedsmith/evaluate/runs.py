"""What each system retrieves for a collection's queries."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embedsmith import distributed
from embedsmith.evaluate.metrics import Run, per_query
from embedsmith.models.embedder import Embedder
from embedsmith.models.reranker import Reranker
from embedsmith.progress import progress
from embedsmith.records import Collection
from embedsmith.search.dense import top_k
from embedsmith.search.vectors import VectorCache


def dense_run(
    query_ids: Sequence[str],
    query_vectors: np.ndarray,
    passage_ids: Sequence[str],
    passage_vectors: np.ndarray,
    k: int,
    device: str | None = None,
) -> Run:
    scores, rows = top_k(query_vectors, passage_vectors, k, device)
    return {
        query: {passage_ids[row]: score for row, score in zip(hits, values, strict=True)}
        for query, hits, values in zip(query_ids, rows.tolist(), scores.tolist(), strict=True)
    }


def bm25_run(collection: Collection, k: int) -> Run:
    from embedsmith.search.lexical import Bm25, terms

    keys = sorted(collection.passages)
    index = Bm25(terms([collection.passages[key] for key in keys]))
    run = {}
    for query, words in zip(collection.queries, terms(list(collection.queries.values())), strict=True):
        scores = index.scores(words)
        best = np.argpartition(-scores, min(k, len(keys)) - 1)[:k]
        run[query] = {keys[row]: float(scores[row]) for row in best if scores[row] > 0}
    return run


class Searcher:
    """Runs models over one collection, `depth` hits for each query. Ranks share the work."""

    def __init__(
        self, collection: Collection, config: Any, depth: int, ignore_identical_ids: bool = False
    ) -> None:
        """`config` is a stage's settings, for the device and the cache."""
        self.collection, self.depth, self._ignore_identical = collection, depth, ignore_identical_ids
        self._loading = config.device, config.trust_remote_code
        self._cache = VectorCache(config.layout.vectors)
        self._candidates: Run | None = None
        self._reranked: dict[str, Run] = {}

    def run(self, name: str | Path, changes: dict[str, Any]) -> Run:
        """An embedder's exact search of the whole corpus, or a reranker's order of the frozen candidates."""
        if self._candidates is None:
            return self._search(Embedder.load(name, *self._loading, **changes))
        reranker = Reranker.load(name, *self._loading, **changes)
        if reranker.identity not in self._reranked:
            self._reranked[reranker.identity] = self._rerank(reranker, self._candidates)
        return self._reranked[reranker.identity]

    def freeze_candidates(self, retriever: str, count: int | None, changes: dict[str, Any]) -> Run:
        """From now on, models are rerankers of this embedder's hits. What it misses stays missed."""
        embedder = Embedder.load(retriever, *self._loading, **changes)
        self.depth = count or (20 if embedder.network.device.type == "cpu" else 100)
        self._candidates = self._search(embedder)
        return self._candidates

    def candidate_recall(self) -> float:
        assert self._candidates is not None
        recall = per_query(self._candidates, self.collection.qrels, [self.depth])[f"Recall@{self.depth}"]
        return round(float(recall.mean()), 5)

    def trimmed(self, run: Run) -> Run:
        """A run's first `depth` hits, less any that is the query itself when those are ignored."""
        result = {}
        for query, hits in run.items():
            kept = [
                (key, score) for key, score in hits.items() if not (self._ignore_identical and key == query)
            ]
            result[query] = dict(sorted(kept, key=lambda hit: (hit[1], hit[0]), reverse=True)[: self.depth])
        return result

    def _search(self, embedder: Embedder) -> Run:
        collection = self.collection
        keys = sorted(collection.passages)  # so that the corpus's order cannot settle ties
        passages = self._cache.encode(embedder, [collection.passages[key] for key in keys], "passage")
        queries = self._cache.encode(embedder, list(collection.queries.values()), "query")
        mine = slice(distributed.rank(), None, distributed.size())
        device = str(embedder.network.device)
        run = dense_run(list(collection.queries)[mine], queries[mine], keys, passages, self.depth + 1, device)
        return _joined(self.trimmed(run))

    def _rerank(self, reranker: Reranker, candidates: Run) -> Run:
        queries = list(candidates)[distributed.rank() :: distributed.size()]
        texts = self.collection
        pairs = [
            (texts.queries[query], texts.passages[key]) for query in queries for key in candidates[query]
        ]
        with progress(f"Reranking {len(pairs):,} pairs", len(pairs)) as advance:
            scores = iter(reranker.score(pairs, advance).tolist())
        return _joined({query: {key: next(scores) for key in candidates[query]} for query in queries})


def _joined(run: Run) -> Run:
    return {query: hits for part in distributed.gather(run) for query, hits in part.items()}
