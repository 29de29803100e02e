"""Hybrid search: a model's hits and BM25's, added on scores that are scaled for each query."""

from collections.abc import Mapping
from typing import Any

Hits = Mapping[str, float]  # passage id, score

DEFAULT_WEIGHT = 0.5
DEPTH = 100  # the hits that each system is asked for; a weight holds for this depth


def weight_for(given: float | None, trained: Mapping[str, Any]) -> tuple[float, str]:
    """BM25's share and where it comes from: never the test queries. `trained` is finetune's summary."""
    if given is not None:
        return given, "setting"
    if trained.get("hybrid_weight") is not None:
        return trained["hybrid_weight"], "finetune"
    return DEFAULT_WEIGHT, "default"


def fuse(dense: Mapping[str, Hits], lexical: Mapping[str, Hits], weight: float) -> dict[str, Hits]:
    """Each query's hits from both runs, best first. `weight` is the lexical share, from 0 to 1."""
    return {query: fuse_hits(hits, lexical.get(query, {}), weight) for query, hits in dense.items()}


def fuse_hits(dense: Hits, lexical: Hits, weight: float) -> Hits:
    """Each list is scaled so that its best hit has 1 and its last 0. A passage that it lacks has 0."""
    total: dict[str, float] = {}
    for hits, share in ((dense, 1 - weight), (lexical, weight)):
        if hits and share:
            low, high = min(hits.values()), max(hits.values())
            for key, score in hits.items():
                total[key] = total.get(key, 0) + share * ((score - low) / (high - low) if high > low else 1)
    return best_first(total)


def best_first(hits: Hits, count: int | None = None) -> dict[str, float]:
    """Ties fall as they do in trec_eval."""
    return dict(sorted(hits.items(), key=lambda hit: (hit[1], hit[0]), reverse=True)[:count])
