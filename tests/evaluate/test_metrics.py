import math
import random

import numpy as np
import pytest
import pytrec_eval
from scipy import stats

from embedsmith.evaluate.metrics import compare, per_query

K_VALUES = (1, 5, 10, 100)


def random_case(seed):
    rng = random.Random(seed)
    keys = [str(number) for number in range(150)]
    qrels = {
        query: {key: rng.randint(0, 3) for key in rng.sample(keys, rng.randint(1, 30))} for query in keys[:25]
    }
    # Few distinct scores, so that there are ties.
    run = {
        query: {key: float(rng.randint(0, 40)) for key in rng.sample(keys, rng.randint(1, 120))}
        for query in qrels
    }
    return run, qrels


def ordered(hits):
    return sorted(hits, key=lambda key: (hits[key], key), reverse=True)


@pytest.mark.parametrize("seed", range(5))
def test_metrics_equal_trec_eval_on_random_graded_runs(seed):
    run, qrels = random_case(seed)
    ours = per_query(run, qrels, K_VALUES)
    for k in K_VALUES:
        cut = {query: {key: hits[key] for key in ordered(hits)[:k]} for query, hits in run.items()}
        names = {
            "NDCG": f"ndcg_cut_{k}",
            "MAP": "map",
            "Recall": "set_recall",
            "P": f"P_{k}",
            "MRR": "recip_rank",
        }
        theirs = pytrec_eval.RelevanceEvaluator(qrels, set(names.values())).evaluate(cut)
        for name, measure in names.items():
            assert list(ours[f"{name}@{k}"]) == pytest.approx([theirs[query][measure] for query in qrels])


def test_ndcg_follows_its_definition():
    run, qrels = random_case(0)

    def gain(grades):
        return sum(grade / math.log2(place + 2) for place, grade in enumerate(grades[:10]))

    expected = [
        gain([grades.get(key, 0) for key in ordered(run[query])]) / (gain(sorted(grades.values())[::-1]) or 1)
        for query, grades in qrels.items()
    ]
    assert list(per_query(run, qrels, [10])["NDCG@10"]) == pytest.approx(expected)


def test_unanswered_queries_count_as_zero_and_unjudged_ones_not_at_all():
    qrels = {"empty": {}, "lost": {"a": 1}, "none": {"a": 1}, "7": {"7": 1}}
    scores = per_query({"empty": {"a": 1.0}, "none": {}, "7": {"7": 1.0}}, qrels, [1])
    assert all(list(values) == [0, 0, 1] for values in scores.values())


def test_intervals_equal_scipys():
    before, after = np.random.default_rng(0).random((2, 40))
    result = compare(before, after)
    assert (result.low, result.high) == pytest.approx(
        tuple(stats.ttest_rel(after, before).confidence_interval())
    )
    assert result.p_no_gain == pytest.approx(stats.ttest_rel(after, before, alternative="greater").pvalue)
    assert compare(before, before) == (0, 0, 0, 1)
