"""Batches, the loss, and gradients that do not depend on memory."""

import random
import threading
from collections import Counter

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

import tiny
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set
from embedsmith.records import Instructions, Question, TrainingSet
from embedsmith.search.vectors import VectorCache
from embedsmith.train import recipe
from embedsmith.train.config import TrainConfig
from embedsmith.train.gradients import Runner, balance
from embedsmith.train.job import load_model
from embedsmith.train.loop import update
from embedsmith.train.optimizer import Optimizer


@pytest.fixture
def planned(tiny_embedder, tmp_path):
    def make(data=None, tokens=10_000, **values):
        if not isinstance(data, TrainingSet):
            data = read_training_set(tiny.write_jsonl(tmp_path / "rows.jsonl", data or tiny.labelled_rows()))
        config = TrainConfig.of({"base_model": tiny_embedder, "device": "cpu", **values})
        model = load_model(config)
        return model, recipe.training_plan(config, data, model, tokens, VectorCache(tmp_path / "cache"))

    return make


def gradients(model, batches, tokens, **options):
    model.network.zero_grad()
    loss = sum(Runner(model, tokens, **options).backward(batch)[0] for batch in batches)
    return loss, torch.cat(
        [each.grad.flatten() for each in model.network.parameters() if each.grad is not None]
    )


def cutouts():
    rows = tiny.labelled_rows()
    questions = [Question(str(n), row["query"], [str(n)], origin="cutout") for n, row in enumerate(rows)]
    return TrainingSet({str(n): row["pos_doc"][0] for n, row in enumerate(rows)}, questions)


@pytest.mark.parametrize("mode", ["passages", "groups", "in-batch", "teacher", "reranker"])
def test_gradients_do_not_depend_on_memory(planned, tiny_reranker, mode):
    values = {
        "passages": {},
        "groups": {"batching": "groups"},
        "in-batch": {"in_batch_negatives": True},
        "teacher": {"data": cutouts()},
        "reranker": {"kind": "reranker", "base_model": tiny_reranker},
    }[mode]
    results = []
    for tokens in (10_000, 60):
        model, plan = planned(tokens=tokens, **values)
        results.append(gradients(model, plan.batches(0), tokens))
    assert results[0][1].norm() > 0.01
    torch.testing.assert_close(results[0], results[1], atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize("tokens", [10_000, 600])
def test_packs_run_side_by_side_give_the_same_results_every_time(planned, tokens):
    model, plan = planned(tiny.labelled_rows(60), passages_per_batch=60)
    model.pack_tokens, texts = 200, tiny.texts(60)
    expected = gradients(model, plan.batches(0), tokens), model.encode_passages(texts)
    threads, used = torch.get_num_threads(), set()
    model.network.register_forward_hook(lambda *_: used.add(threading.current_thread().name))
    torch.set_num_threads(2)
    try:
        first, second = (
            (gradients(model, plan.batches(0), tokens), model.encode_passages(texts)) for _ in "12"
        )
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert len(used) == 2
    torch.testing.assert_close(first, expected, atol=2e-5, rtol=1e-3)
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_a_repeated_pass_draws_the_same_dropout(planned):
    model, plan = planned()
    model.pack_tokens = 60
    model.network.train()
    kept, repeated = (gradients(model, plan.batches(0), tokens, random=True) for tokens in (10_000, 60))
    torch.testing.assert_close(kept, repeated, atol=2e-5, rtol=1e-3)


def test_the_loss_is_that_of_sentence_transformers(planned, tiny_embedder):
    rows = tiny.labelled_rows(12)
    model, plan = planned(rows, temperature=0.05)
    loss, ours = gradients(model, plan.batches(0), 100)

    peer = SentenceTransformer(str(tiny_embedder), device="cpu").eval()
    columns = [
        peer.preprocess([row["query"] for row in rows]),
        peer.preprocess([row["pos_doc"][0] for row in rows]),
    ]
    expected = MultipleNegativesRankingLoss(peer, scale=20)(columns, None)
    expected.backward()
    theirs = torch.cat([each.grad.flatten() for each in peer.parameters() if each.grad is not None])
    torch.testing.assert_close((loss, ours), (expected.detach(), theirs), atol=2e-5, rtol=1e-3)


def test_no_known_positive_or_copy_of_one_is_a_negative(planned):
    rows = [
        {"query": "bees", "pos_doc": ["hive honey"], "neg_doc": ["wax flower", "rail"]},
        {"query": "bees", "pos_doc": ["wax flower"], "neg_doc": ["Hive  honey"]},
        {"query": "trains", "pos_doc": ["rail"], "neg_doc": ["hive honey"]},
    ]
    model, plan = planned(rows, in_batch_negatives=True, train_n_passages=2, shuffle=False)
    (batch,) = plan.batches(0)
    # Columns: hive honey, wax flower | wax flower, Hive honey | rail, hive honey
    assert batch.allowed.int().tolist() == [[1, 0, 0, 0, 1, 0], [0, 0, 1, 0, 1, 0], [1, 1, 1, 1, 1, 1]]
    assert len(batch.texts) == 2 + 4
    assert torch.isfinite(gradients(model, [batch], 100)[1]).all()

    _, plan = planned(rows)
    (batch,) = plan.batches(0)
    answers = {
        model.tokenizer.backend.decode(query.ids): {
            model.tokenizer.backend.decode(text.ids).lower().replace("  ", " "): bool(share)
            for text, share in zip(batch.texts[2:], row, strict=True)
        }
        for query, row in zip(batch.texts, batch.target, strict=False)
    }
    assert answers["bees"] == {"hive honey": True, "wax flower": True, "rail": False}
    assert answers["trains"] == {"hive honey": False, "wax flower": False, "rail": True}
    torch.testing.assert_close(batch.target.sum(1), torch.ones(2))


@pytest.mark.parametrize("seed", range(4))
def test_each_epoch_has_the_planned_steps_and_every_pair(planned, seed):
    rng = random.Random(seed)
    passages = dict(enumerate(tiny.texts(rng.randint(2, 70), seed) + ["same"] * 15))
    weights = [50, *[1] * (len(passages) - 1)]
    questions = [
        Question(str(n), f"q{n}", [str(rng.choices(list(passages), weights)[0])]) for n in range(150)
    ]
    data = TrainingSet({str(key): text for key, text in passages.items()}, questions)

    def epochs(seed):
        model, plan = planned(data, num_epochs=2, seed=seed)
        result = [[], []]
        for step in range(len(plan)):
            (batch,) = plan.batches(step)
            assert batch.target.shape[1] <= 28
            asked = batch.texts[: len(batch.target)]
            result[plan.epoch(step)] += [model.tokenizer.backend.decode(text.ids) for text in asked]
        return result

    first, second = epochs(1)
    assert Counter(first) == Counter(second) == Counter(question.text for question in questions)
    assert first != second
    assert epochs(1) == [first, second]


def test_batches_gather_similar_passages(planned):
    data = TrainingSet(
        {str(n): f"{n % 4} {n + 100}" for n in range(48)},
        [Question("", f"q{n}", [str(n)]) for n in range(48)],
    )
    model, plan = planned(data, passages_per_batch=12)
    for step in range(len(plan)):
        assert (
            len({model.tokenizer.backend.decode(text.ids)[0] for text in plan.batches(step)[0].texts[12:]})
            == 1
        )


def test_groups_cycle_positives_repeat_negatives_and_take_instructions(planned):
    data = TrainingSet(
        {"a": "hive", "b": "wax", "c": "rail"},
        [Question("1", "bees", ["a", "b"], ["c"], corpus_id="x")],
        {"x": Instructions(query="Find:")},
    )
    model, plan = planned(
        data, train_n_passages=3, positives="cycle", use_dataset_instruction=True, query_prefix="q: "
    )
    texts = [
        [model.tokenizer.backend.decode(text.ids) for text in plan.batches(step)[0].texts]
        for step in range(3)
    ]
    assert texts == [["Find: bees", positive, "rail"] for positive in ("hive", "wax", "hive")]
    assert plan.batches(0)[0].target.tolist() == [[1, 0, 0]]
    data.questions[0].negatives = []
    with pytest.raises(UserError, match="'1' has no negatives"):
        planned(data, batching="groups")


def test_running_out_of_memory_lowers_the_budget_and_gives_the_same_step(planned):
    results = []
    for failing in (False, True):
        model, plan = planned()
        runner, passes = Runner(model, 2048), iter(range(1000))

        def fail_once(*_, passes=passes, failing=failing):
            if next(passes) == 0 and failing:
                raise torch.OutOfMemoryError

        model.network.register_forward_hook(fail_once)
        results.append(update(runner, Optimizer(model.network), plan.batches(0), 1e-3))
    assert runner.tokens_in_memory == 1024
    assert results[0] == pytest.approx(results[1], rel=1e-4)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 512), min_size=1, max_size=50), st.integers(1, 8))
def test_ranks_differ_by_at_most_one_text(lengths, ranks):
    shares = balance(lengths, ranks)
    assert sorted(index for share in shares for index in share) == list(range(len(lengths)))
    loads = [sum(lengths[index] for index in share) for share in shares]
    assert max(loads) - min(loads) <= max(lengths)
