"""The checks that mined training data should pass, and their repair."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from embedsmith.formats.copies import known_positives, question_key
from embedsmith.formats.examples import Dataset, Example, Reference, rejected, unused
from embedsmith.formats.training import as_training_set

_PLACES_KEPT = 3


class Problem(Enum):
    REPEATED_QUESTION_ID = "question ids are used more than once"
    UNDECLARED_CORPUS = "rows name a corpus that the file does not declare"
    UNKNOWN_PASSAGE = "passage ids are not in the corpus"
    NO_POSITIVE = "rows have no positive"
    POSITIVE_AS_NEGATIVE = "negatives are known positives, or copies of one"
    REPEATED_NEGATIVE = "negatives repeat another in their row"
    NOT_FINITE = "scores are not finite"
    NO_SCORE = "passages lack the score that others have"
    TOO_FEW_NEGATIVES = "rows have too few usable negatives"
    LOST_FIELDS = "rows lack fields that the original has"


@dataclass(slots=True)
class Findings:
    counts: Counter[Problem] = field(default_factory=Counter)
    places: dict[Problem, list[str]] = field(default_factory=dict)

    def add(self, problem: Problem, example: Example, detail: str) -> None:
        self.counts[problem] += 1
        if self.counts[problem] <= _PLACES_KEPT:
            self.places.setdefault(problem, []).append(f"{example.place}: {detail}")


def audit(
    dataset: Dataset, n_passages: int = 5, original: Dataset | None = None, drop_short: bool = False
) -> tuple[Findings, Dataset]:
    """What is wrong with `dataset`, and a repaired copy.

    `original` is the data before unrolling or mining. Its positives count as known, and fields that the
    rows have lost are taken from it. Rows with too few negatives stay unless `drop_short` is set.
    """
    findings = Findings()
    scored = any("score" in item for row in dataset.examples for item in (*row.positives, *row.negatives))
    taken, seen = {example.id for example in dataset.examples}, set()
    rows = []
    for example in dataset.examples:
        if example.id in seen:
            findings.add(Problem.REPEATED_QUESTION_ID, example, f"'{example.id}'")
            example = replace(example, id=unused(example.id, taken))
        seen.add(example.id)
        if resolved := _resolved(example, dataset, scored, findings):
            rows.append(resolved)
    repaired = replace(dataset, examples=rows)
    everything = as_training_set(repaired, *([original] if original else []))
    answers = known_positives(everything)
    for row, question, known in zip(rows, everything.questions, answers, strict=False):
        listed, row.negatives, texts = row.negatives, [], set()
        for reference, key in zip(listed, question.negatives, strict=True):
            if key in known:
                findings.add(Problem.POSITIVE_AS_NEGATIVE, row, f"'{reference['id']}'")
            elif answers.key_of(key) in texts:
                findings.add(Problem.REPEATED_NEGATIVE, row, f"'{reference['id']}'")
            else:
                texts.add(answers.key_of(key))
                row.negatives.append(reference)
    if original:
        _join_fields(rows, original.examples, findings)
    repaired.examples = []
    for row in rows:
        if short := row.origin != "cutout" and len(row.negatives) < n_passages - 1:
            findings.add(Problem.TOO_FEW_NEGATIVES, row, f"{len(row.negatives)} of {n_passages - 1}")
        if not (short and drop_short):
            repaired.examples.append(row)
    return findings, repaired


def _resolved(example: Example, dataset: Dataset, scored: bool, findings: Findings) -> Example | None:
    """A copy that names only passages that exist, or None when no positive is left."""
    corpus_id = example.corpus_id
    if corpus_id not in dataset.corpora:
        findings.add(Problem.UNDECLARED_CORPUS, example, f"'{corpus_id}'")
        if len(dataset.corpora) != 1:
            return None
        [corpus_id] = dataset.corpora

    def usable(references: list[Reference], negative: bool) -> list[Reference]:
        kept = []
        for item in references:
            score = item.get("score")
            if item["id"] not in dataset.corpora[corpus_id].passages:
                findings.add(Problem.UNKNOWN_PASSAGE, example, f"'{item['id'][:80]}'")
            elif isinstance(score, int | float) and math.isfinite(score):
                kept.append(item)
            elif rejected(item):
                findings.add(Problem.NOT_FINITE, example, f"'{item['id']}' has {score}")
                kept += [] if negative else [{key: value for key, value in item.items() if key != "score"}]
            else:
                if scored and example.origin != "cutout":
                    findings.add(Problem.NO_SCORE, example, f"'{item['id']}'")
                kept.append(item)
        return kept

    positives, negatives = usable(example.positives, False), usable(example.negatives, True)
    if not positives:
        findings.add(Problem.NO_POSITIVE, example, f"'{example.id}'")
        return None
    return replace(example, corpus_id=corpus_id, positives=positives, negatives=negatives)


def _join_fields(rows: Sequence[Example], originals: Sequence[Example], findings: Findings) -> None:
    """A row's source has the same text and the same id, with or without unrolling's `_<n>`."""
    sources = {(example.id, question_key(example.question)): example for example in originals}
    for row in rows:
        text = question_key(row.question)
        source = sources.get((row.id, text)) or sources.get((row.id.rpartition("_")[0], text))
        if source is None:
            continue
        fields = source.extra if source.id == row.id else {"original_question_id": source.id, **source.extra}
        if lost := [name for name in fields if name not in row.extra]:
            findings.add(Problem.LOST_FIELDS, row, ", ".join(lost))
            row.extra = fields | row.extra
