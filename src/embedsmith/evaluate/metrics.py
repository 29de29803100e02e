"""Retrieval metrics for each query, by trec_eval, and paired comparisons of two systems."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytrec_eval

Run = Mapping[str, Mapping[str, float]]  # query id, passage id, score
Qrels = Mapping[str, Mapping[str, int]]

# The section of eval_results.json, the name in it, and trec_eval's name.
FAMILIES = (
    ("NDCG", "NDCG", "ndcg_cut"),
    ("MAP", "MAP", "map_cut"),
    ("Recall", "Recall", "recall"),
    ("Precision", "P", "P"),
    ("MRR", "MRR", None),
)


def per_query(run: Run, qrels: Qrels, k_values: Sequence[int]) -> dict[str, np.ndarray]:
    """Each metric, such as "NDCG@10", for the judged queries in their order. No hits count as zero."""
    judged = {query: dict(grades) for query, grades in qrels.items() if grades}
    hits = {query: dict(run[query]) for query in judged if run.get(query)}
    cuts = ",".join(map(str, k_values))
    measures = {f"{measure}.{cuts}" for *_, measure in FAMILIES if measure} | {"recip_rank"}
    found = pytrec_eval.RelevanceEvaluator(judged, measures).evaluate(hits)

    def column(measure: str) -> np.ndarray:
        return np.array([found[query][measure] if query in found else 0.0 for query in judged])

    reciprocal = column("recip_rank")
    return {
        f"{name}@{k}": column(f"{measure}_{k}") if measure else np.where(reciprocal >= 1 / k, reciprocal, 0)
        for _, name, measure in FAMILIES
        for k in k_values
    }


class Difference(NamedTuple):
    """The mean gain over the same queries, with its 95% interval."""

    delta: float
    low: float
    high: float
    p_no_gain: float  # one-sided: how likely so large a gain is when there is none


def compare(before: np.ndarray, after: np.ndarray) -> Difference:
    """A paired t interval."""
    from scipy.special import stdtr, stdtrit

    gains = after - before
    mean, freedom = float(gains.mean()), len(gains) - 1
    if not freedom:
        return Difference(mean, -1.0, 1.0, 1.0)
    error = float(gains.std(ddof=1)) / len(gains) ** 0.5
    half = float(stdtrit(freedom, 0.975)) * error
    chance = float(stdtr(freedom, -mean / error)) if error else float(mean <= 0)
    return Difference(mean, mean - half, mean + half, chance)
