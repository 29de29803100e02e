"""Compiled and checkpointed blocks, on a CPU that takes a GPU's paths and on a GPU if there is one."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import tiny
from as_gpu import gpu_or_stand_in
from embedsmith.models import blocks, model
from embedsmith.models.embedder import Embedder
from embedsmith.train import lora


@pytest.fixture
def device():
    with gpu_or_stand_in() as name:
        yield name


@pytest.fixture
def backend(device, monkeypatch):
    """Counts the graphs. They are traced and differentiated, but only on a GPU made into kernels."""
    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter))
    blocks._compiled.cache_clear()
    yield counter
    blocks._compiled.cache_clear()
    torch.compiler.reset()


def vectors_and_gradient(embedder, texts):
    network = embedder.network
    network.zero_grad()
    vectors = network(network.pack(embedder.tokenizer.texts(texts, "passage")))
    vectors[:, ::2].sum().backward()
    parts = [weight.grad.flatten() for weight in network.parameters() if weight.grad is not None]
    return vectors.detach(), torch.cat(parts)


@pytest.mark.parametrize(
    ("family", "changes", "checkpointed", "graphs"),
    [("llama", {"is_causal": False}, True, 1), ("modernbert", {}, False, 2)],
)
def test_each_kind_of_block_is_compiled_once(
    tiny_model, device, backend, family, changes, checkpointed, graphs
):
    embedder = Embedder.load(tiny_model(family, **changes), device, trainable=True)
    packs = [tiny.texts(count, seed=count, longest=9 * count) for count in (5, 3, 9)]
    expected = [vectors_and_gradient(embedder, texts) for texts in packs]
    if checkpointed:
        embedder.network.passes.checkpoint()
    embedder.network.compile_for(1e9)
    assert not embedder.network.passes.compiled
    embedder.network.compile_for(np.inf)
    for texts, (vectors, gradient) in zip(packs, expected, strict=True):
        found = vectors_and_gradient(embedder, texts)
        assert torch.cosine_similarity(found[0], vectors).min() > 0.999
        assert (found[1] - gradient).norm() < 0.05 * gradient.norm()
    assert embedder.network.passes.compiled and backend.frame_count == graphs


def test_a_long_encoding_job_compiles_and_goes_on_without_a_compiler(
    tiny_embedder, device, backend, monkeypatch, caplog
):
    def absent(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=absent))
    monkeypatch.setattr(blocks, "_FLOPS_THAT_REPAY_COMPILING", 1)
    embedder, texts = Embedder.load(tiny_embedder, device), tiny.texts(9)
    expected = embedder.encode_passages(texts)
    assert "compile" not in caplog.text
    monkeypatch.setattr(model, "_TEXTS_TOKENIZED_AT_ONCE", 2)
    assert (embedder.encode_passages(texts) * expected).sum(1).min() > 0.999
    assert caplog.text.count("Going on without torch.compile") == 1 and "C compiler" in caplog.text


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_frozen_weights_in_bf16_change_nothing(tiny_model, device, family):
    embedder, texts = Embedder.load(tiny_model(family), device, trainable=True), tiny.texts(5)
    lora.add_adapter(embedder, dim=4, alpha=16)
    expected = vectors_and_gradient(embedder, texts)
    lora.round_frozen(embedder.network)
    torch.testing.assert_close(vectors_and_gradient(embedder, texts), expected, atol=1e-3, rtol=1e-2)
    weights = [weight for block in embedder.network.blocks() for weight in block.parameters()]
    kinds = {(weight.requires_grad, weight.dtype) for weight in weights if weight.dim() == 2}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
