"""Typed settings: their base classes, and those that several stages share."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import SplitResult, urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    PlainSerializer,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from embedsmith.errors import UserError, did_you_mean, masked_urls
from embedsmith.layout import Layout

DEFAULT_EMBEDDER = "ibm-granite/granite-embedding-small-english-r2"
GPU_EMBEDDER = "ibm-granite/granite-embedding-english-r2"  # the same tokenizer, so the same chunks
DEFAULT_RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
DEFAULT_MODELS = {"embedder": DEFAULT_EMBEDDER, "reranker": DEFAULT_RERANKER}

_NAMES_A_KEY = re.compile(
    r"((^|api.?|access.?|auth.?)(key|token)|secret|password|authorization)$", re.IGNORECASE
)


def _masked(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: "***" if _NAMES_A_KEY.search(str(key)) else _masked(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_masked(each) for each in value]
    return masked_urls(value) if isinstance(value, str) else value


def _expanded(path: Path) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111  (pathlib's fails on "~$a.csv")


LocalPath = Annotated[Path, AfterValidator(_expanded)]
# Wherever settings are shown or stored, these two lose any key.
Url = Annotated[str, PlainSerializer(_masked, when_used="json")]
FreeForm = Annotated[dict[str, Any], PlainSerializer(_masked, when_used="json")]


def split_endpoint(url: str, example: str, place_for_key: str) -> SplitResult:
    """For a validator. The message does not repeat a bad address, which may hold a password."""
    if re.search(r"[?#]|(?<!/)@", url):
        raise ValueError(f"the endpoint may hold no user name or query; put the key in {place_for_key}")
    with suppress(ValueError):
        parts = urlsplit(url.strip())
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return parts
    raise ValueError(f"write the endpoint as in {example}")


def default_model(kind: str, device: str | None) -> str:
    """The model that is tuned when none is named. NVIDIA's driver tells of a GPU without loading torch."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and Path("/dev/nvidiactl").exists()
    on_gpu = device.startswith("cuda") if device else visible
    return GPU_EMBEDDER if kind == "embedder" and on_gpu else DEFAULT_MODELS[kind]


class Settings(BaseModel):
    """The docstring under a field is its help text."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        coerce_numbers_to_str=True,
        allow_inf_nan=False,
        protected_namespaces=(),
        defer_build=True,
    )

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, with errors in the user's words."""
        for key in values:
            if key not in cls.model_fields:
                raise UserError(f"Unknown setting '{key}'.{did_you_mean(str(key), cls.model_fields)}")
        try:
            return cls.model_validate({key: _plain(value) for key, value in values.items()})
        except ValidationError as error:
            first = error.errors()[0]
            key = f"Setting '{first['loc'][0]}': " if first["loc"] else ""
            raise UserError(f"{key}{first['msg'].removeprefix('Value error, ')}.") from None

    def identity(self, *ignored: str) -> dict[str, Any]:
        """The settings as part of a fingerprint, less those that cannot change the result."""
        return self.model_dump(mode="json", exclude={"artifact_root", "overwrite", *ignored})


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, Path) else value


class StageSettings(Settings):
    artifact_root: LocalPath = Path("output/embed")
    """The folder under which the stages find and leave their files."""
    overwrite: bool = False
    """Replace output files that embedsmith did not write, or that were edited since."""

    @property
    def layout(self) -> Layout:
        return Layout(self.artifact_root)


class LoadSettings(Settings):
    """How a model is run."""

    device: str | None = None
    """A torch device such as cpu or cuda:1. Default: CUDA if there is one."""
    trust_remote_code: bool = False
    """Run Python code that comes with a model. Off, such a model is refused."""
    attn_implementation: Literal["sdpa", "eager", "flash_attention_2", "flash_attention_3"] | None = None
    """Accepted from NVIDIA's configs and ignored: the fastest kernel that gives right results is used."""


class SpecSettings(Settings):
    """Changes to what the model's own folder says. Unset, the folder decides."""

    query_prefix: str | None = None
    """Text put directly before each query. Default: the model's own."""
    passage_prefix: str | None = None
    """Text put directly before each passage. Default: the model's own."""
    query_max_length: PositiveInt | None = None
    """Tokens read of a query. Default: the model's own."""
    passage_max_length: PositiveInt | None = None
    """Tokens read of a passage. Default: the model's own."""
    pooling: (
        Literal["avg", "mean", "cls", "last", "max", "weighted_avg", "colbert", "multi_vector"] | None
    ) = None
    """How token states become one vector; colbert keeps them all. Default: the model's own, else avg."""
    l2_normalize: bool | None = None
    """Scale vectors to length 1. Default: the model's own, else true."""
    add_bos_token: bool | None = None
    """Force the start token onto each text."""
    add_eos_token: bool | None = None
    """Force the end token onto each text."""
    is_causal: bool | None = None
    """Whether a decoder's tokens see only earlier ones. Default: the model's own."""
    use_text_in_document: bool | None = None
    """Read the text that comes with an image too. Default: the model's own, else true."""
    max_input_tiles: PositiveInt | None = None
    """The most tiles that llama_nemotron_vl cuts an image into. Default: the model's own."""
    image_longest_edge: PositiveInt | None = None
    """Scale larger images down to this many pixels. Default: the model's own."""

    def spec_changes(self) -> dict[str, Any]:
        """Keyword arguments for `Embedder.load`."""
        return self.model_dump(include=set(SpecSettings.model_fields), exclude_none=True)


class PairSettings(Settings):
    """Changes to what a reranker's own folder says."""

    prompt_template: str | None = None
    """Rerankers: the pair as one text, with {query} and {passage}. Default: the model's own."""
    rerank_max_length: PositiveInt | None = None
    """Rerankers: tokens read of a pair. Default: the model's own."""
    score_temperature: PositiveFloat | None = None
    """Rerankers built on a decoder: divides the scores, in the saved model too."""

    def pair_changes(self) -> dict[str, Any]:
        """Keyword arguments for `Reranker.load`."""
        changes = self.model_dump(include=set(PairSettings.model_fields), exclude_none=True)
        return {key.replace("rerank_", "passage_"): value for key, value in changes.items()}
