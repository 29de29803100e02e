"""Questions by a language model: plan, extract, write, remove near-duplicates, judge."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from embedsmith.artifacts import Summary
from embedsmith.documents.language import check_code
from embedsmith.documents.repeats import words_of
from embedsmith.errors import masked_urls
from embedsmith.generate.bundles import Bundle, Hop, Pair
from embedsmith.generate.caller import Caller
from embedsmith.generate.config import SdgConfig
from embedsmith.generate.judging import Judge, batches
from embedsmith.generate.llm import Model, Models, Request, choose_models, estimate_tokens
from embedsmith.generate.plan import Window, plan_windows, within_budget
from embedsmith.generate.prompts import Prompts
from embedsmith.generate.similar import near_duplicates
from embedsmith.generate.writing import Writer, no_questions

if TYPE_CHECKING:
    from embedsmith.models.embedder import Embedder

log = logging.getLogger(__name__)

_PREVIEW_WINDOWS = 2
# For the dry run: what a reply spends on one question, concept and verdict, and a question of usual size.
_REPLY_TOKENS = {"question": 95, "concept": 25, "verdict": 40, "simple": 20}
_USUAL_QUESTION, _USUAL_ANSWER = "x" * 70, "x" * 110


class Questions:
    """Making one checks the models, templates and examples, so a mistake in them stops the run early."""

    def __init__(self, config: SdgConfig) -> None:
        self.config, self.models, self.prompts = config, choose_models(config), Prompts(config)

    def identity(self) -> object:
        return [[model.identity() for model in self.models], self.prompts.sources, self.prompts.examples]

    @property
    def _extracts(self) -> bool:
        """Whether concepts take a call of their own."""
        wanted = self.config.max_artifacts_per_type > 0 and self.config.prompt_style == "full"
        return wanted and self.models.extractor != self.models.writer

    def estimate(self, bundles: Sequence[Bundle]) -> Summary:
        """The calls and tokens of a run in which every reply is usable."""
        windows = self._plan(bundles, by_cluster=False)
        totals: Counter[str] = Counter()
        for window in windows:
            for request, reply_tokens in self._expected(window):
                totals.update(
                    calls=1, prompt_tokens=estimate_tokens(request.prompt), completion_tokens=reply_tokens
                )
        writer, urls = self.models.writer, {masked_urls(model.url) for model in self.models if model.url}
        return {
            "model": writer.name or "the endpoint's own",
            "sent_to": ", ".join(sorted(urls)) or "nowhere",
            "questions": sum(len(window.slots) for window in windows),
            **totals,
        }

    def _expected(self, window: Window) -> list[tuple[Request, int]]:
        config, prompts, cost = self.config, self.prompts, _REPLY_TOKENS
        pairs = [
            Pair(_USUAL_QUESTION, [Hop([slot.segment_id])], "llm", slot.query_type, _USUAL_ANSWER)
            for slot in window.slots
        ]
        if config.prompt_style == "simple":
            calls = [(prompts.simple_generate(window, slot), cost["simple"]) for slot in window.slots]
            return calls + [(prompts.simple_judge(window, pair), 2) for pair in pairs if config.judge]
        concepts = cost["concept"] * min(4 * config.max_artifacts_per_type, 3 * len(window.segments))
        written = cost["question"] * len(pairs) + concepts * (not self._extracts)
        calls = [(prompts.extract(window), concepts)] if self._extracts else []
        calls.append((prompts.generate(window, window.slots, not self._extracts), written))
        for batch in batches(pairs, config.judge_alone) if config.judge else ():
            calls.append((prompts.judge(window, dict(enumerate(batch, 1))), cost["verdict"] * len(batch)))
        return calls

    def write(self, bundles: Sequence[Bundle]) -> Summary:
        """Give the bundles their questions, and return the counts."""
        windows = self._plan(bundles, by_cluster=not self.config.preview)
        if self.config.preview:
            windows = random.Random(self.config.seed).sample(windows, min(_PREVIEW_WINDOWS, len(windows)))
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:  # a notebook's loop holds this thread
            with ThreadPoolExecutor(1) as pool:
                return pool.submit(asyncio.run, self._run(windows)).result()
        return asyncio.run(self._run(windows))

    def _plan(self, bundles: Sequence[Bundle], by_cluster: bool) -> list[Window]:
        config = self.config
        if config.language:
            check_code(config.language)
        windows = plan_windows(bundles, config)
        budget = config.max_questions
        if budget is not None and budget < sum(len(window.slots) for window in windows):
            windows = within_budget(
                windows, budget, self._centres(windows) if by_cluster else None, config.seed
            )
        self._expected(windows[0])  # a template that cannot be filled fails now, not after paid calls
        return windows

    def _centres(self, windows: Sequence[Window]) -> np.ndarray:
        """The mean vector of each window. Later stages find the chunks' vectors in the cache."""
        from embedsmith.search.vectors import VectorCache

        texts = [segment.chunk.text for window in windows for segment in window.segments]
        vectors = VectorCache(self.config.layout.vectors).encode(self._base, texts, "passage")
        sums = np.add.reduceat(vectors, np.cumsum([0, *(len(window.segments) for window in windows[:-1])]))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True).clip(1e-12)

    async def _run(self, windows: list[Window]) -> Summary:
        config, caller, rejects = self.config, Caller(self.config), Counter[str]()
        try:
            named = {model: await caller.named(model) for model in dict.fromkeys(self.models)}
            models = Models(*(named[model] for model in self.models))
            await self._vectors(caller, models.embedder, ["Does the embedding model work?"])
            asked = sum(len(window.slots) for window in windows)
            where = f"at {masked_urls(models.writer.url)}" if models.writer.url else "in this process"
            log.info("Asking %s %s for %d questions", models.writer.name, where, asked)
            writer = Writer(caller, self.prompts, models, rejects)
            if self._extracts:
                await caller.each("Listing concepts", windows, writer.extract)
            await caller.each("Writing questions", windows, writer.write)
            await self._mark_duplicates(caller, models.embedder, [p for each in windows for p in each.pairs])
            if config.judge:
                await caller.each(
                    "Judging", windows, Judge(caller, self.prompts, models.judge, rejects).score
                )
        finally:
            await caller.close()
        own_judge = models.judge == models.writer and not caller.counts["failed"]
        judged = config.judge and not (own_judge and self._set_verdicts_aside(windows))
        kept = self._collect(windows, rejects, judged)
        if not kept:
            raise no_questions(models, rejects, caller)
        counts = caller.counts
        if counts["reused"]:
            log.info("%d of %d replies came from the journal", counts["reused"], counts["calls"])
        if writer.fallbacks > len(windows) / 2:
            log.warning(
                "The model seldom followed the full prompt. prompt_style=simple would save those calls."
            )
        if counts["failed"]:
            log.warning("%d calls failed. Run this again to make only those.", counts["failed"])
        return {
            "origin": "llm",
            "asked": asked,
            "questions": kept,
            "judged": judged,
            "rejects": dict(sorted((+rejects).items())),
            "calls": counts["calls"],
            "failed_calls": counts["failed"],
            "tokens": {"prompt": counts["prompt"], "completion": counts["completion"]},
        }

    def _set_verdicts_aside(self, windows: Sequence[Window]) -> bool:
        """A model too small to use the rubric says no to nearly everything, good questions included."""
        pairs = [pair for window in windows for pair in window.pairs if not pair.duplicate]
        passed = sum(pair.evaluation is not None and pair.passes(5) for pair in pairs)
        scored = sum("clarity" in (pair.evaluation or ()) for pair in pairs)
        if scored >= len(pairs) / 2 or passed >= len(pairs) / 5:
            return False
        log.warning(
            "The model passed only %d of its own %d questions, so it is no judge of them. They are kept "
            "unjudged: read some with preview=true, or name a stronger quality_judge_model.",
            passed,
            len(pairs),
        )
        for pair in pairs:
            pair.evaluation = None
        return True

    def _collect(self, windows: Sequence[Window], rejects: Counter[str], judged: bool) -> int:
        """Move the windows' results to their bundles, and count the questions that are kept."""
        kept = 0
        for window in windows:
            for kind, concepts in window.concepts.items():
                window.bundle.concepts.setdefault(kind, []).extend(concepts)
            for pair in window.pairs:
                if judged and not pair.duplicate and pair.evaluation is None:
                    rejects["not_judged"] += 1
                    continue
                window.bundle.pairs.append(pair)
                if pair.passes(self.config.quality_threshold):
                    kept += 1
                else:
                    rejects["duplicate" if pair.duplicate else "low_score"] += 1
        return kept

    async def _mark_duplicates(self, caller: Caller, model: Model, pairs: list[Pair]) -> None:
        firsts: dict[str, Pair] = {}
        for pair in pairs:
            pair.duplicate = firsts.setdefault(" ".join(words_of(pair.question)), pair) is not pair
        if self.config.similarity_threshold == 1:
            return
        distinct = [pair for pair in firsts.values() if model.url or self._legible(pair.question)]
        if distinct:
            vectors = await self._vectors(caller, model, [pair.question for pair in distinct])
            for pair, near in zip(
                distinct, near_duplicates(vectors, self.config.similarity_threshold), strict=True
            ):
                pair.duplicate = bool(near)

    def _legible(self, question: str) -> bool:
        """To a model that lacks their script, all questions look alike."""
        backend = self._comparer.tokenizer.backend
        tokens = backend.encode(question, add_special_tokens=False).tokens
        return tokens.count(getattr(backend.model, "unk_token", "")) <= len(tokens) / 10

    async def _vectors(self, caller: Caller, model: Model, texts: list[str]) -> np.ndarray:
        if self.config.similarity_threshold == 1:
            return np.empty((0, 0))
        if model.url:
            return await caller.embed(model, texts)
        from embedsmith.search.vectors import VectorCache

        if self.config.preview or len(texts) == 1:
            return self._comparer.encode_queries(texts)
        return VectorCache(self.config.layout.vectors).encode(self._comparer, texts, "query")

    @cached_property
    def _base(self) -> "Embedder":
        return self._load(self.config.base_model, **self.config.spec_changes)

    @cached_property
    def _comparer(self) -> "Embedder":
        return self._load(self.config.embed_model) if self.config.embed_model else self._base

    def _load(self, name: str, **changes: Any) -> "Embedder":
        from embedsmith.models.embedder import Embedder

        return Embedder.load(
            name, self.config.device, trust_remote_code=self.config.trust_remote_code, **changes
        )
