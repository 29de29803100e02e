"""The loop on each device, with only the libraries that an offline GPU machine has."""

import pytest
import torch

import tiny
import tiny_images
from embedsmith.models.embedder import Embedder
from embedsmith.models.reranker import Reranker
from embedsmith.records import Question, TrainingSet
from embedsmith.train import lora
from embedsmith.train.by_group import Grouping, by_group
from embedsmith.train.examples import Examples
from embedsmith.train.gradients import Runner
from embedsmith.train.loop import update
from embedsmith.train.memory import token_budget
from embedsmith.train.optimizer import Optimizer

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("kind", [Embedder, Reranker])
@pytest.mark.parametrize("adapter", [False, True])
def test_the_loss_falls_and_the_weights_stay_fp32(tiny_model, device, family, kind, adapter):
    model = kind.load(tiny_model(family), device, trainable=True)
    if adapter:
        torch.manual_seed(0)
        lora.add_adapter(model, dim=4, alpha=16)
    rows = tiny.labelled_rows(8)
    questions = [Question("", row["query"], row["pos_doc"], row["neg_doc"]) for row in rows]
    data = TrainingSet({text: text for row in rows for text in row["pos_doc"]}, questions)
    grouping = Grouping(8, 3, 0.05 if kind is Embedder else 1.0)
    batches = by_group(Examples(data, model.tokenizer), range(8), grouping, epochs=1, seed=0).make_epoch(0)[
        0
    ]()

    assert token_budget(model.network) > 10_000
    runner, optimizer = Runner(model, 100), Optimizer(model.network)  # so that some packs are run twice
    losses = [update(runner, optimizer, batches, 3e-3)["loss"] for _ in range(25)]
    assert losses[-1] < 0.8 * losses[0]
    assert model.network.packed
    assert {weight.dtype for weight in model.network.parameters()} == {torch.float32}
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            runner.backward(batches[0])
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("family", "pooling", "adapter"),
    [("bert", "colbert", False), ("llava", "colbert", True), ("llava", "mean", False), ("clip", None, False)],
)
def test_token_vectors_and_images_train(tiny_embedder, tmp_path, device, family, pooling, adapter):
    folder = tiny_embedder if family == "bert" else tiny_images.make_model(tmp_path, family)
    model = Embedder.load(folder, device, trainable=True, pooling=pooling, is_causal=False)
    if adapter:
        torch.manual_seed(0)
        lora.add_adapter(model, dim=4, alpha=16)
    words = tiny_images.WORDS[:4]
    passages = dict(zip(words, tiny.texts(4), strict=True))
    if family != "bert":
        passages |= {word: tiny_images.page([word], text=word * (word == "oven")) for word in words[:3]}
    data = TrainingSet(passages, [Question("", word, [word]) for word in words])
    grouping = Grouping(4, 1, 0.2, local_batch_size=4, in_batch=True)
    (step,) = by_group(Examples(data, model.tokenizer), range(4), grouping, epochs=1, seed=0).make_epoch(0)

    assert token_budget(model.network) > 10_000
    runner, optimizer = Runner(model, 50), Optimizer(model.network)
    losses = [update(runner, optimizer, step(), 3e-3)["loss"] for _ in range(12)]
    assert losses[-1] < 0.8 * losses[0]
