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
from embedsmith.records import column, text_of, texts_of
from embedsmith.search.late import as_single
from embedsmith.train.batch import Batch, Phase, Step, all_pairs
from embedsmith.train.examples import Examples

_CLUSTER = 12
_QUESTIONS_AT_ONCE = 16  # a passage with more comes round again in the same epoch
_EXACT_NEIGHBOURS = 4096
_MOST_EMBEDDED = 50_000  # more would hold up the first step, so they are clustered by wording, as they come
_WINDOW = 8192
_WORDING_CHARS = 400

_Unit = tuple[str, list[int]]  # a passage's id and some of its questions


def by_passage(
    examples: Examples,
    rows: Sequence[int],
    embed: Callable[[Sequence[str]], np.ndarray],
    *,
    epochs: int,
    passages_per_batch: int | None,
    negatives_per_batch: int | None,
    temperature: float,
    seed: int,
) -> Phase:
    """Train on the questions `rows`. `embed` gives the base model's vectors for passage texts."""
    asked = _questions_by_passage(examples, rows)
    keys = list(asked)
    vectors = None
    if len(keys) <= _MOST_EMBEDDED:
        vectors = as_single(embed(texts_of(examples.data.passages, keys)))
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

    def by_vectors(vectors: np.ndarray, epoch: int) -> list[Step]:
        rng = np.random.default_rng([seed, epoch])
        steps: list[Step] = [
            partial(step, turn, part, int(rng.integers(2**31)))
            for (turn, members), count in zip(rounds.items(), counts, strict=True)
            for part in np.array_split(_neighbours_together(vectors, np.array(members), rng), count)
        ]
        return [steps[index] for index in rng.permutation(len(steps))]

    def by_wording(epoch: int) -> list[Step]:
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

    make_epoch = by_wording if vectors is None else partial(by_vectors, vectors)
    against = (
        min(size, len(keys))
        + (negatives if any(pick(column(examples.questions, "negatives"), rows)) else 0)
        - 1
    )
    return Phase(
        f"{len(rows):,} questions by passage, about {against} negatives each", epochs, sum(counts), make_epoch
    )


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


def _neighbours_together(vectors: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if len(members) > _EXACT_NEIGHBOURS:  # halving along random directions keeps the time near linear
        one, other = vectors[rng.choice(members, 2, replace=False)]
        halves = np.array_split(members[np.argsort(vectors[members] @ (one - other), kind="stable")], 2)
        return np.concatenate([_neighbours_together(vectors, half, rng) for half in halves])
    points = torch.from_numpy(np.array(vectors[members]))
    return members[_clusters(lambda centre: (points @ points[centre]).numpy(), len(members), rng)]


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
