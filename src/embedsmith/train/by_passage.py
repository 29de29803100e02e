"""Passage-centred batches: similar passages, every question that points at them, all scored against all."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import zip_longest

import numpy as np
import torch

from embedsmith.documents.repeats import words_of
from embedsmith.lazy import pick
from embedsmith.records import column, text_of
from embedsmith.train.batch import Batch, Phase, Step, all_pairs
from embedsmith.train.examples import Examples

_CLUSTER = 12
_QUESTIONS_AT_ONCE = 16  # a passage with more comes round again in the same epoch
_WINDOW = 8192  # passages that are clustered together, when their turn comes
_WORDING_CHARS = 400

_Unit = tuple[str, list[int]]  # a passage's id and some of its questions


def by_passage(
    examples: Examples,
    rows: Sequence[int],
    *,
    epochs: int,
    passages_per_batch: int | None,
    negatives_per_batch: int | None,
    temperature: float,
    seed: int,
) -> Phase:
    """Train on the questions `rows`. Passages are clustered by wording, which costs no pass of the model."""
    asked = _questions_by_passage(examples, rows)
    keys = list(asked)
    rounds: dict[int, list[int]] = defaultdict(list)
    for index, key in enumerate(keys):
        for turn in range(math.ceil(len(asked[key]) / _QUESTIONS_AT_ONCE)):
            rounds[turn].append(index)
    # Larger sets afford more negatives for each query and still get enough steps.
    size = passages_per_batch or min(252, max(2, len(keys) // 40 // _CLUSTER) * _CLUSTER)
    negatives = size // 6 if negatives_per_batch is None else negatives_per_batch
    counts = [math.ceil(len(members) / size) for members in rounds.values()]

    def step(turn: int, members: np.ndarray, batch_seed: int) -> list[Batch]:
        share = slice(turn * _QUESTIONS_AT_ONCE, (turn + 1) * _QUESTIONS_AT_ONCE)
        units = [(keys[index], asked[keys[index]][share]) for index in members]
        return _batch(examples, units, size + negatives, temperature, batch_seed)

    def make_epoch(epoch: int) -> list[Step]:
        rng = np.random.default_rng([seed, epoch])
        windows: list[tuple[int, list[np.ndarray]]] = []
        for (turn, members), count in zip(rounds.items(), counts, strict=True):
            parts, most = np.array_split(rng.permutation(members), count), max(1, _WINDOW // size)
            windows += [(turn, parts[start : start + most]) for start in range(0, count, most)]

        @lru_cache(1)
        def clustered(window: int) -> list[np.ndarray]:
            members = np.concatenate(parts := windows[window][1])
            wording = _wording(examples, [(keys[index], asked[keys[index]]) for index in members])
            order = _clusters(wording, len(members), np.random.default_rng([seed, epoch, window, 1]))
            return np.array_split(members[order], len(parts))

        def windowed(window: int, part: int, batch_seed: int) -> list[Batch]:
            return step(windows[window][0], clustered(window)[part], batch_seed)

        return [
            partial(windowed, window, part, int(rng.integers(2**31)))
            for window in rng.permutation(len(windows)).tolist()
            for part in range(len(windows[window][1]))
        ]

    against = (
        min(size, len(keys))
        + (negatives if any(pick(column(examples.questions, "negatives"), rows)) else 0)
        - 1
    )
    description = f"{len(rows):,} questions by passage, about {against} negatives each"
    return Phase(description, epochs, sum(counts), make_epoch, by_passage=True)


def _questions_by_passage(examples: Examples, rows: Sequence[int]) -> dict[str, list[int]]:
    """Rows that repeat a question count once."""
    asked: dict[str, list[int]] = defaultdict(list)
    for row, positives in zip(rows, pick(column(examples.questions, "positives"), rows), strict=True):
        for key in positives:
            asked[key].append(row)
    texts = column(examples.questions, "text")
    for key, own in asked.items():
        if len(own) > 1:
            asked[key] = sorted({texts[row]: row for row in reversed(own)}.values())
    return asked


def _wording(examples: Examples, units: list[_Unit]) -> Callable[[int], np.ndarray]:
    """From one of `units` to its TF-IDF cosine with each. Its first question counts as its text too."""
    from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

    passages, questions = examples.data.passages, column(examples.questions, "text")
    texts = (f"{questions[rows[0]]} {text_of(passages[key])}"[:_WORDING_CHARS] for key, rows in units)
    counter = HashingVectorizer(analyzer=words_of, n_features=1 << 17, alternate_sign=False, norm=None)
    matrix = TfidfTransformer(sublinear_tf=True).fit_transform(counter.transform(texts))
    by_word = matrix.T.tocsr()
    return lambda centre: (matrix[centre] @ by_word).toarray()[0]


def _clusters(closeness: Callable[[int], np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` items as a series of clusters: a random centre, then its nearest among those left."""
    free = np.ones(count, bool)
    clusters = []
    for centre in rng.permutation(count):
        if free[centre]:
            left = np.flatnonzero(free)
            clusters.append(left[np.argsort(-closeness(centre)[left], kind="stable")[:_CLUSTER]])
            free[clusters[-1]] = False
    last = np.flatnonzero(free)  # a centre can be crowded out of its own cluster by equal vectors
    return np.concatenate([*(clusters[index] for index in rng.permutation(len(clusters))), last])


def _batch(examples: Examples, units: list[_Unit], most: int, temperature: float, seed: int) -> list[Batch]:
    rng = np.random.default_rng(seed)
    rows = list({examples.questions[row].text: row for _, rows in units for row in rows}.values())
    questions = [examples.questions[row] for row in rows]
    brought = {key: examples.questions[rows[0]] for key, rows in units}
    # Listed negatives fill the places left, the first of each question before anyone's second.
    listed = [
        [(key, questions[index]) for key in questions[index].negatives]
        for index in rng.permutation(len(rows))
    ]
    for key, question in (pair for pairs in zip_longest(*listed) for pair in pairs if pair):
        if len(brought) >= most:
            break
        brought.setdefault(key, question)

    contents = [examples.known.key_of(key) for key in brought]
    known = torch.tensor([list(map(examples.known[row].keys.__contains__, contents)) for row in rows])
    count = len(rows)
    texts = examples.queries(questions) + examples.passages([(q, key) for key, q in brought.items()])
    return [
        Batch(
            texts=texts,
            score=all_pairs(examples.tokenizer.spec, texts, count, temperature),
            target=known / known.sum(1, keepdim=True),
            weight=torch.full((count,), 1 / count),
        )
    ]
