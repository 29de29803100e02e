"""What a run says and records is enough to check it, repeat it and load it elsewhere."""

import json
import logging
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file

import tiny
from embedsmith import __version__
from embedsmith.formats.training import source_digest
from embedsmith.models.source import model_digest
from embedsmith.train import loop
from embedsmith.train.config import TrainConfig
from embedsmith.train.stage import train


@pytest.fixture
def run(tiny_embedder, tmp_path):
    def start(name, **values):
        defaults = {"base_model": tiny_embedder, "train_data_path": start.data, "learning_rate": 1e-3}
        train(TrainConfig.of(defaults | {"device": "cpu"} | values | {"checkpoint_dir": tmp_path / name}))
        return tmp_path / name / "LATEST"

    start.data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.labelled_rows(8) * 3)
    return start


def assert_same_weights(*checkpoints):
    weights = (load_file(each / "model/consolidated/model.safetensors") for each in checkpoints)
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_the_recorded_config_gives_the_same_weights_again(run, tiny_embedder):
    first = run("first", seed=7, dropout=True, global_batch_size=8, num_epochs=2)
    origin = json.loads((first / "origin.json").read_text())
    assert origin["settings"]["seed"] == 7
    facts = [source_digest(run.data), model_digest(tiny_embedder), str(tiny_embedder), __version__]
    assert all(fact in origin.values() for fact in [*facts, torch.__version__, transformers.__version__])
    assert_same_weights(first, run("again", **yaml.safe_load((first / "config.yaml").read_text())))


@pytest.mark.parametrize(
    ("values", "negatives"),
    [({"local_batch_size": 2}, 2), ({"local_batch_size": 4, "in_batch_negatives": True}, 11)],
)
def test_the_log_states_negatives_for_each_query_and_repeated_rows_lose_no_step(
    run, caplog, values, negatives
):
    with caplog.at_level(logging.INFO, "embedsmith"):
        last = run("a", batching="groups", train_n_passages=3, global_batch_size=8, num_epochs=2, **values)
    assert f"{negatives} negatives each" in caplog.text
    assert len((last.parent / "training.jsonl").read_text().splitlines()) == 2 * 24 // 8


def test_a_lora_reranker_resumes_and_keeps_its_new_head_in_another_process(run, monkeypatch):
    values = {"kind": "reranker", "lora_dim": 4, "global_batch_size": 8, "num_epochs": 2}
    values["checkpoint_every_steps"] = 3
    update, models = loop.update, []

    def watched(runner, *rest):
        models.append(runner.model)
        if len(models) == 4:
            raise KeyboardInterrupt
        return update(runner, *rest)

    monkeypatch.setattr(loop, "update", watched)
    with pytest.raises(KeyboardInterrupt):
        run("broken", **values)
    resumed = run("broken", **values)
    assert len(models) == 4 + 3
    assert_same_weights(resumed, run("whole", **values))

    pairs = list(zip(tiny.texts(5, 1, 5), tiny.texts(5), strict=True))
    code = (
        f"import embedsmith; print(embedsmith.Reranker.load({str(resumed)!r}, 'cpu').score({pairs}).tolist())"
    )
    elsewhere = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    np.testing.assert_allclose(elsewhere, models[-1].score(pairs), atol=1e-4)
