"""Every system's run over a test set, scored, with the sentences that sum it up."""

from typing import TYPE_CHECKING, Any

from embedsmith import distributed
from embedsmith.artifacts import Summary
from embedsmith.evaluate import breakdown
from embedsmith.evaluate import results as scoring
from embedsmith.evaluate.compact import by_size
from embedsmith.evaluate.endpoint import Endpoint, drift_verdict
from embedsmith.evaluate.metrics import Run
from embedsmith.evaluate.runs import Searcher
from embedsmith.records import Collection
from embedsmith.report.examples import Example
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
) -> tuple[dict[str, Any], list[Example]]:
    """The results, and the queries that moved most. `trained` is the tuned model's summary, or empty."""
    k_values = sorted(set(config.k_values))
    depth = max(*k_values, fusion.DEPTH)
    searcher = Searcher(collection, config, depth, config.ignore_identical_ids, config.long_documents)
    details: dict[str, Any] = {"kind": config.kind}
    sizes: dict[str, Any] = {}
    if config.kind == "reranker":
        retriever = config.retrieval_model
        runs = {"retriever": searcher.freeze_candidates(retriever, config.top_k, config.spec_changes())}
        k_values = [k for k in k_values if k <= searcher.depth] or [searcher.depth]
        recall = searcher.candidate_recall()
        details |= {"retrieval_model": retriever, "top_k": searcher.depth, "candidate_recall": recall}
        runs |= {name: searcher.run(model, changes) for name, (model, changes) in systems.items()}
    else:
        runs, sizes = _embedders(config, systems, trained, searcher)
    windows = searcher.windows or whole(collection.passages)
    if endpoint and config.kind == "reranker":
        runs[endpoint.name] = distributed.on_first_rank(
            lambda: endpoint.rerank(collection, runs["retriever"], searcher.text)
        )
    elif endpoint:
        hits = distributed.on_first_rank(lambda: endpoint.search(collection, windows, searcher.depth + 1))
        runs[endpoint.name] = searcher.trimmed(hits)
    runs["bm25"] = searcher.lexical()

    same = trained.get("selected") == "base" and runs.get("base") == runs["finetuned"]
    best = "finetuned" if "finetuned" in runs and not same else "base"
    if config.kind == "embedder" and systems:
        weight, source = fusion.weight_for(config.hybrid_weight, trained)
        runs["hybrid"] = searcher.trimmed(fusion.fuse(runs[best], runs["bm25"], weight))
        details["hybrid"] = {"model": best, "weight": weight, "weight_from": source, "depth": depth}
    judged = [
        (best, other) for other in ("base", "retriever") if other != best and {best, other} <= runs.keys()
    ]
    details |= {
        "finetuned_is_base": same,
        "compared": judged[0] if judged else ("hybrid", best) if "hybrid" in runs else None,
        "long_documents": {
            "scored_by": "best_chunk" if windows.chunked else "truncation",
            "chunks": len(windows.texts),
            "chunk_tokens": windows.tokens,
            "text_beyond": round(windows.beyond, 3),
        },
    }
    results = scoring.score_runs(runs, collection, k_values)
    if endpoint:
        details |= endpoint.metadata(results, config.kind)
    results["_metadata"] |= details
    results["_metadata"]["moves"] = breakdown.moves(results)
    results["_metadata"]["verdict"] = [
        *([trained["verdict"]] if trained.get("verdict") else []),
        *(scoring.verdict(results, *pair) for pair in judged),
        *scoring.remarks(results),
        *([drift_verdict(details)] if endpoint else []),
        scoring.evidence(results),
    ]
    results["_recall"] = breakdown.recall_curves(runs, collection, searcher.depth)
    results["_groups"] = breakdown.by_group(results, collection)
    results["_compact"] = sizes
    return results, list(breakdown.movers(results, runs, collection, searcher.text, config.report_examples))


def _embedders(
    config: "EvalConfig", systems: "Systems", trained: Summary, searcher: Searcher
) -> tuple[dict[str, Run], dict[str, Any]]:
    """Each model's run, and its scores with smaller vectors."""
    dimensions = trained.get("matryoshka_dims") if config.eval_dims is None else config.eval_dims
    runs: dict[str, Run] = {}
    sizes: dict[str, Any] = {}
    names: dict[str, str] = {}  # by identity: a base that was kept is searched with once
    for name, (model, changes) in systems.items():
        embedder = searcher.load(model, changes)
        if (twin := names.setdefault(embedder.identity, name)) != name:
            runs[name] = runs[twin]
            sizes |= {name: sizes[twin]} if twin in sizes else {}
            continue
        vectors, normalize = searcher.vectors(embedder), embedder.spec.l2_normalize
        del embedder  # one model in memory at a time
        runs[name] = searcher.search(vectors)
        if config.eval_compact and vectors.passages.ndim == 2:  # token vectors are served only as floats
            k = scoring.headline_k(config.k_values)
            sizes[name] = by_size(searcher, vectors, runs[name], dimensions, normalize, k)
    return runs, sizes
