"""The figures by which a model is chosen, and by which reranking is advised."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

import retrieval_files as files
import tiny
from embedsmith import Embedder, Reranker, embed, rerank

ROWS = tiny.labelled_rows(60)
PASSAGES = {str(n): row["pos_doc"][0] for n, row in enumerate(ROWS)}


@pytest.fixture
def common(tmp_path):
    rows = [files.row(str(n), row["query"], [str(n)], [str((n + 1) % 10)]) for n, row in enumerate(ROWS)]
    return {
        "train_data_path": files.corpus_json(tmp_path / "train", PASSAGES, rows[:10]),
        "val_data_path": files.corpus_json(tmp_path / "dev", PASSAGES, rows[10:40]),
        "artifact_root": tmp_path / "out",
        "max_steps": 1,
    }


def test_the_base_is_scored_over_the_whole_corpus(common, tiny_embedder):
    model = Embedder.load(tiny_embedder)
    queries = model.encode_queries([row["query"] for row in ROWS[10:40]])
    expected = ndcg_score(np.eye(60)[10:40], queries @ model.encode_passages([*PASSAGES.values()]).T, k=10)
    base = embed.finetune(base_model=tiny_embedder, **common)["candidates"][0]
    assert (base["name"], base["ndcg"]) == ("base", pytest.approx(expected))


@pytest.mark.parametrize(("sign", "advice"), [(1, "reranking pays"), (-1, "reranking is not shown to pay")])
def test_reranking_is_advised_only_if_it_wins_on_dev(
    common, tiny_embedder, tiny_reranker, monkeypatch, sign, advice
):
    answers = {(row["query"], row["pos_doc"][0]) for row in ROWS}
    monkeypatch.setattr(
        Reranker,
        "score",
        lambda _, pairs, advance: np.array([sign * float(pair in answers) for pair in pairs]),
    )
    summary = rerank.finetune(base_model=tiny_reranker, retrieval_model=tiny_embedder, top_k=30, **common)
    assert advice in summary["verdict"]
