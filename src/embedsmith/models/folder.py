"""A `ModelSpec` as sentence-transformers files: reads every dialect, writes the oldest one that can say it.

`embedsmith.json` holds only what those files cannot, so that no setting is stored twice.
"""

from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.models.source import ROUTER_FILE, TOWERS, read_json, read_object, tower_folder
from embedsmith.models.spec import IMAGE_FIELDS, DenseSpec, Kind, ModelSpec
from embedsmith.storage import write_json

FORMAT_VERSION = 2  # 2 adds token vectors and image settings; a folder without them is written as 1
NEMOTRON_TEMPLATE = "question:{query} \n \n passage:{passage}"

_OWN_FILE = "embedsmith.json"
_IDENTITY = "torch.nn.modules.linear.Identity"
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "mean": "pooling_mode_mean_tokens",
    "max": "pooling_mode_max_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_OF_TOKENS = {"module_input_name": "token_embeddings"}
_UNSTATED_POSITIONS = {"clip": 77, "siglip": 64, "siglip2": 64}
_POSITIONS_START_AT_2 = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer")


def folder_kind(folder: Path) -> Kind:
    """What the model in `folder` was saved as."""
    architecture = "".join(read_json(folder / "config.json").get("architectures") or [])
    saved_as = read_object(folder / "config_sentence_transformers.json").get("model_type")
    is_reranker = saved_as == "CrossEncoder" if saved_as else "SequenceClassification" in architecture
    return "reranker" if is_reranker else "embedder"


def read_spec(folder: Path, kind: Kind | None = None) -> ModelSpec:
    try:
        return _read_spec(tower_folder(folder), kind or folder_kind(folder))
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"A JSON file in {folder} is damaged ({error!r}). Restore it or fetch the model again."
        ) from None


def _read_spec(folder: Path, kind: Kind) -> ModelSpec:
    config = read_json(folder / "config.json")
    text = config.get("text_config") or config.get("llm_config") or config
    own = read_json(folder / _OWN_FILE)
    if own.pop("version", FORMAT_VERSION) > FORMAT_VERSION:
        raise UserError(f"{folder} was written by a newer embedsmith. Upgrade embedsmith to open it.")
    transformer = read_json(folder / "sentence_bert_config.json")
    general = read_json(folder / "config_sentence_transformers.json")

    offset = 2 if text.get("model_type") in _POSITIONS_START_AT_2 else 0
    unstated = _UNSTATED_POSITIONS.get(config.get("model_type"), 512)
    limit = text.get("max_position_embeddings", text.get("n_positions", unstated)) - offset
    tokenizer_limit = read_json(folder / "tokenizer_config.json").get("model_max_length")
    length = int(min(transformer.get("max_seq_length") or tokenizer_limit or limit, limit))
    legacy = str(text.get("model_type")).endswith("_bidirec")
    bidirectional = legacy or (text.get("use_bidirectional_attention") and "gemma" not in text["model_type"])
    values: dict[str, Any] = {
        "query_max_length": length,
        "passage_max_length": length,
        "lower_case": bool(transformer.get("do_lower_case")),
        "is_causal": text.get("is_causal", False if bidirectional else None),
    }
    if kind == "embedder":
        prompts = general.get("prompts") or {}
        default = prompts.get(general.get("default_prompt_name"), "")
        passage = [prompts[name] for name in ("document", "passage", "corpus") if prompts.get(name)]
        causal_lm = (
            "ForCausalLM" in "".join(config.get("architectures") or []) and values["is_causal"] is not False
        )
        values |= {
            "query_prefix": prompts.get("query") or default,
            "passage_prefix": passage[0] if passage else default,
            "pooling": config.get("pooling", "lasttoken" if causal_lm else "mean"),
            # Search is by dot product, so a model that is compared by cosine is normalised.
            "l2_normalize": general.get("similarity_fn_name") != "dot",
        }
        if config.get("model_type") == "llama_nemotron_vl" and not prompts:
            values |= _nemotron_inputs(config | read_json(folder / "processor_config.json"), limit)
        if general.get("model_type") in ("MultiVectorEncoder", "ColBERT"):
            _require_plain_tokens(folder, general, transformer)
            values |= {"pooling": "colbert", "l2_normalize": False}
            for role, key in (("query", "query_length"), ("passage", "document_length")):
                values[f"{role}_max_length"] = transformer.get(key) or length
    else:
        values |= {
            "l2_normalize": False,
            "pooling": config.get("pooling", "mean") if legacy else "lasttoken",
            "score_temperature": config.get("temperature", 1.0) if legacy else 1.0,
            "prompt_template": NEMOTRON_TEMPLATE if legacy else None,
        }
    if kind == folder_kind(folder):
        values |= _read_modules(folder) | own
    return ModelSpec(kind=kind, position_limit=limit, **values)


def _nemotron_inputs(processor: dict[str, Any], limit: int) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for role in ("query", "passage"):
        prefix = processor.get(f"{role}_prefix", f"{role}:")
        values[f"{role}_prefix"] = f"{prefix} " if prefix else ""
        if length := processor.get(f"{role[0]}_max_length"):
            values[f"{role}_max_length"] = min(length, limit)
    return values


def _require_plain_tokens(folder: Path, general: dict[str, Any], transformer: dict[str, Any]) -> None:
    masks = [read_json(path) for path in folder.glob("*MultiVectorMask/config.json")]
    skips = any(mask.get("skiplist_words") or mask.get("keep_only_token_ids") for mask in masks)
    if skips or general["model_type"] == "ColBERT" or transformer.get("query_expansion"):
        raise UserError(
            f"{folder} is a ColBERT model with marker tokens, query expansion or a skip list, which "
            "embedsmith cannot run. Start from an embedding model, with pooling=colbert."
        )


def _read_modules(folder: Path) -> dict[str, Any]:
    values: dict[str, Any] = {"dense": ()}
    for module in read_json(folder / "modules.json"):
        name = module["type"].rsplit(".", 1)[-1]
        config = read_json(folder / module["path"] / "config.json")
        if name == "Pooling":
            flagged = [mode for mode, flag in _POOLING_FLAGS.items() if config.get(flag)]
            modes = config.get("pooling_mode") or flagged or "mean"
            values["pooling"] = modes if isinstance(modes, str) else "+".join(modes)
            values["include_prompt"] = config.get("include_prompt", True)
        elif name == "Dense" and not config.get("use_residual") and "l2_normalize" not in values:
            activation = config.get("activation_function", "Tanh").rsplit(".", 1)[-1]
            shape = config["in_features"], config["out_features"], config.get("bias", True)
            values["dense"] += (DenseSpec(*shape, activation, module["path"]),)
        elif name == "Normalize":
            values["l2_normalize"] = True
        elif name != "MultiVectorMask" and (name != "Transformer" or module["path"]):
            raise UserError(
                f"{folder / 'modules.json'} lists a {name} module in '{module['path']}', which embedsmith "
                "cannot run. Use a model of a Transformer, then Pooling, plain Dense layers and Normalize."
            )
    return values


def write_spec(folder: Path, spec: ModelSpec, width: int, pooled: bool, reads_images: bool) -> list[Path]:
    """Write the spec, and return the subfolder for each Dense layer's weights.

    `width` is the size of a token state; `pooled` is false for a model that pools by itself.
    """
    modules: list[tuple[str, dict[str, Any] | None]] = [("Transformer", None)]
    own = {key: value for key in IMAGE_FIELDS if (value := getattr(spec, key)) != getattr(ModelSpec, key)}
    version = FORMAT_VERSION if own or spec.by_token else 1
    of_tokens = _OF_TOKENS if spec.by_token else {}
    if pooled and not spec.by_token:
        # sentence-transformers has no plain sum; after normalising, it is the mean.
        mode = "mean" if spec.pooling == "sum" else spec.pooling
        flags = {flag: name == mode for name, flag in _POOLING_FLAGS.items()}
        modules.append(
            ("Pooling", {"word_embedding_dimension": width, **flags, "include_prompt": spec.include_prompt})
        )
        own |= {"pooling": "sum"} if spec.pooling == "sum" else {}
    for layer in spec.dense:
        config = {"in_features": layer.in_features, "out_features": layer.out_features, "bias": layer.bias}
        activation = f"torch.nn.modules.activation.{layer.activation}"
        output = (
            {"module_output_name": "scores"} if spec.kind == "reranker" and layer is spec.dense[-1] else {}
        )
        function = _IDENTITY if layer.activation == "Identity" else activation
        modules.append(("Dense", {**config, "activation_function": function, **output, **of_tokens}))
    if spec.l2_normalize:
        modules.append(("Normalize", of_tokens or None))

    transformer: dict[str, Any] = {
        "max_seq_length": spec.passage_max_length,
        "do_lower_case": spec.lower_case,
    }
    if spec.kind == "embedder":
        general: dict[str, Any] = {
            "prompts": {"query": spec.query_prefix, "document": spec.passage_prefix},
            "default_prompt_name": None,
            "similarity_fn_name": "cosine" if spec.l2_normalize else "dot",
        }
        if reads_images:
            transformer |= _image_inputs(folder, pooled)
        if spec.by_token:
            general |= {"model_type": "MultiVectorEncoder", "similarity_fn_name": "maxsim"}
        own |= (
            {"query_max_length": spec.query_max_length}
            if spec.query_max_length != spec.passage_max_length
            else {}
        )
    else:
        general = {"model_type": "CrossEncoder", "activation_fn": _IDENTITY}
        transformer |= _reranker_inputs(spec, pooled)
        own |= {"score_temperature": spec.score_temperature}

    paths = [f"{index}_{name}" if index else "" for index, (name, _) in enumerate(modules)]
    listing = [
        {
            "idx": index,
            "name": str(index),
            "path": paths[index],
            "type": f"sentence_transformers.models.{name}",
        }
        for index, (name, _) in enumerate(modules)
    ]
    write_json(folder / "modules.json", listing)
    write_json(folder / "sentence_bert_config.json", transformer)
    write_json(folder / "config_sentence_transformers.json", general)
    write_json(folder / _OWN_FILE, {"version": version, **own})
    for path, (_, module_config) in zip(paths, modules, strict=True):
        if module_config is not None:
            write_json(folder / path / "config.json", module_config)
    return [folder / path for path in paths if path.endswith("Dense")]


def write_router(folder: Path) -> None:
    """Join the models in `query/` and `document/` as sentence-transformers' Router does."""
    routes = {
        name: {
            Path(name, module["path"]).as_posix(): module["type"]
            for module in read_json(folder / name / "modules.json")
        }
        for name in TOWERS.values()
    }
    router = {
        "types": {path: kind for modules in routes.values() for path, kind in modules.items()},
        "structure": {name: list(modules) for name, modules in routes.items()},
        "parameters": {"default_route": TOWERS["passage"], "allow_empty_key": True},
    }
    write_json(folder / ROUTER_FILE, router)
    module = {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Router"}
    write_json(folder / "modules.json", [module])
    general = "config_sentence_transformers.json"
    write_json(folder / general, read_json(tower_folder(folder) / general))


def add_older_keys(folder: Path, spec: ModelSpec) -> None:
    """Say again, as transformers 4 and text-embeddings-inference read it, what transformers 5 has renamed.

    Without these keys they would take defaults, and give other vectors with no error.
    """
    config = read_json(folder / "config.json")
    rope = config.get("rope_parameters") or {}
    whole, local = rope.get("full_attention", rope), rope.get("sliding_attention") or {}
    older = {"torch_dtype": config.get("dtype")}
    if config.get("model_type") == "modernbert":
        types = [*config["layer_types"], "full_attention"]
        older |= {
            "global_rope_theta": whole["rope_theta"],
            "local_rope_theta": local.get("rope_theta"),
            "global_attn_every_n_layers": types.index("full_attention", 1),
        }
    elif "rope_theta" in whole:
        scaling = {key: value for key, value in whole.items() if key != "rope_theta"}
        older |= {
            "rope_theta": whole["rope_theta"],
            "partial_rotary_factor": whole.get("partial_rotary_factor"),
            "rope_local_base_freq": local.get("rope_theta"),
            "rope_scaling": scaling if scaling.get("rope_type", "default") != "default" else None,
        }
    write_json(folder / "config.json", {key: value for key, value in older.items() if value} | config)

    # transformers 4 would run a bidirectional decoder causally, and its users would drop a pair template.
    # It does not know the class TokenizersBackend, and so refuses such a folder.
    if (config.get("text_config") or config).get("is_causal") is False or spec.prompt_template is not None:
        path = folder / "tokenizer_config.json"
        write_json(path, read_json(path) | {"tokenizer_class": "TokenizersBackend"})


def _image_inputs(folder: Path, pooled: bool) -> dict[str, Any]:
    """Without these keys, sentence-transformers takes the model for one that reads only text."""
    if pooled:
        states = {"method": "forward", "method_output_name": "last_hidden_state"}
        modalities = dict.fromkeys(("text", "image+text"), states)
        return {"modality_config": modalities, "module_output_name": "token_embeddings"}
    towers = {
        name: {"method": f"get_{name}_features", "method_output_name": "pooler_output"}
        for name in ("text", "image")
    }
    padded = read_json(folder / "config.json")["model_type"].startswith("siglip")
    return {"modality_config": towers, "module_output_name": "sentence_embedding"} | (
        {"processing_kwargs": {"text": {"padding": "max_length", "return_attention_mask": False}}}
        if padded
        else {}
    )


def _reranker_inputs(spec: ModelSpec, pooled: bool) -> dict[str, Any]:
    output = {"method": "forward", "method_output_name": "last_hidden_state" if pooled else "logits"}
    templated = spec.prompt_template is not None
    return {
        "transformer_task": "feature-extraction" if pooled else "sequence-classification",
        "module_output_name": "token_embeddings" if pooled else "scores",
        "modality_config": {"text": output}
        | ({"message": {**output, "format": "flat"}} if templated else {}),
    } | ({"processing_kwargs": {"chat_template": {"chat_template": "reranking"}}} if templated else {})
