"""Hard negatives: the passages nearest to a question that are safely below its positives."""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from embedsmith import distributed
from embedsmith.artifacts import Summary
from embedsmith.formats.copies import first_copies, known_positives
from embedsmith.formats.examples import Dataset, Reference, rejected
from embedsmith.formats.training import as_training_set
from embedsmith.lazy import keyed
from embedsmith.search import late
from embedsmith.search.approximate import Approximate, pays
from embedsmith.search.vectors import VectorCache

if TYPE_CHECKING:
    import torch

    from embedsmith.models.embedder import Embedder

log = logging.getLogger(__name__)

_SPARE_CANDIDATES = 8
_CANDIDATES_AT_ONCE = 1 << 23
_APPROXIMATE_CANDIDATES = 256


@dataclass(frozen=True, slots=True)
class Rule:
    """How many negatives to find, and how far below a question's weakest positive they must score."""

    count: int
    margin: float | None = 0.95
    margin_type: Literal["perc", "abs"] = "perc"
    approximate: bool | None = None  # None: where it pays

    def ceilings(self, weakest: np.ndarray) -> np.ndarray | None:
        if self.margin is None:
            return None
        # Not weakest * margin, which lies above a negative score.
        return weakest - (self.margin if self.margin_type == "abs" else np.abs(weakest) * (1 - self.margin))


def nearest_allowed(
    queries: np.ndarray,
    passages: np.ndarray,
    count: int,
    banned: Sequence[set[int]],
    ceilings: np.ndarray | None = None,
    among: np.ndarray | None = None,
    device: "str | torch.device | None" = None,
    approximate: bool = False,
) -> tuple[np.ndarray, np.ndarray]:
    """For each query, the scores and rows of the best `count` passages that are not banned for it.

    The search widens until it has that many or has seen every passage. Unfilled places have row -1.
    With `approximate`, an index is asked first, and exact search is left the queries that it falls short for.
    """
    available = len(passages if among is None else among)
    count = min(count, available)
    scores, rows = np.full((len(queries), count), -np.inf, np.float32), np.full((len(queries), count), -1)

    def fill(
        pending: list[int], search: Callable[..., tuple[np.ndarray, np.ndarray]], width: int
    ) -> dict[int, bool]:
        """The queries that are still short, and whether each had as many candidates as it asked for."""
        short: dict[int, bool] = {}
        step = max(1, _CANDIDATES_AT_ONCE // width)
        for start in range(0, len(pending), step):
            asked = pending[start : start + step]
            values, candidates = search(
                queries[asked], k=width, ceilings=None if ceilings is None else ceilings[asked]
            )
            free = candidates >= 0
            for at, (query, found) in enumerate(zip(asked, candidates.tolist(), strict=True)):
                if not banned[query].isdisjoint(found):
                    free[at] &= [row not in banned[query] for row in found]
            order = np.argsort(~free, axis=1, kind="stable")[:, :count]
            kept, places = np.take_along_axis(free, order, 1), (asked, slice(order.shape[1]))
            scores[places] = np.where(kept, np.take_along_axis(values, order, 1), -np.inf)
            rows[places] = np.where(kept, np.take_along_axis(candidates, order, 1), -1)
            short |= {asked[at]: bool(candidates[at, -1] >= 0) for at in np.flatnonzero(kept.sum(1) < count)}
        return short

    pending, width = list(range(len(queries))) if count else [], count + _SPARE_CANDIDATES
    if approximate and pending:
        pending = list(fill(pending, Approximate(passages, among).top_k, count + _APPROXIMATE_CANDIDATES))
    while pending:
        short = fill(pending, partial(late.nearest, passages=passages, device=device, among=among), width)
        pending, width = [query for query, full in short.items() if full and width < available], width * 8
    return scores, rows


def add_negatives(
    dataset: Dataset,
    embedder: "Embedder",
    cache_folder: Path,
    rule: Rule,
    keep_listed: bool = False,
    held_out: Collection[str] = (),
) -> Summary:
    """Score the positives and set the negatives of a one-corpus data set's examples, cut-outs aside.

    Under torchrun every rank makes this call, searches for its share of the questions, and gets all results.
    """
    training_set = as_training_set(dataset)
    corpus = keyed(training_set.passages)
    keys, texts, row_of = corpus.ids, corpus.in_order, corpus.rows
    # A text is a candidate once, under its first id, and is held out if any of its copies is.
    first_copy = first_copies(corpus)
    candidate = (first_copy == np.arange(len(keys))) & np.array([bool(text.strip()) for text in texts])
    candidate[first_copy[[row_of[key] for key in held_out]]] = False

    @cache
    def first_rows(named: frozenset[str]) -> set[int]:
        return {int(first_copy[row_of[key]]) for key in named}

    examples, banned = [], []
    for example, known in zip(dataset.examples, known_positives(training_set), strict=True):
        answers = first_rows(known.named)
        listed: dict[int, Reference] = {}
        for reference in example.negatives if keep_listed or example.origin == "cutout" else ():
            if not rejected(reference) and (row := int(first_copy[row_of[reference["id"]]])) not in answers:
                listed.setdefault(row, reference)
        example.negatives = list(listed.values())
        if example.origin != "cutout":
            examples.append(example)
            banned.append(answers.union(listed) if listed else answers)

    vectors = VectorCache(cache_folder)
    passages = np.asarray(vectors.encode(embedder, texts, "passage"))
    queries = np.asarray(vectors.encode(embedder, [example.question for example in examples], "query"))

    def scored(references: list[Reference], query: np.ndarray) -> list[Reference]:
        values = late.scores(query, passages[[row_of[item["id"]] for item in references]])
        return [{**item, "score": _plain(value)} for item, value in zip(references, values, strict=True)]

    for example, query in zip(examples, queries, strict=True):
        example.positives, example.negatives = (
            scored(example.positives, query),
            scored(example.negatives, query),
        )
    weakest = np.array([min(item["score"] for item in example.positives) for example in examples])
    mine = slice(distributed.rank(), None, distributed.size())
    among = None if candidate.all() else np.flatnonzero(candidate)
    ceilings, device = rule.ceilings(weakest[mine]), embedder.network.device
    approximate = False if embedder.spec.by_token else rule.approximate
    if approximate is None and (approximate := device.type == "cpu" and pays(len(examples), len(keys))):
        log.info("Searching an approximate index, at this size. approximate_search=false searches exactly.")
    share = nearest_allowed(
        queries[mine], passages, rule.count, banned[mine], ceilings, among, device, bool(approximate)
    )

    found = short = 0
    for rank, (scores, rows) in enumerate(distributed.gather(share)):
        for example, values, chosen in zip(examples[rank :: distributed.size()], scores, rows, strict=True):
            pairs = zip(chosen.tolist(), values.tolist(), strict=True)
            mined = [{"id": keys[row], "score": _plain(value)} for row, value in pairs if row >= 0]
            example.negatives += mined
            found, short = found + len(mined), short + (len(mined) < rule.count)
    if short and distributed.rank() == 0:
        cause = "The corpus has no more" if rule.margin is None else "No more pass hard_neg_margin"
        log.warning(
            "%d of %d questions got fewer than %d negatives. %s.", short, len(examples), rule.count, cause
        )
    return {"questions": len(examples), "negatives": found, "questions_short": short}


def _plain(score: float) -> float:
    return round(float(score), 8)


def with_mining_record(dataset: Dataset, settings: Summary, embedder: "Embedder") -> Dataset:
    """The data set with AutoModel's `mining.args`: the settings, and what the model's spec made of them."""
    used = {key: getattr(embedder.spec, key) for key in settings if hasattr(embedder.spec, key)}
    return replace(dataset, header=dataset.header | {"mining": {"args": settings | used}})
