"""A loss that is not finite: the message gives the cause, and a checkpoint that works is left."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from embedsmith import Embedder, UserError
from embedsmith.train.config import TrainConfig
from embedsmith.train.optimizer import Optimizer
from embedsmith.train.stage import train
from faulty import run

EVERY_STEP = "--step_scheduler.ckpt_every_steps 1"


def after_update(monkeypatch, step, action):
    real, calls = Optimizer.step, iter(range(100))

    def update(self, *arguments):
        real(self, *arguments)
        if next(calls) == step:
            with torch.no_grad():
                action(self.weights)

    monkeypatch.setattr(Optimizer, "step", update)


def steps_that_work(out):
    def works(folder):
        model = Embedder.load(folder, "cpu")
        return np.isfinite(model.results(model.tokenizer.texts(["hive"], "query"))).all()

    return [int(path.name[-1]) for path in sorted(out.glob("trained/epoch_*")) if works(path)]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        (np.inf, "After step 2 weight/model.embeddings.LayerNorm.weight is not finite"),
        (1e30, "diverged: model.embeddings.LayerNorm.weight holds 1e+30"),
    ],
)
def test_weights_that_blew_up_do_not_replace_the_last_good_ones(here, monkeypatch, capsys, value, said):
    after_update(monkeypatch, 2, lambda weights: weights["model.embeddings.LayerNorm.weight"].fill_(value))
    assert run("train", EVERY_STEP) == 2
    assert said in capsys.readouterr().err and steps_that_work(here) == [1]
    if np.isfinite(value):  # the same command again must not lose it either
        assert run("train", EVERY_STEP) == 2 and steps_that_work(here) == [1]
    again = "--optimizer.lr 1e-4 --checkpoint.restore_from epoch_0_step_1"
    assert run("train", again) == 0 and steps_that_work(here) == [3]


def test_a_validation_loss_that_is_not_finite_stops_too(here, monkeypatch):
    after_update(monkeypatch, 1, lambda weights: weights["model.embeddings.LayerNorm.weight"].fill_(1e30))
    data = dict.fromkeys(("train_data_path", "val_data_path"), "pairs.jsonl")
    values = {"base_model": "base", "checkpoint_dir": "out/trained", "global_batch_size": 4, "device": "cpu"}
    with pytest.raises(UserError, match="After step 1 the validation loss is nan"):
        train(TrainConfig.of(data | values | {"checkpoint_every_steps": 1, "val_every_steps": 1}))
    assert steps_that_work(here) == [0]


def test_a_damaged_base_model_is_blamed(here, capsys):
    weights = load_file("base/model.safetensors")
    word = Embedder.load("base", "cpu").tokenizer.backend.encode(" the").ids[1]
    weights["embeddings.word_embeddings.weight"] = weights["embeddings.word_embeddings.weight"].clone()
    weights["embeddings.word_embeddings.weight"][word, 0] = np.nan
    save_file(weights, "base/new.safetensors", {"format": "pt"})
    Path("base/new.safetensors").replace("base/model.safetensors")
    assert run("train") == 2
    assert (
        "base model is damaged: model.embeddings.word_embeddings.weight holds nan" in capsys.readouterr().err
    )


def test_the_texts_that_give_no_finite_output_are_quoted(here, monkeypatch, capsys):
    rows = [json.loads(line) for line in Path("pairs.jsonl").read_text().splitlines()]
    rows[5]["query"] = "hive ~ honey"
    Path("pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    rare = Embedder.load("base", "cpu").tokenizer.backend.token_to_id("~")
    forward = torch.nn.Embedding.forward

    def overflowing(self, ids):
        return (
            forward(self, ids) / (ids != rare)[..., None] if self.num_embeddings > 200 else forward(self, ids)
        )

    monkeypatch.setattr(torch.nn.Embedding, "forward", overflowing)
    assert run("train") == 2
    message = capsys.readouterr().err
    assert "not finite for 1 of" in message and "such as 'hive ~ honey'" in message


def test_scores_that_overflow_point_to_the_temperature(here, capsys):
    assert run("train", "--temperature 1e-45") == 2
    assert "but the scores are not. Raise temperature" in capsys.readouterr().err
