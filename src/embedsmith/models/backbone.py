"""Loading the transformers model inside an embedder or a reranker."""

from functools import reduce
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open

from embedsmith.errors import UserError
from embedsmith.models.images import DUAL_ENCODERS, NEMOTRON
from embedsmith.models.source import read_json
from embedsmith.models.spec import ModelSpec

_HEADS = ("score.", "classifier.", "pre_classifier.", "head.")


def load_backbone(
    folder: Path,
    spec: ModelSpec,
    *,
    classifier: bool,
    dtype: torch.dtype,
    trust_remote_code: bool,
    extract_submodel: str | None,
    new_head: bool,
) -> Any:
    """A bare encoder, or one with a one-score `classifier` head. `new_head` lets it start untrained."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _load_config(folder, trust_remote_code)
    if config.model_type == NEMOTRON and spec.is_causal is not None:  # its layers read this as they are built
        config.llm_config.is_causal = spec.is_causal
    auto = transformers.AutoModelForTextEncoding if config.is_encoder_decoder else transformers.AutoModel
    headless = (
        classifier
        and not extract_submodel
        and hasattr(config, "vision_config")
        and type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    )
    if classifier and not headless:
        config.get_text_config().num_labels = config.num_labels = 1
        auto = auto if extract_submodel else transformers.AutoModelForSequenceClassification
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # for the weights that the files lack
        try:
            model, report = auto.from_pretrained(
                folder,
                config=config,
                dtype=dtype,
                use_safetensors=True,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
            )
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            raise UserError(f"Cannot load the model in {folder} as {spec.kind}: {error}") from None
        missing = sorted(key for key in report["missing_keys"] if "pooler." not in key)
        if extract_submodel:
            model = _extract(model, extract_submodel, classifier)
            missing += ["score.weight"] * classifier
        if headless:
            missing += _add_score(model, folder)
    if lost := [key for key in missing if not key.startswith(_HEADS)]:
        raise UserError(f"The weights in {folder} lack {lost[0]}, so they do not fit its config.json.")
    if missing and not new_head:
        raise UserError(
            f"{folder} has no trained scoring head. Name a cross-encoder, or train this model as one."
        )
    _set_causality(model, spec.is_causal)
    for part in (model.config, model.config.get_text_config()):
        if hasattr(part, "use_cache"):
            part.use_cache = False
    return model.eval()


def _load_config(folder: Path, trust_remote_code: bool) -> Any:
    values = read_json(folder / "config.json")
    model_type = str(values.get("model_type"))
    stock_type = model_type.removesuffix("_bidirec")
    if stock_type not in transformers.CONFIG_MAPPING and not (trust_remote_code and values.get("auto_map")):
        remedy = "Set trust_remote_code=true to run the code that comes with it, if you trust that code."
        raise UserError(
            f"transformers does not know the model type '{model_type}' in {folder / 'config.json'}. "
            + (remedy if values.get("auto_map") else "Upgrade transformers.")
        )
    if stock_type == model_type:
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # NVIDIA's bidirectional classes are the stock ones without the causal mask; the spec holds the rest.
    theirs = ("model_type", "auto_map", "architectures", "pooling", "temperature")

    def stock(values: dict[str, Any]) -> dict[str, Any]:
        kept = {key: value for key, value in values.items() if key not in theirs}
        return kept | {"model_type": values["model_type"].removesuffix("_bidirec")}

    inner = {"text_config": stock(values["text_config"])} if values.get("text_config") else {}
    return transformers.AutoConfig.for_model(**stock(values) | inner)


def _extract(model: Any, path: str, classifier: bool) -> Any:
    try:
        inner = reduce(getattr, path.split("."), model).base_model
    except AttributeError:
        parts = ", ".join(name for name, _ in model.named_children())
        raise UserError(
            f"extract_submodel: the model has no text model '{path}'. Its parts are {parts}."
        ) from None
    if not classifier:
        return inner
    with torch.device("meta"):
        outer = transformers.AutoModelForSequenceClassification.from_config(inner.config)
    setattr(outer, outer.base_model_prefix, inner)
    outer.score = torch.nn.Linear(inner.config.hidden_size, 1, bias=False, dtype=inner.dtype)
    torch.nn.init.normal_(outer.score.weight, std=inner.config.initializer_range)
    return outer


def _add_score(model: Any, folder: Path) -> list[str]:
    """A head for an image-text model without a stock one. Returns the weights that start untrained."""
    model.score = torch.nn.Linear(model.config.get_text_config().hidden_size, 1, bias=False)
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as stored:
            for name in {"score.weight", "language_model.score.weight"}.intersection(stored.keys()):
                model.score.load_state_dict({"weight": stored.get_tensor(name)})
                return []
    torch.nn.init.normal_(model.score.weight, std=0.02)
    return ["score.weight"]


def _set_causality(model: Any, is_causal: bool | None) -> None:
    """Only the language tower reads the text config, so a vision tower stays as it is."""
    if model.config.model_type in DUAL_ENCODERS:  # each was trained with one mask, and pools by it
        return
    is_decoder = any(getattr(module, "is_causal", False) is True for module in model.modules())
    if is_causal and not is_decoder:
        raise UserError(
            f"is_causal=true needs a decoder, and {model.config.model_type} is not one. Remove it."
        )
    if is_causal is not None and is_decoder:
        config = model.config.get_text_config()
        config.is_causal = is_causal
        if "gemma" not in config.model_type:  # text-embeddings-inference's key; Gemma has its own use for it
            config.use_bidirectional_attention = not is_causal
