"""The base model competes with the tuned one, on held-out queries over the whole corpus."""

from pathlib import Path
from typing import TYPE_CHECKING

from embedsmith.artifacts import Summary
from embedsmith.evaluate.metrics import compare, per_query
from embedsmith.evaluate.runs import Searcher
from embedsmith.records import Collection

if TYPE_CHECKING:
    from embedsmith.train.stage import FinetuneConfig


def select(config: "FinetuneConfig", tuned: Path, dev: Collection) -> Summary:
    """Which of the two is handed back, with the scores and the reason."""
    searcher = Searcher(dev, config, 10)
    if config.kind == "reranker":
        prefixes = config.model_dump(include={"query_prefix", "passage_prefix"})
        candidates = searcher.freeze_candidates(config.retrieval_model, config.top_k, prefixes)
    runs = searcher.run(config.model, {**config.model_changes(), "new_head": True}), searcher.run(tuned, {})
    before, after = (per_query(run, dev.qrels, [10])["NDCG@10"] for run in runs)
    change = compare(before, after)
    wins = change.p_no_gain <= 1 - config.min_confidence
    scores = (
        f"nDCG@10 {after.mean():.3f} against the base's {before.mean():.3f} on {len(after):,} dev queries"
    )
    if wins:
        verdict = f"The tuned model was chosen: {scores}."
    else:
        why = "a gain that could be chance" if change.delta > 0 else "no gain"
        verdict = f"The base model is kept, as tuning did not win: {scores}, {why}."
    if config.kind == "reranker":
        alone = per_query(candidates, dev.qrels, [10])["NDCG@10"]
        helps = compare(alone, after if wins else before).p_no_gain <= 1 - config.min_confidence
        advice = "reranking pays" if helps else "reranking is not shown to pay"
        verdict += f" The retriever alone has {alone.mean():.3f} there, so {advice}."
    dev_scores = {"base": float(before.mean()), "finetuned": float(after.mean()), **change._asdict()}
    return {"selected": "finetuned" if wins else "base", "verdict": verdict, "dev": dev_scores}
