"""Turn an item of a reply into a question, or say why it is not one."""

import re
from typing import Any

from embedsmith.documents.language import strays
from embedsmith.documents.repeats import words_of
from embedsmith.generate.bundles import Hop, Pair
from embedsmith.generate.config import SdgConfig
from embedsmith.generate.plan import Slot, Window
from embedsmith.generate.replies import as_number, as_query, as_text

MOST_CITED = 5

_LONGEST_QUESTION = 400
_COPIED_WORDS = 8
_POINTS_AT_SOURCE = re.compile(
    r"\b(?:this|these|given|above|provided|following) (?:text|passage|segment|excerpt|chunk|snippet)s?\b"
    r"|\b(?:this|above) (?:document|section|article|context|paragraph)\b"
    r"|\b(?:in|to|from|on|of|by|does|do) the (?:text|passage|segment|excerpt|context|article)s?"
    r"(?=\s*(?:[,.?:]|$|above|say|state|mention|describe|suggest|provided|about))"
    r"|\baccording to the (?:document|author)\b|\bsegments? \d|\b(?:mentioned|described) above\b"
    r"|^(?:here (?:is|are)|sure\b|would you like|do you want me)"
    r"|(?:根据|依据)(?:上文|本文|上述|该?文本|这?段落)|(?<![\u4e00-\u9fff])文中|片段\s*\d",
    re.IGNORECASE,
)


class Rejected(Exception):
    """Its message is the reason, as the summary counts it."""


def full_pair(item: dict[str, Any], slot: Slot, window: Window, config: SdgConfig) -> Pair:
    hops = _hops(item, {segment.id for segment in window.segments})
    if not config.min_hops <= len(hops) <= config.max_hops:
        raise Rejected("hop_count")
    complexity = as_number(item.get("complexity", item.get("question_complexity")), 1, 5)
    if complexity is not None and complexity < config.min_complexity:
        raise Rejected("too_simple")
    one_hop_type = "contextual" if slot.query_type == "multi_hop" else slot.query_type
    pair = Pair(
        as_query(item.get("question", item.get("query"))),
        hops,
        "llm",
        "multi_hop" if len(hops) > 1 else one_hop_type,
        as_text(item.get("answer")),
        slot.reasoning_type,
        complexity,
        slot.style,
    )
    _check_question(pair, window, config)
    return pair


def simple_pair(question: str, slot: Slot, window: Window, config: SdgConfig) -> Pair:
    pair = Pair(question, [Hop([slot.segment_id])], "llm", "contextual", style="question", simple=True)
    source = _check_question(pair, window, config)
    # A model that needs the simple prompt often echoes it, or drifts off its text.
    if re.search(r"\bthe (?:text|passage|article|question)\b", question, re.IGNORECASE):
        raise Rejected("not_self_contained")
    telling = {word for word in words_of(question) if len(word) > 4 or not word.isascii()}
    if not config.language and len(telling & source) < max(1, len(telling) / 3):
        raise Rejected("off_topic")
    return pair


def _hops(item: dict[str, Any], shown: set[int]) -> list[Hop]:
    listed = item.get("hops") or item.get("hop_contexts")
    if not (isinstance(listed, list) and all(isinstance(hop, dict) for hop in listed)):
        listed = [item]
    hops: list[Hop] = []
    cited: set[int] = set()
    for hop in listed:
        numbers = hop.get("segments", hop.get("segment_ids"))
        ids = {
            as_number(number, 1, max(shown)) or 0
            for number in (numbers if isinstance(numbers, list) else [numbers])
        }
        if not ids or not ids <= shown:
            raise Rejected("bad_citation")
        if not ids <= cited:  # a step that stays in the same chunk is no hop
            hops.append(Hop(sorted(ids), as_text(hop.get("summary"))))
        cited |= ids
    if len(cited) > MOST_CITED:
        raise Rejected("bad_citation")
    return hops


def _check_question(pair: Pair, window: Window, config: SdgConfig) -> set[str]:
    """Return the words of the cited chunks."""
    words = words_of(pair.question)
    if len(words) < 2 or len(pair.question) > _LONGEST_QUESTION or pair.question.endswith((":", "：")):
        raise Rejected("not_a_query")
    if _POINTS_AT_SOURCE.search(pair.question):
        raise Rejected("not_self_contained")
    source = words_of(" ".join(window.bundle.segments[number - 1].chunk.text for number in pair.segment_ids))
    if len(words) >= _COPIED_WORDS and len(pair.question) > 20 and " ".join(words) in " ".join(source):
        raise Rejected("copied")
    vocabulary = set(source)
    if window.language and strays(pair.question, window.language, None if config.language else vocabulary):
        raise Rejected("wrong_language")
    return vocabulary
