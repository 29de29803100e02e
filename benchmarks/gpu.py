"""Every GPU target, checked and measured offline on random weights: `make gpu`.

    python benchmarks/gpu.py                   # all parts; sized for about ten minutes of an H100
    python benchmarks/gpu.py mining memory     # some of them
    python benchmarks/gpu.py --tiny            # tiny shapes, to try the script on any machine

A ratio is the peer's time at its best setting over ours. "Short run" is what a run gets by default until
compiling would repay it, and "long run" what it gets from then on; compiling itself is not timed.
"""

import argparse
import math
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import gpu_peers
import mining
from embedsmith.models.device import compute_dtype, has_bf16, pick_device
from embedsmith.models.embedder import Embedder
from embedsmith.models.model import TextModel
from embedsmith.models.reranker import Reranker
from embedsmith.train import lora
from embedsmith.train.batch import Plan
from embedsmith.train.by_group import Grouping, by_group
from embedsmith.train.by_passage import by_passage
from embedsmith.train.examples import Examples
from embedsmith.train.gradients import Runner
from embedsmith.train.loop import Metrics, fit
from embedsmith.train.memory import token_budget
from embedsmith.train.optimizer import Optimizer
from gpu_peers import AUTOMODEL, LORA_DIM, ST, TEMPERATURE
from machine import matmul_rate, release, seconds
from shapes import GROUP, Group, flops, groups_of, read_passages, save_random_models, training_set

CARD = 21.5 * 2**30  # what CUDA leaves of the smallest cards sold as 24 GB


class Row(NamedTuple):
    work: str
    figure: str = ""
    ratio: str = ""
    target: str = ""
    verdict: str = "FAILED"

    def __str__(self) -> str:
        return f"{self.work:78} {self.figure:>22} {self.ratio:>7} {self.target:>9}  {self.verdict}"


def judged(work: str, figure: str, ratio: float, target: float, form: str = "{:.2f}x") -> Row:
    return Row(work, figure, form.format(ratio), form.format(target), "met" if ratio >= target else "missed")


@dataclass
class Bench:
    folder: Path
    device: torch.device
    texts: list[str]
    tiny: bool
    rate: float  # of a large matrix product

    @property
    def large(self) -> str:
        return "tiny Llama" if self.tiny else "Llama-3.2-1B"

    @property
    def small(self) -> str:
        return "tiny BERT" if self.tiny else "MiniLM"

    def timed(self, name: str, warm_up: Callable[[], object], work: Callable[[], object]) -> float:
        first, time = seconds(warm_up, self.device), seconds(work, self.device)
        print(f"  {name:62} {time:8.3f} s, after {first:.1f} s of warming up", flush=True)
        return time

    def modes(self, model: TextModel, compiled: bool = True) -> Iterator[str]:
        assert model.network.packed, "the model fell back to padding"
        yield "short run"
        if compiled and has_bf16(self.device):
            model.network.compile_for(math.inf)
            yield "long run"
            if not model.network.passes.compiled:
                print("  COMPILING FAILED, so the long run was as slow as a short one")


def run_steps(runner: Runner, optimizer: Optimizer, plan: Callable[[], Plan], seen: list[Metrics]) -> None:
    """The product's loop on a new plan, so that building batches and tokenizing count."""
    made = plan()
    fit(runner, optimizer, made, range(len(made)), lambda _: 0.0, lambda _, metrics, __: seen.append(metrics))


def our_training(
    bench: Bench, kind: type[TextModel], steps: list[list[Group]], adapter: bool
) -> tuple[dict[str, float], list[Metrics], int, float]:
    """Each mode's time and first step, then the tokens and FLOPs of all steps."""
    model = kind.load(bench.folder / bench.large / kind.kind, bench.device, trainable=True)
    if adapter:
        lora.add_adapter(model, dim=LORA_DIM, alpha=32)
        lora.round_frozen(model.network)
    runner, optimizer = Runner(model, token_budget(model.network)), Optimizer(model.network)
    data = training_set([group for step in steps for group in step])
    temperature = TEMPERATURE if kind is Embedder else 1.0
    grouping = Grouping(
        len(steps[0]), GROUP, temperature, shuffle=False, tokens_at_once=runner.tokens_in_memory
    )

    def plan() -> Plan:
        rows = range(len(data.questions))
        return Plan(by_group(Examples(data, model.tokenizer), rows, grouping, epochs=1, seed=0))

    times, firsts = {}, []
    for mode in bench.modes(model):
        work = partial(run_steps, runner, optimizer, plan, seen := [])
        times[mode] = bench.timed(f"embedsmith, {mode}", work, work)
        firsts.append(seen[0])
    made = plan()
    texts = [text for step in range(len(made)) for batch in made.batches(step) for text in batch.texts]
    return times, firsts, sum(len(text.ids) for text in texts), flops(model, texts, training=True)


def training(bench: Bench, kind: type[TextModel], adapter: bool) -> Iterator[Row]:
    count, size = (1, 4) if bench.tiny else (4, 32)
    groups = groups_of(bench.texts, count * size)
    steps = [groups[start : start + size] for start in range(0, len(groups), size)]
    ours, firsts, tokens, work = our_training(bench, kind, steps, adapter)
    release()
    theirs, expected = {}, [math.nan, math.nan]
    for name, step in gpu_peers.trainers(
        bench.folder / bench.large / kind.kind, bench.device, steps, adapter
    ):
        try:
            theirs[name] = bench.timed(name, partial(step, 0), partial(list, map(step, range(count))))
            expected = [float(value) for value in step(0)] if name.startswith(AUTOMODEL) else expected
        except torch.OutOfMemoryError:
            print(f"  {name}: out of memory")
        del step
        release()
    title = f"{'bi' if kind is Embedder else 'cross'}-encoder, {'LoRA' if adapter else 'full'}"
    for mode, time in ours.items():
        figure = f"{tokens / time:,.0f} tokens/s"
        for peer in (ST, AUTOMODEL):
            best = min(each for name, each in theirs.items() if name.startswith(peer))
            yield judged(f"{title}, {mode}, against {peer}", figure, best / time, 2)
        share, figure = work / time / bench.rate, f"{work / time / 1e12:,.0f} TFLOP/s"
        yield judged(f"{title}, {mode}, share of the matrix-multiply rate", figure, share, 0.55, "{:.0%}")
    for first in firsts:  # adapters start from other random numbers, so their gradients differ
        np.testing.assert_allclose(first["loss"], expected[0], rtol=0.05, err_msg="the peer's loss")
        norm = firsts[0]["grad_norm"] if adapter else expected[1]
        np.testing.assert_allclose(first["grad_norm"], norm, rtol=0.1, err_msg="the gradient's norm")


def encoding(bench: Bench, large: bool) -> Iterator[Row]:
    shape, target = (bench.large, 1.5) if large else (bench.small, 2)
    texts = bench.texts[: 20 if bench.tiny else 4096 if large else 32768]
    folder, few = bench.folder / shape / "embedder", texts[: len(texts) // 4]
    model = Embedder.load(folder, bench.device)
    vectors: list[np.ndarray] = []

    def timed(name: str, encode: Callable[[list[str]], np.ndarray]) -> float:
        return bench.timed(name, lambda: vectors.append(encode(few)), partial(encode, texts))

    ours = {mode: timed(f"embedsmith, {mode}", model.encode_passages) for mode in bench.modes(model, large)}
    peers = gpu_peers.encoders(
        folder, bench.device, (32, 128) if large else (128, 512), has_bf16(bench.device)
    )
    theirs = []
    for name, encode in peers:
        try:
            theirs.append(timed(name, encode))
        except Exception as error:
            print(f"  {name} failed: {error!r:.300}")
    for mode, time in ours.items():
        figure = f"{len(texts) / time:,.0f} passages/s"
        yield judged(f"encoding, {shape}, {mode}, against {ST}", figure, min(theirs) / time, target)
    lowest = min((vectors[0] * each).sum(1).min() for each in vectors)
    assert lowest > 0.99, f"the vectors differ, down to a cosine of {lowest}"


def search(bench: Bench) -> Iterator[Row]:
    count, width = (200, 16) if bench.tiny else (1_000_000, 2048)
    time = mining.search(count, count, width, 20, bench.device, bench.folder)
    work = f"exact mining, {count:,} queries by {count:,} stored vectors of {width:,}"
    yield Row(work, f"{time:.1f} s", "", "30 s", "met" if time < 30 else "missed")


def memory(bench: Bench) -> Iterator[Row]:
    """The default recipe's largest batches by passage, beside as many vectors as a teacher holds."""
    device, on_gpu, size = bench.device, bench.device.type == "cuda", 4 if bench.tiny else 252
    if on_gpu:
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, CARD / torch.cuda.mem_get_info(device)[1]), device
        )
    model = Embedder.load(bench.folder / bench.large / "embedder", device, trainable=True)
    phase = by_passage(
        Examples(training_set(groups_of(bench.texts, 2 * size)), model.tokenizer),
        range(2 * size),
        epochs=1,
        passages_per_batch=size,
        negatives_per_batch=None,
        temperature=1 / 30,
        seed=0,
    )
    _teacher = torch.zeros(2, 32768, model.dimension, device=device)
    runner = Runner(model, planned := token_budget(model.network))
    run_steps(runner, Optimizer(model.network), lambda: Plan(phase), seen := [])
    print(f"  {planned:,} tokens at once were planned, and {runner.tokens_in_memory:,} fitted")
    print(f"  checkpointed: {model.network.passes.checkpointed}; the last step: {seen[-1]}")
    figure = f"{torch.cuda.max_memory_reserved(device) / 2**30:.1f} GiB" if on_gpu else "no GPU, so no cap"
    yield Row(f"the default recipe, {bench.large}, under a cap of 21.5 GiB", figure, "", "24 GB", "met")


PARTS: dict[str, dict[str, Callable[[Bench], Iterator[Row]]]] = {
    "full": {
        "bi-encoder, full": partial(training, kind=Embedder, adapter=False),
        "cross-encoder, full": partial(training, kind=Reranker, adapter=False),
    },
    "lora": {
        "bi-encoder, LoRA": partial(training, kind=Embedder, adapter=True),
        "cross-encoder, LoRA": partial(training, kind=Reranker, adapter=True),
    },
    "encoding": {
        "encoding, 1B": partial(encoding, large=True),
        "encoding, MiniLM": partial(encoding, large=False),
    },
    "memory": {"the default recipe in 24 GB": memory},
    "mining": {"exact mining": search},
}


def run_part(bench: Bench, part: str) -> list[Row]:
    rows = []
    for title, measure in PARTS[part].items():
        print(f"\n{title}", flush=True)
        try:
            for row in measure(bench):
                print(row, flush=True)
                rows.append(row)
        except Exception as error:
            traceback.print_exc()
            rows.append(Row(title, type(error).__name__))
        release()
    return rows


def run_apart(bench: Bench, part: str) -> list[Row]:
    """In a process of its own, since a CUDA error spoils all that follows it."""
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            return pool.submit(run_part, bench, part).result()
    except Exception as error:
        return [Row(part, type(error).__name__)]


def main(words: list[str]) -> list[Row]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--corpus", type=Path, help="a BEIR folder; default: texts of SciFact's lengths")
    arguments, device = parser.parse_args(words), pick_device()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if device.type != "cuda" and not arguments.tiny:
        parser.error("there is no GPU; --tiny tries the script without one")
    texts = read_passages(arguments.corpus, 50 if arguments.tiny else 33_000)
    rate = matmul_rate(device, 128 if arguments.tiny else None)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    heading = f"{name}, torch {torch.__version__}, {compute_dtype(device)}: {rate / 1e12:,.2f} TFLOP/s"
    print(heading, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), device, texts, arguments.tiny, rate)
        for shape in (bench.large, bench.small):
            save_random_models(shape, texts, bench.folder / shape, device)
        release()
        run = run_apart if device.type == "cuda" else run_part
        rows = [row for part in arguments.parts or PARTS for row in run(bench, part)]
    print(f"\n{heading}" + "\nWith tiny shapes these figures mean nothing." * arguments.tiny)
    print(Row(*Row._fields), *rows, sep="\n")
    return rows


if __name__ == "__main__":
    sys.exit(any(row.verdict == "FAILED" for row in main(sys.argv[1:])))
