import random

import numpy as np
import pytest
from sklearn.preprocessing import minmax_scale

from embedsmith.search.fusion import fuse


def hits(rng):
    return {str(key): rng.gauss(0, 5) for key in rng.sample(range(30), 12)}


@pytest.mark.parametrize("seed", range(5))
def test_scores_are_a_weighted_sum_of_min_max_scaled_lists(seed):
    rng = random.Random(seed)
    dense, lexical, weight = hits(rng), hits(rng), rng.random()
    expected = np.zeros(30)
    for each, share in ((dense, 1 - weight), (lexical, weight)):
        expected[list(map(int, each))] += share * minmax_scale(list(each.values()))
    fused = fuse({"q": dense}, {"q": lexical}, weight)["q"]
    assert fused == pytest.approx({key: expected[int(key)] for key in dense | lexical})
    assert list(fused.values()) == sorted(fused.values(), reverse=True)


def test_the_ends_of_the_weight_are_the_two_systems():
    rng = random.Random(0)
    dense, lexical = hits(rng), hits(rng)
    for weight, alone in ((0, dense), (1, lexical)):
        assert list(fuse({"q": dense}, {"q": lexical}, weight)["q"]) == sorted(alone, key=alone.get)[::-1]


def test_no_word_match_and_a_single_one():
    dense = {"q": {"a": 0.9, "b": 0.8, "c": 0.1}}
    assert list(fuse(dense, {}, 0.5)["q"]) == ["a", "b", "c"]
    assert next(iter(fuse(dense, {"q": {"b": 2.0}}, 0.5)["q"])) == "b"
