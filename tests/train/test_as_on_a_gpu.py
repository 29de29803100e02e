"""Whole runs with a GPU's levers: bf16, compiled blocks, and batches built ahead."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import tiny
from as_gpu import as_gpu
from embedsmith.models import blocks, lanes
from embedsmith.train import loop
from embedsmith.train.config import TrainConfig
from embedsmith.train.stage import train


@pytest.fixture
def run(tiny_embedder, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.labelled_rows(12))

    def start(name, **values):
        places = {"base_model": tiny_embedder, "train_data_path": data, "checkpoint_dir": tmp_path / name}
        train(TrainConfig.of({"device": "cpu", "global_batch_size": 4, "num_epochs": 1, **places, **values}))
        rows = map(json.loads, (tmp_path / name / "training.jsonl").read_text().splitlines())
        weights = load_file(tmp_path / name / "LATEST/model/consolidated/model.safetensors")
        return [row["loss"] for row in rows], weights

    return start


def test_a_long_run_compiles_unasked_and_learns_the_same(run, monkeypatch):
    graphs, values = [], {"lora_dim": 2, "learning_rate": 1e-2, "max_tokens_in_memory": 200}
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=lambda g, _: graphs.append(g) or g))
    monkeypatch.setattr(blocks, "_compiled", blocks.cache(blocks._compiled.__wrapped__))
    monkeypatch.setattr(blocks, "_FLOPS_THAT_REPAY_COMPILING", 1)
    with as_gpu():
        expected = run("plain", compile=False, **values)
        run("random", lora_dropout=0.1, **values)
        assert not graphs
        monkeypatch.setattr(loop, "ahead", lambda work, steps, depth: lanes.ahead(work, steps, 1))
        found = run("compiled", **values)
    torch.compiler.reset()
    assert graphs
    torch.testing.assert_close(found, expected)
    assert {weight.dtype for weight in found[1].values()} == {torch.float32}


def test_compile_is_no_part_of_a_runs_identity_and_a_cpu_says_why_it_does_without(run, caplog):
    assert "compile" not in TrainConfig.of({"compile": True}).mathematics()
    run("cpu", compile=True)
    assert "Not compiling" in caplog.text
