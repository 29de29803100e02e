"""The training loop, for every kind of model and batch."""

import logging
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.progress import progress
from embedsmith.train.batch import Batch, Plan
from embedsmith.train.gradients import Runner
from embedsmith.train.optimizer import Optimizer

log = logging.getLogger(__name__)

Metrics = dict[str, float]


def update(
    runner: Runner, optimizer: Optimizer, batches: list[Batch], learning_rate: float, seed: int = 0
) -> Metrics:
    """One step. The weights stay as they were if its loss or gradients are not finite."""
    while True:
        try:
            results = [runner.backward(batch, hash((seed, index))) for index, batch in enumerate(batches)]
            break
        except torch.OutOfMemoryError:
            if runner.tokens_in_memory <= 512 or distributed.size() > 1:
                raise UserError(
                    f"The GPU ran out of memory at max_tokens_in_memory={runner.tokens_in_memory}. "
                    "Lower it, or set activation_checkpointing=true or lora_dim=16."
                ) from None
        runner.tokens_in_memory //= 2
        log.warning("Out of GPU memory; going on with %d tokens at once.", runner.tokens_in_memory)
        optimizer.clear()
    norm = optimizer.combine_gradients()
    loss, accuracy = (float(sum(values)) for values in zip(*results, strict=True))
    if math.isfinite(loss + norm):
        optimizer.step(learning_rate)
    tokens = sum(len(text.ids) for batch in batches for text in batch.texts)
    return {
        "loss": loss,
        "train_accuracy": accuracy,
        "grad_norm": norm,
        "lr": learning_rate,
        "tokens": tokens,
    }


def validate(runner: Runner, plan: Plan) -> Metrics:
    """Loss, accuracy and reciprocal rank among each query's own candidates, over every example."""
    losses, ranks = [], []
    for step in range(len(plan)):
        for batch in plan.batches(step):
            logits = runner.logits(batch)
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
    seed: int = 0,
    stop_signal: signal.Signals | None = signal.SIGTERM,
) -> bool:
    """Run `steps` of `plan`; false if `stop_signal` ended it early. `after_step` is told when it does."""
    device = runner.model.network.device
    with _noticing(stop_signal) as stopped, progress("Training", len(steps)) as advance:
        for step in steps:
            start = time.perf_counter()
            metrics = update(runner, optimizer, plan.batches(step), schedule(step), hash((seed, step)))
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                raise UserError(
                    f"At step {step} the loss is {metrics['loss']} (gradient norm {metrics['grad_norm']}). "
                    "Lower learning_rate or raise temperature. The checkpoints saved so far are kept."
                )
            metrics["mem"] = torch.cuda.max_memory_allocated(device) / 1e9 if device.type == "cuda" else 0.0
            metrics["time_per_step"] = time.perf_counter() - start
            stopping = any(distributed.gather(stopped.is_set())) and step != steps[-1]
            after_step(step, metrics, stopping)
            advance(1)
            if stopping:
                return False
    return True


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
