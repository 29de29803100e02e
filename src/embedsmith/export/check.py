"""Whether an exported file gives the checkpoint's vectors, scores and rankings."""

import time

import numpy as np

from embedsmith.errors import UserError
from embedsmith.evaluate.metrics import compare, per_query
from embedsmith.export.manifest import Variant, errors, probe_texts
from embedsmith.export.sample import Sample
from embedsmith.models.model import TextModel
from embedsmith.models.rows import Run
from embedsmith.models.tokenizing import Encoded, TextTokenizer
from embedsmith.search.compact import shortened

TOLERANCES = {"fp32": 0.001, "fp16": 0.03, "int8": 0.25, "int8_sq": 0.25, "fp8": 0.25}
"""The largest `errors` allowed for any text. For unit vectors, 0.25 is a cosine of 0.97."""
BATCH_TOLERANCES = {"fp32": 1e-4, "fp16": 0.01, "int8": 1e-6, "int8_sq": 0.1, "fp8": 0.1}
LEAST_ORDER_AGREEMENT = 0.99

_MEAN_SHARE = 0.5  # of the tolerance, for the mean. Texts of a few tokens err most.
_NEAR_TIE = 0.1  # of the standard deviation of a query's scores
_TEXTS_ALSO_MIXED = 6


class Check:
    """The checkpoint's results for a sample, against which each file is measured."""

    def __init__(self, model: TextModel, sample: Sample, ndcg_tolerance: float) -> None:
        self.sample, self.kind, self.ndcg_tolerance = sample, model.kind, ndcg_tolerance
        self.texts = self._encode(model.tokenizer)
        self.judged = len(sample.encode(model.tokenizer))
        self.expected, self.tokens_per_second = self.timed(lambda texts: model.run(texts).cpu().numpy())
        if not np.isfinite(self.expected).all():
            raise UserError(f"The model in {model.folder} gives values that are not finite. It is damaged.")
        self.score_spread = max(float(self.expected.std()), 1e-6) if self.kind == "reranker" else 0.0
        self.probes = model.run(probe_texts(model.tokenizer)).numpy()
        self.normalized = model.spec.l2_normalize

    def _encode(self, tokenizer: TextTokenizer) -> list[Encoded]:
        return self.sample.encode(tokenizer) + probe_texts(tokenizer, repeats=60)

    def same_tokens(self, tokenizer: TextTokenizer) -> bool:
        def plain(texts: list[Encoded]) -> list:
            return [[np.asarray(part).tolist() for part in text] for text in texts]

        return plain(self._encode(tokenizer)) == plain(self.texts)

    def timed(self, run: Run, on_gpu: bool = False) -> tuple[np.ndarray, float]:
        """The results, and tokens a second. On a CPU, for each core: other programs' load does not count."""
        clock = time.perf_counter if on_gpu else time.process_time
        run(self.texts if on_gpu else self.texts[:1])
        start = clock()
        found = run(self.texts)
        return found, round(sum(len(text.ids) for text in self.texts) / max(clock() - start, 1e-6))

    def measure(self, file: str, precision: str, alone: Run, mixed: Run, on_gpu: bool = False) -> Variant:
        """`alone` runs one text a call, and `mixed` runs its texts as one batch."""
        tolerance = TOLERANCES[precision]
        found, speed = self.timed(mixed if on_gpu else alone, on_gpu)
        by_length = np.argsort([len(text.ids) for text in self.texts], kind="stable")
        some = by_length[np.linspace(0, len(by_length) - 1, _TEXTS_ALSO_MIXED).astype(int)]
        other = (alone if on_gpu else mixed)([self.texts[index] for index in some])
        error = errors(found, self.expected, self.score_spread)
        worst = max(error.max(), errors(other, self.expected[some], self.score_spread).max())
        drift = errors(other, found[some], self.score_spread).max()

        found = np.nan_to_num(found, posinf=0, neginf=0)
        before, after = self.ndcg(self.expected), self.ndcg(found)
        change, agreement = compare(before, after), self._order_agreement(found)
        # On few queries one swap outweighs the tolerance, so a loss counts when chance cannot explain it.
        lost = change.delta < -self.ndcg_tolerance and change.high < 0
        faults = {
            f"results differ from the checkpoint's by up to {worst:.2g} (allowed: {tolerance})": worst
            > tolerance,
            f"results differ by {error.mean():.2g} on average": error.mean() > _MEAN_SHARE * tolerance,
            f"results change by {drift:.2g} in a mixed batch": drift > BATCH_TOLERANCES[precision],
            f"only {agreement:.1%} of pairs of passages keep their order": agreement < LEAST_ORDER_AGREEMENT,
            f"nDCG@10 falls by {-change.delta:.3f} (allowed: {self.ndcg_tolerance})": lost,
        }
        measures = {
            "mean_error": error.mean(),
            "largest_error": worst,
            "batch_drift": drift,
            "order_agreement": agreement,
            "ndcg@10": after.mean(),
            "ndcg@10_change": change.delta,
        }
        rounded = {name: float(f"{value:.4g}") for name, value in measures.items()}
        return Variant(
            file, precision, tolerance, rounded, [fault for fault, holds in faults.items() if holds], speed
        )

    def ndcg(self, outputs: np.ndarray) -> np.ndarray:
        scores, candidates = self._scores(outputs), self.sample.candidates(self.kind)
        run = {
            str(query): dict(zip(map(str, keys), row, strict=True))
            for query, (keys, row) in enumerate(zip(candidates, scores.tolist(), strict=True))
        }
        qrels = {
            str(query): {str(key): grade for key, grade in grades.items() if key in candidates[query]}
            for query, grades in enumerate(self.sample.relevant)
        }
        return per_query(run, qrels, [10])["NDCG@10"]

    def ndcg_by_dimensions(self) -> dict[str, float]:
        """What shorter vectors cost, from the whole width down to an eighth."""
        result, width = {}, self.expected.shape[1]
        for size in filter(None, (width, width // 2, width // 4, width // 8)):
            result[str(size)] = round(
                float(self.ndcg(shortened(self.expected, size, self.normalized)).mean()), 4
            )
        return result

    def _scores(self, outputs: np.ndarray) -> np.ndarray:
        return self.sample.scores(outputs[: self.judged], self.kind)

    def _order_agreement(self, found: np.ndarray) -> float:
        """The share of pairs of candidates in the checkpoint's order, near ties aside."""
        kept = total = 0
        for theirs, ours in zip(self._scores(self.expected), self._scores(found), strict=True):
            clear = theirs[:, None] - theirs > _NEAR_TIE * max(theirs.std(), self.score_spread)
            kept, total = kept + (clear & (ours[:, None] > ours)).sum(), total + clear.sum()
        return kept / total if total else 1.0
