import itertools
import logging

import numpy as np
import pytest
import torch

from as_gpu import gpu_or_stand_in
from embedsmith import progress
from embedsmith.errors import UserError
from embedsmith.search import dense


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(dense, "_CPU_SIZES", (16, 7, 211))
    monkeypatch.setattr(dense, "_ROWS_IN_CACHE", 3)


@pytest.mark.parametrize("seed", range(30))
def test_equals_brute_force(seed, small_blocks):
    rng = np.random.default_rng(seed)
    # Small whole numbers make every product exact, and make many ties.
    queries, passages = (rng.integers(-9, 9, (rng.integers(1, n), 6)).astype("f") for n in (40, 900))
    k = int(rng.choice([1, 3, 20, 300, 2000]))
    among = rng.permutation(len(passages))[: len(passages) // 2 + 1] if seed % 2 else None
    ceilings = rng.integers(-150, 100, len(queries)).astype("f") if seed % 3 else None
    exact = queries @ passages.T
    if ceilings is not None:
        exact[exact > ceilings[:, None]] = -np.inf

    scores, rows = dense.top_k(queries, passages, k, "cpu", among=among, ceilings=ceilings)

    np.testing.assert_array_equal(scores, -np.sort(-(exact if among is None else exact[:, among]))[:, :k])
    assert ((rows == -1) == np.isinf(scores)).all()
    for query, (values, found) in enumerate(zip(scores, rows, strict=True)):
        found = found[found >= 0]
        assert len(set(found)) == len(found)
        assert among is None or set(found) <= set(among)
        np.testing.assert_array_equal(exact[query, found], values[: len(found)])


@pytest.mark.parametrize("case", ["plain", "ceilings", "copies at the ceiling", "beyond fp16"])
def test_screening_in_fp16_finds_what_fp32_does(case, small_blocks, monkeypatch):
    monkeypatch.setattr(dense, "_FLOPS_WORTH_SCREENING", 0)
    rng = np.random.default_rng(0)
    queries, passages = rng.standard_normal((40, 32), "f"), rng.standard_normal((640, 32), "f")
    ceilings = None if case == "plain" else rng.uniform(0, 12, 40).astype("f")
    if case == "copies at the ceiling":  # rounding lets them through for half of the queries
        passages[:200] = passages[0]
        ceilings = queries @ passages[0] - np.float32(1e-4)
    if case == "beyond fp16":
        passages[300, 0] = 1e5
    exact = queries @ passages.T
    limits = np.inf if ceilings is None else ceilings[:, None]
    # A passage may be missed only if rounding cannot tell its score from the ceiling.
    least, most = (-np.sort(-np.where(exact > limits - gap, -np.inf, exact))[:, :5] for gap in (5e-3, 0))
    kinds, multiply = set(), torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, **rest: kinds.add(a.dtype) or multiply(a, b, **rest))

    with gpu_or_stand_in() as device:
        scores, rows = dense.top_k(queries, passages, 5, device, ceilings=ceilings)

    np.testing.assert_allclose(scores, scores.clip(least, most), atol=2e-5, rtol=1e-6)
    np.testing.assert_allclose(scores, np.take_along_axis(exact, rows, 1), atol=2e-5, rtol=1e-6)
    assert torch.float16 in kinds or case == "beyond fp16"


@pytest.mark.filterwarnings("error")
def test_half_precision_memory_maps_are_scored_in_fp32(tmp_path):
    np.save(tmp_path / "p.npy", np.array([[1, 0], [1, 2**-12], [0, 1]], np.float16))
    with torch.autocast("cpu", torch.bfloat16):
        scores, rows = dense.top_k(np.ones((1, 2), np.float16), np.load(tmp_path / "p.npy", mmap_mode="r"), 2)
    assert scores.dtype == np.float32
    assert (scores[0].tolist(), rows[0, 0]) == ([1 + 2**-12, 1], 1)


def test_nothing_to_search():
    assert dense.top_k(np.ones((3, 2)), np.ones((0, 2)), 5)[1].shape == (3, 0)
    assert dense.top_k(np.ones((0, 2)), np.ones((9, 2)), 5)[1].shape == (0, 5)


def test_nan_vectors_are_refused():
    with pytest.raises(UserError, match="NaN"):
        dense.top_k(np.ones((1, 2)), np.array([[1, np.nan]]), 1)


def test_no_more_than_a_block_of_scores_exists_and_progress_is_shown(small_blocks, monkeypatch, caplog):
    sizes, multiply = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: sizes.append(out.numel()) or multiply(a, b, out=out))
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "embedsmith"):
        dense.top_k(np.ones((30, 4)), np.ones((1000, 4)), 5, "cpu")
    assert max(sizes) == 7 * 211 and sum(sizes) == 30 * 1000
    assert "Searching" in caplog.text


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize(("k", "ceiling"), list(itertools.product([1, 100], [None, 5.0])))
def test_devices_agree(k, ceiling):
    rng = np.random.default_rng(0)
    queries, passages = rng.standard_normal((300, 64), "f"), rng.standard_normal((70_000, 64), "f")
    ceilings = ceiling and np.full(300, ceiling)
    cpu, gpu = (dense.top_k(queries, passages, k, device, ceilings=ceilings)[0] for device in ("cpu", "cuda"))
    np.testing.assert_allclose(cpu, gpu, atol=1e-2 if ceiling else 1e-4)
