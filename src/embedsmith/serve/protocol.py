"""The requests and answers of OpenAI's, NIM's, Cohere's and Jina's protocols. Unknown fields are ignored."""

import base64
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StringConstraints, model_validator

from embedsmith.search.compact import EmbeddingType

Truncate = Literal["NONE", "START", "END"]
Modality = Literal["text", "image", "text_image"]
InputType = Literal["query", "passage", "document", "search_query", "search_document"]
Name = Annotated[str, StringConstraints(max_length=512)]
# Without fail_fast, a list of a million wrong items would make a million errors.
_Some = Field(min_length=1, fail_fast=True)


class ApiError(Exception):
    """An answer other than 200. The message never repeats a text of the request."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.param = status, code, message, param

    def body(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error"}
        kind = kinds.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}


class Message(BaseModel):
    model_config = ConfigDict(strict=True, use_attribute_docstrings=True)


class EmbeddingRequest(Message):
    input: (
        str
        | Annotated[list[str], _Some]
        | Annotated[list[int], _Some]
        | Annotated[list[Annotated[list[int], _Some]], _Some]
    )
    """Texts or images as data URLs. Token ids are refused unless the server was told whose they are."""
    model: Name | None = None
    """Any name. The ending -query or -passage stands in for input_type."""
    input_type: InputType | None = None
    truncate: Truncate | None = None
    """The end at which a long text is cut. NONE refuses it."""
    dimensions: PositiveInt | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embedding_type: EmbeddingType | None = None
    modality: Modality | Annotated[list[Modality], _Some] | None = None
    """For all inputs or for each. Default: an input that holds an image's data URL is an image."""


class EmbedRequest(Message):
    """Cohere's form, which vLLM serves too."""

    texts: Annotated[list[str], _Some]
    model: Name | None = None
    input_type: InputType | None = None
    truncate: Truncate | None = None
    output_dimension: PositiveInt | None = None
    embedding_types: Annotated[list[EmbeddingType], _Some] | None = None


class Text(Message):
    text: str


class Passage(Message):
    text: str | None = None
    image: str | None = None
    """A data URL."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.text is None and self.image is None:
            raise ValueError("a passage needs a text or an image")
        return self


class RankingRequest(Message):
    query: Text
    passages: Annotated[list[Passage], _Some]
    model: Name | None = None
    truncate: Literal["NONE", "END"] | None = None


class RerankRequest(Message):
    query: str
    documents: Annotated[list[str | Text], _Some]
    model: Name | None = None
    top_n: PositiveInt | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: PositiveInt | None = None
    """Accepted and ignored: a pair is cut to the length that the model reads."""


class Usage(Message):
    prompt_tokens: int
    total_tokens: int


class Embedding(Message):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingResponse(Message):
    object: Literal["list"]
    data: list[Embedding]
    model: str
    usage: Usage


class EmbedResponse(Message):
    id: str
    embeddings: dict[str, list[list[float]]]


class Ranking(Message):
    index: int
    logit: float


class RankingResponse(Message):
    rankings: list[Ranking]
    usage: Usage


class RerankResult(Message):
    index: int
    relevance_score: float
    """The sigmoid of the model's score."""
    document: Text | None = None


class RerankResponse(Message):
    id: str
    model: str
    results: list[RerankResult]
    usage: Usage


class ErrorDetail(Message):
    message: str
    type: str
    param: str | None
    code: str


class ErrorResponse(Message):
    error: ErrorDetail


def as_base64(row: np.ndarray) -> str:
    return base64.b64encode(row.tobytes()).decode()
