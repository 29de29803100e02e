import numpy as np
import pytest

from embedsmith.prepare.negatives import Rule, nearest_allowed


@pytest.mark.parametrize(
    ("rule", "ceilings"),
    [(Rule(1), [0.76, -0.525]), (Rule(1, 0.1, "abs"), [0.7, -0.6]), (Rule(1, 1), [0.8, -0.5])],
)
def test_the_margin_lies_below_negative_scores_too(rule, ceilings):
    assert rule.ceilings(np.array([0.8, -0.5])) == pytest.approx(ceilings)


@pytest.mark.parametrize("scale", [1, 20], ids=["cosines", "logits"])
def test_a_candidate_just_above_a_negative_positive_is_excluded(scale):
    passages = np.array([[-0.50], [-0.49], [-0.51], [-0.60]], "f") * scale
    _, rows = nearest_allowed(np.ones((1, 1), "f"), passages, 3, [{0}], Rule(3).ceilings(passages[0]))
    assert rows.tolist() == [[3, -1, -1]]


@pytest.mark.parametrize("seed", range(12))
def test_the_search_widens_until_quota_or_exhaustion(seed):
    rng = np.random.default_rng(seed)
    queries, passages = rng.standard_normal((20, 5), "f"), rng.standard_normal((400, 5), "f")
    exact = queries @ passages.T
    banned = [set(np.argsort(-scores)[: rng.choice([1, 30, 200, 397])].tolist()) for scores in exact]
    ceilings = rng.normal(0, 4, 20).astype("f") if seed % 2 else None

    _, rows = nearest_allowed(queries, passages, 6, banned, ceilings)

    for query, scores in enumerate(exact):
        ceiling = np.inf if ceilings is None else ceilings[query]
        allowed = [row for row in np.argsort(-scores) if row not in banned[query] and scores[row] <= ceiling]
        assert rows[query].tolist() == (allowed + [-1] * 6)[:6]


def test_the_approximate_index_keeps_every_rule_and_nearly_every_neighbour():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(50, 16))[rng.integers(50, size=6100)] + 0.5 * rng.normal(size=(6100, 16))
    points = (points / np.linalg.norm(points, axis=1, keepdims=True)).astype("f")
    queries, passages, among = points[:100], points[100:], np.arange(1000, 6000)
    banned = [set(np.argsort(-passages @ query)[:3].tolist()) for query in queries]
    ceilings = np.where(np.arange(100) % 10, 0.9, -0.2)  # a tenth lie beyond the index's candidates
    (_, exact), (scores, rows) = (
        nearest_allowed(queries, passages, 5, banned, ceilings, among, approximate=each)
        for each in (False, True)
    )
    assert np.mean(rows == exact) > 0.95 and (rows[::10] == exact[::10]).all()
    assert rows.min() >= 1000 and not any(
        own & set(found) for own, found in zip(banned, rows.tolist(), strict=True)
    )
    assert (scores <= ceilings[:, None]).all()
    np.testing.assert_allclose(scores, np.einsum("qd,qkd->qk", queries, passages[rows]), atol=1e-6)
