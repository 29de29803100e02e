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
from embedsmith.search.fusion import best_first
from embedsmith.search.late import Vectors, best_rows
from embedsmith.search.vectors import VectorCache
from embedsmith.search.windows import LongDocuments, Windows, windows
from embedsmith.search.words import Words


def dense_run(
    query_ids: Sequence[str],
    query_vectors: np.ndarray,
    passage_ids: Sequence[str],
    passage_vectors: np.ndarray,
    k: int,
) -> Run:
    """An id may stand for several rows of `passage_vectors`; it gets the score of the best."""
    vectors = Vectors(query_vectors, passage_vectors)
    found = best_rows(vectors, list(range(len(query_ids))), passage_ids, k)
    return {query_ids[at]: {key: score for key, (score, _) in hits.items()} for at, hits in found.items()}


def bm25_run(collection: Collection, k: int, cache: Path | None = None) -> Run:
    found = Words(collection.passages, cache).hits(list(collection.queries.values()), k)
    return dict(zip(collection.queries, found, strict=True))


class Searcher:
    """Runs models over one collection, `depth` hits for each query. Ranks share the work.

    The first embedder decides `windows`, so that all models are scored on the same texts.
    """

    def __init__(
        self,
        collection: Collection,
        config: Any,
        depth: int,
        ignore_identical_ids: bool = False,
        long_documents: LongDocuments = "auto",
        windows: Windows | None = None,
    ) -> None:
        """`config` is a stage's settings, for the device and the cache."""
        self.collection, self.depth, self.windows = collection, depth, windows
        self._ignore_identical, self._long_documents = ignore_identical_ids, long_documents
        self._loading = config.device, config.trust_remote_code
        self._cache = VectorCache(config.layout.vectors)
        self._best_chunks: dict[str, dict[str, int]] = {}
        self._candidates: Run | None = None
        self._reranked: dict[str, Run] = {}

    def run(self, name: str | Path, changes: dict[str, Any]) -> Run:
        """An embedder's exact search of the whole corpus, or a reranker's order of the frozen candidates."""
        if self._candidates is None:
            return self.search(self.vectors(self.load(name, changes)))
        reranker = Reranker.load(name, *self._loading, **changes)
        if reranker.identity not in self._reranked:
            self._reranked[reranker.identity] = self.rerank(reranker, self._candidates)
        return self._reranked[reranker.identity]

    def load(self, name: str | Path, changes: dict[str, Any]) -> Embedder:
        return Embedder.load(name, *self._loading, **changes)

    def vectors(self, embedder: Embedder) -> Vectors:
        self.windows = self.windows or windows(
            self.collection.passages, embedder.tokenizer, self._long_documents
        )
        passages = self._cache.encode(embedder, self.windows.texts, "passage")
        queries = self._cache.encode(embedder, list(self.collection.queries.values()), "query")
        return Vectors(queries, passages, str(embedder.network.device))

    def search(self, vectors: Vectors, depth: int | None = None, note: bool = True) -> Run:
        """Each passage scores as its best window does. With `note`, `text` learns which that was."""
        assert self.windows
        ids, depth = list(self.collection.queries), depth or self.depth
        mine = list(range(distributed.rank(), len(ids), distributed.size()))
        reach = 8 * depth if self.windows.chunked else 0
        part = best_rows(vectors, mine, self.windows.owners, depth + 1, reach)
        found = {at: hits for each in distributed.gather(part) for at, hits in each.items()}
        run = {}
        for at, query in enumerate(ids):
            run[query] = {key: score for key, (score, _) in found[at].items()}
            if self.windows.chunked and note:
                self._best_chunks.setdefault(query, {}).update({k: row for k, (_, row) in found[at].items()})
        return self.trimmed(run, depth)

    def lexical(self) -> Run:
        return self.trimmed(
            distributed.on_first_rank(lambda: bm25_run(self.collection, self.depth + 1, self._cache.folder))
        )

    def text(self, query: str, key: str) -> str:
        """The passage or, of a long one, the chunk that last matched the query best."""
        row = self._best_chunks.get(query, {}).get(key)
        return self.windows.texts[row] if self.windows and row is not None else self.collection.passages[key]

    def freeze_candidates(self, retriever: str, count: int | None, changes: dict[str, Any]) -> Run:
        """From now on, models are rerankers of this embedder's hits. What it misses stays missed."""
        embedder = self.load(retriever, changes)
        self.depth = count or (20 if embedder.network.device.type == "cpu" else 100)
        self._candidates = self.search(self.vectors(embedder))
        return self._candidates

    def candidate_recall(self) -> float:
        assert self._candidates is not None
        recall = per_query(self._candidates, self.collection.qrels, [self.depth])[f"Recall@{self.depth}"]
        return round(float(recall.mean()), 5)

    def trimmed(self, run: Run, depth: int | None = None) -> Run:
        """A run's first `depth` hits, less any that is the query itself when those are ignored."""
        return {
            query: best_first(
                {key: score for key, score in hits.items() if not (self._ignore_identical and key == query)},
                depth or self.depth,
            )
            for query, hits in run.items()
        }

    def rerank(self, reranker: Reranker, candidates: Run) -> Run:
        queries = list(candidates)[distributed.rank() :: distributed.size()]
        asked = self.collection.queries
        pairs = [(asked[query], self.text(query, key)) for query in queries for key in candidates[query]]
        with progress(f"Reranking {len(pairs):,} pairs", len(pairs)) as advance:
            scores = iter(reranker.score(pairs, advance).tolist())
        run = {query: {key: next(scores) for key in candidates[query]} for query in queries}
        return {query: best_first(hits) for part in distributed.gather(run) for query, hits in part.items()}
