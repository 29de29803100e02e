import shutil

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

import tiny
from embedsmith import Embedder, Reranker, embed, rerank
from embedsmith.artifacts import Output
from embedsmith.evaluate.runs import dense_run
from embedsmith.search.compact import as_type
from embedsmith.search.windows import windows

ROWS = tiny.labelled_rows(40)
QUERIES = [row["query"] for row in ROWS]


def ndcg(scores):
    """Query n is answered by passage n."""
    return ndcg_score(np.eye(len(scores)), scores, k=10)


@pytest.fixture
def common(tmp_path, tiny_embedder):
    data = tiny.write_beir(tmp_path / "beir", ROWS)
    return {"eval_data_path": data, "artifact_root": tmp_path / "out", "base_model": tiny_embedder}


def test_the_hybrid_weight_is_the_setting_or_finetunes_or_a_half(common, tiny_embedder):
    common["eval_compact"] = False
    results = embed.eval(**common)
    assert results["_metadata"]["hybrid"]["weight"] == 0.5
    assert results["_comparisons"]["hybrid_vs_base"]["NDCG@10"]["low"] > 0
    assert "Hybrid search beats the base model" in (verdict := results["_metadata"]["verdict"][0])
    assert "weight of 0.5" in verdict

    summary = {"base_model": str(tiny_embedder), "model_changes": {}, "hybrid_weight": 0.0}
    Output(common["artifact_root"], "finetune", []).produce([], lambda _: summary)
    shutil.copytree(tiny_embedder, common["artifact_root"] / "model")
    results = embed.eval(**common)
    assert results["hybrid"] == results["base"]
    assert "Hybrid" not in " ".join(results["_metadata"]["verdict"])
    results = embed.eval(hybrid_weight=1, **common)
    assert results["hybrid"] == results["bm25"]


def test_an_id_gets_its_best_row_however_deep_that_lies():
    rng = np.random.default_rng(0)
    owners = np.repeat(np.arange(12), [200, *[3] * 11])
    passages, queries = rng.normal(size=(len(owners), 4)), rng.normal(size=(9, 4))
    run = dense_run(list("abcdefghi"), queries, list(map(str, owners)), passages, 7)
    for query, scores in zip("abcdefghi", queries @ passages.T, strict=True):
        best = {str(owner): scores[owners == owner].max() for owner in range(12)}
        assert run[query] == pytest.approx(dict(sorted(best.items(), key=lambda hit: -hit[1])[:7]), abs=1e-5)


def test_long_documents_score_by_their_best_chunk(
    common, tiny_embedder, tiny_reranker, tmp_path, monkeypatch
):
    pages = ["\n\n".join([*tiny.texts(16, n), row["pos_doc"][0]]) for n, row in enumerate(ROWS)]
    rows = [{"query": query, "pos_doc": [page]} for query, page in zip(QUERIES, pages, strict=True)]
    common["eval_data_path"] = tiny.write_beir(tmp_path / "long", rows)
    model = Embedder.load(tiny_embedder)
    chunks = windows({str(n): page for n, page in enumerate(pages)}, model.tokenizer)
    scores = model.encode_queries(QUERIES) @ model.encode_passages(chunks.texts).T
    owners = np.array(chunks.owners, int)
    best = np.stack([scores[:, owners == n].max(1) for n in range(len(pages))], 1)

    results = embed.eval(eval_compact=False, **common)
    assert results["base"]["NDCG"]["NDCG@10"] == pytest.approx(ndcg(best), abs=1e-5)
    assert f"best chunk: {len(owners)} chunks" in " ".join(results["_metadata"]["verdict"])
    results = embed.eval(long_documents="truncate", eval_compact=False, **common)
    whole = model.encode_queries(QUERIES) @ model.encode_passages(pages).T
    assert results["base"]["NDCG"]["NDCG@10"] == pytest.approx(ndcg(whole), abs=1e-5)
    assert results["_metadata"]["long_documents"]["scored_by"] == "truncation"

    read = []
    monkeypatch.setattr(
        Reranker, "score", lambda _, pairs, advance: read.extend(pairs) or np.ones(len(pairs))
    )
    rerank.eval(retrieval_model=tiny_embedder, top_k=1, **common | {"base_model": tiny_reranker})
    assert read == [(query, chunks.texts[row]) for query, row in zip(QUERIES, scores.argmax(1), strict=True)]


def test_short_and_coarse_vectors_score_as_served_ones_do(common, tiny_embedder):
    results = embed.eval(eval_dims=[12, 64], **common)
    rows = {(row["dimensions"], row["type"]): row for row in results["_compact"]["base"]}
    assert [row["bytes"] for row in rows.values()] == [128, 32, 4, 48, 12, 2]
    assert rows[32, "float"]["ndcg"] == results["base"]["NDCG"]["NDCG@10"]
    model = Embedder.load(tiny_embedder)
    full = model.encode_queries(QUERIES), model.encode_passages([row["pos_doc"][0] for row in ROWS])
    queries, passages = (each[:, :12] / np.linalg.norm(each[:, :12], axis=1, keepdims=True) for each in full)
    assert rows[12, "float"]["ndcg"] == pytest.approx(ndcg(queries @ passages.T), abs=1e-5)

    int8 = as_type(queries, "int8").astype(int) @ as_type(passages, "int8").astype(int).T
    hamming = np.bitwise_count(as_type(queries, "ubinary")[:, None] ^ as_type(passages, "ubinary")).sum(2)
    for kind, scores in {"int8": int8, "binary": -hamming.astype(int)}.items():
        worst, best = (ndcg(scores + np.eye(40) * nudge) for nudge in (-0.5, 0.5))  # ties fall either way
        assert worst - 1e-5 <= rows[12, kind]["ndcg"] <= best + 1e-5
