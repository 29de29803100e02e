"""Token vectors and regression through the trainer."""

import pytest
import torch
from transformers import AutoModel

import tiny
from embedsmith.models.embedder import Embedder
from embedsmith.train.batch import Batch, cosine_distance, squared_distance
from embedsmith.train.gradients import Runner
from embedsmith.train.loop import update
from embedsmith.train.optimizer import Optimizer


def token_regression(model):
    texts = model.tokenizer.texts(tiny.texts(50), "passage")
    count, generator = sum(len(text.ids) for text in texts), torch.Generator().manual_seed(0)
    head = torch.randn(32, 5, generator=generator).div(6).requires_grad_()
    return Batch(
        texts,
        lambda states: states @ head,
        torch.randn(count, 5, generator=generator),
        torch.full((count,), 1 / count),
        loss=squared_distance,
        heads=[head],
    )


def gradients(*weights):
    return torch.cat([each.grad.flatten() for each in weights if each.grad is not None])


def plain_results(folder, batch):
    plain = AutoModel.from_pretrained(folder)
    states = torch.cat([plain(torch.tensor(text.ids[None])).last_hidden_state[0] for text in batch.texts])
    (batch.score(states) - batch.target).square().sum(1).mean().backward()
    return states.detach(), gradients(*plain.parameters(), *batch.heads)


@pytest.mark.parametrize("family", ["bert", "mpnet"])  # packed, and padded
@pytest.mark.parametrize(("tokens", "threads"), [(10_000, 1), (100, 1), (600, 2)])
def test_token_vectors_and_their_gradients_equal_the_plain_models(tiny_model, family, tokens, threads):
    model = Embedder.load(tiny_model(family), "cpu", pooling="colbert", l2_normalize=False)
    model.pack_tokens = 200
    batch, before = token_regression(model), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        Runner(model, tokens).backward(batch)
        states = model.run(batch.texts)
    finally:
        torch.set_num_threads(before)
    found = states, gradients(*model.network.parameters(), *batch.heads)
    expected = plain_results(tiny_model(family), token_regression(model))
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-3)


def test_vectors_regress_on_targets(tiny_embedder):
    model = Embedder.load(tiny_embedder, "cpu")
    texts = model.tokenizer.texts(tiny.texts(8), "query")
    target = torch.randn(8, 32, generator=torch.Generator().manual_seed(0))
    batch = Batch(texts, lambda vectors: vectors, target, torch.full((8,), 1 / 8), loss=cosine_distance)
    runner, optimizer = Runner(model, 100), Optimizer(model.network)
    steps = [update(runner, optimizer, [batch], 1e-2) for _ in range(20)]
    assert steps[-1]["loss"] < 0.3 * steps[0]["loss"]
    assert steps[-1]["train_accuracy"] == 0
