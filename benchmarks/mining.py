"""Hard-negative mining: the search over stored vectors, and the whole job beside sentence-transformers.

python benchmarks/mining.py search --queries 100000 --passages 200000
python benchmarks/mining.py whole path/to/beir-folder
"""

import argparse
import math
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


def stored(
    path: Path, rows: int, width: int, device: torch.device, near: np.ndarray | None = None
) -> np.ndarray:
    """Random unit vectors in a memory map. With `near`, row i leans a little toward its row i."""
    generator = torch.Generator(device).manual_seed(rows + (near is None))
    vectors = np.lib.format.open_memmap(path, "w+", np.float32, (rows, width))
    for start in range(0, rows, 4096):
        part = vectors[start : start + 4096]
        block = torch.randn(part.shape, generator=generator, device=device)
        if near is not None:
            block += 4 * torch.from_numpy(near[np.arange(start, start + len(part)) % len(near)]).to(device)
        torch.from_numpy(part).copy_(torch.nn.functional.normalize(block))
    return vectors


def search(asked: int, count: int, width: int, negatives: int, device: torch.device, folder: Path) -> float:
    """The seconds that it takes to mine for `asked` queries among `count` passages."""
    passages = stored(folder / "passages.npy", count, width, device)
    queries = stored(folder / "queries.npy", asked, width, device, passages)
    positives = np.arange(len(queries)) % len(passages)
    rule = Rule(negatives)
    ceilings = rule.ceilings(np.einsum("ij,ij->i", queries, passages[positives]))
    banned = [{row} for row in positives.tolist()]

    start = time.perf_counter()
    scores, _ = nearest_allowed(queries, passages, rule.count, banned, ceilings, device=device)
    elapsed = time.perf_counter() - start

    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    exact = queries[-CHECKED:] @ passages.T
    exact[exact > ceilings[-CHECKED:, None]] = -np.inf
    exact[np.arange(CHECKED), positives[-CHECKED:]] = -np.inf
    tolerance = 1e-6 if device.type == "cpu" else 1e-4  # a GPU may miss what ties with the ceiling in fp16
    np.testing.assert_allclose(scores[-CHECKED:], -np.sort(-exact)[:, : rule.count], atol=tolerance)
    print(f"{asked:,} queries x {count:,} passages x {width}: {elapsed:.1f} s")
    print(f"peak memory {memory / 1e9:.2f} GB, mapped files included; {CHECKED} queries equal brute force")
    return elapsed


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
        if arguments.part == "whole":
            return whole(arguments, Path(folder))
        sizes, peak = (arguments.queries, arguments.passages, arguments.width), matmul_rate(arguments.device)
        elapsed = search(*sizes, arguments.negatives, torch.device(arguments.device), Path(folder))
    rate = 2 * math.prod(sizes) / elapsed
    print(f"{rate / 1e9:.0f} GFLOP/s, {rate / peak:.0%} of the machine's {peak / 1e9:.0f}")


if __name__ == "__main__":
    main()
