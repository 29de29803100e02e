"""From a request's texts to the model's results, within the server's limits."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from embedsmith.errors import UserError
from embedsmith.models.rows import all_finite
from embedsmith.models.tokenizing import Encoded
from embedsmith.records import ImagePassage, Role, text_of
from embedsmith.serve.backends import Backend
from embedsmith.serve.images import Part, as_passages
from embedsmith.serve.protocol import ApiError, Truncate
from embedsmith.serve.scheduler import Scheduler

if TYPE_CHECKING:
    from embedsmith.serve.stage import DeployConfig

log = logging.getLogger(__name__)
T = TypeVar("T")

LONGEST_RERANK_QUERY = 8192
_CHARACTERS_TOKENIZED_IN_PLACE = 2048  # less work than a hop to another thread is worth
_CHARACTERS_TOKENIZED_AT_ONCE = 1 << 17
_REQUESTS_DECODING_AT_ONCE = 2  # a small file can hold many pixels


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        where: dict = {"namespace": "embedsmith", "registry": self.registry}
        self.requests = Counter("requests", "Answered requests.", ["route", "status"], **where)
        self.seconds = Histogram("request_seconds", "Time to answer.", ["route"], **where)
        sizes = [4**power for power in range(2, 9)]
        self.batches = Histogram("batch_tokens", "Tokens in each batch.", buckets=sizes, **where)
        self.cut = Counter("truncated_texts", "Texts longer than the model reads.", **where)
        self.queued = Gauge("queued_texts", "Texts of the requests being answered.", **where)


class Service:
    """Used from the event loop's thread only."""

    def __init__(self, backend: Backend, config: "DeployConfig") -> None:
        self.backend, self.config, self.spec = backend, config, backend.tokenizer.spec
        self.metrics, self._queued = Metrics(), 0
        self.metrics.queued.set_function(lambda: self._queued)
        self._foreign_tokens = _openai_tokenizer(config.openai_tokenizer)
        self._decoding = asyncio.Semaphore(_REQUESTS_DECODING_AT_ONCE)
        self.scheduler = Scheduler(backend, self.metrics.batches.observe)

    def max_length(self, role: Role) -> int:
        return min(self.spec.max_length(role), self.config.max_seq_len or self.spec.position_limit)

    @property
    def reads_images(self) -> bool:
        return self.backend.tokenizer.images is not None

    def passages(self, parts: Sequence[Part]) -> list[str]:
        return as_passages(parts, self.reads_images, self.config)

    async def embed(
        self, texts: Sequence[str], role: Role, truncate: Truncate | None
    ) -> tuple[np.ndarray, int]:
        """The vectors, and the tokens read."""
        truncate, length = truncate or self.config.truncate, self.max_length(role)
        side = "left" if truncate == "START" else None
        return await self._answer(
            texts,
            [len(text_of(text)) for text in texts],
            lambda some: self.backend.tokenizer.texts(some, role, length, cut_side=side),
            truncate,
            length,
            _has_images(texts),
        )

    async def score(
        self, query: str, passages: Sequence[str], truncate: Truncate | None
    ) -> tuple[np.ndarray, int]:
        if len(query) > LONGEST_RERANK_QUERY:
            raise _too_large(f"The query has more than {LONGEST_RERANK_QUERY} characters.")
        if self.backend.by_token:
            return await self._maxsim(query, passages, truncate)
        length = self.max_length("passage")
        scores, tokens = await self._answer(
            [(query, passage) for passage in passages],
            [len(query) + len(text_of(passage)) for passage in passages],
            lambda some: self.backend.tokenizer.pairs(some, length),
            truncate or self.config.truncate,
            length,
            _has_images(passages),
        )
        return scores[:, 0], tokens

    async def _maxsim(
        self, query: str, passages: Sequence[str], truncate: Truncate | None
    ) -> tuple[np.ndarray, int]:
        """As a mean over the query's tokens, so that the scores of a long query are no larger."""
        from embedsmith.search.late import scores

        (asked,), tokens = await self.embed([query], "query", truncate)
        vectors, more = await self.embed(passages, "passage", truncate)
        return await asyncio.to_thread(scores, asked, vectors) / len(asked), tokens + more

    def decode(self, rows: Sequence[Sequence[int]]) -> list[str]:
        """Token ids come from the client's tokenizer, never from the model's."""
        if self._foreign_tokens is None:
            raise ApiError(
                400,
                "token_ids_not_supported",
                "The input is token ids, which belong to another model's tokenizer. Send text. In LangChain, "
                "pass check_embedding_ctx_length=False to OpenAIEmbeddings.",
                "input",
            )
        self.check_count(len(rows))
        if any(len(row) > self.config.max_text_chars for row in rows):
            raise _too_large(f"An input has more than {self.config.max_text_chars} tokens.")
        try:
            return [self._foreign_tokens(row) for row in rows]
        except (KeyError, OverflowError):
            message = f"The input holds a token id that {self.config.openai_tokenizer} does not have."
            raise ApiError(400, "invalid_token_id", message, "input") from None

    def check_count(self, count: int) -> None:
        if count > self.config.max_inputs:
            raise _too_large(f"The request has {count} texts, and the most is {self.config.max_inputs}.")

    async def _answer(
        self,
        items: Sequence[T],
        sizes: list[int],
        tokenize: Callable[[Sequence[T]], list[Encoded]],
        truncate: Truncate,
        length: int,
        has_images: bool,
    ) -> tuple[np.ndarray, int]:
        self.check_count(len(items))
        if max(sizes) > self.config.max_text_chars:
            raise _too_large(
                f"Text {np.argmax(sizes)} has more than {self.config.max_text_chars} characters."
            )
        # A single text is always let in, so that uploads cannot shut out queries.
        if len(items) > 1 and self._queued and self._queued + len(items) > self.config.max_queued_texts:
            raise ApiError(429, "queue_full", "The server's queue is full. Try again shortly.")
        self._queued += len(items)
        try:
            if has_images:
                async with self._decoding:
                    texts = await asyncio.to_thread(_refusing_bad_images, tokenize, items)
            elif len(items) + sum(sizes) <= _CHARACTERS_TOKENIZED_IN_PLACE:
                texts = tokenize(items)
            else:
                texts, blocks = [], np.cumsum(sizes) // _CHARACTERS_TOKENIZED_AT_ONCE
                for end in np.cumsum(np.unique(blocks, return_counts=True)[1]):
                    texts += await asyncio.to_thread(tokenize, items[len(texts) : end])
            if cut := [index for index, text in enumerate(texts) if text.cut]:
                if truncate == "NONE":
                    message = (
                        f"Text {cut[0]} exceeds maximum allowed token size {length}. Set truncate to END."
                    )
                    raise ApiError(400, "context_length_exceeded", message)
                self.metrics.cut.inc(len(cut))
            results = await asyncio.wrap_future(self.scheduler.submit(texts))
        finally:
            self._queued -= len(items)
        if not all_finite(results):
            log.error("%s gave values that are not finite.", self.backend.name)
            raise ApiError(500, "not_finite", "The model gave values that are not finite.")
        return results, sum(len(text.ids) for text in texts)


def _has_images(passages: Sequence[str]) -> bool:
    return any(isinstance(passage, ImagePassage) for passage in passages)


def _refusing_bad_images(
    tokenize: Callable[[Sequence[T]], list[Encoded]], items: Sequence[T]
) -> list[Encoded]:
    try:
        return tokenize(items)
    except UserError as error:
        raise ApiError(400, "invalid_request", str(error), "input") from None


def _too_large(what: str) -> ApiError:
    return ApiError(413, "request_too_large", f"{what} Split it.")


def _openai_tokenizer(name: str | None) -> Callable[[Sequence[int]], str] | None:
    if name is None:
        return None
    try:
        import tiktoken

        return tiktoken.get_encoding(name).decode
    except ImportError:
        raise UserError("openai_tokenizer needs tiktoken. Run: pip install tiktoken") from None
    except (ValueError, OSError) as error:
        raise UserError(f"Cannot load openai_tokenizer={name} ({str(error).splitlines()[0]}).") from None
