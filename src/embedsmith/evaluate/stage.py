"""The eval stage: base, tuned, BM25 and hybrid on a BEIR folder; for rerankers, over a frozen first stage."""

import json
import logging
import uuid
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from embedsmith import distributed
from embedsmith.artifacts import Output, Summary
from embedsmith.errors import UserError
from embedsmith.evaluate.endpoint import Endpoint, EndpointSettings, fail_on_drift
from embedsmith.formats.beir import collection_files, read_collection
from embedsmith.formats.hub import local_path
from embedsmith.hashing import digest, fingerprint
from embedsmith.models.source import model_digest, resolve_model
from embedsmith.records import Role
from embedsmith.search.windows import LongDocuments
from embedsmith.settings import (
    DEFAULT_MODELS,
    LoadSettings,
    LocalPath,
    PairSettings,
    SpecSettings,
    StageSettings,
)
from embedsmith.storage import write_json

log = logging.getLogger(__name__)

RESULTS = "eval_results.json"
REPORT = "report.html"

Systems = dict[str, tuple[str, dict[str, Any]]]  # a section's name, its model, and how that is loaded


class EvalConfig(StageSettings, LoadSettings, SpecSettings, PairSettings, EndpointSettings):
    kind: Literal["embedder", "reranker"] = "embedder"
    """What is evaluated. The embed and rerank commands set it."""
    eval_data_path: str | None = None
    """A BEIR folder. Default: the test set that prep made."""
    eval_split: str = "test"
    """Which of the folder's qrels are used."""
    base_model: str | None = None
    """The model before tuning. Default: the one that finetune started from."""
    finetuned_model_path: str | None = None
    """The tuned model. Default: the one under artifact_root, if there is one."""
    eval_base: bool = True
    """Evaluate the base model."""
    eval_finetuned: bool = True
    """Evaluate the tuned model."""
    k_values: list[PositiveInt] = Field([1, 5, 10, 100], min_length=1)
    """The cut-offs of the metrics. For a reranker, those beyond top_k are left out."""
    ignore_identical_ids: bool = False
    """Drop a hit whose id is the query's own, for collections whose queries are also in the corpus."""
    long_documents: LongDocuments = "auto"
    """chunk scores a long passage by its best chunk; truncate by its start. auto chunks when over half of the
    corpus's text lies beyond the model's length, or beyond 512 tokens."""
    hybrid_weight: float | None = Field(None, ge=0, le=1)
    """BM25's share in hybrid search. Default: the one that finetune chose, else 0.5."""
    eval_compact: bool = True
    """Also score shorter, int8 and binary vectors."""
    eval_dims: list[PositiveInt] | None = None
    """The lengths of those vectors. Default: the Matryoshka sizes trained, else three halvings."""
    retrieval_model: str = DEFAULT_MODELS["embedder"]
    """Rerankers: the embedding model that finds the candidates."""
    top_k: PositiveInt | None = None
    """Rerankers: candidates for each query. Default: 100 on a GPU, 20 on a CPU."""
    report_examples: NonNegativeInt = 5
    """How many of the most helped and most hurt queries the report quotes. With 0 it holds no text."""
    output_dir: LocalPath | None = None
    """Where eval_results.json and report.html go. Default: artifact_root."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "embedder" and (self.pair_changes() or self.top_k):
            raise ValueError(
                "prompt_template, rerank_max_length, score_temperature and top_k are for rerankers"
            )
        if self.top_k and self.top_k < min(self.k_values):
            raise ValueError("top_k is below every one of k_values. Raise it")
        return self

    @property
    def output(self) -> Output:
        return Output(self.output_dir or self.artifact_root, "eval", [RESULTS, REPORT], self.overwrite)


def evaluate(config: EvalConfig) -> Summary:
    """Returns what eval_results.json holds."""
    data = config.eval_data_path or str(config.layout.eval_data)
    if not config.eval_data_path and not config.layout.eval_data.exists():
        raise UserError(
            f"There is no test set at {data}. Run prep, or name a BEIR folder with eval_data_path."
        )
    trained = Output(config.artifact_root, "finetune", []).summary() or {}
    systems = _systems(config, trained)
    if config.finetuned_model_path or "finetuned" not in systems:
        trained = {}  # it describes a model that is not evaluated
    digests = {name: model_digest(model) for name, (model, _) in systems.items()}
    if config.kind == "reranker":
        digests["retriever"] = model_digest(config.retrieval_model)
    files = collection_files(local_path(data), config.eval_split)
    digests["test_set"] = fingerprint([digest(file) for file in files])
    inputs = [
        config.identity("output_dir"),
        digests,
        {name: changes for name, (_, changes) in systems.items()},
        trained,
        uuid.uuid4() if config.eval_nim else None,  # what a server runs can change at any time
    ]

    def build(scratch: Path) -> Summary:
        from embedsmith.evaluate.measure import measure
        from embedsmith.report.history import given, read_history
        from embedsmith.report.page import render

        collection = read_collection(data, config.eval_split)
        with _endpoint(config, systems) as endpoint:
            results, examples = measure(config, systems, trained, collection, endpoint)
        models = {name: model for name, (model, _) in systems.items()}
        results["_metadata"] |= {
            "eval_data_path": data,
            "eval_split": config.eval_split,
            "ignore_identical_ids": config.ignore_identical_ids,
            "base_model": models.get("base"),
            "finetuned_model_path": models.get("finetuned"),
            "digests": digests,
        }
        if distributed.rank() == 0:
            write_json(scratch / RESULTS, results)
            page = render(results, examples, read_history(config.artifact_root, trained), given(config))
            (scratch / REPORT).write_text(page, encoding="utf-8")
        return {}

    config.output.produce(inputs, build, together=True)
    results = json.loads((config.output.folder / RESULTS).read_bytes())
    fail_on_drift(results["_metadata"], config.output.folder / RESULTS)
    return results


def _endpoint(config: EvalConfig, systems: Systems) -> AbstractContextManager[Endpoint | None]:
    from embedsmith.models.folder import read_spec

    if not config.eval_nim:
        return nullcontext()
    prefixes: dict[Role, str] = {"query": config.query_prefix or "", "passage": config.passage_prefix or ""}
    for model, changes in systems.values():
        spec = read_spec(resolve_model(model))
        if spec.changed(pooling=changes.get("pooling")).by_token:
            raise UserError(
                "eval_nim compares single vectors, and this model has one for each token. Turn it off."
            )
        prefixes = {role: changes.get(f"{role}_prefix", spec.prefix(role)) for role in prefixes}
    return closing(Endpoint(config, config.kind, prefixes))


def _systems(config: EvalConfig, trained: Summary) -> Systems:
    changes = config.spec_changes() if config.kind == "embedder" else config.pair_changes()
    systems: Systems = {}
    if config.eval_base:
        base = config.base_model or trained.get("base_model") or DEFAULT_MODELS[config.kind]
        as_trained = trained["model_changes"] if base == trained.get("base_model") else {}
        # A new scoring head is what training started from, so it is what the tuned model is compared with.
        systems["base"] = (
            base,
            as_trained | changes | ({"new_head": True} if base == trained.get("base_model") else {}),
        )
    if config.eval_finetuned and (config.finetuned_model_path or config.layout.model.exists() or not systems):
        systems["finetuned"] = config.finetuned_model_path or str(config.layout.model), changes
    elif config.eval_finetuned:
        log.warning(
            "There is no tuned model in %s, so the base model is evaluated alone.", config.artifact_root
        )
    return systems
