"""Evaluating a live endpoint, and whether its metrics drift from the checkpoint's."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from embedsmith.addresses import is_local
from embedsmith.errors import UserError, masked_urls
from embedsmith.formats.images import as_data_url
from embedsmith.progress import progress
from embedsmith.records import Collection, ImagePassage, Role, text_of
from embedsmith.settings import Settings, Url, split_endpoint

if TYPE_CHECKING:
    import numpy as np

    from embedsmith.evaluate.metrics import Run
    from embedsmith.search.windows import Windows

T = TypeVar("T")

_TRIES = 6
_FIRST_DELAY = 0.25
_REQUESTS_AT_ONCE = 4


class EndpointSettings(Settings):
    eval_nim: bool = False
    """Also evaluate the server at nim_url, which is sent the test set's texts."""
    nim_url: Url = "http://localhost:8000"
    """The address of that server: ours, NIM, vLLM or any with OpenAI's protocol."""
    nim_model: str | None = None
    """The model to ask for. Default: the first that the server lists."""
    nim_api_key_env: str | None = None
    """The variable that holds the server's API key."""
    embedding_api_backend: Literal["nim", "vllm", "openai"] = "nim"
    """The protocol. With openai, prefixes are added here; with the other two, the server adds them."""
    nim_batch_size: PositiveInt = 32
    """Texts in each request."""
    nim_timeout: PositiveFloat = 60
    """Seconds to wait for an answer."""
    nim_truncate: Literal["NONE", "END"] = "END"
    """Whether the server is asked to cut long texts."""
    nim_invalid_embedding_retries: NonNegativeInt = 32
    """How often a text is sent again when its vector is null or not finite."""
    nim_embedding_dimension: PositiveInt | None = None
    """The length that the vectors must have."""
    nim_metric_tolerance: NonNegativeFloat = 0.01
    """The change in nDCG or Recall, at k of 5 and more, that counts as drift."""
    nim_metric_low_k_tolerance: NonNegativeFloat = 0.03
    """The same at k below 5."""
    fail_on_nim_metric_drift: bool | None = None
    """Fail on drift, once the results are saved. Default: only for a reranker."""

    @field_validator("nim_url")
    @classmethod
    def _plain_address(cls, url: str) -> str:
        split_endpoint(url, "http://localhost:8000", "the variable that nim_api_key_env names")
        return url.rstrip("/").removesuffix("/v1")


class Endpoint:
    """A server that has answered one small request, so that a wrong address is found before any long work."""

    def __init__(
        self, settings: EndpointSettings, kind: str, prefixes: Mapping[Role, str] | None = None
    ) -> None:
        import httpx

        self.settings, self.name, self._prefixes = settings, settings.embedding_api_backend, prefixes or {}
        self._key = os.environ.get(settings.nim_api_key_env or "", "").strip()
        if settings.nim_api_key_env and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise UserError("The variable that nim_api_key_env names holds no usable key. Put the key in it.")
        self._client = httpx.Client(
            base_url=settings.nim_url,
            headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
            timeout=settings.nim_timeout,
            trust_env=not is_local(settings.nim_url),
        )
        self._width, self._retried = settings.nim_embedding_dimension, list[str]()
        self.model = settings.nim_model or self._call(
            "/v1/models", None, lambda answer: answer["data"][0]["id"]
        )
        if kind == "embedder":
            self._vectors(["ready?"], "query")
        else:
            self._scores("ready?", ["ready."])

    def close(self) -> None:
        self._client.close()

    def search(self, collection: Collection, windows: "Windows", depth: int) -> "Run":
        import numpy as np

        from embedsmith.evaluate.runs import dense_run

        def embed(texts: Sequence[str], role: Role) -> np.ndarray:
            return np.concatenate(self._each([(role, texts)], lambda _, some: self._vectors(some, role)))

        passages = embed(windows.texts, "passage")
        queries = embed(list(collection.queries.values()), "query")
        return dense_run(list(collection.queries), queries, windows.owners, passages, depth)

    def rerank(self, collection: Collection, candidates: "Run", text: Callable[[str, str], str]) -> "Run":
        """`text` gives what is read of a passage, from the query's id and its own."""
        groups = [
            (collection.queries[query], [text(query, key) for key in hits])
            for query, hits in candidates.items()
        ]
        scores = (score for some in self._each(groups, self._scores) for score in some)
        return {query: {key: next(scores) for key in hits} for query, hits in candidates.items()}

    def metadata(self, results: Mapping[str, Any], kind: str) -> dict[str, Any]:
        """What NVIDIA's eval_results.json says of an endpoint."""
        diagnostics = {
            "api_backend": self.name,
            "requested_model": self.model,
            "embedding_dimension": self._width,
            "invalid_embedding_retry_requests": len(self._retried),
        }
        checkpoint = results.get("finetuned") or results.get("base")
        return {
            "nim_url": masked_urls(self.settings.nim_url),
            "nim_model": self.model,
            "embedding_api_backend": self.name,
            f"{self.name}_diagnostics": diagnostics,
            f"{self.name}_metric_comparison": checkpoint
            and compare_metrics(checkpoint, results[self.name], self.settings, kind),
        }

    def _each(
        self, groups: Sequence[tuple[str, Sequence[str]]], ask: Callable[[str, list[str]], T]
    ) -> list[T]:
        size = self.settings.nim_batch_size
        batches = [(head, texts, at) for head, texts in groups for at in range(0, len(texts), size)]

        def answer(batch: tuple[str, Sequence[str], int]) -> tuple[T, int]:
            head, texts, at = batch
            some = list(texts[at : at + size])
            return ask(head, some), len(some)

        total, answers = sum(len(texts) for _, texts in groups), []
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool, progress("Asking the endpoint", total) as advance:
            for each, count in pool.map(answer, batches):
                answers.append(each)
                advance(count)
        return answers

    def _vectors(self, texts: list[str], role: Role) -> "np.ndarray":
        import numpy as np

        rows = self._embed(texts, role)
        for index, text in enumerate(texts):
            for tries_left in range(self.settings.nim_invalid_embedding_retries, -1, -1):
                if rows[index].ndim == 1 and rows[index].size and np.isfinite(rows[index]).all():
                    break
                if not tries_left:
                    raise UserError(
                        f"{self.settings.nim_url} keeps giving a null or non-finite vector for a text."
                    )
                self._retried.append(role)
                (rows[index],) = self._embed([text], role)
            self._width = self._width or len(rows[index])
            if len(rows[index]) != self._width:
                raise UserError(
                    f"{self.settings.nim_url} gave a vector of length {len(rows[index])}, not {self._width}. "
                    "Check which model it serves, and nim_embedding_dimension."
                )
        return np.stack(rows)

    def _embed(self, texts: list[str], role: Role) -> "list[np.ndarray]":
        import numpy as np

        def read(answer: Any) -> list[np.ndarray]:
            if answer.get("model", self.model) != self.model:
                raise ValueError(f"it answered as the model {answer['model']!r}")
            if self.name == "vllm":
                rows = answer["embeddings"]["float"]
            else:
                rows = [item["embedding"] for item in _in_order(answer["data"], len(texts))]
            return [np.array(row, np.float32) for row, _ in zip(rows, texts, strict=True)]

        body: dict[str, Any] = {"model": self.model}
        texts = [_inline(text) for text in texts]
        if self.name == "openai":
            prefixed = [self._prefixes.get(role, "") + text for text in texts]
            return self._call("/v1/embeddings", body | {"input": prefixed}, read)
        body["truncate"] = self.settings.nim_truncate
        if self.name == "nim":
            return self._call("/v1/embeddings", body | {"input": texts, "input_type": role}, read)
        body |= {"input_type": "query" if role == "query" else "document", "embedding_types": ["float"]}
        return self._call("/v2/embed", body | {"texts": texts}, read)

    def _scores(self, query: str, passages: list[str]) -> list[float]:
        import numpy as np

        body: dict[str, Any] = {"model": self.model}
        if self.name == "nim":
            path, listing, field = "/v1/ranking", "rankings", "logit"
            texts = [{"text": text_of(each), **_image(each)} for each in passages]
            body |= {"query": {"text": query}, "passages": texts, "truncate": self.settings.nim_truncate}
        elif any(isinstance(each, ImagePassage) for each in passages):
            raise UserError("/v1/rerank takes no images. Set embedding_api_backend=nim.")
        else:
            path, listing, field = "/v1/rerank", "results", "relevance_score"
            body |= {"query": query, "documents": passages}

        def read(answer: Any) -> list[float]:
            scores = [float(item[field]) for item in _in_order(answer[listing], len(passages))]
            return np.asarray_chkfinite(scores).tolist()

        return self._call(path, body, read)

    def _call(self, path: str, body: object, read: Callable[[Any], T]) -> T:
        import httpx

        url = self.settings.nim_url + path
        for attempt in range(_TRIES):
            try:
                response = self._client.request("POST" if body else "GET", path, json=body)
            except (httpx.ConnectError, httpx.TimeoutException) as error:
                raise UserError(
                    f"No answer from {url} ({error}). Start the server, or change nim_url or nim_timeout."
                ) from None
            except httpx.TransportError as error:
                problem = f"broke the connection ({error})"
            else:
                if response.status_code == 200:
                    try:
                        return read(response.json())
                    except (ValueError, LookupError, TypeError, AttributeError) as error:
                        problem = f"gave an answer that cannot be used ({error!r})"
                        break
                text = response.text.replace(self._key, "***") if self._key else response.text
                problem = f"answered {response.status_code}: {text[:300]}"
                if response.status_code not in (429, 502, 503, 504):
                    break
            time.sleep(_FIRST_DELAY * 2**attempt)
        raise UserError(f"{url} {problem}. Check nim_model, embedding_api_backend and nim_api_key_env.")


def _image(passage: str) -> dict[str, str]:
    return {"image": as_data_url(passage.read())} if isinstance(passage, ImagePassage) else {}


def _inline(passage: str) -> str:
    """An image follows its text, as a data URL."""
    return " ".join(filter(None, [text_of(passage), *_image(passage).values()]))


def _in_order(items: list[Any], count: int) -> list[Any]:
    ordered = sorted(items, key=lambda item: item["index"])
    if [item["index"] for item in ordered] != list(range(count)):
        raise ValueError(f"its indices are not 0 to {count - 1}")
    return ordered


def compare_metrics(
    checkpoint: Mapping[str, Any], served: Mapping[str, Any], settings: EndpointSettings, kind: str
) -> dict[str, Any]:
    deltas: dict[str, dict[str, Any]] = {"NDCG": {}, "Recall": {}}
    for family, rows in deltas.items():
        for metric, value in checkpoint[family].items():
            low_k = int(metric.partition("@")[2]) < 5
            tolerance = settings.nim_metric_low_k_tolerance if low_k else settings.nim_metric_tolerance
            delta = round(served[family][metric] - value, 5)
            rows[metric] = {
                "checkpoint": value,
                settings.embedding_api_backend: served[family][metric],
                "delta": delta,
                "tolerance": tolerance,
                "within_tolerance": abs(delta) <= tolerance,
            }
    fails = settings.fail_on_nim_metric_drift
    return {
        "kind": "aggregate_behavioral_metric_drift",
        "model_identity_proof": False,  # two models can score alike
        "within_tolerance": all(row["within_tolerance"] for rows in deltas.values() for row in rows.values()),
        "fail_on_drift": kind == "reranker" if fails is None else fails,
        "deltas": deltas,
    }


def drift_verdict(metadata: Mapping[str, Any]) -> str:
    """One sentence on the endpoint of a result."""
    if not (comparison := _comparison(metadata)):
        return "No checkpoint was evaluated, so the endpoint's drift is unknown."
    drifted = [
        f"{metric} {row['delta']:+.3f} (allowed: {row['tolerance']})"
        for rows in comparison["deltas"].values()
        for metric, row in rows.items()
        if not row["within_tolerance"]
    ]
    if drifted:
        return f"The endpoint drifts from the checkpoint: {', '.join(drifted)}."
    return "The endpoint's nDCG and Recall are within tolerance of the checkpoint's."


def fail_on_drift(metadata: Mapping[str, Any], saved: object) -> None:
    if (
        (comparison := _comparison(metadata))
        and comparison["fail_on_drift"]
        and not comparison["within_tolerance"]
    ):
        raise UserError(f"{drift_verdict(metadata)} The results are in {saved}. Check what the server runs.")


def _comparison(metadata: Mapping[str, Any]) -> Any:
    return metadata.get(f"{metadata.get('embedding_api_backend')}_metric_comparison")
