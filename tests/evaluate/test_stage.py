import json
import random

import numpy as np
import pytest
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

import tiny
from embedsmith import Embedder, Reranker, UserError, embed, rerank

ROWS = tiny.labelled_rows(40)


@pytest.fixture
def common(tmp_path):
    return {"eval_data_path": tiny.write_beir(tmp_path / "beir", ROWS), "artifact_root": tmp_path / "out"}


def test_results_follow_nvidias_schema_and_equal_sentence_transformers(common, tiny_model):
    base, other = tiny_model("bert"), tiny_model("modernbert")
    results = embed.eval(base_model=base, finetuned_model_path=other, **common)
    assert results == json.loads((common["artifact_root"] / "eval_results.json").read_text())
    queries = {str(n): row["query"] for n, row in enumerate(ROWS)}
    corpus = {f"d{n}": row["pos_doc"][0] for n, row in enumerate(ROWS)}
    judge = InformationRetrievalEvaluator(
        queries, corpus, {key: {f"d{key}"} for key in queries}, write_csv=False
    )
    for name, folder in {"base": base, "finetuned": other}.items():
        theirs = judge(SentenceTransformer(str(folder), device="cpu"))
        ours = {key: value for section in results[name].values() for key, value in section.items()}
        for key, peer in {
            "NDCG@10": "ndcg@10",
            "MRR@10": "mrr@10",
            "P@5": "precision@5",
            "MAP@100": "map@100",
        }.items():
            assert ours[key] == pytest.approx(theirs[f"cosine_{peer}"], abs=1e-5)
    assert list(results["bm25"]) == ["NDCG", "MAP", "Recall", "Precision", "MRR"]
    assert list(results["bm25"]["Recall"]) == ["Recall@1", "Recall@5", "Recall@10", "Recall@100"]
    change = results["_comparisons"]["finetuned_vs_base"]["NDCG@10"]
    expected = results["finetuned"]["NDCG"]["NDCG@10"] - results["base"]["NDCG"]["NDCG@10"]
    assert change["low"] < change["delta"] == pytest.approx(expected, abs=1e-4)


def test_equal_ids_are_hits_unless_ignored(common, tiny_embedder, tmp_path):
    common["eval_data_path"] = tiny.write_beir(
        tmp_path / "same", [row | {"query": row["pos_doc"][0]} for row in ROWS]
    )
    assert embed.eval(base_model=tiny_embedder, **common)["base"]["NDCG"]["NDCG@1"] == 1
    results = embed.eval(base_model=tiny_embedder, ignore_identical_ids=True, **common)
    assert (results["base"]["Recall"]["Recall@100"], results["_metadata"]["ignore_identical_ids"]) == (
        0,
        True,
    )


def test_a_constant_model_does_not_look_good_in_any_corpus_order(common, tiny_embedder, monkeypatch):
    monkeypatch.setattr(Embedder, "encode", lambda _, texts, *rest: np.ones((len(texts), 32), np.float32))
    before = embed.eval(base_model=tiny_embedder, k_values=[5], **common)
    corpus = common["eval_data_path"] / "corpus.jsonl"
    corpus.write_text("\n".join(random.Random(0).sample(corpus.read_text().splitlines(), 40)))
    after = embed.eval(base_model=tiny_embedder, k_values=[5], **common)
    assert (after["base"], after["bm25"]) == (before["base"], before["bm25"])
    assert after["base"]["Recall"]["Recall@5"] == 5 / 40


def test_a_named_model_that_is_missing_is_an_error(common, tiny_embedder, tmp_path):
    with pytest.raises(UserError, match="no model folder"):
        embed.eval(base_model=tiny_embedder, finetuned_model_path=tmp_path / "absent", **common)


def test_the_report_escapes_text(tmp_path, tiny_embedder):
    data = tiny.write_beir(tmp_path / "<script>", ROWS)
    embed.eval(base_model=tiny_embedder, eval_data_path=data, artifact_root=tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;" in page


def test_reranking_is_judged_against_its_frozen_first_stage(
    common, tiny_embedder, tiny_reranker, monkeypatch
):
    embedder = Embedder.load(tiny_embedder)

    def evaluate(score, **settings):
        monkeypatch.setattr(
            Reranker, "score", lambda _, pairs, advance: np.array([score(*pair) for pair in pairs])
        )
        return rerank.eval(
            base_model=tiny_reranker, retrieval_model=tiny_embedder, top_k=5, **common, **settings
        )

    same = evaluate(
        lambda query, passage: embedder.encode_queries([query])[0] @ embedder.encode_passages([passage])[0]
    )
    assert same["base"] == same["retriever"]
    assert list(same["base"]["NDCG"]) == ["NDCG@1", "NDCG@5"]
    assert "not clearly different from the retriever alone" in same["_metadata"]["verdict"][0]

    answers = {(row["query"], row["pos_doc"][0]) for row in ROWS}
    perfect = evaluate(lambda *pair: float(pair in answers), k_values=[1])
    assert perfect["base"]["Recall"]["Recall@1"] == perfect["_metadata"]["candidate_recall"] < 1
    assert "beats the retriever alone" in perfect["_metadata"]["verdict"][0]
