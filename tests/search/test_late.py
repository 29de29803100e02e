"""MaxSim, and the search by it, against plain references. Runs on a GPU too."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import tiny
from embedsmith.models.embedder import Embedder
from embedsmith.models.rows import split_rows
from embedsmith.search import late, maxsim
from embedsmith.search.vectors import VectorCache

DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for name in ("_CPU_BLOCK", "_GPU_BLOCK"):
        monkeypatch.setattr(maxsim, name, (13, 40))
    monkeypatch.setattr(late, "_QUERY_TOKENS", 20)
    monkeypatch.setattr(late, "_PASSAGE_TOKENS", 90)


def random_texts(rng, count, shortest, longest, mean):
    """With means of opposite sign all products are negative, so padding with zeros would win."""
    lengths = rng.integers(shortest, longest + 1, count).tolist()
    return torch.tensor(rng.normal(mean, 1, (sum(lengths), 8)), dtype=torch.float32), lengths


def plain(queries, passages):
    return torch.stack([torch.stack([(q @ p.T).amax(1).sum() for p in passages]) for q in queries])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("shortest", "longest"), [(6, 6), (1, 50)])  # without padding, and with it
@pytest.mark.parametrize("seed", range(3))
def test_scores_and_gradients_equal_a_plain_loop(device, shortest, longest, seed):
    rng = np.random.default_rng(seed)
    (queries, asked), (passages, held) = (
        random_texts(rng, count, shortest, longest, mean) for count, mean in ((5, seed), (11, -seed))
    )
    leaves, direction = (
        (queries.requires_grad_(), passages.requires_grad_()),
        torch.tensor(rng.random((5, 11))),
    )
    expected = plain(queries.split(asked), passages.split(held))
    found = maxsim.maxsim(queries.to(device), asked, passages.to(device), held).cpu()
    with torch.no_grad():
        unrecorded = maxsim.maxsim(queries.to(device), asked, passages.to(device), held).cpu()
    torch.testing.assert_close((found, unrecorded), (expected, expected), rtol=1e-5, atol=1e-4)
    gradients = [torch.autograd.grad(scores, leaves, direction.float()) for scores in (found, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-5, atol=1e-4)


def test_scores_equal_automodels():
    recipe = pytest.importorskip("nemo_automodel.recipes.retrieval.train_bi_encoder")
    rng = np.random.default_rng(0)
    (queries, asked), (passages, held) = random_texts(rng, 4, 1, 9, 1), random_texts(rng, 12, 1, 30, -1)
    padded = pad_sequence(queries.split(asked), True), pad_sequence(passages.split(held), True)
    mask = torch.arange(max(held)) < torch.tensor(held)[:, None]
    expected, _ = recipe.distributed_maxsim_scores_and_labels(*padded, 3, mask, 0)
    torch.testing.assert_close(maxsim.maxsim(queries, asked, passages, held), expected, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("k", [1, 7, 100])
def test_search_equals_sorting_all_scores(device, k):
    rng = np.random.default_rng(k)
    texts = random_texts(rng, 9, 1, 9, 0), random_texts(rng, 60, 1, 30, 0)
    everything = plain(*(vectors.split(lengths) for vectors, lengths in texts)).numpy()
    queries, passages = (split_rows(vectors.numpy(), lengths) for vectors, lengths in texts)
    np.testing.assert_allclose(late.scores(queries[2], passages), everything[2], atol=1e-4)

    among, ceilings = np.arange(0, 60, 2), np.median(everything, 1) + 1e-3
    scores, rows = late.nearest(queries, passages, k, device, among=among, ceilings=ceilings)
    for query, ceiling in enumerate(ceilings):
        allowed = [
            row
            for row in np.argsort(-everything[query])
            if row in among and everything[query, row] <= ceiling
        ]
        assert rows[query].tolist() == (allowed + [-1] * 30)[: min(k, 30)]
    np.testing.assert_allclose(
        scores, np.where(rows < 0, -np.inf, np.take_along_axis(everything, rows, 1)), atol=1e-4
    )
    assert late.nearest(queries[:0], passages, k, device)[1].shape == (0, min(k, 60))


@pytest.mark.parametrize("pooling", ["colbert", "mean"])
def test_passages_are_embedded_once_and_damage_is_repaired(tiny_embedder, tmp_path, monkeypatch, pooling):
    embedder, cache = Embedder.load(tiny_embedder, "cpu", pooling=pooling), VectorCache(tmp_path)
    passages, encode, seen = [*tiny.texts(20), "tide", "tide"], embedder.encode, []
    monkeypatch.setattr(embedder, "encode", lambda texts, *rest: seen.extend(texts) or encode(texts, *rest))
    cache.encode(embedder, passages[:5], "passage")

    def search():
        stored = cache.encode(embedder, passages, "passage")
        return late.nearest(embedder.encode_queries(passages[3:5]), stored, 2, "cpu")

    first = search()
    assert first[1][:, 0].tolist() == [3, 4]
    assert len(seen) == 21 + 2
    for path in tmp_path.rglob("*.f32"):
        path.write_bytes(b"cut short")
    np.testing.assert_allclose(search(), first, atol=1e-4)
