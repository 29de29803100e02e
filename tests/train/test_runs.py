"""Whole training runs: checkpoints, resuming, adapters, logs."""

import json
import os
import random
import signal
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tiny
from embedsmith import Embedder, Reranker, UserError
from embedsmith.train import loop
from embedsmith.train.config import TrainConfig
from embedsmith.train.stage import train

PAIRS = list(zip(tiny.texts(5, 1, 5), tiny.texts(5), strict=True))


@pytest.fixture
def run(tiny_embedder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.labelled_rows())

    def start(name="a", **values):
        defaults = {
            "base_model": tiny_embedder,
            "train_data_path": data,
            "learning_rate": 1e-3,
            "device": "cpu",
        }
        sized = {} if "batching" in values else {"global_batch_size": 8}
        train(TrainConfig.of({"checkpoint_dir": tmp_path / name} | defaults | sized | values))
        return tmp_path / name

    start.data = data
    return start


def weights(folder):
    return load_file(folder / "LATEST" / "model" / "consolidated" / "model.safetensors")


def logged(folder, name="training"):
    return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def saved(folder):
    return sorted(path.name for path in folder.glob("epoch_*"))


def at_step(monkeypatch, step, action):
    """Call `action` just before the update `step`, once."""
    real, calls = loop.update, iter(range(10**6))

    def update(*arguments):
        if next(calls) == step:
            action(*arguments)
        return real(*arguments)

    monkeypatch.setattr(loop, "update", update)


def crash(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    "values",
    [
        {"dropout": True},
        {"batching": "passages", "passages_per_batch": 8, "async_checkpoints": True},
        {"lora_dim": 4, "lora_dropout": 0.1},
    ],
)
def test_a_broken_run_resumes_to_the_same_weights(run, monkeypatch, values):
    whole = run("whole", **values)
    at_step(monkeypatch, random.Random(str(values)).randint(3, 8), crash)
    with pytest.raises(KeyboardInterrupt):
        run("broken", checkpoint_every_steps=2, **values)
    broken = run("broken", **values)
    torch.testing.assert_close(weights(broken), weights(whole), atol=0, rtol=0)
    for key in ("step", "epoch", "loss", "loss_avg_window", "lr"):
        assert [row[key] for row in logged(broken)] == [row[key] for row in logged(whole)]


def test_sigterm_saves_a_checkpoint_and_stops(run, monkeypatch, tmp_path):
    at_step(monkeypatch, 4, lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    with pytest.raises(SystemExit) as stop:
        run()
    assert stop.value.code == 143
    assert saved(tmp_path / "a") == ["epoch_1_step_4"]
    torch.testing.assert_close(weights(run()), weights(run("whole")), atol=0, rtol=0)


def test_layout_logs_and_pruning(run):
    folder = run(
        checkpoint_every_steps=2, max_recent_checkpoints=2, val_data_path=run.data, val_every_steps=3
    )
    validation = logged(folder, "validation")
    assert [row["step"] for row in validation] == [1, 2, 3, 5, 7, 8]
    assert {row["val_examples"] for row in validation} == {24}
    assert validation[-1]["val_loss"] < validation[0]["val_loss"]
    assert validation[-1]["val_acc1"] <= validation[-1]["val_mrr"] <= 1
    assert saved(folder) == ["epoch_2_step_7", "epoch_2_step_8"]
    assert (folder / "LATEST").resolve() == (folder / "LOWEST_VAL").resolve() == folder / "epoch_2_step_8"
    assert (
        json.loads((folder / "LATEST" / "losses.json").read_text())["val_loss"] == validation[-1]["val_loss"]
    )
    origin = json.loads((folder / "LATEST" / "origin.json").read_text())
    release = torch.__version__.partition("+")[0]
    assert (origin["torch"].partition("+")[0], origin["settings"]["seed"]) == (release, 42)
    fields = {
        "step",
        "epoch",
        "phase",
        "timestamp",
        "loss",
        "loss_avg_window",
        "grad_norm",
        "lr",
        "mem",
        "time_per_step",
    }
    assert all(fields <= row.keys() for row in logged(folder))


def test_another_run_is_never_silently_resumed(run, tmp_path):
    folder = run(num_epochs=1)
    with pytest.raises(UserError, match="holds a run with another"):
        run(num_epochs=2)
    assert [row["step"] for row in logged(run(num_epochs=2, restore_from="LATEST"))] == list(range(6))
    tiny.write_jsonl(run.data, tiny.labelled_rows(seed=1))
    with pytest.raises(UserError, match="holds a run with another"):
        run(num_epochs=2)
    run(num_epochs=1, overwrite=True)
    assert (len(logged(folder)), saved(folder)) == (3, ["epoch_0_step_2"])

    (tmp_path / "theirs" / "epoch_0_step_9").mkdir(parents=True)
    with pytest.raises(UserError, match="not written by embedsmith"):
        run("theirs", overwrite=True)


def test_a_loss_that_is_not_finite_stops_and_keeps_the_last_checkpoint(run, monkeypatch, tmp_path):
    at_step(
        monkeypatch,
        3,
        lambda runner, *_: runner.model.network.model.embeddings.LayerNorm.weight.data.fill_(np.inf),
    )
    with pytest.raises(UserError, match="At step 3 the loss is nan"):
        run(checkpoint_every_steps=1)
    assert saved(tmp_path / "a") == ["epoch_0_step_1", "epoch_0_step_2"]
    assert np.isfinite(Embedder.load(tmp_path / "a").encode_queries(["hive"])).all()


@pytest.mark.parametrize("values", [{}, {"lora_dim": 4}])
def test_activation_checkpointing_recomputes_and_changes_nothing(run, monkeypatch, values):
    from transformers.models.bert.modeling_bert import BertLayer

    calls, forward = [], BertLayer.forward
    monkeypatch.setattr(BertLayer, "forward", lambda *a, **k: calls.append(1) or forward(*a, **k))
    plain, count = weights(run("plain", **values)), len(calls)
    torch.testing.assert_close(weights(run(activation_checkpointing=True, **values)), plain)
    assert len(calls) - count > count


@pytest.mark.parametrize(
    ("family", "values"),
    [
        ("bert", {"kind": "embedder", "use_dora": True}),
        (
            "llama",
            {
                "kind": "embedder",
                "lora_target_modules": ["q_proj", "*.mlp.*"],
                "lora_exclude_modules": ["up_proj"],
            },
        ),
        ("bert", {"kind": "reranker"}),
        ("qwen3", {"kind": "reranker"}),
        ("llama", {"kind": "reranker", "pooling": "avg", "score_temperature": 0.5}),
    ],
)
def test_lora_saves_an_adapter_and_a_merged_model(run, tiny_model, monkeypatch, family, values):
    from peft import PeftModel
    from transformers import AutoModel, AutoModelForSequenceClassification

    live = []
    at_step(monkeypatch, 0, lambda runner, *_: live.append(runner.model))
    base = tiny_model(family)
    folder = run(base_model=base, lora_dim=4, **values)
    kind = Embedder if values["kind"] == "embedder" else Reranker

    def results(model):
        return model.score(PAIRS) if kind is Reranker else model.encode_passages([text for _, text in PAIRS])

    merged = kind.load(folder / "LATEST", "cpu")
    np.testing.assert_allclose(results(merged), results(live[0]), atol=1e-4)
    before, after = load_file(base / "model.safetensors"), merged.network.model.base_model.state_dict()
    changed = {name.split(".")[-2] for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"q_proj", "gate_proj", "down_proj"} if "lora_target_modules" in values else changed
    assert not any("embed" in name or "orm" in name for name in changed)

    stock = merged.network.classifier
    plain = (
        AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
        if stock
        else AutoModel.from_pretrained(base)
    )
    by_peft = PeftModel.from_pretrained(plain, folder / "LATEST" / "model").merge_and_unload()
    torch.testing.assert_close(by_peft.state_dict(), merged.network.model.state_dict())


def test_a_reranker_learns(run, tiny_reranker):
    rows = logged(run(kind="reranker", base_model=tiny_reranker, num_epochs=25, learning_rate=3e-3))
    assert rows[-1]["loss"] < 0.6 * rows[0]["loss"]
    assert rows[-1]["train_accuracy"] > 0.5


def test_wandb_is_an_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(UserError, match="pip install wandb"):
        run(wandb={"project": "p"})
    steps = []
    remote = SimpleNamespace(log=lambda values, step: steps.append(step), finish=lambda: steps.append("end"))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda config, project: remote))
    run(wandb={"project": "p"}, log_remote_every_steps=4)
    assert steps == [3, 7, "end"]
