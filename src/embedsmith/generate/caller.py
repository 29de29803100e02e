"""Calls to the models of one run: many at once, journalled, counted and kept within the budget."""

import asyncio
import base64
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import numpy as np

from embedsmith.errors import UserError
from embedsmith.generate.config import SdgConfig
from embedsmith.generate.endpoint import Endpoint
from embedsmith.generate.journal import Journal
from embedsmith.generate.llm import Backend, CallFailed, Model, Reply, Request, api_key, estimate_tokens
from embedsmith.hashing import fingerprint
from embedsmith.progress import progress

log = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_PARALLEL = 8
_TEXTS_IN_A_CALL = 64


class Caller:
    def __init__(self, config: SdgConfig) -> None:
        self.config = config
        self.counts: Counter[str] = Counter()
        """calls, reused, failed, prompt and completion. Journalled calls count too."""
        self.last_failure = ""
        self._key = api_key(config)
        self._journal = Journal(
            config.artifact_path or config.folder, config.resume != "never", config.buffer_size
        )
        self._endpoints: dict[str, Endpoint] = {}
        self._local: dict[str, Backend] = {}
        self._identities: dict[Model, list[str]] = {}
        self._promised = 0

    async def close(self) -> None:
        for endpoint in self._endpoints.values():
            await endpoint.close()
        self._journal.close()

    async def named(self, model: Model) -> Model:
        """The model, with the name that its endpoint gives it if the user gave none."""
        return (
            model
            if model.name or not model.url
            else Model(await self._endpoint(model.url).only_model(), model.url)
        )

    async def each(self, label: str, items: Sequence[T], work: Callable[[T], Awaitable[None]]) -> None:
        """Do `work` on all items. After a UserError nothing new starts, and calls in flight are seen out."""
        pending, errors = iter(items), list[UserError]()

        async def worker() -> None:
            for item in pending:
                if errors:
                    return
                try:
                    await work(item)
                except UserError as error:
                    errors.append(error)
                advance(1)

        with progress(label, len(items)) as advance:
            async with asyncio.TaskGroup() as group:
                for _ in range(self.config.max_parallel_requests_for_gen or DEFAULT_PARALLEL):
                    group.create_task(worker())
        if errors:
            raise errors[0]

    async def ask(self, model: Model, request: Request) -> Reply:
        key = fingerprint([self._identity(model), vars(request), self.config.llm_extra_body])
        if (stored := self._journal.get(key)) is not None:
            reply = Reply(*stored)
            self.counts["reused"] += 1
        else:
            reply = await self._fresh(model, request)
            self._journal.add(key, reply)
        self.counts.update(calls=1, prompt=reply.prompt_tokens, completion=reply.completion_tokens)
        return reply

    async def _fresh(self, model: Model, request: Request) -> Reply:
        size, budget = estimate_tokens(request.prompt), self.config.max_llm_tokens
        used = self.counts["prompt"] + self.counts["completion"]
        if budget is not None and used + self._promised + size > budget:
            raise UserError(
                f"The next call would pass max_llm_tokens={budget}. Raise it and run this again, and no "
                "finished call is repeated; or lower max_questions to make the job smaller."
            )
        self._promised += size
        try:
            reply = await self._backend(model).chat(model.name, request)
        except CallFailed as error:
            self.counts["failed"] += 1
            self.last_failure = str(error)
            raise
        finally:
            self._promised -= size
        if reply.prompt_tokens:
            return reply
        return reply._replace(
            prompt_tokens=size, completion_tokens=estimate_tokens(reply.text + reply.reasoning)
        )

    async def embed(self, model: Model, texts: list[str]) -> np.ndarray:
        """Query vectors from an endpoint."""
        assert model.url is not None
        endpoint, parts = self._endpoint(model.url), {}

        async def part(start: int) -> None:
            batch = texts[start : start + _TEXTS_IN_A_CALL]
            key = fingerprint([self._identity(model), batch])
            if (stored := self._journal.get(key)) is None:
                vectors, tokens = await endpoint.embed(model.name, batch)
                stored = [base64.b64encode(np.array(vectors, "<f4").tobytes()).decode(), tokens]
                self._journal.add(key, stored)
            else:
                self.counts["reused"] += 1
            self.counts.update(calls=1, prompt=stored[1])
            parts[start] = np.frombuffer(base64.b64decode(stored[0]), "<f4").reshape(len(batch), -1)

        await self.each("Embedding questions", range(0, len(texts), _TEXTS_IN_A_CALL), part)
        return np.concatenate([parts[start] for start in sorted(parts)])

    def _identity(self, model: Model) -> list[str]:
        if model not in self._identities:
            self._identities[model] = model.identity()
        return self._identities[model]

    def _endpoint(self, url: str) -> Endpoint:
        if url not in self._endpoints:
            self._endpoints[url] = Endpoint(
                url, self._key, self.config.request_timeout, self.config.llm_extra_body
            )
        return self._endpoints[url]

    def _backend(self, model: Model) -> Backend:
        if model.url:
            return self._endpoint(model.url)
        if model.name not in self._local:
            from embedsmith.generate.local_llm import LocalModel

            self._local.clear()  # one model at a time holds the device's memory
            self._local[model.name] = LocalModel(
                model.name, self.config.device, self.config.trust_remote_code
            )
        return self._local[model.name]
