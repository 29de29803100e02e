"""The profiles and keys of NVIDIA's Nemotron recipes, in our terms."""

import os
from pathlib import Path
from typing import Any, Literal

from embedsmith.errors import UserError

_EMBEDDER = "nvidia/llama-nemotron-embed-1b-v2"
_RERANKER = "nvidia/llama-nemotron-rerank-1b-v2"

# These choose a kernel, a batch for inference or a moment to save, so no result depends on them.
_INCIDENTAL = {
    "finetune": {"optimizer_backend", "flash_adamw_master_weight_bits", "auto_scale_checkpoint_intervals"},
    "eval": {"batch_size", "corpus_chunk_size", "retrieval_batch_size", "use_data_parallel"},
}
_TRANSLATED = {
    "finetune": {"num_labels", "allow_untrusted_remote_code"},
    "eval": {"max_length", "normalize", "retrieval_normalize", "allow_untrusted_remote_code"},
}
_WANDB_ARGUMENTS = ("project", "entity", "name", "group", "job_type", "dir", "tags")


def profile(name: str, kind: Literal["embedder", "reranker"]) -> dict[str, Any] | None:
    """A built-in profile, or None: settings for all stages, and under a stage's name its own."""
    if name != "llama":
        return {} if name == "default" else None
    prefixes = {"query_prefix": "query: ", "passage_prefix": "passage: "}
    lengths = {"query_max_length": 512, "passage_max_length": 512}
    # global_batch_size is left out: unset, it is their 128, scaled down for a small set as they scale it.
    groups = {
        "batching": "groups",
        "local_batch_size": 4,
        "train_n_passages": 5,
        "num_epochs": 3,
        "lr_decay_style": "cosine",
        "weight_decay": 0.01,
        "pooling": "avg",
        "checkpoint_every_steps": 100,
        "strategy": "fsdp2",
    }
    mining = lengths | {"hard_negatives_to_mine": 5, "hard_neg_margin": 0.95}
    if kind == "embedder":
        finetune = {"learning_rate": 1e-5, "lr_warmup_steps": 5, "temperature": 0.02, "l2_normalize": True}
        return {
            "base_model": _EMBEDDER,
            **prefixes,
            "prep": mining,
            "finetune": groups | lengths | finetune,
            "eval": {"max_length": 512},
        }
    pairs = {
        "learning_rate": 3e-6,
        "lr_warmup_steps": 100,
        "score_temperature": 1.0,
        "rerank_max_length": 512,
        "prompt_template": "question:{query} \n \n passage:{passage}",
    }
    return {
        "base_model": _RERANKER,
        "retrieval_model": _EMBEDDER,
        "top_k": 100,
        **prefixes,
        "sdg": {"base_model": _EMBEDDER},
        "prep": {"base_model": _EMBEDDER, **mining},
        "finetune": groups | pairs,
        "eval": lengths | {"max_length": 512},
    }


def their_keys(stage: str) -> set[str]:
    """The keys that `translate` takes for `stage`, beside that stage's own settings."""
    return {"run"} | _INCIDENTAL.get(stage, set()) | _TRANSLATED.get(stage, set())


def translate(stage: str, values: dict[str, Any]) -> dict[str, Any]:
    """`values` with Nemotron's keys renamed or dropped. `values["kind"]` tells a reranker's stage."""
    theirs = {key: value for key, value in values.items() if key in their_keys(stage)}
    ours = {key: value for key, value in values.items() if key not in theirs}
    if str(theirs.get("num_labels", 1)) != "1":
        raise UserError("num_labels must be 1: a reranker gives each pair one score.")
    if "max_length" in theirs:
        reranks = values.get("kind") == "reranker"
        lengths = ["rerank_max_length"] if reranks else ["query_max_length", "passage_max_length"]
        ours = dict.fromkeys(lengths, theirs["max_length"]) | ours
    for key in theirs.keys() & {"normalize", "retrieval_normalize"}:
        ours.setdefault("l2_normalize", theirs[key])
    if "allow_untrusted_remote_code" in theirs:
        ours["trust_remote_code"] = _trusted(values)
    if stage == "finetune" and os.environ.get("WANDB_ENABLED", "").lower() in ("1", "true", "yes", "on"):
        ours["wandb"] = _wandb_from_environment() | (values.get("wandb") or {})
    return ours


def _trusted(values: dict[str, Any]) -> Any:
    """With the key off, their recipe runs only the code of local models and of NVIDIA's own."""
    if values["allow_untrusted_remote_code"] is True:
        return values.get("trust_remote_code", True)
    keys = ("base_model", "retrieval_model", "finetuned_model_path")
    models = [str(values[key]) for key in keys if values.get(key)]
    known = all(model.startswith("nvidia/") or Path(model).expanduser().exists() for model in models)
    return known and values.get("trust_remote_code", False)


def _wandb_from_environment() -> dict[str, Any]:
    found: dict[str, Any] = {name: os.environ.get(f"WANDB_{name.upper()}") for name in _WANDB_ARGUMENTS}
    found["tags"] = [tag.strip() for tag in (found["tags"] or "").split(",") if tag.strip()]
    return {"project": "embedsmith"} | {name: value for name, value in found.items() if value}
