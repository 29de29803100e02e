"""`embedsmith train` as users start it, against a plain padded trainer."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import automodel
import tiny
from embedsmith.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples"
IN_BATCH = {"do_distributed_inbatch_negative": True}


@pytest.fixture
def job(tiny_model, tmp_path):
    def make(kind="bi", **changes):
        model = tiny_model("llama", classifier=kind == "cross")
        data = tiny.write_jsonl(tmp_path / "rows.jsonl", automodel.rows())
        values = automodel.config(kind, model, data, tmp_path / "out", device="cpu", **changes)
        return str(automodel.write(tmp_path / "config.yaml", values)), values

    return make


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("bi", {}),
        ("bi", {"model": IN_BATCH}),
        ("cross", {}),
        ("cross", {"temperature": 1, "model": {"temperature": 0.5}}),
    ],
)
def test_training_equals_the_padded_reference(job, tmp_path, kind, changes):
    path, values = job(kind, **changes)
    assert main(["train", path]) == 0
    automodel.assert_same_training(tmp_path / "out", *automodel.train_plainly(values, automodel.rows()))


def test_two_ranks_share_negatives_with_their_gradients(job, tmp_path):
    path, values = job(model=IN_BATCH | {"detach_distributed_inbatch_negatives": False})
    assert main(["train", path, "--nproc_per_node", "2"]) == 0
    automodel.assert_same_training(tmp_path / "out", *automodel.train_plainly(values, automodel.rows(), 2))


def test_two_launchers_train_together_with_detached_negatives(job, tmp_path):
    path, values = job(model=IN_BATCH, distributed={"strategy": "ddp"})
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launcher += ["--rdzv-backend=c10d", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"]
    environment = os.environ | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    nodes = [
        subprocess.Popen([*launcher, "-m", "embedsmith", "train", path], env=environment) for _ in range(2)
    ]
    try:
        assert [node.wait(600) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    automodel.assert_same_training(tmp_path / "out", *automodel.train_plainly(values, automodel.rows(), 2))


def test_sharded_ranks_distil_as_one_rank_does_with_their_batches_joined(job, tiny_model, tmp_path):
    import torch
    from safetensors.torch import load_file

    job()
    arguments = tiny_model("llama"), tiny_model("llama", hidden_size=48), tmp_path / "rows.jsonl"
    results = []
    for ranks in (1, 2):
        out, sizes = tmp_path / str(ranks), {"local_batch_size": 4 // ranks}
        values = automodel.distillation(
            *arguments, out, device="cpu", step_scheduler=sizes, nce_distill_loss_weight=1
        )
        path = automodel.write(tmp_path / "config.yaml", values)
        assert main(["train", str(path), "--nproc-per-node", str(ranks)]) == 0
        norms = torch.tensor([row["grad_norm"] for row in automodel.history(out)])
        results.append(load_file(out / "LATEST/optim/state.safetensors") | {"norms": norms})
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)


def test_flags_checkpoints_validation_and_resuming(job, tmp_path, capsys):
    out, data = tmp_path / "out", str(tmp_path / "rows.jsonl")
    path, _ = job(validation_dataset={"data_dir_list": data, "data_type": "eval", "n_passages": 2})
    flags = ["--step_scheduler.global_batch_size", "4", "--step_scheduler.ckpt_every_steps=3"]
    flags += ["--step_scheduler.val_every_steps", "5", "--step_scheduler.max_steps", "7"]
    assert main(["train", path, "--checkpoint.restore_from", "latest", *flags]) == 0
    assert f"{out}/LATEST/model/consolidated" in capsys.readouterr().out
    saved = ["epoch_0_step_2", "epoch_0_step_3", "epoch_1_step_5", "epoch_1_step_6"]
    assert sorted(each.name for each in out.glob("epoch_*")) == saved
    assert [row["step"] for row in automodel.history(out, "validation")] == [2, 3, 4, 5, 6]

    longer = [*flags[:-1], "8", "--step_scheduler.validate_on_checkpoint", "false"]
    assert main(["train", path, *longer]) == 2
    assert "another model, data or settings" in capsys.readouterr().err
    assert main(["train", path, *longer, "--checkpoint.restore_from", "LATEST"]) == 0
    assert [row["step"] for row in automodel.history(out)] == list(range(8))
    assert len(automodel.history(out, "validation")) == 5


def test_one_key_switches_to_batches_by_passage(job, caplog):
    assert main(["train", job(batching="passages")[0]]) == 0
    assert "14 questions by passage" in caplog.text


def test_adapters_start_and_drop_out_as_automodels_do(job):
    import torch

    from embedsmith.nemo.automodel import read_train_config
    from embedsmith.train.job import _add_adapter, load_model

    config = read_train_config(Path(job(peft={"dim": 16, "dropout": 0.5})[0]))
    model = load_model(config)
    _add_adapter(config, model)
    layer = model.network.model.layers[0].mlp.up_proj
    assert layer.lora_A.default.weight.std().item() == pytest.approx((2 / (16 + 32)) ** 0.5, rel=0.15)
    torch.nn.init.ones_(layer.lora_B.default.weight)
    inputs = torch.randn(50, 32)
    untouched = [
        (layer.train(mode)(inputs) == layer.base_layer(inputs)).float().mean() for mode in (True, False)
    ]
    assert untouched == pytest.approx([0.5, 0], abs=0.05)


def test_tokenizer_options_last_into_the_saved_model(job, tmp_path):
    from embedsmith.models.tokenizing import TextTokenizer

    path, values = job(tokenizer={"split_special_tokens": True, "fix_mistral_regex": True})
    assert main(["train", path]) == 0
    models = values["model"]["pretrained_model_name_or_path"], tmp_path / "out"
    end_tokens = [
        list(TextTokenizer.load(each).texts(["a </s> b"], "query")[0].ids).count(2) for each in models
    ]
    assert end_tokens == [1, 0]


@pytest.mark.parametrize("name", ["bi_encoder", "cross_encoder", "distillation"])
def test_the_examples_run(name, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl(tmp_path / "pairs.jsonl", automodel.rows())
    model = tiny_model("llama", max_position_embeddings=512)
    flags = ["--model.pretrained_model_name_or_path", str(model), "--nproc-per-node", "1"]
    flags += ["--teacher_model.pretrained_model_name_or_path", str(model)] * (name == "distillation")
    assert main(["train", str(EXAMPLES / f"{name}.yaml"), *flags]) == 0
    assert (tmp_path / "output" / name / "LATEST/model/consolidated/model.safetensors").is_file()


def test_a_dry_run_opens_nothing(tmp_path):
    path = automodel.write(tmp_path / "config.yaml", automodel.config(base="./absent"))
    words = [
        "train",
        str(path),
        "--dry-run",
        "--nproc-per-node=4",
        "--model.do_distributed_inbatch_negative",
        "true",
    ]
    script = (
        f"import sys; from embedsmith.cli.main import main; main({words}); sys.exit('torch' in sys.modules)"
    )
    shown = yaml.safe_load(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))
    assert shown["plan"]["negatives_per_query"] == 4 * 2 * 3 - 1
    assert shown["plan"]["left_to_the_model"] == ["pooling", "is_causal", "l2_normalize"]
    assert shown["train"]["query_prefix"] == "ask: "
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("words", "message"), [([], "Name the config"), (["absent.yaml"], "no config file")])
def test_a_missing_config_is_named(words, message, capsys):
    assert main(["train", *words]) == 2
    assert message in capsys.readouterr().err
