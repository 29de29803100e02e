"""Training a cross-encoder beside sentence-transformers' CrossEncoderTrainer, on the same pairs in one run.

python benchmarks/reranker.py TRAINING_DATA     # any format with negatives, such as prep's output
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from sentence_transformers import CrossEncoder
from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments, losses

from embedsmith.formats.training import read_training_set
from embedsmith.settings import DEFAULT_RERANKER
from embedsmith.train.config import TrainConfig
from embedsmith.train.stage import train

GROUP = 5


def ours(model: str, groups: list[tuple[str, list[str]]], batch: int, folder: Path) -> float:
    rows = [{"query": query, "pos_doc": texts[:1], "neg_doc": texts[1:]} for query, texts in groups]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"global_batch_size": batch, "num_epochs": 1, "shuffle": False, "save_checkpoints": False}
    places = {
        "base_model": model,
        "train_data_path": folder / "rows.jsonl",
        "checkpoint_dir": folder / "ours",
    }
    return train(TrainConfig.of({"kind": "reranker", **settings, **places}))["seconds"]


def peer(
    name: str,
    groups: list[tuple[str, list[str]]],
    batch: int,
    folder: Path,
    dropout: bool,
    at_once: int | None,
) -> float:
    model = CrossEncoder(name)
    for module in () if dropout else model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    rows = [{"query": query, "docs": texts, "labels": [1] + [0] * (GROUP - 1)} for query, texts in groups]
    arguments = CrossEncoderTrainingArguments(
        str(folder / "peer"),
        per_device_train_batch_size=batch,
        num_train_epochs=1,
        bf16=torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=torch.cuda.is_available(),
    )
    loss = losses.ListNetLoss(model, mini_batch_size=at_once)
    trainer = CrossEncoderTrainer(model, arguments, Dataset.from_list(rows), loss=loss)
    return trainer.train().metrics["train_runtime"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data")
    parser.add_argument("--model", default=DEFAULT_RERANKER)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=8, help="queries in a step")
    arguments = parser.parse_args()

    data = read_training_set(arguments.data)
    groups = [
        (
            question.text,
            [data.passages[key] for key in (question.positives[0], *question.negatives[: GROUP - 1])],
        )
        for question in data.questions
        if len(question.negatives) >= GROUP - 1
    ][: arguments.steps * arguments.batch]
    with tempfile.TemporaryDirectory() as folder:
        job = arguments.model, groups, arguments.batch, Path(folder)
        times = {
            "embedsmith": ours(*job),
            "sentence-transformers, as it ships": peer(*job, dropout=True, at_once=None),
            "sentence-transformers, dropout off, 4 pairs a pass": peer(*job, dropout=False, at_once=4),
        }
    print(f"\n{len(groups) * GROUP} pairs, {arguments.batch * GROUP} a step")
    for name, time in times.items():
        print(f"  {name:52} {time:7.1f} s  {time / times['embedsmith']:5.2f}x")


if __name__ == "__main__":
    main()
