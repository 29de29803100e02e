"""Which model is handed back. The base competes, on held-out queries over the whole corpus."""

import random
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from embedsmith import distributed
from embedsmith.artifacts import Summary
from embedsmith.evaluate.metrics import Difference, Run, compare, per_query
from embedsmith.evaluate.runs import Searcher
from embedsmith.models.embedder import Embedder
from embedsmith.models.towers import save_two_towers
from embedsmith.records import Collection
from embedsmith.search import fusion
from embedsmith.train.distill.judging import teachers_labels
from embedsmith.train.job import load_model

if TYPE_CHECKING:
    from embedsmith.train.stage import FinetuneConfig

_SHUFFLES = 8


class _Entry(NamedTuple):
    name: str
    folder: Path | None  # None is the base
    run: Run
    scores: np.ndarray


class Contest:
    """`real_queries`: the dev queries were not cut from the text, so they also say what words are worth."""

    def __init__(self, config: "FinetuneConfig", dev: Collection, real_queries: bool) -> None:
        self._dev, self._real_queries = dev, real_queries
        self._searcher = Searcher(dev, config, fusion.DEPTH)
        self._retrieved: Run | None = None
        if config.kind == "reranker":
            prefixes = config.model_dump(include={"query_prefix", "passage_prefix"})
            self._retrieved = self._searcher.freeze_candidates(config.retrieval_model, config.top_k, prefixes)

    def best_base(self, config: "FinetuneConfig") -> list[Summary]:
        """Each of the base models with its score. The first of the best is chosen."""
        scores = {name: float(self._base(config, name).scores.mean()) for name in config.bases}
        best = max(scores, key=scores.__getitem__)
        return [{"name": name, "ndcg": score, "chosen": name == best} for name, score in scores.items()]

    def select(
        self, config: "FinetuneConfig", checkpoints: dict[str, Path], scratch: Path
    ) -> tuple[Path | None, Summary]:
        """The winner's folder, or None for the base, with the scores and the reason.

        `checkpoints` begins with the last one. Blends are written under `scratch`.
        """
        base, last = self._base(config, config.model), next(iter(checkpoints.values()))
        judge, distilled = "", config.teacher_model and not self._real_queries
        if distilled and (labels := teachers_labels(config, self._searcher, base.run)):
            judge = ", with the teacher's hits as the answers"
            self._dev = replace(self._dev, qrels=labels)
            base = base._replace(scores=self._scores(base.run))
        entries = [self._tuned(config, name, folder, scratch) for name, folder in checkpoints.items()]
        entries += [self._blended(config, last, share, scratch) for share in config.blends or ()]
        # Each further candidate is a further chance to win by luck, so all have to be that much surer.
        doubt = 1 - config.min_confidence
        best = max(entries, key=lambda entry: entry.scores.mean())
        wins = compare(base.scores, best.scores).p_no_gain <= doubt / len(entries)
        related = self._follows_questions(best.run, doubt)
        if not wins and related and config.blends is None and self._real_queries:
            entries.append(self._blended(config, last, 0.5, scratch))
            best = max(entries, key=lambda entry: entry.scores.mean())
            wins = compare(base.scores, best.scores).p_no_gain <= doubt / len(entries)
        chosen = best if wins and related else base

        change = compare(base.scores, best.scores)
        scores = (
            f"nDCG@10 {best.scores.mean():.3f} against the base's {base.scores.mean():.3f} "
            f"on {len(base.scores):,} dev queries{judge}"
        )
        if chosen is best:
            verdict = (
                f"The tuned model was chosen{'' if best is entries[0] else f' ({best.name})'}: {scores}."
            )
        else:
            unrelated = not related and (wins or not self._follows_questions(base.run, doubt))
            source = "teacher" if config.distils or not self._real_queries else "training labels"
            verdict = (
                f"The base model is kept, as tuning did not win: {scores}, {_why(change, unrelated, source)}"
            )
        return chosen.folder, {
            "selected": "base" if chosen is base else "finetuned",
            "verdict": verdict + self._on_reranking(chosen, doubt),
            "dev": {
                "base": float(base.scores.mean()),
                "finetuned": float(best.scores.mean()),
                **change._asdict(),
            },
            "candidates": [
                {"name": entry.name, "ndcg": float(entry.scores.mean()), "chosen": entry is chosen}
                for entry in (base, *entries)
            ],
        } | self._hybrid_weight(chosen.run)

    def _scores(self, run: Run) -> np.ndarray:
        return per_query(run, self._dev.qrels, [10])["NDCG@10"]

    def _base(self, config: "FinetuneConfig", name: str) -> _Entry:
        run = self._searcher.run(name, {**config.model_changes(), "new_head": True})
        return _Entry("base", None, run, self._scores(run))

    def _tuned(self, config: "FinetuneConfig", name: str, folder: Path, scratch: Path) -> _Entry:
        folder = as_served(config, folder, scratch / f"towers of {name}")
        run = self._searcher.run(folder, {})
        return _Entry(name, folder, run, self._scores(run))

    def _blended(self, config: "FinetuneConfig", tuned: Path, share: float, scratch: Path) -> _Entry:
        name = f"a blend, {share:.0%} tuned"
        return self._tuned(config, name, blended(config, tuned, share, scratch / name), scratch)

    def _follows_questions(self, run: Run, doubt: float) -> bool:
        """Whether a query's hits suit its own labels better than another query's.

        On labels dealt at random a model can still gain, by preferring the passages that are often named.
        """
        rng, queries = random.Random(0), list(run)
        others = [
            self._scores(dict(zip(queries, rng.sample(list(run.values()), len(run)), strict=True)))
            for _ in range(_SHUFFLES)
        ]
        return compare(np.mean(others, 0), self._scores(run)).p_no_gain <= doubt

    def _on_reranking(self, chosen: _Entry, doubt: float) -> str:
        if self._retrieved is None:
            return ""
        alone = self._scores(self._retrieved)
        helps = compare(alone, chosen.scores).p_no_gain <= doubt
        advice = "reranking pays" if helps else "reranking is not shown to pay"
        return f" The retriever alone has {alone.mean():.3f} there, so {advice}."

    def _hybrid_weight(self, run: Run) -> Summary:
        if self._retrieved is not None or not self._real_queries:
            return {}
        words, weights = self._searcher.lexical(), [tenths / 10 for tenths in range(1, 9)]
        return {
            "hybrid_weight": max(weights, key=lambda each: self._scores(fusion.fuse(run, words, each)).mean())
        }


def _why(change: Difference, unrelated: bool, source: str) -> str:
    if unrelated:
        return (
            "and the labels look random. A passage marked as an answer ranks no higher for its own question "
            "than for another: check that questions and ids are not mixed up."
        )
    if change.high < 0:
        return f"a clear loss. What it learnt misleads it on other questions: check the {source}."
    return "a gain that could be chance." if change.delta > 0 else "no gain."


def as_served(config: "FinetuneConfig", tuned: Path, folder: Path) -> Path:
    """`tuned` itself or, with keep_index, a model in `folder` that leaves the passages to the base."""
    if not config.keep_index:
        return tuned

    def save() -> None:
        base = load_model(config, device="cpu")
        assert isinstance(base, Embedder)
        save_two_towers(tuned, base, folder)

    distributed.on_first_rank(save)
    return folder


def blended(config: "FinetuneConfig", tuned: Path, share: float, folder: Path) -> Path:
    """Write to `folder` the model that lies `share` of the way from the base to `tuned`."""
    distributed.on_first_rank(lambda: _blend(config, tuned, share, folder))
    return folder


@torch.no_grad()
def _blend(config: "FinetuneConfig", tuned: Path, share: float, folder: Path) -> None:
    base = load_model(config, device="cpu")
    model = type(base).load(tuned, "cpu", config.trust_remote_code, trainable=True)
    before = base.network.state_dict()
    for name, weight in model.network.named_parameters():
        # What the base lacks is the appended layer, whose absence is the identity.
        weight.lerp_(before[name] if name in before else torch.eye(len(weight)), 1 - share)
    model.save(folder)
