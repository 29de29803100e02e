"""What every request passes first: the key, the limits on bodies, and the watch for a client that left."""

import asyncio
import hmac
import logging
import time
import traceback
from typing import Any

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from embedsmith.serve.protocol import ApiError
from embedsmith.serve.service import Service

log = logging.getLogger(__name__)

HEALTH_PATHS = ("/v1/health/ready", "/v1/health/live", "/health")
_BODIES_IN_MEMORY = 8  # of the largest size
_SMALL_BODY = 16 << 10
_SECONDS_TO_SEND_A_BODY = 60
_CLIENT_LEFT = 499


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(
        orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY), status, headers, "application/json"
    )


def error_response(error: ApiError) -> Response:
    headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(error.status)
    return json_response(error.body(), error.status, headers)


class Gate:
    """ASGI middleware. It leaves a POST's whole body in `scope["body"]`."""

    def __init__(self, app: ASGIApp, service: Service, api_key: str | None) -> None:
        self.app, self.config, self.metrics = app, service.config, service.metrics
        self._key = api_key.encode() if api_key else None
        self._requests = self._bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        start, status = time.perf_counter(), _CLIENT_LEFT

        async def noting_status(message: Any) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check_key(scope)
            await (self._post if scope["method"] == "POST" else self.app)(scope, receive, noting_status)
        except ApiError as error:
            await error_response(error)(scope, receive, noting_status)
        except Exception as error:  # its message may quote the user's text
            log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
            failure = ApiError(500, "internal_error", "The server failed. Its log says where.")
            await error_response(failure)(scope, receive, noting_status)
        route = getattr(scope.get("route"), "path", "none")
        self.metrics.requests.labels(route, status).inc()
        self.metrics.seconds.labels(route).observe(time.perf_counter() - start)

    def _check_key(self, scope: Scope) -> None:
        if self._key and scope["path"] not in HEALTH_PATHS:
            scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(
                key.strip().encode("latin-1"), self._key
            ):
                raise ApiError(
                    401, "invalid_api_key", "Send this server's key as 'Authorization: Bearer KEY'."
                )

    async def _post(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._check_size(int(Headers(scope=scope).get("content-length", 0)))
        if self._requests >= self.config.max_requests:
            raise _busy()
        self._requests += 1
        body = scope["body"] = bytearray()
        try:
            if await self._read(body, receive):
                await self._answer(scope, receive, send)
        finally:
            self._requests -= 1
            self._bytes -= len(body)
            body.clear()

    def _check_size(self, size: int) -> None:
        if size > self.config.max_body_bytes:
            message = f"The body is larger than {self.config.max_body_bytes} bytes. Split the request."
            raise ApiError(413, "request_too_large", message)

    async def _read(self, body: bytearray, receive: Receive) -> bool:
        """False if the client left."""
        try:
            async with asyncio.timeout(_SECONDS_TO_SEND_A_BODY):
                while (message := await receive())["type"] == "http.request":
                    body += message["body"]
                    self._bytes += len(message["body"])
                    self._check_size(len(body))
                    if (
                        len(body) > _SMALL_BODY
                        and self._bytes > _BODIES_IN_MEMORY * self.config.max_body_bytes
                    ):
                        raise _busy()
                    if not message.get("more_body"):
                        return True
        except TimeoutError:
            raise ApiError(
                408, "timeout", f"The body took over {_SECONDS_TO_SEND_A_BODY} s to arrive."
            ) from None
        return False

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """After the body, the only message that can come is that the client has left. Its work then stops."""
        work, left = asyncio.ensure_future(self.app(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([work, left], return_when=asyncio.FIRST_COMPLETED)
            if work.done():
                work.result()
        finally:
            work.cancel()
            left.cancel()


def _busy() -> ApiError:
    return ApiError(429, "queue_full", "The server has too many requests. Try again shortly.")
