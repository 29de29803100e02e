"""Find what was asked for in a reply, whatever surrounds it and wherever it was cut off."""

import json
import re
from collections.abc import Iterator
from typing import Any

from embedsmith.generate.llm import Reply

_LONGEST = 200_000
_MOST_FALSE_STARTS = 500
_DECODER = json.JSONDecoder(strict=False)
_OBJECT_START = re.compile(r'\{\s*"')
_LEAD = re.compile(
    r"^(?:\s|\*\*|[>*•-]\s|#+\s|\(?\d{1,2}[.):、](?!\d)"
    r"|(?:question|query|q|问题) ?\d{0,2}\**[:：]|[\"“](?=[^\"”]*$))+",
    re.IGNORECASE,
)
_QUESTION = re.compile(r"[^?？؟]+[?？؟]")


def _answer(reply: Reply) -> str:
    """The reply without the model's thinking, whose opening tag may have been part of the prompt."""
    return reply.text.rpartition("</think>")[2].partition("<think>")[0][:_LONGEST]


def objects_with(reply: Reply, *keys: str) -> list[dict[str, Any]]:
    """Every complete JSON object that has one of `keys`, at any depth."""
    answer = _answer(reply)
    texts = [answer, re.sub(r",(\s*[\]}])", r"\1", answer)]
    if not answer.strip() and not reply.cut_off:  # some servers file a whole JSON reply under reasoning
        texts = [reply.reasoning[-_LONGEST:]]
    return max(([*_having(list(_values(text)), keys)] for text in texts), key=len)


def _values(text: str) -> Iterator[Any]:
    position = false_starts = 0
    while false_starts < _MOST_FALSE_STARTS and (match := _OBJECT_START.search(text, position)):
        try:
            value, position = _DECODER.raw_decode(text, match.start())
            yield value
        except (ValueError, RecursionError):
            position, false_starts = match.start() + 1, false_starts + 1


def _having(value: Any, keys: tuple[str, ...], depth: int = 0) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        value = {key.lower(): item for key, item in value.items()}
        if any(key in value for key in keys):
            yield value
            return
        value = list(value.values())
    if isinstance(value, list) and depth < 8:
        for item in value:
            yield from _having(item, keys, depth + 1)


def question_lines(reply: Reply) -> list[str]:
    """The questions in free text, without numbering, labels or what leads up to them."""
    if found := objects_with(reply, "question"):
        return [as_query(item["question"]) for item in found]
    questions = []
    for line in _answer(reply).splitlines()[:50]:
        if match := _QUESTION.match(line[:1000]):
            last_sentence = re.split(r"(?<=[a-z]{2}[.!])\s+(?=[A-Z])|:\s+(?=[\"“*]*[A-Z][a-z])", match[0])[-1]
            questions.append(as_query(last_sentence))
    return [question for question in questions if not re.search(r'[{}]|":', question)]


def yes_or_no(reply: Reply) -> bool | None:
    match = re.match(r"\W*(?:answer\W+)?(yes|no)\b", _answer(reply), re.IGNORECASE)
    return match[1].lower() == "yes" if match else None


def as_text(value: Any) -> str:
    """A string on one line that can be stored as UTF-8; nothing for any other value."""
    return " ".join(value.encode(errors="ignore").decode().split()) if isinstance(value, str) else ""


def as_query(value: Any) -> str:
    text = as_text(value)[:2000]
    if len(text) > 1 and text[0] + text[-1] in ('""', "“”") and '"' not in text[1:-1]:
        text = text[1:-1]
    return _LEAD.sub("", text)


def as_number(value: Any, lowest: int, highest: int) -> int | None:
    """A whole number in range, from 7, 7.0, "7", "7/10" or {"score": 7}."""
    if isinstance(value, dict):
        value = value.get("score")
    if isinstance(value, str) and (match := re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)(?:\s*/\s*10)?\s*", value)):
        value = float(match[1])
    return round(value) if type(value) in (int, float) and lowest <= value <= highest else None
