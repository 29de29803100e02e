"""The defaults that follow from the model and the data."""

import numpy as np
import pytest
import torch

import tiny
from embedsmith.formats.training import read_training_set
from embedsmith.records import Question, TrainingSet
from embedsmith.search.vectors import VectorCache
from embedsmith.train import rates, recipe
from embedsmith.train.config import TrainConfig
from embedsmith.train.gradients import Runner
from embedsmith.train.job import load_model
from embedsmith.train.loop import fit
from embedsmith.train.optimizer import Optimizer


@pytest.fixture
def planned(tiny_embedder, tmp_path):
    def make(rows=60, queries=None, **values):
        data = read_training_set(tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.labelled_rows(rows)))
        config = TrainConfig.of({"base_model": tiny_embedder, "device": "cpu", **values})
        model = load_model(config)
        if queries:
            model.encode_queries = queries
        return config, model, recipe.training_plan(config, data, model, 10_000, VectorCache(tmp_path / "c"))

    return make


def with_spread(spread):
    """Unit vectors with a common direction, whose cosines have about this standard deviation."""

    def encode(texts):
        own = np.random.default_rng(0).normal(size=(len(texts), 16))
        own *= (4 * spread) ** 0.5 / np.linalg.norm(own, axis=1, keepdims=True)
        return np.c_[own, np.full(len(texts), (1 - 4 * spread) ** 0.5)]

    return encode


def temperature(plan):
    batch = plan.batches(0)[0]
    return 1 / float(batch.score(torch.ones(len(batch.texts), 1))[0, 0])


@pytest.mark.parametrize(("spread", "expected"), [(0.001, 0.02), (0.06, 0.03), (0.1, 0.05), (0.24, 0.0625)])
def test_the_temperature_follows_the_spread_of_the_cosines(planned, spread, expected):
    assert temperature(planned(queries=with_spread(spread))[2]) == pytest.approx(expected, rel=0.07)


def test_a_given_temperature_holds_and_few_questions_measure_nothing(planned):
    assert temperature(planned(queries=pytest.fail, temperature=0.5)[2]) == pytest.approx(0.5)
    assert temperature(planned(rows=8, queries=pytest.fail)[2]) == pytest.approx(1 / 30)


def test_short_runs_by_passage_take_larger_steps_unless_the_rate_is_given(planned):
    def peak(**values):
        config, model, plan = planned(lr_warmup_steps=0, **values)
        return rates.schedule(config, model, plan, len(plan))(0)

    assert peak(num_epochs=1) == pytest.approx(1.5e-4)
    assert peak(num_epochs=1) > peak(num_epochs=20) > peak(num_epochs=200) == pytest.approx(6e-5)
    assert peak(num_epochs=1, learning_rate=1e-5) == pytest.approx(1e-5)
    assert peak(num_epochs=1, batching="groups") == pytest.approx(3e-5)


def test_words_move_faster_on_cut_outs_than_on_the_labels_that_follow(tiny_embedder, tmp_path):
    rows = tiny.labelled_rows(24)
    questions = [
        Question(str(n), row["query"], [str(n)], origin="cutout" if n % 2 else "user")
        for n, row in enumerate(rows)
    ]
    data = TrainingSet({str(n): row["pos_doc"][0] for n, row in enumerate(rows)}, questions)
    config = TrainConfig.of({"base_model": tiny_embedder, "device": "cpu"})
    model = load_model(config)
    plan = recipe.training_plan(config, data, model, 10_000, VectorCache(tmp_path))
    factor = rates.word_factor(config, data, model, plan)
    assert [factor(step) for step in range(len(plan))] == [20, 5, 5, 5]

    words = model.network.model.get_input_embeddings().weight
    before = words.detach().clone()
    runner, optimizer = Runner(model, 10_000), Optimizer(model.network, weight_decay=0)
    fit(runner, optimizer, plan, range(1), lambda _: 1e-4, lambda *_: None, word_factor=factor)
    assert float((words.detach() - before).abs().max()) == pytest.approx(2e-3, rel=0.01)


def test_planning_by_passage_embeds_no_passage(planned, tmp_path):
    assert len(planned()[2]) and not list(tmp_path.glob("c/*"))
