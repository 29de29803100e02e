"""A GPU's memory: what a 1B model takes, counted on tensors without data, and running out of it."""

import weakref
from itertools import count

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModel

import tiny
from as_gpu import as_gpu
from embedsmith.errors import UserError
from embedsmith.models.embedder import Embedder
from embedsmith.models.network import Network
from embedsmith.models.spec import ModelSpec
from embedsmith.models.tokenizing import Encoded
from embedsmith.search import dense, maxsim
from embedsmith.train.batch import Batch, Phase, Plan, all_pairs
from embedsmith.train.gradients import Runner
from embedsmith.train.loop import fit, validate
from embedsmith.train.memory import tokens_within
from embedsmith.train.optimizer import Optimizer

CARD = 21.5 * 2**30  # what CUDA leaves of the smallest cards sold as 24 GB


class Peak(TorchDispatchMode):
    now = most = 0

    def __init__(self):
        super().__init__()
        self.alive = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if torch.is_tensor(each)):
            if id(storage) not in self.alive:
                self.alive.add(id(storage))
                self.now += storage.nbytes()
                weakref.finalize(storage, self.free, id(storage), storage.nbytes())
        self.most = max(self.most, self.now)
        return result

    def free(self, key, size):
        self.alive.remove(key)
        self.now -= size


def llama_1b():
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 128256}
    model = AutoModel.from_config(
        AutoConfig.for_model("llama", num_hidden_layers=16, use_cache=False, **shape)
    )
    network = Network(model, ModelSpec("embedder", 512, 512, 512), 0, classifier=False)
    network.use_packing(True)
    embedder = Embedder(network, None, None)
    embedder.pack_tokens = 16384
    return embedder


def batch_of(model, texts, queries):
    target = torch.eye(queries, len(texts) - queries)
    return Batch(texts, all_pairs(model.spec, texts, queries, 0.05), target, torch.ones(queries) / queries)


def test_a_1b_model_trains_on_24_gb_and_no_pass_reads_a_value():
    """Reading a value makes the host wait for a GPU. These tensors have none, so it would raise."""
    with as_gpu(), FakeTensorMode(), Peak() as peak:
        model = llama_1b()
        with pytest.raises(UserError, match=r"over 21 GB of GPU memory, and 15 GB are free\. Set lora_dim"):
            tokens_within(model.network, 15e9 - peak.now)
        assert tokens_within(model.network, 80e9 - peak.now) > 16384 and not model.network.passes.checkpointed
        tokens = tokens_within(model.network, CARD - peak.now)
        assert tokens > 2048 and model.network.passes.checkpointed
        optimizer = Optimizer(model.network)
        model.network.model.get_input_embeddings().sparse = False  # as on a GPU
        optimizer.step(1e-5)
        texts = [Encoded(np.zeros(length, np.int32)) for length in [16] * 32 + [512] * (tokens // 512 - 1)]
        Runner(model, tokens).backward(batch_of(model, texts, 32))
    assert 19.7e9 < peak.most < CARD - 1e9


def failing(function, calls):
    """`function`, but out of memory at the calls with these numbers."""
    numbers = count()

    def wrapper(*args, **kwargs):
        if next(numbers) in calls:
            raise torch.OutOfMemoryError
        return function(*args, **kwargs)

    return wrapper


def trained(folder, forward=(), backward=()):
    model = Embedder.load(folder, "cpu", trainable=True)
    model.pack_tokens = 300
    batch = batch_of(model, model.tokenizer.texts(tiny.texts(40), "passage"), 8)
    plan, runner, rows = Plan(Phase("", 1, 2, lambda _: [lambda: [batch]] * 2)), Runner(model, 2048), []
    model.network.forward = failing(model.network.forward, forward)
    next(model.network.parameters()).register_hook(failing(lambda _: None, backward))
    checked = validate(runner, plan)
    fit(runner, Optimizer(model.network), plan, range(2), lambda _: 1e-3, lambda _, row, __: rows.append(row))
    return runner.tokens_in_memory, [
        checked["val_loss"],
        *(r[key] for r in rows for key in ("loss", "grad_norm")),
    ]


def test_training_and_validation_go_on_with_the_same_mathematics(tiny_embedder):
    tokens, values = trained(tiny_embedder, forward=[1], backward=[2])  # after some gradients were added
    assert tokens == 512
    assert values == pytest.approx(trained(tiny_embedder)[1], rel=1e-4)
    with pytest.raises(UserError, match="max_tokens_in_memory=512"):
        trained(tiny_embedder, backward=range(99))


def test_encoding_goes_on_with_smaller_packs(tiny_embedder):
    model, texts = Embedder.load(tiny_embedder, "cpu"), tiny.texts(200)
    expected, before = model.encode_passages(texts), model.pack_tokens
    model.network.forward = failing(model.network.forward, [1, 4])
    np.testing.assert_allclose(model.encode_passages(texts), expected, atol=1e-5)
    assert model.pack_tokens == before // 4
    model.network.forward = failing(model.network.forward, range(99))
    with pytest.raises(UserError, match="out of memory"):
        model.encode_passages(texts)


def test_search_goes_on_with_smaller_blocks(monkeypatch, caplog):
    queries, passages = np.split(np.random.default_rng(0).standard_normal((9000, 8), "f"), [20])
    expected = dense.top_k(queries, passages, 5, "cpu")
    monkeypatch.setattr(torch, "mm", failing(torch.mm, [0, 1, 3]))
    np.testing.assert_allclose(dense.top_k(queries, passages, 5, "cpu"), expected, atol=1e-5)

    tokens = torch.from_numpy(queries), [12, 8], torch.from_numpy(passages), [20] * 449
    expected = maxsim.maxsim(*tokens)
    monkeypatch.setattr(torch.Tensor, "amax", failing(torch.Tensor.amax, [2]))
    torch.testing.assert_close(maxsim.maxsim(*tokens), expected)
    assert caplog.text.count("Out of GPU memory") == 4
