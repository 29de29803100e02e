"""Whether a corpus is prose or source code."""

import re
from collections.abc import Sequence

from embedsmith.records import text_of

_SAMPLE, _CHARACTERS = 400, 2000
_LINK = re.compile(r"\]\([^)\s]*\)|\w{2,8}://\S+")
_CODE = re.compile(r"\w_\w|\w\(|\w\[|[a-z]{2}\.[a-z]{2}|[a-z][A-Z]|[={}]|\);|->|::", re.ASCII)
_MOST_IN_PROSE = 0.1  # of a passage's words


def code_share(passages: Sequence[str]) -> float:
    """The share of passages in which many words are identifiers, calls or operators."""
    sample = passages[:: -(-len(passages) // _SAMPLE) or 1]
    return sum(map(_is_code, sample)) / max(1, len(sample))


def _is_code(passage: str) -> bool:
    words = _LINK.sub(" ", text_of(passage)[:_CHARACTERS]).split()
    # A language without spaces has few words by this count, and a name or two would tip it.
    count = max(len(words), sum(not letter.isascii() for word in words for letter in word) / 2)
    return sum(bool(_CODE.search(word)) for word in words) > _MOST_IN_PROSE * count
