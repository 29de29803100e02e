"""The rows that a run trains on, and those that it holds out."""

import random
from dataclasses import replace

from embedsmith.errors import UserError
from embedsmith.formats.training import question_key, read_training_set
from embedsmith.records import Collection, TrainingSet
from embedsmith.train.config import Sources, TrainConfig, plain


def read_rows(config: TrainConfig, sources: Sources) -> TrainingSet:
    """The training rows, cut to `max_train_samples` as AutoModel cuts them."""
    data = read_training_set(plain(sources), config.data_seed)
    if config.shuffle_before_select:
        import numpy as np

        order = np.random.default_rng(config.data_seed).permutation(len(data.questions))
        data.questions = [data.questions[row] for row in order]
    if config.max_train_samples:
        first = config.train_data_select_offset
        data.questions = data.questions[first : first + config.max_train_samples]
    if config.kind == "reranker":
        data.questions = [question for question in data.questions if question.origin != "cutout"]
    if not data.questions:
        cause = "; a reranker needs real questions, not cut-out queries" if config.kind == "reranker" else ""
        raise UserError(
            f"{sources} leaves no questions to train on{cause}. Add labelled pairs with train_data_path."
        )
    return data


def hold_out(data: TrainingSet, seed: int) -> tuple[TrainingSet, TrainingSet]:
    """Split off a tenth of the questions, but at least 50 where a fifth allows it and at most 1,000."""
    texts = list(dict.fromkeys(question_key(question.text) for question in data.questions))
    count = min(1000, max(len(texts) // 10, min(50, len(texts) // 5)))
    if count < 2:
        raise UserError(
            f"{len(texts)} questions are too few to hold some out for choosing the better model. "
            "Add more, name val_data_path, or set keep_best=false."
        )
    held = set(random.Random(seed).sample(texts, count))
    train = [question for question in data.questions if question_key(question.text) not in held]
    dev = [question for question in data.questions if question_key(question.text) in held]
    return replace(data, questions=train), replace(data, questions=dev)


def as_collection(held_out: TrainingSet, train: TrainingSet) -> Collection:
    """Held-out questions over every passage of both sets. Passages with equal text are one."""
    passages = dict.fromkeys(text for data in (train, held_out) for text in data.passages.values())
    ids = {text: f"p{number}" for number, text in enumerate(passages)}
    queries: dict[str, str] = {}
    qrels: dict[str, dict[str, int]] = {}
    for question in held_out.questions:
        key = question_key(question.text)
        queries.setdefault(key, question.text)
        qrels.setdefault(key, {}).update({ids[held_out.passages[each]]: 1 for each in question.positives})
    return Collection({key: text for text, key in ids.items()}, queries, qrels)
