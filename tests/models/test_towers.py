"""Tuned queries over the base model's passage vectors."""

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

import tiny
from embedsmith.errors import UserError
from embedsmith.models.embedder import Embedder
from embedsmith.models.source import model_digest
from embedsmith.search.vectors import VectorCache

TEXTS = tiny.texts(7)


@pytest.fixture(scope="module", params=["bert", "modernbert", "llama"])
def towers(request, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run") / "model"
    return folder, *tiny.make_two_towers(tiny_model(request.param), folder)


def test_passages_get_the_bases_vectors_and_queries_the_tuned(towers):
    folder, tuned, base = towers
    queries, passages = tuned.encode_queries(TEXTS), base.encode_passages(TEXTS)
    assert np.abs(queries - base.encode_queries(TEXTS)).max() > 0.01
    both = Embedder.load(folder.parent, "cpu")
    np.testing.assert_array_equal(both.encode_queries(TEXTS), queries)
    np.testing.assert_array_equal(both.encode_passages(TEXTS), passages)
    mixed = both.tokenizer.texts(TEXTS[:2], "passage") + both.tokenizer.texts(TEXTS[:1], "query")
    np.testing.assert_allclose(both.results(mixed[::-1]), [queries[0], passages[1], passages[0]], atol=1e-5)

    peer = SentenceTransformer(str(folder), device="cpu")
    np.testing.assert_allclose(peer.encode_query(TEXTS), queries, atol=1e-5)
    np.testing.assert_allclose(peer.encode_document(TEXTS), passages, atol=1e-5)
    alone = SentenceTransformer(str(folder / "query"), device="cpu")
    np.testing.assert_allclose(alone.encode_query(TEXTS), queries, atol=1e-5)


def test_passages_come_from_the_bases_cache(towers, tmp_path):
    folder, tuned, base = towers
    cache, both = VectorCache(tmp_path), Embedder.load(folder, "cpu")
    expected = cache.encode(base, TEXTS, "passage")
    files = set(tmp_path.rglob("*"))
    np.testing.assert_array_equal(cache.encode(both, TEXTS, "passage"), expected)
    assert set(tmp_path.rglob("*")) == files
    np.testing.assert_array_equal(cache.encode(both, TEXTS, "query"), tuned.encode_queries(TEXTS))
    assert both.identity != base.identity


def test_saving_digests_and_refusals(tiny_embedder, tmp_path):
    tiny.make_two_towers(tiny_embedder, first := tmp_path / "first")
    both = Embedder.load(first, "cpu")
    both.save(second := tmp_path / "second")
    assert Embedder.load(second, "cpu").identity == both.identity
    with pytest.raises(UserError, match="only one can be trained"):
        Embedder.load(first, "cpu", trainable=True)
    before = model_digest(second)
    Embedder.load(tiny_embedder, "cpu", pooling="cls").save(second / "query")
    assert model_digest(second) != before
    with pytest.raises(UserError, match="differ in"):
        Embedder.load(second, "cpu")
