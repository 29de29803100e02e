"""The training loop, for every kind of model and batch."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.models.device import OutOfMemory, within_memory
from embedsmith.models.lanes import ahead
from embedsmith.progress import progress
from embedsmith.train.batch import Batch, Plan
from embedsmith.train.diagnosis import not_finite
from embedsmith.train.gradients import Runner
from embedsmith.train.memory import FEWEST_TOKENS
from embedsmith.train.optimizer import Optimizer

Metrics = dict[str, float]
T = TypeVar("T")


def update(
    runner: Runner,
    optimizer: Optimizer,
    batches: list[Batch],
    learning_rate: float,
    seed: int = 0,
    word_factor: float = 1.0,
) -> Metrics:
    """One step. The weights stay as they were if its loss or gradients are not finite.

    The host waits for a GPU only once all passes are queued, to learn that.
    """

    def backward() -> list[tuple[torch.Tensor, torch.Tensor]]:
        try:
            return [runner.backward(batch, hash((seed, index))) for index, batch in enumerate(batches)]
        except (torch.OutOfMemoryError, OutOfMemory):
            optimizer.clear()
            raise

    results = _within_memory(runner, backward)
    norm = optimizer.combine_gradients()
    loss, accuracy = (float(sum(values)) for values in zip(*results, strict=True))
    if math.isfinite(loss + norm):
        optimizer.step(learning_rate, word_factor)
    return {
        "loss": loss,
        "train_accuracy": accuracy,
        "grad_norm": norm,
        "lr": learning_rate,
        "tokens": _tokens(batches),
    }


def _tokens(batches: list[Batch]) -> int:
    return sum(len(text.ids) for batch in batches for text in batch.texts)


def _within_memory(runner: Runner, work: Callable[[], T]) -> T:
    """One of several ranks cannot start again, as the others have gone on."""

    def attempt(tokens: int) -> T:
        runner.tokens_in_memory = tokens
        return work()

    least = FEWEST_TOKENS if distributed.size() == 1 else runner.tokens_in_memory
    return within_memory(attempt, runner.tokens_in_memory, least)


def validate(runner: Runner, plan: Plan) -> Metrics:
    """Loss, accuracy and reciprocal rank among each query's own candidates, over every example."""
    losses, ranks = [], []
    for step in range(len(plan)):
        for batch in plan.batches(step):
            logits = _within_memory(runner, partial(runner.logits, batch))
            losses.append(batch.losses(logits))
            ranks.append(batch.ranks(logits))
    rank = torch.cat(ranks)
    return {
        "val_loss": float(torch.cat(losses).mean()),
        "val_acc1": float((rank == 1).float().mean()),
        "val_mrr": float((1 / rank).mean()),
        "val_examples": len(rank),
    }


def fit(
    runner: Runner,
    optimizer: Optimizer,
    plan: Plan,
    steps: range,
    schedule: Callable[[int], float],
    after_step: Callable[[int, Metrics, bool], None],
    *,
    word_factor: Callable[[int], float] = lambda _: 1.0,
    seed: int = 0,
    stop_signal: signal.Signals | None = signal.SIGTERM,
) -> bool:
    """Run `steps` of `plan`; false if `stop_signal` ended it early. `after_step` is told when it does."""
    network = runner.model.network
    device = network.device
    upcoming = ahead(plan.batches, steps, depth=int(device.type == "cuda"))
    with _noticing(stop_signal) as stopped, _explaining(runner), progress("Training", len(steps)) as advance:
        for step in steps:
            start = time.perf_counter()
            batches = next(upcoming)
            network.compile_for(3 * _tokens(batches) * (steps.stop - step) / distributed.size())
            metrics = update(
                runner, optimizer, batches, schedule(step), hash((seed, step)), word_factor(step)
            )
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise not_finite(runner.model, batches, step, metrics["loss"], metrics["grad_norm"])
            metrics["mem"] = torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else 0.0
            metrics["time_per_step"] = time.perf_counter() - start
            stopping = any(distributed.gather(stopped.is_set())) and step != steps[-1]
            after_step(step, metrics, stopping)
            advance(1)
            if stopping:
                return False
    return True


@contextmanager
def _explaining(runner: Runner) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, OutOfMemory):
        raise UserError(
            f"The GPU ran out of memory at max_tokens_in_memory={runner.tokens_in_memory}. "
            "Lower it, or set activation_checkpointing=true or lora_dim=16."
        ) from None


@contextmanager
def _noticing(number: signal.Signals | None) -> Iterator[threading.Event]:
    arrived = threading.Event()
    if number is None or threading.current_thread() is not threading.main_thread():
        yield arrived
        return
    before = signal.signal(number, lambda *_: arrived.set())
    try:
        yield arrived
    finally:
        signal.signal(number, before)
