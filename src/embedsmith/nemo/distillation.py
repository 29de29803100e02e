"""The keys of AutoModel's EmbeddingDistillRecipe as our settings."""

from typing import Any

from embedsmith.nemo.config_file import Keys
from embedsmith.nemo.targets import target

_CONTRAST = "temperature direction use_in_batch_negatives cross_device_negatives normalize"
# Their key: its place in distill_losses. Their defaults and ours are the same.
_LOSSES = {
    "distill_loss_weight": "cosine_weight",
    "distill_loss.reduction": "cosine_reduction",
    "mse_loss_weight": "mse_weight",
    "mse_loss.normalize": "mse_normalize",
    "mse_loss.reduction": "mse_reduction",
    "score_loss_weight": "score_weight",
    "score_loss.temperature": "score_temperature",
    "nce_loss_weight": "nce.weight",
    **{f"infonce_loss.{key}": f"nce.{key}" for key in _CONTRAST.split()},
    "nce_distill_loss_weight": "nce_distill.weight",
    **{f"infonce_distill_loss.{key}": f"nce_distill.{key}" for key in f"{_CONTRAST} divergence".split()},
}
_TEACHER = {
    "pooling": "avg",
    "l2_normalize": False,
    "is_causal": None,
    "extract_submodel": None,
    "trust_remote_code": False,
}
# Their teacher is fed the student's tokens.
_READS_AS_THE_STUDENT = """query_prefix passage_prefix query_max_length passage_max_length add_bos_token
    add_eos_token tokenizer_options use_text_in_document max_input_tiles image_longest_edge"""
_UNUSED = {
    "": "layer_pairs score_temperature",
    "model": "teacher_hidden_size capture_layers",  # the width is taken from the teacher
    "teacher_model": "capture_layers",
    "intermediate_loss": "layer_pairs loss_type normalize layer_weights reduction",
    "infonce_loss": "learnable_temperature",  # their recipe never hands it to the optimizer
}


def add_distillation(keys: Keys, values: dict[str, Any], sources: dict[str, str]) -> None:
    """Add to the settings `values` of a bi-encoder, and to `sources` the key that each came from."""
    for section, names in _UNUSED.items():
        keys.ignore(section, names)
    for setting in ("pooling", "l2_normalize"):
        values[setting] = keys.get(f"model.{setting}", _TEACHER[setting])
    for key in ("model.do_distributed_inbatch_negative", "intermediate_loss_weight"):
        keys.require(key, (0,), "Distillation compares the texts' vectors, by the other weights. Remove it.")
    _teacher(keys, values, sources)
    _losses(keys, values, sources)


def _teacher(keys: Keys, values: dict[str, Any], sources: dict[str, str]) -> None:
    target(keys, "teacher_model")
    name, revision = (
        keys.get(f"teacher_model.{key}") for key in ("pretrained_model_name_or_path", "revision")
    )
    options = {key: keys.get(f"teacher_model.{key}", default) for key, default in _TEACHER.items()}
    stored = [keys.get(f"{place}teacher_embeddings_cache") for place in ("dataloader.collate_fn.", "")]
    prefixed = keys.get("dataloader.collate_fn.teacher_cache_lookup_with_prefixes", False)
    if any(stored):
        values |= {"teacher_vectors": stored[0] or stored[1], "teacher_vectors_prefixed": prefixed}
    elif name:
        options |= {key: values.get(key) for key in _READS_AS_THE_STUDENT.split()}
        values |= {"teacher_model": keys.pinned(name, revision), "teacher_options": options}
    else:
        raise keys.error(
            "teacher_model.pretrained_model_name_or_path",
            "this key is missing. Add it, or teacher_embeddings_cache.",
        )
    sources |= {f"teacher_options.{key}": f"teacher_model.{key}" for key in _TEACHER}
    sources["teacher_vectors"] = "teacher_embeddings_cache"


def _losses(keys: Keys, values: dict[str, Any], sources: dict[str, str]) -> None:
    for section in ("distill", "mse", "score", "intermediate", "infonce", "infonce_distill"):
        target(keys, f"{section}_loss")
    losses: dict[str, Any] = {"nce": {}, "nce_distill": {}}
    renames = _LOSSES if keys.has("score_loss") else _LOSSES | {"score_temperature": "score_temperature"}
    for key, place in renames.items():
        if (value := keys.get(key)) is not None:
            part, _, name = place.rpartition(".")
            (losses[part] if part else losses)[name] = value
            sources[f"distill_losses.{place}"] = key
    if (rate := keys.get("projection_lr")) is not None:
        base = keys.get("optimizer.lr")
        if not (isinstance(rate, int | float) and isinstance(base, int | float) and base > 0):
            raise keys.error("projection_lr", "this and optimizer.lr must both be numbers above 0.")
        losses["projection_lr_factor"] = rate / base
    values["distill_losses"] = losses
    sources |= {
        "distill_losses": "distill_loss_weight",
        "distill_losses.projection_lr_factor": "projection_lr",
        "distill_losses.nce": "infonce_loss",
        "distill_losses.nce_distill": "infonce_distill_loss",
    }
