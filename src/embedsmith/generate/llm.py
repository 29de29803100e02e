"""What a call to a language model is, and which model each step uses."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from embedsmith.errors import UserError
from embedsmith.generate.config import Provider, SdgConfig, checked_url
from embedsmith.models.source import model_digest

NVIDIA_URL = "https://integrate.api.nvidia.com/v1"


@dataclass(frozen=True)
class Request:
    prompt: str
    max_tokens: int
    temperature: float
    seed: int
    schema: dict[str, Any] | None = None
    attempt: int = 0


class Reply(NamedTuple):
    text: str
    reasoning: str = ""
    cut_off: bool = False
    prompt_tokens: int = 0
    completion_tokens: int = 0


class CallFailed(Exception):
    """A call that got no reply, even when repeated. The run goes on without it."""


class Backend(Protocol):
    async def chat(self, model: str, request: Request) -> Reply: ...


class Model(NamedTuple):
    name: str
    """Empty for the one model that an endpoint serves."""
    url: str | None
    """None for a model run in this process."""

    def identity(self) -> list[str]:
        return [self.name, self.url] if self.url else [model_digest(self.name)]


class Models(NamedTuple):
    writer: Model
    extractor: Model
    judge: Model
    embedder: Model


def estimate_tokens(text: str) -> int:
    """Slightly above what current tokenizers make of prose in most scripts."""
    return len(text.encode()) // 4 + 1


def choose_models(config: SdgConfig) -> Models:
    name = config.qa_generation_model or ""
    place: Provider = config.qa_generation_provider or ("nvidia" if _named_url(config) else "local")
    if name.startswith("nvidia/") and not config.qa_generation_provider and place == "local":
        raise UserError(
            f"'{name}' could be on NVIDIA's hosted service or on the Hub. Set qa_generation_provider=nvidia "
            "to send the documents to NVIDIA, or qa_generation_provider=local to run it here."
        )

    def model(name: str, provider: Provider | None) -> Model:
        if (provider or place) == "nvidia":
            return Model(name, _url(config, name))
        if not name:
            raise UserError("Name the model to run in this process with qa_generation_model=.")
        try:
            model_digest(name)
        except UserError as error:
            raise UserError(
                f"{error} If a server runs it, name that with nvidia_api_base_url=; for NVIDIA's hosted "
                "service, set qa_generation_provider=nvidia."
            ) from None
        return Model(name, None)

    base = Model(config.base_model, None)
    return Models(
        model(name, place),
        model(config.artifact_extraction_model or name, config.artifact_extraction_provider),
        model(config.quality_judge_model or name, config.quality_judge_provider),
        model(config.embed_model, config.embed_provider) if config.embed_model else base,
    )


def api_key(config: SdgConfig) -> str:
    given = config.nvidia_api_key.get_secret_value() if config.nvidia_api_key else ""
    key = (given or os.environ.get("NVIDIA_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise UserError("The API key holds a line break or another character that no key has. Copy it again.")
    return key


def _named_url(config: SdgConfig) -> str | None:
    if config.nvidia_api_base_url or not os.environ.get("NVIDIA_API_BASE_URL"):
        return config.nvidia_api_base_url
    try:
        return checked_url(os.environ["NVIDIA_API_BASE_URL"])
    except ValueError as error:
        raise UserError(f"NVIDIA_API_BASE_URL: {error}.") from None


def _url(config: SdgConfig, name: str) -> str:
    url = _named_url(config) or NVIDIA_URL
    if url == NVIDIA_URL and not api_key(config) and not config.dry_run:
        raise UserError(
            f"NVIDIA's hosted service needs a key to run '{name}': set NVIDIA_API_KEY. To keep the documents "
            "here, name your own server with nvidia_api_base_url=, or set qa_generation_provider=local."
        )
    return url
