"""The step that scores questions against the chunks that they cite."""

import logging
from collections import Counter
from typing import Any

from embedsmith.generate.bundles import Pair
from embedsmith.generate.caller import Caller
from embedsmith.generate.llm import CallFailed, Model
from embedsmith.generate.plan import Window
from embedsmith.generate.prompts import CRITERIA, Prompts
from embedsmith.generate.replies import as_number, as_text, objects_with, yes_or_no
from embedsmith.generate.writing import ATTEMPTS

log = logging.getLogger(__name__)


class Judge:
    def __init__(self, caller: Caller, prompts: Prompts, model: Model, rejects: Counter[str]) -> None:
        self.caller, self.prompts, self.model, self.rejects = caller, prompts, model, rejects

    async def score(self, window: Window) -> None:
        """Set the evaluation of each question that is no duplicate, as far as the model can be got to."""
        config = self.caller.config
        pairs = [pair for pair in window.pairs if not pair.duplicate]
        try:
            for batch in batches([pair for pair in pairs if not pair.simple], config.judge_alone):
                await self._full(window, batch)
            for pair in pairs:
                if pair.evaluation is None:
                    await self._simple(window, pair)
        except CallFailed as error:
            log.warning("Could not judge questions on %s: %s", window.segments[0].document.name, error)

    async def _full(self, window: Window, pairs: list[Pair]) -> None:
        for attempt in range(ATTEMPTS):
            left = dict(enumerate((pair for pair in pairs if pair.evaluation is None), 1))
            if not left:
                return
            reply = await self.caller.ask(self.model, self.prompts.judge(window, left, attempt))
            items = objects_with(reply, "context_support")
            # Scores are matched by number. Position is trusted only when the count is right.
            if len(items) == len(left) and not any("n" in item for item in items):
                items = [item | {"n": number} for number, item in zip(left, items, strict=True)]
            numbers = [as_number(item.get("n"), 1, len(left)) for item in items]
            for number, item in zip(numbers, items, strict=True):
                if number is not None and numbers.count(number) == 1:
                    left[number].evaluation = _evaluation(item)
            self.rejects["unusable_reply"] += all(pair.evaluation is None for pair in left.values())

    async def _simple(self, window: Window, pair: Pair) -> None:
        for attempt in range(2):
            reply = await self.caller.ask(self.model, self.prompts.simple_judge(window, pair, attempt))
            if (verdict := yes_or_no(reply)) is not None:
                assessment = (
                    f"Asked whether the chunks answer it, the judge said {'yes' if verdict else 'no'}."
                )
                pair.evaluation = {"overall": {"score": 10.0 if verdict else 1.0, "assessment": assessment}}
                return
            self.rejects["unusable_reply"] += 1


def batches(pairs: list[Pair], alone: bool) -> list[list[Pair]]:
    """The questions that share a call: all of a window's, or only those that cite the same chunks."""
    groups: dict[tuple[int, ...], list[Pair]] = {}
    for pair in pairs:
        groups.setdefault(tuple(pair.segment_ids) if alone else (), []).append(pair)
    return list(groups.values())


def _evaluation(item: dict[str, Any]) -> dict[str, Any] | None:
    scores = {name: score for name in CRITERIA if (score := as_number(item.get(name), 1, 10)) is not None}
    echoes_the_form = item.get("note") == "" and set(scores.values()) == {1}
    if len(scores) < len(CRITERIA) or echoes_the_form:
        return None
    # Good wording cannot make up for chunks that do not answer the question.
    overall = min(sum(scores.values()) / len(scores), scores["context_support"])
    return {
        **{name: {"score": score, "justification": ""} for name, score in scores.items()},
        "overall": {"score": float(overall), "assessment": as_text(item.get("note"))},
        "improvements": "",
    }
