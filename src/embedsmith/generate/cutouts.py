"""Queries cut from the text itself, for when there are neither labels nor a language model."""

import random
import re
from collections.abc import Sequence

_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[。！？；])|\n\s*\n|\n(?=\s*[-*#|>])")
# Chinese and Japanese have no spaces; two characters are about a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]{{1,2}}|[^\s{_UNSPACED}]{{1,40}}")
_REAL_WORD = re.compile(r"[^\W\d_]{2}")

_TITLE_SHARE = 0.15
_SPANS = {"sentence": (8, 22), "phrase": (3, 8)}
_SPAN_SHARES = (0.65, 0.35)
_MOST_FOR_A_PASSAGE = 24
_READ_AT_ONCE = 2000  # characters


def cut_queries(passages: Sequence[tuple[str, str]], total: int, seed: int) -> list[tuple[int, str, str]]:
    """Up to `total` distinct queries, spread evenly over (title, body) passages, as (index, query, style)."""
    rng = random.Random(seed)
    order = rng.sample(range(len(passages)), len(passages))
    found: dict[str, tuple[int, str, str]] = {}

    def keep(index: int, query: str, style: str) -> None:
        query = " ".join(query.split()).strip(" ,;:-*#|>")
        words = _WORD.findall(query)
        if sum(bool(_REAL_WORD.search(word)) for word in words) >= max(2, len(words) / 2):
            found.setdefault(query.casefold(), (index, query, style))

    for index in order:
        if len(found) >= total * _TITLE_SHARE:
            break
        keep(index, passages[index][0][:300], "title")
    for index in order * _MOST_FOR_A_PASSAGE:
        if len(found) >= total:
            break
        style = rng.choices(list(_SPANS), _SPAN_SHARES)[0]
        keep(index, _span(passages[index][1], *_SPANS[style], rng), style)
    return sorted(found.values())


def _span(body: str, fewest: int, most: int, rng: random.Random) -> str:
    start = rng.randrange(len(body) - _READ_AT_ONCE) if len(body) > 2 * _READ_AT_ONCE else 0
    sentences = _SENTENCE_END.split(body[start : start + _READ_AT_ONCE])
    sentences = sentences[bool(start) :] or sentences  # the first began before `start`
    sentence = rng.choices(sentences, [len(sentence) + 1 for sentence in sentences])[0]
    words = list(_WORD.finditer(sentence))
    if len(words) < 3:
        return ""
    length = min(len(words), rng.randint(fewest, most))
    start = rng.randint(0, len(words) - length)
    return sentence[words[start].start() : words[start + length - 1].end()]
