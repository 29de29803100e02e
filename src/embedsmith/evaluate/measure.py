"""Every system's run over a test set, scored, with the sentences that sum it up."""

from typing import TYPE_CHECKING, Any

from embedsmith import distributed
from embedsmith.artifacts import Summary
from embedsmith.evaluate import results as scoring
from embedsmith.evaluate.compact import by_size
from embedsmith.evaluate.endpoint import Endpoint, drift_verdict
from embedsmith.evaluate.metrics import Run
from embedsmith.evaluate.runs import Searcher
from embedsmith.records import Collection
from embedsmith.search import fusion
from embedsmith.search.windows import whole

if TYPE_CHECKING:
    from embedsmith.evaluate.stage import EvalConfig, Systems


def measure(
    config: "EvalConfig",
    systems: "Systems",
    trained: Summary,
    collection: Collection,
    endpoint: Endpoint | None,
) -> dict[str, Any]:
    """`trained` is the finetune summary, or empty."""
    k_values = sorted(set(config.k_values))
    depth = max(*k_values, fusion.DEPTH)
    searcher = Searcher(collection, config, depth, config.ignore_identical_ids, config.long_documents)
    runs: dict[str, Run] = {}
    details: dict[str, Any] = {"kind": config.kind}
    sizes: dict[str, Any] = {}
    if config.kind == "reranker":
        retriever = config.retrieval_model
        runs["retriever"] = searcher.freeze_candidates(retriever, config.top_k, config.spec_changes())
        k_values = [k for k in k_values if k <= searcher.depth] or [searcher.depth]
        recall = searcher.candidate_recall()
        details |= {"retrieval_model": retriever, "top_k": searcher.depth, "candidate_recall": recall}
        runs |= {name: searcher.run(model, changes) for name, (model, changes) in systems.items()}
    else:
        dimensions = trained.get("matryoshka_dims") or None if config.eval_dims is None else config.eval_dims
        for name, (model, changes) in systems.items():
            embedder = searcher.load(model, changes)
            vectors, normalize = searcher.vectors(embedder), embedder.spec.l2_normalize
            del embedder  # one model in memory at a time
            runs[name] = searcher.search(vectors)
            if config.eval_compact:
                sizes[name] = by_size(searcher, vectors, dimensions, normalize, scoring.headline_k(k_values))
    windows = searcher.windows or whole(collection.passages)
    if endpoint and config.kind == "reranker":
        runs[endpoint.name] = distributed.on_first_rank(
            lambda: endpoint.rerank(collection, runs["retriever"], searcher.text)
        )
    elif endpoint:
        hits = distributed.on_first_rank(lambda: endpoint.search(collection, windows, searcher.depth + 1))
        runs[endpoint.name] = searcher.trimmed(hits)
    runs["bm25"] = searcher.lexical()

    best = "finetuned" if "finetuned" in runs else "base"
    if config.kind == "embedder" and systems:
        weight, source = hybrid_weight(config.hybrid_weight, trained)
        runs["hybrid"] = searcher.trimmed(fusion.fuse(runs[best], runs["bm25"], weight))
        details["hybrid"] = {"model": best, "weight": weight, "weight_from": source, "depth": depth}
    details["long_documents"] = {
        "scored_by": "best_chunk" if windows.chunked else "truncation",
        "chunks": len(windows.texts),
        "chunk_tokens": windows.tokens,
        "text_beyond": round(windows.beyond, 3),
    }
    pairs = [
        ("finetuned", "base"),
        (best, "retriever"),
        (best, "bm25"),
        ("base", "retriever"),
        ("base", "bm25"),
        ("hybrid", best),
        ("hybrid", "base"),
        ("hybrid", "bm25"),
    ]
    results = scoring.score_runs(runs, collection, k_values, pairs)
    if sizes:
        results["_compact"] = sizes
    if endpoint:
        details |= endpoint.metadata(results, config.kind)
    results["_metadata"] |= details
    results["_metadata"]["verdict"] = [
        *(scoring.verdict(results, *pair) for pair in pairs[:2] if set(pair) <= runs.keys()),
        *scoring.remarks(results),
        *([drift_verdict(details)] if endpoint else []),
        scoring.evidence(results),
    ]
    return results


def hybrid_weight(given: float | None, trained: Summary) -> tuple[float, str]:
    """BM25's share and where it comes from, which is never the test queries."""
    if given is not None:
        return given, "setting"
    if trained.get("hybrid_weight") is not None:
        return trained["hybrid_weight"], "finetune"
    return fusion.DEFAULT_WEIGHT, "default"
