"""Losses averaged over the first dimensions of the vectors."""

import pytest
import torch

import tiny
from embedsmith import Embedder, UserError
from embedsmith.train.batch import Batch, cosine_distance
from embedsmith.train.config import TrainConfig
from embedsmith.train.gradients import Runner
from embedsmith.train.matryoshka import nested
from embedsmith.train.stage import train

SIZES = [32, 12, 4]


def test_loss_and_gradients_equal_sentence_transformers(tiny_embedder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.losses import MatryoshkaLoss, MultipleNegativesRankingLoss

    queries, passages = tiny.texts(6, 1, 6), tiny.texts(6)
    peer = SentenceTransformer(str(tiny_embedder), device="cpu").eval()
    objective = MatryoshkaLoss(peer, MultipleNegativesRankingLoss(peer, scale=20), SIZES, [1 / 3] * 3)
    expected = objective([peer.preprocess(queries), peer.preprocess(passages)], None)
    expected.backward()

    model = Embedder.load(tiny_embedder, "cpu", trainable=True)
    texts = model.tokenizer.texts(queries, "query") + model.tokenizer.texts(passages, "passage")
    batch = Batch(texts, lambda out: out[:6] @ out[6:].T * 20, torch.eye(6), torch.full((6,), 1 / 6))
    loss, _ = Runner(model, 10_000).backward(nested(batch, SIZES))
    torch.testing.assert_close(loss, expected.detach())
    ours = dict(model.network.model.named_parameters())
    theirs = {
        name: each.grad for name, each in peer[0].auto_model.named_parameters() if each.grad is not None
    }
    assert len(theirs) > 30
    for name, gradient in theirs.items():
        torch.testing.assert_close(ours[name].grad, gradient, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("changes", [{"allowed": ~torch.eye(3).bool().roll(1, 1)}, {"loss": cosine_distance}])
def test_any_batchs_loss_becomes_its_mean_over_the_sizes(changes):
    outputs, index = torch.randn(2, 3, 32, generator=torch.Generator().manual_seed(0))
    batch = Batch([], lambda out: out @ index.T, torch.eye(3), torch.tensor([0.5, 0.3, 0.2]), **changes)

    def loss(batch, outputs):
        return batch.losses(batch.logits(outputs)) @ batch.weight

    cuts = [torch.nn.functional.normalize(outputs * (torch.arange(32) < size)) for size in SIZES]
    torch.testing.assert_close(loss(nested(batch, SIZES), outputs), sum(loss(batch, cut) for cut in cuts) / 3)


def test_a_run_trains_the_short_vectors_and_says_which(tiny_embedder, tmp_path):
    rows = tiny.labelled_rows()
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", rows)

    def run(name, **values):
        shared = {"base_model": tiny_embedder, "train_data_path": data, "device": "cpu"}
        shared |= {"checkpoint_dir": tmp_path / name, "learning_rate": 2e-3, "num_epochs": 15}
        return train(TrainConfig.of(shared | values))

    def short_loss(name):
        model = Embedder.load(tmp_path / name, "cpu")
        texts = [row["query"] for row in rows] + [row["pos_doc"][0] for row in rows]
        short = torch.nn.functional.normalize(torch.tensor(model.encode_queries(texts)[:, :4]))
        return torch.nn.functional.cross_entropy(short[:24] @ short[24:].T * 30, torch.arange(24))

    assert run("nested", matryoshka_dims=[4, 4])["matryoshka_dims"] == [32, 4]
    assert run("plain")["matryoshka_dims"] is None
    assert short_loss("nested") < 0.7 * short_loss("plain")
    with pytest.raises(UserError, match="have 32 dimensions"):
        run("wide", matryoshka_dims=[64])
    with pytest.raises(UserError, match="for embedders"):
        run("reranker", kind="reranker", matryoshka_dims=[4])
