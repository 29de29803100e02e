"""Two CPU ranks against one process. Run as a script, this file is what each rank does."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from embedsmith import embed
from embedsmith.train.config import TrainConfig
from embedsmith.train.stage import train

STRATEGIES = ("ddp", "fsdp2")
CASES = {
    "passages": {"passages_per_batch": 9, "max_tokens_in_memory": 70},
    "groups": {"global_batch_size": 7, "activation_checkpointing": True, "val_every_steps": 4},
    "colbert": {"pooling": "colbert", "passages_per_batch": 9, "max_tokens_in_memory": 70},
    "lora": {"global_batch_size": 8, "lora_dim": 2},
    "reranker": {"kind": "reranker", "global_batch_size": 8, "max_tokens_in_memory": 200, "pooling": "avg"},
}


def start(root, name, case, **values):
    common = {
        "base_model": root / "llama",
        "train_data_path": root / "rows.jsonl",
        "val_data_path": root / "rows.jsonl",
        "checkpoint_dir": root / name,
        "learning_rate": 1e-3,
        "adam_eps": 1e-4,  # a smaller one would blow up the rounding noise of near-zero gradients
        "num_epochs": 2,
        "checkpoint_every_steps": 3,
        "max_recent_checkpoints": None,
        "device": "cpu",
    }
    train(TrainConfig.of(common | CASES[case] | values))


def whole_run(root, name):
    data = {"corpus_dir": root / "docs", "num_cutouts": 300, "eval_data_path": root / "beir"}
    embed.run(artifact_root=root / name, base_model=root / "llama", device="cpu", keep_best=False, **data)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    import tiny

    root = tmp_path_factory.mktemp("ranks")
    tiny.make_model(root / "llama", "llama")
    tiny.write_jsonl(root / "rows.jsonl", tiny.labelled_rows(23))
    tiny.write_beir(root / "beir", tiny.labelled_rows(23))
    tiny.write_documents(root / "docs")
    for case in CASES:
        start(root, f"one-{case}", case)
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*launcher, "--nproc-per-node=2", __file__, root], check=True, timeout=600)
    return root


def assert_same_run(one, other):
    files = [folder / "LATEST/model/consolidated/model.safetensors" for folder in (one, other)]
    torch.testing.assert_close(*map(load_file, files), atol=2e-5, rtol=0)
    for name, keys in {"training": ("loss", "grad_norm"), "validation": ("val_loss", "val_examples")}.items():
        if (one / f"{name}.jsonl").exists():
            rows = [
                json.loads((folder / f"{name}.jsonl").read_text().splitlines()[-1]) for folder in (one, other)
            ]
            assert [rows[0][key] for key in keys] == pytest.approx([rows[1][key] for key in keys], rel=1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_one_process(root, strategy, case):
    assert_same_run(root / f"one-{case}", root / f"{strategy}-{case}")


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_checkpoint_resumes_on_another_number_of_ranks(root, strategy):
    assert_same_run(root / "one-groups", root / f"{strategy}-from-one")
    start(root, f"one-from-{strategy}", "groups", restore_from=root / f"{strategy}-groups" / "epoch_0_step_2")
    assert_same_run(root / "one-groups", root / f"one-from-{strategy}")


def test_the_pipeline_shares_its_work_and_gives_the_same_results(root):
    whole_run(root, "one-run")
    one, two = (
        json.loads((root / name / "eval_results.json").read_text()) for name in ("one-run", "two-run")
    )
    assert one["base"] == two["base"]
    assert one["finetuned"]["NDCG"] == pytest.approx(two["finetuned"]["NDCG"], abs=0.02)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for each in STRATEGIES:
        for key in CASES:
            start(folder, f"{each}-{key}", key, strategy=each)
        start(
            folder,
            f"{each}-from-one",
            "groups",
            strategy=each,
            restore_from=folder / "one-groups/epoch_0_step_2",
        )
    whole_run(folder, "two-run")
