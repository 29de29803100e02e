"""An OpenAI-compatible server, called with back-off."""

import asyncio
import json
import logging
import math
import random
import re
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from embedsmith.addresses import is_local
from embedsmith.errors import UserError, masked_keys, masked_urls
from embedsmith.generate.llm import CallFailed, Reply, Request

log = logging.getLogger(__name__)

TRIES = 5
RATE_LIMITED_TRIES = 12
FIRST_DELAY = 0.5
LONGEST_WAIT = 600
FAILURES_IN_A_ROW = 16
MAX_RESPONSE_BYTES = 32 << 20

# Fields that some servers refuse, each with the words by which an error names it.
_OPTIONAL = {
    "response_format": r"response_format|json_schema|guided|grammar|structured",
    "max_tokens": r"max_tokens|max_completion_tokens",
    "temperature": r"temperature",
    "top_p": r"top_p",
    "seed": r"seed",
    "input_type": r"input_type",
    "truncate": r"truncate",
}
_TOO_LONG = re.compile(r"context.{0,20}(length|size|window)|max_model_len|too many tokens", re.IGNORECASE)
_CONTEXT_ADVICE = (
    "Raise the server's context (Ollama: OLLAMA_CONTEXT_LENGTH or num_ctx; llama.cpp: --ctx-size, shared "
    "among its slots; vLLM: --max-model-len), or set llm_context_tokens to what it has."
)


class _Refused(CallFailed):
    """The server will not take this request as it is."""


class Endpoint:
    def __init__(self, url: str, key: str, timeout: float, extra_body: dict[str, Any]) -> None:
        self._address, self._key, self._timeout, self._extra_body = url, key, timeout, extra_body
        self.url = masked_urls(url)  # for messages
        self._tls = httpx.create_ssl_context()
        # A client for each call in flight: httpx's pool costs time in the square of its connections.
        self._idle: list[httpx.AsyncClient] = []
        self._unsupported: set[tuple[str, str]] = set()
        self._paused_until = 0.0
        self._failures = 0
        self._reached = False

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    async def only_model(self) -> str:
        try:
            listed = (await self._call("models", None)).get("data")
        except CallFailed:
            listed = None
        entries = listed if isinstance(listed, list) else []
        names = [str(entry.get("id")) for entry in entries if isinstance(entry, dict)]
        if len(names) != 1:
            offered = f" It offers: {', '.join(names[:10])}." if names else ""
            raise UserError(f"Name the model at {self.url} with qa_generation_model=.{offered}")
        return names[0]

    async def chat(self, model: str, request: Request) -> Reply:
        body = {
            "model": model,
            "messages": [{"role": "user", "content": request.prompt}],
            "max_tokens": request.max_tokens,
            "temperature": request.temperature,
            "top_p": 0.95,
            "seed": request.seed + request.attempt,
        }
        if request.schema:
            described = {"name": "reply", "schema": request.schema}
            body["response_format"] = {"type": "json_schema", "json_schema": described}
        reply = _reply(await self._adapting("chat/completions", body | self._extra_body))
        # Each word is a token at least. A repeated prompt is exempt: some servers count no cached token.
        words = len(request.prompt.split()) + len(re.findall("[\u3040-\u9fff]", request.prompt)) // 2
        if not request.attempt and 32 <= reply.prompt_tokens < 0.75 * words:
            raise UserError(
                f"{self.url} read only {reply.prompt_tokens} tokens of a prompt of more than {words}, so it "
                f"is cutting prompts short. {_CONTEXT_ADVICE}"
            )
        return reply

    async def embed(self, model: str, texts: list[str]) -> tuple[list[list[float]], int]:
        """The vectors of queries, and the tokens that they cost."""
        body = {"model": model, "input": texts, "input_type": "query", "truncate": "END"}
        try:
            answer = await self._adapting("embeddings", body)
            rows = sorted(answer["data"], key=lambda row: row.get("index", 0))
            vectors = [[float(number) for number in row["embedding"]] for row in rows]
            if len(vectors) != len(texts) or len({len(vector) for vector in vectors}) != 1:
                raise ValueError("not one vector for each text")
        except (CallFailed, KeyError, TypeError, ValueError, AttributeError) as error:
            raise UserError(
                f"{self.url} gave no embeddings with '{model}' ({error}). Check embed_model, or unset it."
            ) from None
        return vectors, _count(answer.get("usage"), "prompt_tokens")

    async def _adapting(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Call, leaving out each optional field that the server turns out to refuse."""
        model, left_out = body["model"], set[str]()
        while True:
            sent = {
                key: value
                for key, value in body.items()
                if key not in left_out and (model, key) not in self._unsupported
            }
            try:
                answer = await self._call(path, sent)
            except _Refused as error:
                named = [key for key in _OPTIONAL if key in sent and re.search(_OPTIONAL[key], str(error))]
                if _TOO_LONG.search(str(error)):
                    if "max_tokens" not in sent:
                        raise UserError(f"{self.url} said: {error} {_CONTEXT_ADVICE}") from None
                    named = ["max_tokens"]
                elif not named and "response_format" in sent:
                    named = ["response_format"]
                if not named:
                    raise self._failed(str(error)) from None
                left_out.add(named[0])
                continue
            for key in left_out:
                log.debug("%s refuses '%s' for %s; leaving it out", self.url, key, model)
                self._unsupported.add((model, key))
            return answer

    async def _call(self, path: str, body: dict[str, Any] | None) -> dict[str, Any]:
        tries = limited = 0
        while tries < TRIES and limited < RATE_LIMITED_TRIES:
            while (pause := self._paused_until - time.monotonic()) > 0:
                await asyncio.sleep(pause)
            delay = min(60, FIRST_DELAY * 2 ** (tries + limited)) * random.uniform(0.75, 1.25)
            status, wait = 0, None
            try:
                status, wait, data = await self._send(path, body)
            except (httpx.HTTPError, TimeoutError) as error:
                slow = isinstance(error, TimeoutError)
                problem = f"no reply in request_timeout={self._timeout:g} s" if slow else repr(error)
                if (
                    not self._reached
                    and tries >= 2
                    and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                ):
                    raise UserError(
                        f"Cannot reach {self.url} ({error}). Start it, or correct nvidia_api_base_url."
                    ) from None
            else:
                self._reached = True
                if status == 200 and (answer := _json_object(data)) is not None:
                    self._failures = 0
                    return answer
                problem = self._problem(status, data, path, body)
            if wait is not None and wait > LONGEST_WAIT:
                raise UserError(
                    f"{self.url} asks for a wait of {wait / 60:.0f} minutes. Run this again then: "
                    "no finished call is repeated."
                )
            log.debug("%s: %s; trying again", self.url, problem)
            limited += status == 429
            tries += status != 429
            if wait is not None or status == 429:  # a limit binds every call in flight
                self._paused_until = max(
                    self._paused_until, time.monotonic() + (delay if wait is None else wait)
                )
            elif tries < TRIES:
                await asyncio.sleep(delay)
        raise self._failed(problem)

    async def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, float | None, bytes]:
        client = self._idle.pop() if self._idle else self._client()
        try:
            call = client.stream("GET" if body is None else "POST", f"{self._address}/{path}", json=body)
            async with asyncio.timeout(self._timeout), call as response:
                data = bytearray()
                async for block in response.aiter_bytes():
                    data += block
                    if len(data) > MAX_RESPONSE_BYTES:
                        raise self._failed(f"a reply of more than {MAX_RESPONSE_BYTES >> 20} MB")
                return response.status_code, retry_after(response.headers), bytes(data)
        finally:
            self._idle.append(client)

    def _client(self) -> httpx.AsyncClient:
        """No redirect, and no proxy for this machine: either would send the text elsewhere."""
        return httpx.AsyncClient(
            headers={"Authorization": f"Bearer {self._key}"} if self._key else None,
            timeout=httpx.Timeout(None, connect=20),
            verify=self._tls,
            trust_env=not is_local(self._address),
        )

    def _problem(self, status: int, data: bytes, path: str, body: dict[str, Any] | None) -> str:
        """Describe an error that is worth another try, and raise any other."""
        said = " ".join(data[:4000].decode(errors="replace").split())
        shown = said
        for secret in filter(None, [self._key, *filter(_is_key, self._address.split("/")[3:])]):
            shown = shown.replace(secret, "***")
        problem = f"HTTP {status}: {shown[:400]}"
        if status in (401, 403):
            fix = "Check the key in" if self._key else "Put its key in"
            raise UserError(f"{self.url} refused access (HTTP {status}). {fix} NVIDIA_API_KEY.")
        if status == 402 or "insufficient_quota" in said:
            raise UserError(f"{self.url} wants payment ({problem}). Run this again once it has credit.")
        if body is not None and (status in (404, 405, 410) or 300 <= status < 400):
            raise UserError(
                f"{self.url}/{path} does not serve '{body['model']}' ({problem}). "
                "Check the model's name, and that nvidia_api_base_url is the final address and ends in /v1."
            )
        about_schema = "response_format" in (body or {}) and re.search(_OPTIONAL["response_format"], said)
        if status >= 300 and (about_schema or (status < 500 and status not in (408, 409, 425, 429))):
            raise _Refused(problem)
        return problem

    def _failed(self, problem: str) -> Exception:
        self._failures += 1
        if self._failures < FAILURES_IN_A_ROW:
            return CallFailed(problem)
        return UserError(
            f"{self._failures} calls in a row to {self.url} failed, the last with {problem}. "
            "Run this again when the server works: no finished call is repeated."
        )


def _is_key(word: str) -> bool:
    return masked_keys(word) != word


def retry_after(headers: httpx.Headers) -> float | None:
    """The seconds that a Retry-After header asks for, as a number or as a date."""
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0.0, float(value)) if math.isfinite(float(value)) else None
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return None


def _json_object(data: bytes) -> dict[str, Any] | None:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) and not value.get("error") else None


def _reply(answer: dict[str, Any]) -> Reply:
    match answer:
        case {"choices": [{"message": dict(message)} as choice, *_]}:
            cut_off = choice.get("finish_reason") == "length"
        case _:
            message, cut_off = {}, False
    reasoning = message.get("reasoning_content") or message.get("reasoning")
    usage = answer.get("usage")
    tokens = _count(usage, "prompt_tokens"), _count(usage, "completion_tokens")
    return Reply(_text(message.get("content")), _text(reasoning), cut_off, *tokens)


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(_text(part.get("text")) for part in content if isinstance(part, dict))
    return content if isinstance(content, str) else ""


def _count(usage: Any, name: str) -> int:
    return usage[name] if isinstance(usage, dict) and isinstance(usage.get(name), int) else 0
