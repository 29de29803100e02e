"""The steps that list a window's concepts and write its questions."""

import logging
from collections import Counter

from embedsmith.documents.repeats import words_of
from embedsmith.errors import UserError
from embedsmith.generate.bundles import Pair
from embedsmith.generate.caller import Caller
from embedsmith.generate.checks import Rejected, full_pair, simple_pair
from embedsmith.generate.llm import CallFailed, Models, Reply
from embedsmith.generate.plan import Slot, Window
from embedsmith.generate.prompts import Prompts
from embedsmith.generate.record import CONCEPT_TYPES
from embedsmith.generate.replies import as_number, as_text, objects_with, question_lines

log = logging.getLogger(__name__)

ATTEMPTS = 3
_BARREN_WINDOWS = 24


class Writer:
    def __init__(self, caller: Caller, prompts: Prompts, models: Models, rejects: Counter[str]) -> None:
        self.caller, self.prompts, self.models, self.rejects = caller, prompts, models, rejects
        self.config = caller.config
        self.fallbacks = 0
        self._examples = {" ".join(words_of(example)) for example in prompts.examples}
        self._barren, self._fruitful = 0, False

    async def extract(self, window: Window) -> None:
        """List the concepts in a call of their own. Questions can be written without them."""
        try:
            for attempt in range(ATTEMPTS):
                self._note_concepts(
                    window,
                    await self.caller.ask(self.models.extractor, self.prompts.extract(window, attempt)),
                )
                if window.concepts:
                    return
                self.rejects["unusable_reply"] += 1
        except CallFailed as error:
            log.warning("No concepts for %s: %s", _place(window), error)

    async def write(self, window: Window) -> None:
        try:
            if self.config.prompt_style == "simple":
                await self._simple(window)
            elif not await self._full(window) and self.config.min_hops == 1:
                self.fallbacks += 1
                await self._simple(window)
        except CallFailed as error:
            log.warning("Skipped %s: %s", _place(window), error)
            return
        if window.pairs:
            self._fruitful = True
            return
        log.warning("No usable question for %s", _place(window))
        self._barren += 1
        if self._barren >= _BARREN_WINDOWS and not self._fruitful:
            raise no_questions(self.models, self.rejects, self.caller)

    async def _full(self, window: Window) -> bool:
        """Ask for all slots, and again for those left while most are. False if the model cannot do it."""
        left = {slot.number: slot for slot in window.slots}
        for attempt in range(ATTEMPTS):
            list_concepts = self.models.extractor == self.models.writer and not window.concepts
            request = self.prompts.generate(window, list(left.values()), list_concepts, attempt)
            reply = await self.caller.ask(self.models.writer, request)
            if list_concepts:
                self._note_concepts(window, reply)
            items = objects_with(reply, "question", "query")
            if not items and any(found["questions"] == [] for found in objects_with(reply, "questions")):
                return True  # the model finds nothing more to ask
            self.rejects["unusable_reply"] += not items
            free = dict(left)
            for item in items:
                if not free:
                    self.rejects["surplus"] += 1
                    continue
                number = as_number(item.get("n"), 1, len(window.slots))
                slot = free.pop(number if number in free else min(free))
                try:
                    self._keep(window, full_pair(item, slot, window, self.config))
                    del left[slot.number]
                except Rejected as reason:
                    self.rejects[str(reason)] += 1
            if len(left) <= len(window.slots) / 2:
                break
        return bool(window.pairs)

    async def _simple(self, window: Window) -> None:
        for slot in window.slots:
            for attempt in range(2):
                reply = await self.caller.ask(
                    self.models.writer, self.prompts.simple_generate(window, slot, attempt)
                )
                if self._take_first(window, slot, question_lines(reply)) or not reply.cut_off:
                    break

    def _take_first(self, window: Window, slot: Slot, questions: list[str]) -> bool:
        """Keep the first good one. Return whether the reply held any question at all."""
        self.rejects["unusable_reply"] += not questions
        for question in questions:
            try:
                self._keep(window, simple_pair(question, slot, window, self.config))
                break
            except Rejected as reason:
                self.rejects[str(reason)] += 1
        return bool(questions)

    def _keep(self, window: Window, pair: Pair) -> None:
        if " ".join(words_of(pair.question)) in self._examples:
            raise Rejected("copied")
        window.pairs.append(pair)

    def _note_concepts(self, window: Window, reply: Reply) -> None:
        for item in objects_with(reply, "text"):
            concept = {key: as_text(item.get(key))[:300] for key in ("text", "description", "importance")}
            kind = item["type"] if item.get("type") in CONCEPT_TYPES else CONCEPT_TYPES[0]
            if concept["text"] and len(window.concepts.get(kind, ())) < self.config.max_artifacts_per_type:
                window.concepts.setdefault(kind, []).append(concept)


def no_questions(models: Models, rejects: Counter[str], caller: Caller) -> UserError:
    reasons = ", ".join(f"{reason} {count}" for reason, count in (+rejects).most_common(4))
    if caller.counts["failed"]:
        return UserError(
            f"No question was kept, and calls failed with {caller.last_failure}. Run this again."
        )
    return UserError(
        f"No question by '{models.writer.name}' was kept ({reasons or 'it found nothing to ask'}). Use a "
        "stronger instruction-tuned model, or try prompt_style=simple or judge=false with preview=true."
    )


def _place(window: Window) -> str:
    first, last = window.segments[0], window.segments[-1]
    return f"{first.document.name}, chunks {first.id} to {last.id}"
