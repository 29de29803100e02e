"""The rows that a run trains on, and those that it holds out."""

import random
from dataclasses import replace

import xxhash

from embedsmith.errors import UserError
from embedsmith.formats.copies import first_equal, question_key, question_numbers
from embedsmith.formats.holdout import MOST_HELD_OUT, dev_size
from embedsmith.formats.training import read_training_set
from embedsmith.lazy import Chain, Keyed, keyed, pick
from embedsmith.records import Collection, TrainingSet, column, pick_questions, texts_of
from embedsmith.train.config import Sources, TrainConfig, plain


def read_rows(config: TrainConfig, sources: Sources) -> TrainingSet:
    """The training rows, cut to `max_train_samples` as AutoModel cuts them."""
    data = read_training_set(plain(sources), config.data_seed)
    if config.shuffle_before_select:
        import numpy as np

        order = np.random.default_rng(config.data_seed).permutation(len(data.questions))
        data.questions = pick_questions(data.questions, order.tolist())
    if config.max_train_samples:
        first = config.train_data_select_offset
        data.questions = pick_questions(
            data.questions, range(len(data.questions))[first : first + config.max_train_samples]
        )
    if config.kind == "reranker":
        real = [row for row, origin in enumerate(column(data.questions, "origin")) if origin != "cutout"]
        data.questions = pick_questions(data.questions, real)
    if not data.questions:
        cause = "; a reranker needs real questions, not cut-out queries" if config.kind == "reranker" else ""
        raise UserError(
            f"{sources} leaves no questions to train on{cause}. Add labelled pairs with train_data_path."
        )
    return data


def hold_out(data: TrainingSet, seed: int) -> tuple[TrainingSet, TrainingSet]:
    """Split off dev questions. Rows with one question text stay together."""
    numbers = question_numbers(data.questions)
    distinct = max(numbers, default=-1) + 1
    count = min(MOST_HELD_OUT, dev_size(distinct))
    if count < 2:
        raise UserError(
            f"{distinct} questions are too few to hold some out for choosing the better model. "
            "Add more, name val_data_path, or set keep_best=false."
        )
    held = set(random.Random(seed).sample(range(distinct), count))
    train, dev = (
        pick_questions(
            data.questions, [row for row, number in enumerate(numbers) if (number in held) == side]
        )
        for side in (False, True)
    )
    return replace(data, questions=train), replace(data, questions=dev)


def as_collection(held_out: TrainingSet, train: TrainingSet) -> Collection:
    """Held-out questions over every passage of both sets. Passages with equal text are one."""
    import numpy as np

    own = keyed(held_out.passages)
    texts = (
        own.in_order
        if train.passages is held_out.passages
        else Chain([texts_of(train.passages), own.in_order])
    )
    rows, numbers = np.unique(
        first_equal(xxhash.xxh3_128_digest(text.encode()) for text in texts), return_inverse=True
    )
    numbers = numbers[len(texts) - len(own) :]
    queries: dict[str, str] = {}
    qrels: dict[str, dict[str, int]] = {}
    for question in held_out.questions:
        key = question_key(question.text)
        queries.setdefault(key, question.text)
        qrels.setdefault(key, {}).update({f"p{numbers[own.rows[each]]}": 1 for each in question.positives})
    passages = Keyed([f"p{number}" for number in range(len(rows))], pick(texts, rows.tolist()))
    return Collection(passages, queries, qrels)
