"""Deal questions into train, dev and test so that nothing held out is trained on."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from embedsmith.errors import UserError
from embedsmith.formats.copies import first_copies, question_key
from embedsmith.formats.examples import Example, ids
from embedsmith.formats.holdout import MOST_HELD_OUT, dev_size
from embedsmith.prepare.generated import Document

Part = Literal["train", "dev", "test"]
PARTS: tuple[Part, ...] = ("train", "dev", "test")

ENOUGH_REAL_QUESTIONS = 100


@dataclass(slots=True)
class Split:
    questions: dict[Part, list[Example]]
    held_out: set[str]  # passages that may not serve as negatives


def split(
    passages: Mapping[str, str],
    groups: Sequence[Sequence[Document]],
    labelled: Sequence[Example],
    shares: Mapping[Part, float],
    seed: int,
    dropped: Counter[str],
    reserved: frozenset[str] = frozenset(),
    keep_cutouts: bool = False,
) -> Split:
    """Split generated questions by group of documents, and `labelled` ones by question text.

    `shares` holds the dev and test shares. `reserved` holds the keys of the user's own test queries.
    Enough real questions replace the cut-outs, which with `keep_cutouts` stay for training alone.
    """

    def keep(examples: Sequence[Example], wanted: Callable[[Example], bool], reason: str) -> list[Example]:
        kept = [example for example in examples if wanted(example)]
        dropped[reason] += len(examples) - len(kept)
        return kept

    by_text: dict[str, list[Example]] = defaultdict(list)
    for example in labelled:
        by_text[question_key(example.question)].append(example)
    units = [[example for document in group for example in document.questions] for group in groups]
    units += by_text.values()
    if reserved:
        reason = "equal to a test query in eval_data_path"
        units = [keep(unit, lambda row: question_key(row.question) not in reserved, reason) for unit in units]
    real = len({question_key(row.question) for unit in units for row in unit if row.origin != "cutout"})
    enough = real >= ENOUGH_REAL_QUESTIONS
    least_dev = dev_size(real, share=0) / real if enough else 0.0

    def counts(row: Example) -> bool:
        return not enough or row.origin != "cutout"

    rng = random.Random(seed)
    weights = [len({question_key(row.question) for row in unit if counts(row)}) for unit in units]
    pools = (weights[: len(groups)], weights[len(groups) :])
    parts = [part for pool in pools for part in _deal(pool, shares, least_dev, rng)]
    reason = "cut-outs, since there are enough real questions"
    for number, part in enumerate(parts):
        if units[number] and not (keep_cutouts and part == "train"):
            units[number] = keep(units[number], counts, reason)

    # A passage that documents in several parts share belongs to the most strictly held-out of them.
    keys = dict(zip(passages, first_copies(passages).tolist(), strict=True))
    owners = {
        keys[key]: part
        for part in PARTS[1:]
        for group, given in zip(groups, parts, strict=False)
        if given == part
        for document in group
        for key in document.passage_ids
    }
    questions: dict[Part, list[Example]] = {part: [] for part in PARTS}
    for number, (unit, part) in enumerate(zip(units, parts, strict=True)):
        for row in unit:
            if number >= len(groups) or all(
                owners.get(keys[key], part) == part for key in ids(row.positives)
            ):
                questions[part].append(row)
            else:
                dropped["citing a passage that a held-out document repeats"] += 1

    _separate_texts(questions, dropped)
    for part in PARTS[1:]:
        questions[part] = _capped(_merged(questions[part]), rng, dropped)
    for part in PARTS:
        if not questions[part] and shares.get(part, 1) > 0:
            raise _too_small(part, pools, shares, dropped)
    cited = {part: {keys[key] for row in questions[part] for key in ids(row.positives)} for part in PARTS}
    held_out = owners.keys() | ((cited["dev"] | cited["test"]) - cited["train"])
    return Split(questions, {key for key in passages if keys[key] in held_out})


def _deal(
    weights: Sequence[int], shares: Mapping[Part, float], least_dev: float, rng: random.Random
) -> list[Part]:
    """A part for each unit, bringing each part's weight near its share. Too few units all go to train."""
    parts: list[Part] = ["train"] * len(weights)
    total = sum(weights)
    targets = {part: share * total for part, share in shares.items() if share > 0}
    floor = math.ceil(least_dev * total - 1e-9) if "dev" in targets else 0
    if floor:
        targets["dev"] = max(targets["dev"], floor)
    free = [unit for unit, weight in enumerate(weights) if weight]
    if len(free) <= len(targets):
        return parts
    rng.shuffle(free)
    free.remove(max(free, key=weights.__getitem__))
    have: Counter[Part] = Counter()

    def give(unit: int, part: Part) -> None:
        parts[unit] = part
        have[part] += weights[unit]

    def fits(unit: int, part: Part) -> bool:
        return parts[unit] == "train" and have[part] + weights[unit] / 2 < targets[part]

    lightest_first = sorted(free, key=weights.__getitem__)
    for part in targets:
        fitting = [unit for unit in free if fits(unit, part)]
        give((fitting or [unit for unit in lightest_first if parts[unit] == "train"])[0], part)
    for part in targets:
        for unit in free:
            if fits(unit, part):
                give(unit, part)
    for unit in lightest_first:
        if have["dev"] < floor and parts[unit] == "train" and have["dev"] + weights[unit] <= total / 3:
            give(unit, "dev")
    return parts


def _separate_texts(questions: dict[Part, list[Example]], dropped: Counter[str]) -> None:
    """Leave each text in one part: where the user's own question stands, or else the earliest."""
    homes: dict[str, Part] = {}
    for users_only in (True, False):
        for part in PARTS:
            for row in questions[part]:
                if row.origin == "user" or not users_only:
                    homes.setdefault(question_key(row.question), part)
    for part in PARTS:
        kept = [row for row in questions[part] if homes[question_key(row.question)] == part]
        dropped["repeated in another split"] += len(questions[part]) - len(kept)
        questions[part] = kept


def _merged(examples: Sequence[Example]) -> list[Example]:
    """One row for each question text, with all of its positives, so that no right answer counts as wrong."""
    siblings: dict[str, list[Example]] = defaultdict(list)
    for example in examples:
        siblings[question_key(example.question)].append(example)
    merged = []
    for rows in siblings.values():
        positives = {item["id"]: item for row in rows for item in row.positives}
        negatives = {
            item["id"]: item for row in rows for item in row.negatives if item["id"] not in positives
        }
        first = min(rows, key=lambda row: row.origin != "user")
        merged.append(replace(first, positives=list(positives.values()), negatives=list(negatives.values())))
    return merged


def _capped(examples: list[Example], rng: random.Random, dropped: Counter[str]) -> list[Example]:
    cutouts = [number for number, example in enumerate(examples) if example.origin == "cutout"]
    surplus = set(rng.sample(cutouts, max(0, len(cutouts) - MOST_HELD_OUT)))
    dropped[f"held-out cut-outs beyond {MOST_HELD_OUT:,}"] += len(surplus)
    return [example for number, example in enumerate(examples) if number not in surplus]


def _too_small(
    part: Part, pools: Sequence[Sequence[int]], shares: Mapping[Part, float], dropped: Counter[str]
) -> UserError:
    needed = ["train", *(name for name, share in shares.items() if share > 0)]
    documents, questions = (sum(map(bool, pool)) for pool in pools)
    lost = "; ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count)
    return UserError(
        f"Too little data: the {part} split would be empty. Filling {', '.join(needed)} takes at least "
        f"{len(needed)} different documents with questions, or {len(needed)} labelled questions. Found "
        f"{documents} such document(s), counting near-duplicates and bundles as one, and {questions} "
        "labelled question(s). Add documents, or set train_data_path."
        + (f" Questions left out: {lost}." if lost else "")
    )
