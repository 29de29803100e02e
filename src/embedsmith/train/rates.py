"""The learning rate at each step, and its defaults."""

import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate

from embedsmith.models.model import TextModel
from embedsmith.records import TrainingSet, column
from embedsmith.train.batch import Phase, Plan
from embedsmith.train.config import TrainConfig
from embedsmith.train.optimizer import Schedule

SMALL_WIDTH = 768
_STEPS_AT_PLAIN_RATE, _MOST_HASTE = 180, 2.5


def schedule(config: TrainConfig, model: TextModel, plan: Plan, steps: int) -> Callable[[int], float]:
    """The learning rate at each of `steps`. It rises and falls in each phase, unless its end is given."""
    lengths = [phase.epochs * phase.steps_per_epoch for phase in plan.phases]
    starts = [0] if config.lr_decay_steps else [at for at in accumulate(lengths, initial=0) if at < steps]
    parts = [
        _one_schedule(config, _peak(config, model, phase), end - at)
        for at, end, phase in zip(starts, [*starts[1:], steps], plan.phases, strict=False)
    ]

    def rate(step: int) -> float:
        part = bisect_right(starts, step) - 1
        return parts[part](step - starts[part])

    return rate


def _peak(config: TrainConfig, model: TextModel, phase: Phase) -> float:
    """Wider models want proportionally smaller steps; adapters, and short runs by passage, larger ones."""
    rate = 6e-5 if config.kind == "embedder" and not config.grouped else 3e-5
    if phase.by_passage:
        steps = phase.epochs * phase.steps_per_epoch
        rate *= min(_MOST_HASTE, max(1, math.sqrt(_STEPS_AT_PLAIN_RATE / steps)))
    return config.learning_rate or rate * min(1, 384 / model.network.width) * (5 if config.lora_dim else 1)


def _one_schedule(config: TrainConfig, peak: float, steps: int) -> Schedule:
    warmup = min(1000, steps // 10) if config.lr_warmup_steps is None else config.lr_warmup_steps
    return Schedule(
        peak=peak,
        start=peak / 10 if config.init_lr is None else config.init_lr,
        floor=peak / 100 if config.min_lr is None else config.min_lr,
        warmup=min(warmup, steps - 1),
        end=config.lr_decay_steps or steps,
        style=config.lr_decay_style,
    )


def word_factor(
    config: TrainConfig, data: TrainingSet, model: TextModel, plan: Plan
) -> Callable[[int], float]:
    """The word embeddings' rate over the others', at each step.

    Each word is seen seldom, so it needs larger steps to learn the domain's terms. But where the same few
    passages come round again, large ones fit those at the cost of all others.
    """
    plain = config.kind == "reranker" or config.grouped or model.network.width > SMALL_WIDTH
    if plain or config.embedding_lr_factor:
        return lambda _: config.embedding_lr_factor or 1
    usual = 60 if set(column(data.questions, "origin")) == {"cutout"} else 20
    return lambda step: 5 if plan.phase(step).by_passage else usual
