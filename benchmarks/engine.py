"""Encoding and a training step beside sentence-transformers, on the same texts in one run.

    python benchmarks/engine.py                        # all-MiniLM-L6-v2 on Python's reference topics
    python benchmarks/engine.py --corpus BEIR_FOLDER   # on other passages

It first checks that both libraries give the same vectors. gpu.py has the workloads that fill a GPU.
"""

import argparse
from functools import partial
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.util import batch_to_device

from embedsmith.models.device import autocast, compute_dtype, pick_device
from embedsmith.models.embedder import Embedder
from embedsmith.train.by_group import Grouping, by_group
from embedsmith.train.examples import Examples
from embedsmith.train.gradients import Runner
from embedsmith.train.loop import update
from embedsmith.train.memory import token_budget
from embedsmith.train.optimizer import Optimizer
from machine import matmul_rate, release, seconds
from shapes import GROUP, flops, groups_of, read_passages, training_set


def show(title: str, times: dict[str, float], work: float, rate: float) -> None:
    print(f"\n{title}")
    for name, time in times.items():
        share, ratio = work / time / rate, time / times["embedsmith"]
        print(f"  {name:58} {time:8.3f} s  {share:4.0%} of the matrix-multiply rate  {ratio:5.2f}x")


def encoding(name: str, texts: list[str], device: torch.device, rate: float, repeats: int) -> None:
    ours = Embedder.load(name, device)
    peer = SentenceTransformer(name, device=str(device), model_kwargs={"dtype": compute_dtype(device)})
    cosines = (
        ours.encode_passages(texts[:16]) * peer.encode_document(texts[:16], normalize_embeddings=True)
    ).sum(1)
    assert cosines.min() > (0.9999 if device.type == "cpu" else 0.99), cosines
    print(f"\n{name}: packed={ours.network.packed}, lowest cosine with the peer {cosines.min():.5f}")
    work = {"embedsmith": partial(ours.encode_passages, texts)}
    for size in (8, 32) if device.type == "cpu" else (32, 128, 512):
        work[f"sentence-transformers, batch {size}"] = partial(peer.encode_document, texts, batch_size=size)
    times = {label: seconds(each, device, repeats) for label, each in work.items()}
    needed = flops(ours, ours.tokenizer.texts(texts, "passage"))
    show(f"Encoding {len(texts)} passages, tokenizing included", times, needed, rate)


def training(
    name: str, texts: list[str], count: int, device: torch.device, rate: float, repeats: int
) -> None:
    """One optimizer step on `count` queries with five passages each, all used as in-batch negatives."""
    groups = groups_of(texts, count)
    data, rows = training_set(groups), [[query, *passages] for query, passages in groups]
    ours = Embedder.load(name, device, trainable=True)
    needed = flops(
        ours, ours.tokenizer.texts([text for row in rows for text in row], "passage"), training=True
    )
    runner, optimizer = Runner(ours, token_budget(ours.network)), Optimizer(ours.network)
    grouping = Grouping(count, GROUP, 0.05, local_batch_size=count, in_batch=True)

    def our_step(runner: Runner, optimizer: Optimizer) -> None:
        phase = by_group(Examples(data, runner.model.tokenizer), range(count), grouping, epochs=1, seed=0)
        update(runner, optimizer, phase.make_epoch(0)[0](), 1e-6)

    times = {"embedsmith": seconds(partial(our_step, runner, optimizer), device, repeats)}
    del ours, runner, optimizer
    release()

    peer = SentenceTransformer(name, device=str(device))
    adam = torch.optim.AdamW(peer.parameters(), 1e-6, fused=True)

    def peer_step(loss: torch.nn.Module) -> None:
        columns = [batch_to_device(peer.preprocess(list(each)), device) for each in zip(*rows, strict=True)]
        with autocast(device):
            value = loss(columns, None)
        value.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        adam.step()
        adam.zero_grad()

    plain = losses.MultipleNegativesRankingLoss(peer)
    cached = losses.CachedMultipleNegativesRankingLoss(
        peer, mini_batch_size=8 if device.type == "cpu" else 32
    )
    for label, loss, dropout in (
        ("as it ships", plain, True),
        ("dropout off", plain, False),
        ("dropout off, cached loss", cached, False),
    ):
        peer.train(dropout)
        try:
            times[f"sentence-transformers, {label}"] = seconds(partial(peer_step, loss), device, repeats)
        except torch.OutOfMemoryError:
            print(f"sentence-transformers, {label}: out of memory")
        release()
    show(f"A training step on {count} queries x {GROUP} passages", times, needed, rate)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--corpus", type=Path, help="a BEIR folder")
    parser.add_argument("--device")
    parser.add_argument("--passages", type=int, help="to encode; default 160 on a CPU, 8192 on a GPU")
    parser.add_argument("--queries", type=int, default=16, help="in a training step")
    parser.add_argument("--repeats", type=int, default=3, help="the best time counts")
    arguments = parser.parse_args()

    device, texts = pick_device(arguments.device), read_passages(arguments.corpus)
    rate = matmul_rate(device)
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else f"{torch.get_num_threads()} threads"
    )
    print(f"{hardware}, torch {torch.__version__}: {rate / 1e9:,.0f} GFLOP/s in {compute_dtype(device)}")
    count = arguments.passages or (160 if device.type == "cpu" else 8192)
    encoding(arguments.model, texts[:count], device, rate, arguments.repeats)
    release()
    training(arguments.model, texts, arguments.queries, device, rate, arguments.repeats)


if __name__ == "__main__":
    main()
