"""Systems' runs to the contents of eval_results.json: NVIDIA's sections, with intervals added."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from embedsmith.evaluate.metrics import FAMILIES, Difference, Run, compare, per_query
from embedsmith.records import Collection

FORMAT_VERSION = 1

_WRITERS = {
    "user": "queries that came with your data",
    "llm": "queries that a language model wrote, which is weak evidence for people's queries",
    "cutout": "queries cut from the documents, which is weak evidence for people's queries",
}
_NAMES = {
    "base": "the base model",
    "finetuned": "the tuned model",
    "retriever": "the retriever alone",
    "hybrid": "hybrid search",
}
_PAIRS = (  # after, before
    ("finetuned", "base"),
    ("finetuned", "retriever"),
    ("finetuned", "bm25"),
    ("base", "retriever"),
    ("base", "bm25"),
    ("hybrid", "finetuned"),
    ("hybrid", "base"),
    ("hybrid", "bm25"),
)


def headline_k(k_values: Sequence[int]) -> int:
    return 10 if 10 in k_values else max(k_values)


def rounded(change: Difference) -> dict[str, float]:
    return {key: round(value, 5) for key, value in change._asdict().items()}


def _interval(scores: np.ndarray) -> list[float]:
    mean = compare(np.zeros_like(scores), scores)
    return [round(mean.low, 5), round(mean.high, 5)]


def score_runs(runs: Mapping[str, Run], collection: Collection, k_values: Sequence[int]) -> dict[str, Any]:
    """A section for each run, and under `_comparisons` one for each pair worth comparing."""
    values = {name: per_query(run, collection.qrels, k_values) for name, run in runs.items()}
    results: dict[str, Any] = {
        name: {
            section: {f"{label}@{k}": round(float(each[f"{label}@{k}"].mean()), 5) for k in k_values}
            for section, label, _ in FAMILIES
        }
        for name, each in values.items()
    }
    results["_comparisons"] = {
        f"{after}_vs_{before}": {
            metric: rounded(compare(scores, values[after][metric]))
            for metric, scores in values[before].items()
        }
        for after, before in _PAIRS
        if after in values and before in values
    }
    results["_intervals"] = {
        name: {metric: _interval(scores) for metric, scores in each.items()} for name, each in values.items()
    }
    headline = f"NDCG@{headline_k(k_values)}"
    origins = Counter(
        str(collection.metadata.get(query, {}).get("origin", "user")) for query in collection.qrels
    )
    results["_metadata"] = {
        "version": FORMAT_VERSION,
        "k_values": list(k_values),
        "headline": headline,
        "queries": len(collection.qrels),
        "passages": len(collection.passages),
        "query_origins": dict(origins),
    }
    results["_per_query"] = {
        "query_ids": list(collection.qrels),
        **{name: each[headline].round(5).tolist() for name, each in values.items()},
    }
    return results


def verdict(results: Mapping[str, Any], after: str, before: str) -> str:
    """One sentence on whether `after` beats `before`."""
    metric = results["_metadata"]["headline"]
    change = results["_comparisons"][f"{after}_vs_{before}"][metric]
    word = (
        "beats"
        if change["low"] > 0
        else "is worse than"
        if change["high"] < 0
        else "is not clearly different from"
    )
    old, new = (results[name]["NDCG"][metric] for name in (before, after))
    return (
        f"{_NAMES[after].capitalize()} {word} {_NAMES[before]}: n{metric[1:]} {new:.3f} against {old:.3f} "
        f"({change['delta']:+.3f}; 95% interval {change['low']:+.3f} to {change['high']:+.3f})."
    )


def remarks(results: Mapping[str, Any]) -> Iterator[str]:
    """Sentences on the first stage, on hybrid search where it wins, and on chunks where there are any."""
    metadata = results["_metadata"]
    if "candidate_recall" in metadata:
        yield "The retriever's top {top_k} hold {candidate_recall:.1%} of the relevant passages.".format(
            **metadata
        )
    hybrid = metadata.get("hybrid")
    if hybrid and results["_comparisons"][f"hybrid_vs_{hybrid['model']}"][metadata["headline"]]["low"] > 0:
        weight = hybrid["weight"]
        yield f"{verdict(results, 'hybrid', hybrid['model'])} It gives BM25 a weight of {weight:g}."
    long = metadata["long_documents"]
    if long["scored_by"] == "best_chunk":
        yield (
            "Each document was scored by its best chunk: {chunks:,} chunks of up to {chunk_tokens} tokens."
        ).format(**long)


def evidence(results: Mapping[str, Any]) -> str:
    """One sentence on who wrote the test queries."""
    metadata = results["_metadata"]
    parts = [
        f"{count:,} {_WRITERS.get(origin, _WRITERS['user'])}"
        for origin, count in metadata["query_origins"].items()
    ]
    return f"Searched {metadata['passages']:,} passages with {'; and '.join(parts)}."
