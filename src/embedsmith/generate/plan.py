"""What to ask for: windows of chunks that fit the LLM, and a mix of questions for each."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from embedsmith.documents.language import language_of
from embedsmith.errors import UserError
from embedsmith.generate.bundles import Bundle, Pair, Segment
from embedsmith.generate.config import SdgConfig
from embedsmith.generate.llm import estimate_tokens
from embedsmith.hashing import fingerprint

MOST_QUESTIONS = 15
"""In one reply. Models lose count of more."""
_INSTRUCTION_TOKENS = 600
_FULL_CHUNK_TOKENS = 60
_EMPTY_CHUNK_TOKENS = 8


class Slot(NamedTuple):
    """One question to be written, starting from the segment `segment_id`."""

    number: int
    segment_id: int
    query_type: str
    reasoning_type: str
    style: str


@dataclass(slots=True, eq=False)
class Window:
    bundle: Bundle
    segments: list[Segment]
    slots: list[Slot]
    language: str | None
    seed: int
    pairs: list[Pair] = field(default_factory=list)
    concepts: dict[str, list[dict[str, str]]] = field(default_factory=dict)


def plan_windows(bundles: Sequence[Bundle], config: SdgConfig) -> list[Window]:
    """A bundle's plan depends on nothing but itself, so editing one document repeats only its own calls."""
    windows = [window for bundle in bundles for window in _windows(bundle, config)]
    if not windows:
        fix = "Lower min_hops, or set multi_doc=true." if config.min_hops > 1 else "Add longer documents."
        raise UserError(
            f"No document has enough text for a question of {config.min_hops} or more hops. {fix}"
        )
    return windows


def _windows(bundle: Bundle, config: SdgConfig) -> Iterator[Window]:
    segments = [segment for segment in _ordered(bundle, config) if _worth(segment)]
    if len(segments) < config.min_hops:
        return
    seed = int(fingerprint([config.seed, [document.name for document in bundle.documents]])[:7], 16)
    rng = random.Random(seed)
    worth = sum(map(_worth, segments))
    total = config.num_pairs or max(1, int(worth * config.questions_per_chunk + rng.random()))
    # Questions are laid at even steps along the text, so that each chunk gets its share.
    marks = np.cumsum([0, *map(_worth, segments)]) * total / worth
    asked = np.diff(np.floor(marks.round(9) + rng.uniform(0.01, 0.99))).astype(int).tolist()
    wanted = dict(zip((segment.id for segment in segments), asked, strict=True))
    languages = {config.language or language_of(document) for document in bundle.documents if document.chunks}
    language = languages.pop() if len(languages) == 1 else None
    mixes = [
        _mix(counts, rng) for counts in (config.query_counts, config.reasoning_counts, config.style_counts)
    ]
    for group in _groups(segments, wanted, config):
        starts = [segment.id for segment in group for _ in range(wanted[segment.id])]
        if len(group) < config.min_hops:
            continue
        for first in range(0, len(starts), MOST_QUESTIONS):
            slots = []
            for number, start in enumerate(starts[first : first + MOST_QUESTIONS], 1):
                kind, reasoning, style = (next(mix) for mix in mixes)
                if config.min_hops > 1:
                    kind = "multi_hop"
                elif kind == "multi_hop" and min(len(group), config.max_hops) < 2:
                    kind = "contextual"
                slots.append(Slot(number, start, kind, reasoning, style))
            yield Window(bundle, sorted(group, key=lambda segment: segment.id), slots, language, seed + first)


def shown_text(segment: Segment, config: SdgConfig) -> str:
    """What the LLM reads of a chunk. A ready-made passage may be longer than a whole window."""
    return segment.chunk.text.encode()[: 4 * _room(config) // config.min_hops].decode(errors="ignore")


def _room(config: SdgConfig) -> int:
    return config.llm_context_tokens // 2 - _INSTRUCTION_TOKENS


def _worth(segment: Segment) -> float:
    """A chunk's claim on questions: in full from a short paragraph up."""
    tokens = estimate_tokens(segment.chunk.body)
    return min(1.0, tokens / _FULL_CHUNK_TOKENS) if tokens >= _EMPTY_CHUNK_TOKENS else 0.0


def _ordered(bundle: Bundle, config: SdgConfig) -> list[Segment]:
    if config.bundle_strategy == "sequential":
        return bundle.segments
    places: dict[int, float] = {}
    for _, members in groupby(bundle.segments, lambda segment: segment.document.name):
        own = list(members)
        scale = len(own) if config.bundle_strategy == "doc_balanced" else 1
        places |= {segment.id: (index + 0.5) / scale for index, segment in enumerate(own)}
    return sorted(bundle.segments, key=lambda segment: places[segment.id])


def _groups(segments: list[Segment], wanted: Mapping[int, int], config: SdgConfig) -> list[list[Segment]]:
    """Runs of segments that fit one prompt and one reply. A sparse plan shows only what it may cite."""
    room = _room(config)
    most = min(MOST_QUESTIONS, config.llm_context_tokens // 270)
    near = {at + step for at, segment in enumerate(segments) if wanted[segment.id] for step in (-1, 0, 1)}
    groups: list[list[Segment]] = [[]]
    tokens = questions = 0
    for segment in (segment for at, segment in enumerate(segments) if at in near):
        size = estimate_tokens(shown_text(segment, config))
        if len(groups[-1]) >= config.min_hops and (
            tokens + size > room or questions + wanted[segment.id] > most
        ):
            groups.append([])
            tokens = questions = 0
        groups[-1].append(segment)
        tokens, questions = tokens + size, questions + wanted[segment.id]
    return groups


def _mix(counts: Mapping[Any, int], rng: random.Random) -> Iterator[str]:
    """Labels in shuffled rounds, each round in exactly these proportions (scaled down if they are large)."""
    scale = min(1.0, 100 / sum(counts.values()))
    deck = [label for label in sorted(counts) for _ in range(math.ceil(counts[label] * scale))]
    while True:
        yield from rng.sample(deck, len(deck))


def within_budget(
    windows: Sequence[Window], budget: int, vectors: np.ndarray | None, seed: int
) -> list[Window]:
    """Windows that ask for `budget` questions, taken from each cluster of `vectors` in turn."""
    labels = np.zeros(len(windows), int)
    if vectors is not None:
        from sklearn.cluster import KMeans

        needed = budget * len(windows) // sum(len(window.slots) for window in windows)
        clusters = max(1, min(needed, 512, len(np.unique(vectors, axis=0))))
        labels = KMeans(clusters, n_init=1, max_iter=20, random_state=seed % 2**32).fit_predict(vectors)
    sizes, taken = np.bincount(labels), np.zeros(labels.max() + 1)
    turns = {}
    for index in random.Random(seed).sample(range(len(windows)), len(windows)):
        # Every cluster gives one window before any gives two; after that, large ones give more.
        turns[index] = taken[labels[index]] / math.sqrt(sizes[labels[index]])
        taken[labels[index]] += 1
    chosen = []
    for index in sorted(turns, key=turns.__getitem__):
        if budget <= 0:
            break
        del windows[index].slots[budget:]
        budget -= len(windows[index].slots)
        chosen.append(index)
    return [windows[index] for index in sorted(chosen)]
