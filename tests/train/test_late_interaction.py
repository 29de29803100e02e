"""colbert pooling from training to the server."""

import json

import numpy as np
import pytest
import torch
from sentence_transformers import MultiVectorEncoder

import exported
import tiny
from embedsmith import embed
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set
from embedsmith.models.embedder import Embedder
from embedsmith.prepare.mine import MineConfig, mine
from embedsmith.search.vectors import VectorCache
from embedsmith.train import recipe
from embedsmith.train.config import TrainConfig
from embedsmith.train.gradients import Runner
from embedsmith.train.job import load_model

ROWS = tiny.labelled_rows(16)
QUERIES, PASSAGES = [row["query"] for row in ROWS], [row["pos_doc"][0] for row in ROWS]


@pytest.fixture(scope="module")
def root(tiny_embedder, tmp_path_factory):
    root = tmp_path_factory.mktemp("late")
    embed.finetune(
        artifact_root=root / "out",
        base_model=tiny_embedder,
        train_data_path=tiny.write_jsonl(root / "rows.jsonl", ROWS),
        pooling="colbert",
        query_prefix="find: ",
        num_epochs=20,
        learning_rate=2e-3,
        keep_best=False,
        device="cpu",
    )
    return root


@pytest.fixture(scope="module")
def peer_scores(root):
    peer = MultiVectorEncoder(str(root / "out" / "model"), device="cpu")
    return peer.similarity(peer.encode_query(QUERIES), peer.encode_document(PASSAGES)).numpy()


@pytest.mark.parametrize("values", [{}, {"batching": "groups"}, {"in_batch_negatives": True}])
@pytest.mark.parametrize("family", ["bert", "mpnet"])  # packed, and padded
def test_the_loss_and_gradients_are_those_of_plain_maxsim(tiny_model, tmp_path, family, values):
    settings = {"pooling": "multi_vector", "temperature": 0.5, "shuffle": False, "device": "cpu"}
    config = TrainConfig.of({"base_model": tiny_model(family), **settings, **values})
    model, data = load_model(config), read_training_set(tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS[:4]))
    (batch,) = recipe.training_plan(config, data, model, 10_000, VectorCache(tmp_path)).batches(0)
    weights = list(model.network.model.encoder.parameters())

    def tokens(text):
        states = model.network.model(torch.tensor(text.ids[None])).last_hidden_state[0]
        return torch.nn.functional.normalize(states)

    loss, _ = Runner(model, 60).backward(batch)
    model.network.use_packing(False)
    queries, passages = batch.texts[:4], [batch.texts[4:]] * 4
    if values:
        groups = [[*row["pos_doc"], *row["neg_doc"], row["neg_doc"][0]] for row in ROWS[:4]]
        passages = [model.tokenizer.texts(group, "passage") for group in groups]
    if "in_batch_negatives" in values:
        passages = [[text for group in passages for text in group]] * 4
    states = {text.ids.tobytes(): tokens(text) for text in batch.texts}
    scores = [
        (states[query.ids.tobytes()] @ states[text.ids.tobytes()].T).amax(1).sum() / 0.5
        for query, candidates in zip(queries, passages, strict=True)
        for text in candidates
    ]
    logits = torch.stack(scores).view(4, -1)
    logits = logits if batch.allowed is None else logits.masked_fill(~batch.allowed, -1e9)
    expected = torch.nn.functional.cross_entropy(logits, batch.target)
    found = loss, tuple(weight.grad for weight in weights)
    torch.testing.assert_close(
        found, (expected, torch.autograd.grad(expected, weights)), atol=5e-5, rtol=1e-3
    )


def test_evaluation_ranks_as_sentence_transformers_does(root, peer_scores):
    embed.eval(artifact_root=root / "out", eval_data_path=tiny.write_beir(root / "beir", ROWS), device="cpu")
    results = json.loads((root / "out" / "eval_results.json").read_text())
    hits = np.mean(peer_scores.argmax(1) == np.arange(len(ROWS)))
    assert results["finetuned"]["Recall"]["Recall@1"] == pytest.approx(hits, abs=1e-4)
    assert hits > max(0.9, results["base"]["Recall"]["Recall@1"])


def test_mining_scores_by_maxsim(root, peer_scores):
    output = root / "mined" / "mined.json"
    paths = {"train_qa_file_path": str(root / "rows.jsonl"), "train_file_output_path": output}
    mine(MineConfig(model_name_or_path=str(root / "out"), hard_negatives_to_mine=2, device="cpu", **paths))
    for own, row in enumerate(json.loads(output.read_text())["data"]):
        scores = peer_scores[own]
        expected = [scores[own], *sorted(scores[scores <= 0.95 * scores[own]], reverse=True)[:2]]
        assert [each["score"] for each in row["pos_doc"] + row["neg_doc"]] == pytest.approx(
            expected, abs=1e-3
        )


def test_the_server_reranks_by_maxsim(root, peer_scores):
    tokens = len(Embedder.load(root / "out", "cpu").encode_queries(QUERIES[:1])[0])
    with exported.serving(exported.backend_of(root / "out")) as client:
        body = {"query": {"text": QUERIES[0]}, "passages": [{"text": text} for text in PASSAGES]}
        rankings = client.post("/v1/ranking", json=body).json()["rankings"]
        assert "/v1/rerank" in client.post("/v1/embeddings", json={"input": "a"}).json()["error"]["message"]
    expected = peer_scores[0, [each["index"] for each in rankings]] / tokens
    assert [each["logit"] for each in rankings] == pytest.approx(expected, abs=1e-4)


def test_an_export_is_refused_before_training(root, tiny_embedder, tmp_path):
    values = {
        "base_model": tiny_embedder,
        "pooling": "colbert",
        "finetune": {"train_data_path": root / "rows.jsonl"},
    }
    with pytest.raises(UserError, match=r"export\.enabled=false"):
        embed.run(None, "finetune", "export", artifact_root=tmp_path, device="cpu", **values)
    assert not list(tmp_path.rglob("training.jsonl"))


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("config_sentence_transformers.json", {"model_type": "ColBERT"}),
        ("sentence_bert_config.json", {"query_expansion": {"length": 32}}),
    ],
)
def test_colbert_models_with_other_inputs_are_refused(tiny_embedder, tmp_path, file, change):
    Embedder.load(tiny_embedder, "cpu", pooling="colbert").save(tmp_path)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    with pytest.raises(UserError, match="cannot run"):
        Embedder.load(tmp_path, "cpu")
