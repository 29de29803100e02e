"""What AutoModel decides from a model's own files, where our defaults would decide otherwise."""

import logging
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.models.folder import read_spec
from embedsmith.models.source import read_json, resolve_model
from embedsmith.train.config import TrainConfig

log = logging.getLogger(__name__)

_WITH_THEIR_HEAD = ("llama", "llama_bidirec", "mistral3", "mistral3_bidirec")


def with_model_defaults(config: TrainConfig) -> TrainConfig:
    """`config` with pooling, normalisation, attention and temperatures settled as AutoModel settles them."""
    folder = resolve_model(config.model)
    if "vision_config" not in read_json(folder / "config.json"):
        config = config.model_copy(update={"use_text_in_document": None})
    if config.kind == "reranker":
        return TrainConfig.of(config.model_dump() | _reranker(config, folder))
    changes = _embedder(config, folder)
    if config.teacher_model and config.teacher_options:
        saved = _text_config(resolve_model(config.teacher_model))
        causal = _first(config.teacher_options.is_causal, saved.get("is_causal"), False)
        changes["teacher_options"] = config.teacher_options.model_dump() | {"is_causal": causal}
    for role in ("query", "passage"):
        if getattr(config, f"{role}_prefix") is None:  # only a processor leaves them open
            prefix = getattr(read_spec(folder, "embedder"), f"{role}_prefix") or f"{role}: "
            for each in (changes, changes.get("teacher_options", {})):
                each[f"{role}_prefix"] = prefix
    return TrainConfig.of(config.model_dump() | changes)


def _text_config(folder: Path) -> dict[str, Any]:
    saved = read_json(folder / "config.json")
    return saved.get("text_config") or saved.get("llm_config") or saved


def _embedder(config: TrainConfig, folder: Path) -> dict[str, Any]:
    text, pooling = _text_config(folder), read_json(folder / "config.json").get("pooling")
    modules = {module["type"].rpartition(".")[2] for module in read_json(folder / "modules.json")}
    described = "Pooling" in modules
    changes: dict[str, Any] = {
        "is_causal": _first(config.is_causal, text.get("is_causal"), False),
        "pooling": config.pooling or (None if described else pooling or "avg"),
        "l2_normalize": _first(config.l2_normalize, "Normalize" in modules or not described),
    }
    if not changes["l2_normalize"]:
        if config.temperature not in (None, 1):
            log.warning("As in AutoModel, temperature is not used without model.l2_normalize.")
        changes["temperature"] = 1.0
    elif config.temperature == 1 and not config.distill_losses:
        log.warning("At temperature 1, AutoModel's default, cosines barely move the loss. 0.02 is usual.")
    unsaid = config.is_causal is None and "is_causal" not in text
    if unsaid and described and read_spec(folder, "embedder").pooling == "lasttoken":
        log.warning(
            "As in AutoModel, attention is bidirectional. If %s was trained as a causal model, "
            "set model.is_causal: true.",
            config.model,
        )
    return changes


def _reranker(config: TrainConfig, folder: Path) -> dict[str, Any]:
    text = _text_config(folder)
    family = (text if config.extract_submodel else read_json(folder / "config.json")).get("model_type")
    if "Qwen3ForCausalLM" in (text.get("architectures") or ()):
        raise UserError(
            f"AutoModel scores {config.model} by its logits for 'yes' and 'no', which is not supported. "
            "To train a new scoring head on it, use `embedsmith rerank finetune`."
        )
    spec = read_spec(folder, "reranker")
    changes: dict[str, Any] = {}
    if spec.dense:  # one that we saved: its folder holds its pooling and temperature
        pass
    elif family in _WITH_THEIR_HEAD:
        changes = {
            "is_causal": _first(config.is_causal, text.get("is_causal"), False),
            "pooling": config.pooling or text.get("pooling") or "avg",
            "score_temperature": config.score_temperature or text.get("temperature") or 1.0,
        }
    else:
        changes = {"pooling": None, "score_temperature": None}
    scale = changes.get("score_temperature", config.score_temperature) or spec.score_temperature
    if scale != 1 and config.temperature not in (None, 1):
        raise UserError(
            f"temperature ({config.temperature}) and model.temperature ({scale}) would both divide the "
            "scores. Set one of them to 1."
        )
    return changes


def _first(*choices: Any) -> Any:
    return next(choice for choice in choices if choice is not None)
