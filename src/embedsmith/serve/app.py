"""The server's routes."""

import codecs
import logging
import uuid
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np
from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, ValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from embedsmith.records import Role
from embedsmith.search.compact import EmbeddingType, as_type, shortened
from embedsmith.serve import protocol
from embedsmith.serve.gate import HEALTH_PATHS, Gate, error_response, json_response
from embedsmith.serve.images import split_inputs
from embedsmith.serve.protocol import ApiError
from embedsmith.serve.service import Service
from embedsmith.version import __version__

log = logging.getLogger(__name__)
M = TypeVar("M", bound=BaseModel)

_ROLES: tuple[Role, ...] = ("query", "passage")
_REFUSALS = {
    400: "A field is wrong.",
    401: "The key is missing or wrong.",
    413: "The request is too large.",
    429: "The queue is full.",
    500: "The model failed.",
}


def create_app(service: Service, name: str, api_key: str | None = None) -> FastAPI:
    # The interactive pages would load scripts from the internet.
    app = FastAPI(title="embedsmith", version=__version__, docs_url=None, redoc_url=None)
    app.add_middleware(Gate, service=service, api_key=api_key)
    routes = _Routes(app)
    embeds = service.spec.kind == "embedder" and not service.backend.by_token
    (_add_embedding if embeds else _add_ranking)(routes, service, name)
    _add_status(app, service, name)

    @app.exception_handler(HTTPException)
    async def no_route(_: Request, error: HTTPException) -> Response:
        message = f"{error.detail}. This {service.spec.kind} takes POST at {', '.join(routes.paths)}."
        response = error_response(ApiError(error.status_code, "unknown_url", message))
        response.headers.update(error.headers or {})
        return response

    schemas = models_json_schema(
        [(model, "validation") for model in routes.models], ref_template="#/components/schemas/{model}"
    )
    app.openapi()["components"]["schemas"] |= schemas[1]["$defs"]
    return app


class _Routes:
    """POST routes that parse JSON in pydantic's own parser, whatever the content type says."""

    def __init__(self, app: FastAPI) -> None:
        self.app, self.paths, self.models = app, list[str](), list[type[BaseModel]]()

    def add(
        self, path: str, takes: type[M], gives: type[BaseModel], answer: Callable[[M], Awaitable[Any]]
    ) -> None:
        async def endpoint(request: Request) -> Response:
            try:
                body = takes.model_validate_json(request.scope["body"].removeprefix(codecs.BOM_UTF8))
            except ValidationError as error:
                raise _refusal(error) from None
            return json_response(await answer(body))

        schema = {"$ref": f"#/components/schemas/{takes.__name__}"}
        self.app.post(
            path,
            name=path.strip("/").replace("/", " "),
            response_model=gives,
            responses={
                status: {"model": protocol.ErrorResponse, "description": why}
                for status, why in _REFUSALS.items()
            },
            openapi_extra={
                "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}
            },
        )(endpoint)
        self.paths.append(path)
        self.models.append(takes)


def _refusal(error: ValidationError) -> ApiError:
    first = error.errors(include_input=False)[0]
    field, message = str(first["loc"][0]) if first["loc"] else None, first["msg"]
    if field == "input" and first["type"] != "missing":  # pydantic's message is about one of four forms
        message = "Input should be a text or a list of texts, and the list not empty"
    return ApiError(400, "invalid_request", f"{field or 'The body'}: {message}.", field)


def _add_embedding(routes: _Routes, service: Service, name: str) -> None:
    spec, default_role = service.spec, service.config.default_input_type

    @cache
    def warn_once() -> None:
        if spec.query_prefix != spec.passage_prefix or service.backend.two_towers:
            log.warning(
                "A request named no input_type, so it was embedded as a %s. This model treats queries and "
                "passages differently: send queries to /query/v1, or with the model name %s-query.",
                default_role,
                name,
            )

    def role_of(input_type: str | None, model: str | None, in_url: Role | None) -> Role:
        if input_type:
            return "query" if input_type.endswith("query") else "passage"
        named = next(
            (role for role in _ROLES if model != name and (model or "").endswith(f"-{role}")), in_url
        )
        if named is None:
            warn_once()
        return named or default_role

    async def vectors_of(
        texts: list[str],
        role: Role,
        truncate: protocol.Truncate | None,
        size: int | None,
        modality: protocol.Modality | list[protocol.Modality] | None = None,
    ) -> tuple[np.ndarray, int]:
        if size and size > service.backend.dimension:
            message = f"dimensions must be from 1 to {service.backend.dimension}."
            raise ApiError(400, "invalid_request", message, "dimensions")
        service.check_count(len(texts))
        parts = split_inputs(texts, modality, service.reads_images)
        passages = service.passages(parts)
        if role == "query" and any(url for _, url in parts):
            message = "An image can only be a passage. Set input_type to passage."
            raise ApiError(400, "invalid_request", message, "input_type")
        vectors, tokens = await service.embed(passages, role, truncate)
        if size and size < vectors.shape[1]:
            vectors = shortened(vectors, size, spec.l2_normalize)
        return vectors, tokens

    def embeddings(in_url: Role | None) -> Callable[[protocol.EmbeddingRequest], Awaitable[Any]]:
        async def answer(body: protocol.EmbeddingRequest) -> Any:
            texts: Any = [body.input] if isinstance(body.input, str) else body.input
            if not isinstance(texts[0], str):
                texts = service.decode([texts] if isinstance(texts[0], int) else texts)
            role = role_of(body.input_type, body.model, in_url)
            vectors, tokens = await vectors_of(texts, role, body.truncate, body.dimensions, body.modality)
            kind = body.embedding_type or "float"
            # OpenAI's SDK asks for base64 unbidden and reads it as floats, so whole numbers go as lists.
            packed = body.encoding_format == "base64" and kind == "float"
            data = [
                {
                    "object": "embedding",
                    "index": index,
                    "embedding": protocol.as_base64(row) if packed else row,
                }
                for index, row in enumerate(as_type(vectors, kind))
            ]
            return {"object": "list", "data": data, "model": body.model or name, "usage": _usage(tokens)}

        return answer

    async def embed(body: protocol.EmbedRequest) -> Any:
        role = role_of(body.input_type, body.model, None)
        vectors, _ = await vectors_of(body.texts, role, body.truncate, body.output_dimension)
        kinds: set[EmbeddingType] = set(body.embedding_types or ["float"])
        return {
            "id": uuid.uuid4().hex,
            "embeddings": {kind: as_type(vectors, kind) for kind in kinds},
        }

    for role in (None, *_ROLES):
        path = f"/{role}/v1/embeddings" if role else "/v1/embeddings"
        routes.add(path, protocol.EmbeddingRequest, protocol.EmbeddingResponse, embeddings(role))
    routes.add("/v2/embed", protocol.EmbedRequest, protocol.EmbedResponse, embed)


def _add_ranking(routes: _Routes, service: Service, name: str) -> None:
    async def ranking(body: protocol.RankingRequest) -> Any:
        passages = service.passages([(each.text or "", each.image) for each in body.passages])
        scores, tokens = await service.score(body.query.text, passages, body.truncate)
        rankings = [{"index": index, "logit": scores[index]} for index in _best_first(scores)]
        return {"rankings": rankings, "usage": _usage(tokens)}

    async def rerank(body: protocol.RerankRequest) -> Any:
        texts = [each if isinstance(each, str) else each.text for each in body.documents]
        scores, tokens = await service.score(body.query, texts, None)
        chances = np.exp(-np.logaddexp(0, -scores.astype(np.float64)))
        results = [
            {"index": index, "relevance_score": chances[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in _best_first(scores)[: body.top_n]
        ]
        return {
            "id": uuid.uuid4().hex,
            "model": body.model or name,
            "results": results,
            "usage": _usage(tokens),
        }

    routes.add("/v1/ranking", protocol.RankingRequest, protocol.RankingResponse, ranking)
    for path in ("/v1/rerank", "/v2/rerank"):
        routes.add(path, protocol.RerankRequest, protocol.RerankResponse, rerank)


def _add_status(app: FastAPI, service: Service, name: str) -> None:
    async def health() -> dict[str, Any]:
        return {"object": "health.response", "message": "ready", "ready": True, "live": True}

    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    for path in HEALTH_PATHS:
        app.get(path)(health)
    for path in ("/v1/metrics", "/metrics"):
        app.get(path, response_class=Response, responses={200: {"content": {"text/plain": {}}}})(metrics)

    async def models() -> dict[str, Any]:
        model = {"id": name, "object": "model", "created": 0, "owned_by": "embedsmith"}
        details = {
            "kind": service.spec.kind,
            "backend": service.backend.name,
            "dimensions": service.backend.dimension,
            "modalities": ["text", *["image", "text_image"] * service.reads_images],
            "max_model_len": service.max_length("passage"),
        }
        return {"object": "list", "data": [model | details]}

    for prefix in ("", *(f"/{role}" for role in _ROLES if service.spec.kind == "embedder")):
        app.get(f"{prefix}/v1/models")(models)

    @app.get("/v1/version")
    async def version() -> dict[str, str]:
        return {"release": __version__, "api": "1"}


def _best_first(scores: np.ndarray) -> list[int]:
    return np.argsort(-scores, kind="stable").tolist()


def _usage(tokens: int) -> dict[str, int]:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
