"""The packed engine against the plain transformers model, one text at a time."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

import tiny
from as_gpu import as_gpu
from embedsmith.models import attention
from embedsmith.models.embedder import Embedder
from embedsmith.models.packing import plan_packs
from embedsmith.models.reranker import Reranker

TEXTS = [*tiny.texts(9), "tide", "tide"]
SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
CASES = [(family, {}) for family in tiny.FAMILIES] + [
    ("llama", {"is_causal": False}),
    ("qwen3", SLIDING),
    ("qwen3", {**SLIDING, "is_causal": False}),
]


def assert_same_gradients(ours, plain):
    expected = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
    assert len(expected) > 10
    found = dict(ours.named_parameters())
    for name, gradient in expected.items():
        torch.testing.assert_close(found[name].grad, gradient, atol=2e-5, rtol=1e-3, msg=name)


@pytest.mark.parametrize(("family", "changes"), CASES)
def test_vectors_and_gradients_equal_the_plain_models(tiny_model, family, changes):
    folder = tiny_model(family, **changes)
    plain, tokenizer = AutoModel.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    states = [plain(**tokenizer(text, return_tensors="pt")).last_hidden_state[0] for text in TEXTS]
    expected = torch.nn.functional.normalize(torch.stack([each.mean(0) for each in states]))

    embedder = Embedder.load(folder, device="cpu")
    network = embedder.network
    assert network.packed == (family != "mpnet")
    vectors = network(network.pack(embedder.tokenizer.texts(TEXTS, "passage")))
    torch.testing.assert_close(vectors, expected, atol=1e-5, rtol=0)
    embedder.pack_tokens = 50
    np.testing.assert_allclose(embedder.encode_passages(TEXTS), expected.detach(), atol=1e-5)

    direction = torch.randn(expected.shape, generator=torch.Generator().manual_seed(0))
    expected.backward(direction)
    vectors.backward(direction)
    assert_same_gradients(network.model, plain)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scores_and_gradients_equal_the_plain_classifiers(tiny_model, family):
    folder = tiny_model(family, classifier=True)
    plain = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = list(zip(tiny.texts(len(TEXTS), seed=1, longest=6), TEXTS, strict=True))
    expected = torch.cat([plain(**tokenizer(*pair, return_tensors="pt")).logits for pair in pairs])

    reranker = Reranker.load(folder, device="cpu")
    assert reranker.network.packed == (family != "mpnet")
    scores = reranker.network(reranker.network.pack(reranker.tokenizer.pairs(pairs)))
    torch.testing.assert_close(scores, expected, atol=1e-5, rtol=0)
    expected.mean().backward()
    scores.mean().backward()
    assert_same_gradients(reranker.network.model, plain)


def test_a_model_that_packs_wrongly_is_padded_instead(tiny_embedder, monkeypatch, caplog):
    expected = Embedder.load(tiny_embedder, device="cpu").encode_passages(TEXTS)
    grouped = attention.grouped_attention

    def leaky(query, key, value, boundaries, *rest):
        return grouped(
            query, key, value, attention.Boundaries((len(query),), boundaries.offsets, len(query)), *rest
        )

    monkeypatch.setattr(attention, "grouped_attention", leaky)
    embedder = Embedder.load(tiny_embedder, device="cpu")
    assert not embedder.network.packed
    assert "packed states differ" in caplog.text
    np.testing.assert_allclose(embedder.encode_passages(TEXTS), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "changes", "shares_heads"), [(*case, None) for case in CASES] + [("llama", {}, False)]
)
def test_a_gpu_agrees_with_the_cpu(tiny_model, monkeypatch, family, changes, shares_heads):
    """Without a GPU, the CPU takes its paths."""
    if shares_heads is False:
        monkeypatch.setattr(attention, "_KERNEL_SHARES_HEADS", False)
    folder = tiny_model(family, **changes)

    def vectors_and_gradient(device):
        embedder = Embedder.load(folder, device, trainable=True)
        network = embedder.network
        assert network.packed == (family != "mpnet")
        vectors = network(network.pack(embedder.tokenizer.texts(TEXTS, "passage")))
        vectors[:, ::2].sum().backward()
        parts = [weight.grad.flatten() for weight in network.parameters() if weight.grad is not None]
        return vectors.detach().cpu(), torch.cat(parts).cpu()

    vectors, gradient = vectors_and_gradient("cpu")
    with nullcontext() if torch.cuda.is_available() else as_gpu():
        found, in_bf16 = vectors_and_gradient(None), Embedder.load(folder).encode_passages(TEXTS)
    assert torch.cosine_similarity(vectors, found[0]).min() > 0.999
    assert torch.cosine_similarity(gradient, found[1], dim=0) > 0.99
    assert (in_bf16 * vectors.numpy()).sum(1).min() > 0.995


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), max_size=60), st.integers(1, 600), st.booleans())
def test_packs_hold_each_text_once_within_the_budget(lengths, budget, padded):
    packs = plan_packs(lengths, budget, padded)
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    for pack in packs:
        sizes = [lengths[index] for index in pack]
        assert len(pack) == 1 or (max(sizes) * len(sizes) if padded else sum(sizes)) <= budget


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 300), min_size=1, max_size=60), st.integers(1, 600), st.integers(2, 4))
def test_packs_for_lanes_hold_each_text_once_and_overhang_by_one_at_most(lengths, budget, lanes):
    packs = plan_packs(lengths, budget, False, lanes)
    assert sorted(index for pack in packs for index in pack) == list(range(len(lengths)))
    assert max(sum(lengths[index] for index in pack) for pack in packs) <= budget + max(lengths)


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
@pytest.mark.parametrize("family", ["bert", "mpnet", "llama"])
def test_token_vectors_equal_the_plain_models(tiny_model, device, family):
    plain, embedder = (
        AutoModel.from_pretrained(tiny_model(family)),
        Embedder.load(tiny_model(family), device, pooling="colbert"),
    )
    texts, tolerance = embedder.tokenizer.texts(TEXTS, "passage"), 1e-5 if device == "cpu" else 0.2
    expected = torch.cat(
        [plain(torch.tensor(text.ids[None])).last_hidden_state[0] for text in texts]
    ).detach()
    vectors = embedder.encode_passages(TEXTS)
    assert [len(each) for each in vectors] == [len(text.ids) for text in texts]
    np.testing.assert_allclose(
        np.concatenate(list(vectors)), torch.nn.functional.normalize(expected), atol=tolerance / 4
    )


@pytest.mark.parametrize("device", ["cpu", *["cuda"] * torch.cuda.is_available()])
def test_two_towers_give_each_role_its_own_vectors(tiny_embedder, tmp_path, device):
    tuned, base = tiny.make_two_towers(tiny_embedder, tmp_path / "model")
    both = Embedder.load(tmp_path / "model", device)
    for role, model in (("query", tuned), ("passage", base)):
        assert (both.encode(TEXTS, role) * model.encode(TEXTS, role)).sum(1).min() > 0.995


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_text_gives_the_tokens_of_the_whole(tiny_reranker, side):
    ours = Reranker.load(tiny_reranker, "cpu").tokenizer
    plain = AutoTokenizer.from_pretrained(tiny_reranker, truncation_side=side)
    text, ours.cut_side = " ".join(tiny.texts(100)), side
    assert len(text) > 2 * 200 * 16
    for found, parts in ((ours.texts([text], "passage", 16), []), (ours.pairs([("bee", text)], 16), ["bee"])):
        assert found[0].cut
        assert found[0].ids.tolist() == plain(*parts, text, truncation=True, max_length=16).input_ids


def test_empty_inputs(tiny_embedder):
    embedder = Embedder.load(tiny_embedder)
    assert embedder.encode_queries([]).shape == (0, 32)
    assert np.linalg.norm(embedder.encode_queries([""])) == pytest.approx(1, abs=1e-5)
