"""Hard-negative mining: the search over stored vectors, and the whole job beside sentence-transformers.

python benchmarks/mining.py search --queries 100000 --passages 200000
python benchmarks/mining.py whole path/to/beir-folder
"""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from embedsmith.formats.sources import locate
from embedsmith.formats.training import read_training_set
from embedsmith.formats.writing import write_dataset
from embedsmith.prepare.negatives import Rule, nearest_allowed
from machine import matmul_rate

CHECKED = 50


def stored(path: Path, rows: int, width: int, near: np.ndarray | None = None) -> np.ndarray:
    """Random unit vectors in a memory map. With `near`, row i leans a little toward its row i."""
    rng = np.random.default_rng(rows + (near is None))
    vectors = np.lib.format.open_memmap(path, "w+", np.float32, (rows, width))
    for start in range(0, rows, 8192):
        at = np.arange(start, min(rows, start + 8192))
        block = rng.standard_normal((len(at), width), np.float32)
        block += 0 if near is None else 4 * near[at % len(near)]
        vectors[at] = block / np.linalg.norm(block, axis=1, keepdims=True)
    vectors.flush()
    return np.load(path, mmap_mode="r")


def search(arguments: argparse.Namespace, folder: Path) -> None:
    passages = stored(folder / "passages.npy", arguments.passages, arguments.width)
    queries = stored(folder / "queries.npy", arguments.queries, arguments.width, passages)
    positives = np.arange(len(queries)) % len(passages)
    rule, peak = Rule(arguments.negatives), matmul_rate(arguments.device)
    ceilings = rule.ceilings(np.einsum("ij,ij->i", queries, passages[positives]))
    banned = [{row} for row in positives.tolist()]

    start = time.perf_counter()
    scores, _ = nearest_allowed(queries, passages, rule.count, banned, ceilings, device=arguments.device)
    elapsed = time.perf_counter() - start

    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    exact = queries[-CHECKED:] @ passages.T
    exact[exact > ceilings[-CHECKED:, None]] = -np.inf
    exact[np.arange(CHECKED), positives[-CHECKED:]] = -np.inf
    np.testing.assert_allclose(scores[-CHECKED:], -np.sort(-exact)[:, : rule.count], atol=1e-6)
    rate = 2 * len(queries) * passages.size / elapsed
    print(f"{len(queries):,} queries x {len(passages):,} passages x {arguments.width}: {elapsed:.1f} s")
    print(f"{rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the machine's {peak / 1e9:.0f}")
    print(f"peak memory {memory / 1e9:.2f} GB, mapped files included; {CHECKED} queries equal brute force")


def whole(arguments: argparse.Namespace, folder: Path) -> None:
    """Both sides load the model, embed everything and mine, with nothing cached. Imports are not timed."""
    from datasets import Dataset
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.util import mine_hard_negatives

    from embedsmith.prepare.mine import MineConfig, mine  # here, so that `search` needs no pydantic

    dataset = locate(arguments.data).read()
    [corpus] = dataset.corpora.values()
    dataset.examples = dataset.examples[: arguments.queries]
    for example in dataset.examples:
        example.positives, example.negatives = example.positives[:1], []
    wanted = dict.fromkeys([*(example.positives[0]["id"] for example in dataset.examples), *corpus.passages])
    corpus.passages = {key: corpus.passages[key] for key in list(wanted)[: arguments.passages]}
    corpus.folder = None
    write_dataset(dataset, folder / "in.json")
    pairs = {
        "query": [example.question for example in dataset.examples],
        "positive": [corpus.passages[example.positives[0]["id"]] for example in dataset.examples],
    }
    SentenceTransformer(arguments.model, device=arguments.device).encode(["warm up"])

    start = time.perf_counter()
    paths = {"train_qa_file_path": folder / "in.json", "train_file_output_path": folder / "out.json"}
    settings = {"model_name_or_path": arguments.model, "hard_negatives_to_mine": arguments.negatives}
    summary = mine(MineConfig.of({**paths, **settings, "device": arguments.device}))
    ours = time.perf_counter() - start

    start = time.perf_counter()
    triplets = mine_hard_negatives(
        Dataset.from_dict(pairs),
        SentenceTransformer(arguments.model, device=arguments.device),
        corpus=list(corpus.passages.values()),
        num_negatives=arguments.negatives,
        relative_margin=0.05,
        verbose=False,
    )
    theirs = time.perf_counter() - start

    mined = read_training_set(folder / "out.json")
    found = {
        (question.text, mined.passages[key]) for question in mined.questions for key in question.negatives
    }
    shared = np.mean([pair in found for pair in zip(triplets["query"], triplets["negative"], strict=True)])
    print(f"{len(dataset.examples):,} queries, {len(corpus.passages):,} passages, {arguments.model}")
    print(f"embedsmith             {ours:6.1f} s  {summary['negatives']:,} negatives")
    print(
        f"sentence-transformers  {theirs:6.1f} s  {len(triplets):,} negatives, {shared:.1%} of them also ours"
    )
    print(f"speed-up {theirs / ours:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("search", "whole"))
    parser.add_argument("data", nargs="?", help="for whole: training data with one corpus")
    parser.add_argument("--queries", type=int, default=100_000)
    parser.add_argument("--passages", type=int, default=200_000)
    parser.add_argument("--width", type=int, default=384)
    parser.add_argument("--negatives", type=int, default=20)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (search if arguments.part == "search" else whole)(arguments, Path(folder))


if __name__ == "__main__":
    main()
