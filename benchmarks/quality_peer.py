"""sentence-transformers' recipe for labelled pairs, given a number of minutes, and scored as our runs are.

    python benchmarks/quality_peer.py DATA/covidqa OUT --minutes 9

It trains on all of qrels/train.tsv with in-batch negatives and no duplicates in a batch, and gets the
settings that speed it up: no dropout, fused AdamW, and a learning rate that decays to the end of its time.
"""

import argparse
import time
from pathlib import Path

import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from transformers import TrainerCallback

import embedsmith
from embedsmith.formats.training import read_training_set


class Clock(TrainerCallback):
    def __init__(self, minutes):
        self.seconds, self.start = minutes * 60, None

    def left(self):
        return 1 - (time.monotonic() - self.start) / self.seconds if self.start else 1

    def on_train_begin(self, *_, **__):
        self.start = time.monotonic()

    def on_step_end(self, arguments, state, control, **_):
        control.should_training_stop = self.left() <= 0


def train(options):
    data = read_training_set(options.collection)
    pairs = [
        {"anchor": question.text, "positive": data.passages[key]}
        for question in data.questions
        for key in question.positives
    ]
    model = SentenceTransformer(options.model)
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    clock = Clock(options.minutes)
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: max(0, min((step + 1) / 5, clock.left()))
    )
    arguments = SentenceTransformerTrainingArguments(
        str(options.out / "trainer"),
        num_train_epochs=1000,
        per_device_train_batch_size=options.batch_size,
        batch_sampler="no_duplicates",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    trainer = SentenceTransformerTrainer(
        model,
        arguments,
        Dataset.from_list(pairs),
        loss=MultipleNegativesRankingLoss(model, scale=30),
        optimizers=(optimizer, schedule),
        callbacks=[clock],
    )
    trainer.train()
    model.save(str(options.out / "peer"))
    return trainer.state


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("collection", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--learning-rate", type=float, default=6e-5)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--against", help="a run's folder to compare with, in place of the untuned model")
    options = parser.parse_args()
    state = train(options)
    results = embedsmith.embed.eval(
        artifact_root=options.out,
        eval_data_path=options.collection,
        base_model=options.against or options.model,
        finetuned_model_path=options.out / "peer",
        eval_compact=False,
    )
    peer, other = (results[name]["NDCG"]["NDCG@10"] for name in ("finetuned", "base"))
    change = "{delta:+.3f} ({low:+.3f} to {high:+.3f})".format(
        **results["_comparisons"]["finetuned_vs_base"]["NDCG@10"]
    )
    print(f"{state.global_step} steps, {state.epoch:.1f} epochs")
    print(f"nDCG@10 {peer:.3f} against {other:.3f}: {change}")


if __name__ == "__main__":
    main()
