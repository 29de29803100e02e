"""Encoding and a training step beside sentence-transformers, on the same texts in one run.

    python benchmarks/engine.py                        # all-MiniLM-L6-v2 on Python's reference topics
    python benchmarks/engine.py --corpus BEIR_FOLDER   # on other passages
    python benchmarks/engine.py --random minilm llama-1b   # offline: random weights of real shapes

It runs on a GPU when there is one, and first checks that both libraries give the same vectors.
"""

import argparse
import gc
import json
import tempfile
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses
from sentence_transformers.util import batch_to_device

from embedsmith.models.device import autocast, compute_dtype, pick_device
from embedsmith.models.embedder import Embedder
from embedsmith.records import Question, TrainingSet
from embedsmith.train.by_group import Grouping, by_group
from embedsmith.train.examples import Examples
from embedsmith.train.gradients import Runner, tokens_that_fit
from embedsmith.train.loop import update
from embedsmith.train.optimizer import Optimizer
from machine import matmul_rate, seconds

SHAPES = {
    "minilm": {
        "model_type": "bert",
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
    },
    "llama-1b": {
        "model_type": "llama",
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "is_causal": False,
    },
}
GROUP = 5


def read_passages(corpus: Path | None) -> list[str]:
    if corpus:
        rows = map(json.loads, (corpus / "corpus.jsonl").read_text(encoding="utf-8").splitlines())
        texts = [f"{row.get('title', '')} {row['text']}".strip() for row in rows]
    else:
        rng, words = np.random.default_rng(0), " ".join(topics.values()).split()
        starts = rng.integers(len(words) - 250, size=20_000)
        texts = [" ".join(words[start : start + rng.integers(30, 250)]) for start in starts]
    texts = [text for text in dict.fromkeys(texts) if text]
    return [texts[index] for index in np.random.default_rng(0).permutation(len(texts))]


def random_model(shape: str, texts: list[str], folder: Path) -> str:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers
    from transformers import AutoConfig, AutoModel, PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    backend.train_from_iterator(
        texts[:2000], trainers.BpeTrainer(special_tokens=["<pad>"], show_progress=False)
    )
    length = 256 if shape == "minilm" else 512
    PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<pad>", model_max_length=length
    ).save_pretrained(folder)
    AutoModel.from_config(AutoConfig.for_model(**SHAPES[shape])).save_pretrained(folder)
    return str(folder)


def forward_flops(model: Embedder, texts: list[str]) -> float:
    """Of the blocks' matrix products and attention, on real tokens only."""
    blocks = model.network.blocks()
    weights = sum(each.numel() for block in blocks for each in block.parameters() if each.dim() == 2)
    lengths = np.array([len(text.ids) for text in model.tokenizer.texts(texts, "passage")], float)
    return 2 * weights * lengths.sum() + 4 * len(blocks) * model.network.width * (lengths**2).sum()


def show(title: str, times: dict[str, float], flops: float, rate: float) -> None:
    print(f"\n{title}")
    for name, time in times.items():
        share, ratio = flops / time / rate, time / times["embedsmith"]
        print(f"  {name:58} {time:8.3f} s  {share:4.0%} of the matrix-multiply rate  {ratio:5.2f}x")


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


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
    show(f"Encoding {len(texts)} passages, tokenizing included", times, forward_flops(ours, texts), rate)


def training(
    name: str, texts: list[str], count: int, device: torch.device, rate: float, repeats: int
) -> None:
    """One optimizer step on `count` queries with five passages each, all used as in-batch negatives."""
    groups = [texts[start : start + GROUP] for start in range(0, count * GROUP, GROUP)]
    queries = [" ".join(group[0].split()[3:15]) for group in groups]
    everything = queries + texts[: count * GROUP]
    ours = Embedder.load(name, device, trainable=True)
    flops = 3 * forward_flops(ours, everything)
    questions = [
        Question(query, query, group[:1], group[1:]) for query, group in zip(queries, groups, strict=True)
    ]
    data = TrainingSet({text: text for text in everything[count:]}, questions)
    runner, optimizer = Runner(ours, tokens_that_fit(ours, False, False)), Optimizer(ours.network)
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
        columns = [
            batch_to_device(peer.preprocess(list(each)), device)
            for each in (queries, *zip(*groups, strict=True))
        ]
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
    show(f"A training step on {count} queries x {GROUP} passages", times, flops, rate)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument(
        "--random", nargs="+", choices=SHAPES, default=[], help="shapes to use instead of --model"
    )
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
    for shape in arguments.random or [None]:
        with tempfile.TemporaryDirectory() as folder:
            name = random_model(shape, texts, Path(folder)) if shape else arguments.model
            encoding(name, texts[:count], device, rate, arguments.repeats)
            release()
            training(name, texts, arguments.queries, device, rate, arguments.repeats)
            release()


if __name__ == "__main__":
    main()
