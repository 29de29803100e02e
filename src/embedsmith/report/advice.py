"""What to try next, from the facts of one run."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from embedsmith.report.history import History

_FEW_QUERIES = 100
_FEW_PAIRS = 500
_SMALL_LOSS = 0.02  # of nDCG, as a share, for smaller vectors to be worth naming

Results = Mapping[str, Any]


class Advice(NamedTuple):
    title: str
    reason: str
    how: str = ""  # a command or a setting


def advice(results: Results, history: History) -> list[Advice]:
    """The most pressing first."""
    return [
        *_on_trust(results),
        *(_on_reranking if results["_metadata"]["kind"] == "reranker" else _on_search)(results),
        *_on_training(results, history),
        *_on_size(results),
    ]


def _change(results: Results, after: str, before: str) -> dict[str, float]:
    """Empty where the two were not compared."""
    return results["_comparisons"].get(f"{after}_vs_{before}", {}).get(results["_metadata"]["headline"], {})


def _on_trust(results: Results) -> Iterator[Advice]:
    metadata = results["_metadata"]
    change = _change(results, "finetuned", "base")
    if change.get("high", 0) < 0:
        yield Advice(
            "Serve the base model for queries like these",
            "The tuned model is worse on the test queries. Train on pairs that resemble them.",
            "train_data_path=PAIRS",
        )
    drift = metadata.get(f"{metadata.get('embedding_api_backend')}_metric_comparison")
    if drift and not drift["within_tolerance"]:
        reason = "Its scores drift from the checkpoint's. Check its model, precision and prefixes."
        yield Advice("Check what the endpoint runs", reason)
    made = sum(metadata["query_origins"].get(origin, 0) for origin in ("llm", "cutout"))
    if made > metadata["queries"] / 2:
        yield Advice(
            "Test on queries that people wrote",
            f"{made:,} of the {metadata['queries']:,} test queries were made by machine from the documents. "
            "They share the documents' words, which flatters tuning and BM25.",
            "eval_data_path=BEIR_FOLDER",
        )
    elif metadata["queries"] < _FEW_QUERIES:
        yield Advice(
            "Add test queries",
            f"With {metadata['queries']:,} queries, only a large change can be told from chance. "
            "Four times as many halve the intervals.",
        )


def _on_search(results: Results) -> Iterator[Advice]:
    metadata = results["_metadata"]
    if not (hybrid := metadata.get("hybrid")):
        return
    change = _change(results, "hybrid", hybrid["model"])
    if change["low"] > 0:
        yield Advice(
            "Use hybrid search",
            f"It adds {change['delta']:.3f} to the model alone. Take the top {hybrid['depth']} of the "
            "model and of BM25, scale each list's scores from 0 to 1, and add them.",
            f"score = {1 - hybrid['weight']:g} * model + {hybrid['weight']:g} * bm25",
        )
        if _change(results, "hybrid", "bm25")["high"] < 0:
            reason = "BM25 alone beats the hybrid. Compare weights on queries other than the test ones."
            yield Advice("Give BM25 more weight", reason, f"hybrid_weight={(1 + hybrid['weight']) / 2:g}")
    elif change["high"] < 0:
        yield Advice(
            "Search with the model alone",
            f"Adding BM25 at a weight of {hybrid['weight']:g} costs {-change['delta']:.3f} here.",
        )
    long = metadata["long_documents"]
    unread = "{text_beyond:.0%} of the text lies past a document's first {chunk_tokens} tokens.".format(
        **long
    )
    if long["scored_by"] == "best_chunk":
        yield Advice(
            "Index chunks, not whole documents",
            f"{unread} These results hold for an index in which a document scores as its best chunk.",
        )
    elif long["text_beyond"] > 0.2:
        yield Advice(
            "Try scoring documents by their best chunk",
            unread,
            "long_documents=chunk",
        )
    curves = results["_recall"]
    recall = dict(zip(curves["k"], curves[hybrid["model"]], strict=True))
    if recall[100] - recall[10] > 0.15:
        yield Advice(
            "Try a reranker",
            f"Recall rises from {recall[10]:.0%} in the top 10 to {recall[100]:.0%} in the top 100, "
            "so a better order could gain much. Measure it first: a reranker can also harm.",
            "embedsmith rerank eval retrieval_model=MODEL eval_data_path=BEIR_FOLDER",
        )


def _on_reranking(results: Results) -> Iterator[Advice]:
    metadata = results["_metadata"]
    change = _change(results, "finetuned", "retriever") or _change(results, "base", "retriever")
    if change and change["low"] <= 0:
        yield Advice(
            "Leave the reranker out",
            f"It changes the retriever's score by {change['delta']:+.3f}, no clear gain for its cost.",
        )
    if metadata["candidate_recall"] < 0.9:
        yield Advice(
            "Give the reranker better candidates",
            f"The retriever's top {metadata['top_k']} miss {1 - metadata['candidate_recall']:.0%} of the "
            "relevant passages, which no reranker can bring back. Take more, or tune the retriever.",
            f"top_k={max(50, 2 * metadata['top_k'])} retrieval_model=TUNED_MODEL",
        )


def _on_training(results: Results, history: History) -> Iterator[Advice]:
    metadata, trained = results["_metadata"], history.finetune
    if "finetuned" not in results:
        how = "embedsmith run DOCS -o OUT" if metadata["kind"] == "embedder" else "embedsmith rerank run"
        yield Advice("Tune the model", "No tuned model was evaluated.", how)
    origins = history.prep.get("origins", {}).get("train", {})
    pairs, kept = origins.get("user", 0), trained.get("selected") == "base"
    if origins and not pairs:
        yield Advice(
            "Train on your users' queries",
            "No training query came from people. A few hundred pairs of a query and its passage, "
            "from search logs or support tickets, usually gain more than any setting.",
            "train_data_path=PAIRS",
        )
    elif kept and pairs:
        yield Advice(
            "Check the training pairs",
            f"{pairs:,} pairs did not lift the model on held-out queries. "
            "Read a sample, to see that each passage answers its query.",
            "embedsmith data check PAIRS",
        )
    elif 0 < pairs < _FEW_PAIRS:
        yield Advice("Collect more pairs", f"Training had only {pairs:,} queries from your data.")
    behind_words = (
        _change(results, "finetuned" if "finetuned" in results else "base", "bm25").get("high", 0) < 0
    )
    if (kept or behind_words) and metadata["kind"] == "embedder" and not trained.get("bases"):
        reason = (
            "Word matching alone beats this model on your queries."
            if behind_words
            else "Tuning did not lift this one."
        )
        yield Advice("Start from a stronger base model", reason, "base_model=NAME")
    if history.sdg.get("skipped"):
        yield Advice(
            "Look at what was skipped",
            f"{history.sdg['skipped']:,} files or rows gave no document. stage0_sdg/ has the reasons.",
        )


def _on_size(results: Results) -> Iterator[Advice]:
    # Among a dozen sizes and on few queries, one would look as good by chance.
    compact = results["_compact"] if results["_metadata"]["queries"] >= _FEW_QUERIES else {}
    if not (rows := compact.get("finetuned") or compact.get("base")) or not (full := rows[0])["ndcg"]:
        return
    good = [row for row in rows if row["ndcg"] >= (1 - _SMALL_LOSS) * full["ndcg"]]
    if (small := min(good, key=lambda row: row["bytes"])) is not full:
        cut = f', "dimensions": {small["dimensions"]}' if small["dimensions"] < full["dimensions"] else ""
        yield Advice(
            f"Store vectors in 1/{full['bytes'] / small['bytes']:.0f} of the space",
            f"{small['dimensions']} dimensions as {small['type']} take {small['bytes']:,} bytes and score "
            f"{small['ndcg']:.3f}, against {full['ndcg']:.3f} for {full['bytes']:,}. Ask the server for:",
            f'"embedding_type": "{small["type"]}"{cut}',
        )
