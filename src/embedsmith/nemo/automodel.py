"""A NeMo AutoModel retrieval config as a `TrainConfig`, with AutoModel 0.7's defaults and mathematics."""

import logging
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from embedsmith.errors import UserError
from embedsmith.nemo import key_tables
from embedsmith.nemo.config_file import Keys
from embedsmith.nemo.distillation import add_distillation
from embedsmith.nemo.targets import Adam, target
from embedsmith.train.config import TrainConfig

log = logging.getLogger(__name__)

_UNSET = object()
_SHORTEST_TIMEOUT = 30  # rank 0 writes a checkpoint alone while the others wait


def read_train_config(path: Path, overrides: Mapping[str, Any] | None = None) -> TrainConfig:
    """Opens neither the model nor the data. `with_model_defaults` adds what depends on the model."""
    return _Translation(Keys(path, overrides or {})).config()


class _Translation:
    def __init__(self, keys: Keys) -> None:
        self.keys = keys
        self.values: dict[str, Any] = {"batching": "groups", "dropout": True, "embedding_lr_factor": 1}
        self.sources: dict[str, str] = {}  # the key that each setting came from
        self.recipe = target(keys, "recipe") or target(keys, "model")
        self.processor = target(keys, "dataloader.collate_fn") == "processor"

    def config(self) -> TrainConfig:
        keys = self.keys
        self.values["kind"] = self._kind()
        for key, reason in key_tables.REFUSED.items():
            if keys.get(key) is not None:
                raise keys.error(key, reason)
        for key, (allowed, fix) in key_tables.FIXED.items():
            keys.require(key, allowed, fix)
        for section, names in key_tables.INCIDENTAL.items():
            keys.ignore(section, names)
        keys.section("compile")  # beyond `enabled`, it only chooses kernels
        self._rename(key_tables.RENAMED)
        for part in (self._model, self._data, self._validation, self._optimizer, self._lora, self._freeze):
            part()
        self._run()
        if self.recipe == "student":
            add_distillation(keys, self.values, self.sources)
        elif keys.has("teacher_model"):
            raise keys.error("teacher_model", "this recipe has no teacher. Use EmbeddingDistillRecipe.")
        self._own_settings()
        keys.check_all_known()
        for setting in ("base_model", "train_data_path"):
            if not self.values[setting]:
                raise keys.error(self.sources[setting], "this key is missing. Add it.")
        return self._validated()

    def _rename(self, renames: key_tables.Renames, prefix: str = "") -> None:
        for key, (setting, default) in renames.items():
            self.values[setting], self.sources[setting] = self.keys.get(prefix + key, default), prefix + key

    def _kind(self) -> str:
        keys = self.keys
        if not self.recipe:
            raise keys.error(
                "recipe", "this key is missing. Use TrainBiEncoderRecipe or TrainCrossEncoderRecipe."
            )
        kind = "reranker" if self.recipe == "reranker" else "embedder"
        model_type = "bi_encoder" if kind == "embedder" else "cross_encoder"
        needed = "distilled student" if self.recipe == "student" else model_type
        if self.processor != (target(keys, "tokenizer") == "processor"):
            raise keys.error(
                "dataloader.collate_fn._target_",
                "ProcessorMethodCollator and a processor as tokenizer._target_ need each other.",
            )
        if target(keys, "model") not in (None, self.recipe):
            raise keys.error("model._target_", f"the recipe needs the one for a {needed}.")
        for side in ("", "validation_"):
            collator = f"{side}dataloader.collate_fn"
            fitting = ("processor",) if self.processor else (self.recipe, kind)
            if target(keys, collator) not in (None, *fitting):
                raise keys.error(f"{collator}._target_", f"the recipe needs the one for a {needed}.")
            if self.processor:
                method = f"process_queries_documents_{model_type.replace('_', '')}"
                keys.require(f"{collator}.collator_fn_name", (method,), f"This recipe needs {method}.")
            target(keys, f"{side}dataset")
            target(keys, f"{side}dataloader")
            keys.require(f"{side}dataset.model_type", (model_type,), f"This recipe needs {model_type}.")
        return kind

    def _model(self) -> None:
        keys, values = self.keys, self.values
        self._rename(
            key_tables.EMBEDDER
            if values["kind"] == "embedder"
            else {"model.temperature": ("score_temperature", None)}
        )
        if values["tokenizer"] == values["base_model"]:
            values["tokenizer"] = None
        revision = keys.get("model.revision")
        keys.require("tokenizer.revision", (revision,), "Give the tokenizer the model's revision.")
        values["base_model"] = keys.pinned(values["base_model"], revision)
        backends = target(keys, "tokenizer"), keys.get("tokenizer.tokenizer_backend")
        if keys.get("tokenizer.force_hf") or any(
            b in ("plain", "transformers_auto", "tokenizers") for b in backends
        ):
            keys.require(
                "tokenizer.add_bos_token", (True,), "A tokenizer's own start token is never removed."
            )
        options = [
            key for key in ("fix_mistral_regex", "split_special_tokens") if keys.has(f"tokenizer.{key}")
        ]
        values["tokenizer_options"] = {key: self._flag(f"tokenizer.{key}") for key in options} or None

    def _data(self) -> None:
        keys, values = self.keys, self.values
        self._sources("dataset", "train_data_path")
        values["positives"] = "cycle" if self._flag("dataset.cycle_positive_docs") else "first"
        if not values["max_train_samples"] and target(keys, "dataset") != "inline":
            values["shuffle_before_select"] = False
        keys.require(
            "dataloader.batch_size", (values["local_batch_size"],), "Set step_scheduler.local_batch_size."
        )
        offered = self._flag("dataset.use_dataset_instruction")
        if self.processor:
            self._processor()
            return
        self._rename(key_tables.COLLATORS[values["kind"]], "dataloader.collate_fn.")
        if values["kind"] == "embedder":
            # A collator that wants instructions drops the prefixes even if the dataset offers it none.
            wanted = self._flag("dataloader.collate_fn.use_dataset_instruction")
            values["use_dataset_instruction"] = wanted and offered
            if wanted != offered:
                log.warning("No instructions are used: the dataset and the collator must both ask.")
            for prefix in ("query_prefix", "passage_prefix"):
                if self.recipe == "student" and wanted and values[prefix]:
                    raise keys.error(self.sources[prefix], "Distil with instructions or prefixes, not both.")
                values[prefix] = f"{values[prefix]} " if values[prefix] and not wanted else ""

    def _sources(self, section: str, setting: str) -> None:
        keys, name = self.keys, "data_dir_list"
        if target(keys, section) == "normalized":
            listed, named = (keys.get(f"{section}.{key}") for key in (name, "data_path"))
            if listed and named:
                raise keys.error(f"{section}.data_path", "Set this or data_dir_list, not both.")
            name = name if listed else "data_path"
        self._rename({f"{section}.{name}": (setting, None)})

    def _processor(self) -> None:
        keys, values = self.keys, self.values
        self._rename(key_tables.PROCESSORS[values["kind"]], "tokenizer.")
        if values["kind"] == "reranker":
            values["prompt_template"] = key_tables.PROCESSOR_TEMPLATES[
                self._flag("tokenizer.use_prompt_template")
            ]
            return
        for side, setting in {"q": "query_max_length", "p": "passage_max_length"}.items():
            values[setting] = values[setting] or keys.get(f"tokenizer.{side}_max_len")
        for prefix in ("query_prefix", "passage_prefix"):
            values[prefix] = values[prefix] and f"{str(values[prefix]).rstrip(' ')} "

    def _validation(self) -> None:
        keys, values = self.keys, self.values
        self._sources("validation_dataset", "val_data_path")
        if keys.has("validation_dataset") and not values["val_data_path"]:
            raise keys.error(self.sources["val_data_path"], "this key is missing. Add it.")
        self._rename({"validation_dataset.n_passages": ("val_n_passages", 5)})
        negatives, limit = (
            keys.get(f"validation_dataset.{key}") for key in ("eval_negative_size", "max_train_samples")
        )
        keys.require("validation_dataset.data_type", ("eval", "train"), "Set it to eval.")
        if keys.get("validation_dataset.data_type") == "eval":
            values["val_n_passages"] = (
                negatives + 1 if isinstance(negatives, int) else values["val_n_passages"]
            )
        elif limit:
            raise keys.error(
                "validation_dataset.max_train_samples", "Validation drops no example. Use num_samples."
            )
        shared: dict[str, Any] = {
            f"dataloader.collate_fn.{key}": default
            for key, (_, default) in key_tables.COLLATORS[values["kind"]].items()
            if not self.processor
        }
        shared |= {"dataset.use_dataset_instruction": False, "dataset.use_text_in_document": False}
        if "num_samples" in str(values["val_data_path"]):
            shared["dataset.seed"] = 42
        keys.ignore("validation_dataset", "seed")
        for key, default in shared.items():
            trained = keys.get(key, default)
            if keys.get(f"validation_{key}", trained) != trained and values["val_data_path"]:
                raise keys.error(
                    f"validation_{key}", f"Validation reads texts as training does. Set it to {trained!r}."
                )

    def _optimizer(self) -> None:
        keys, values = self.keys, self.values
        adam = target(keys, "optimizer") or Adam(1e-3, 0.01)
        rate = adam.lr if keys.has("optimizer._target_") else None  # without an optimizer, our own default
        self._rename(
            {"lr": ("learning_rate", rate), "weight_decay": ("weight_decay", adam.weight_decay)}, "optimizer."
        )
        if not self._flag("optimizer.adam_w_mode", adam.decoupled) and values["weight_decay"]:
            raise keys.error(
                "optimizer.weight_decay", "Adam's coupled decay is not supported. Use AdamW, or 0."
            )
        for key in ("lr_scheduler.start_wd", "lr_scheduler.end_wd"):
            keys.require(
                key, (values["weight_decay"],), "Weight decay is constant. Set optimizer.weight_decay."
            )
        if values["max_grad_norm"] is None:
            values["max_grad_norm"] = 1.0
        self._rename(key_tables.SCHEDULE)
        if not keys.has("lr_scheduler"):
            values |= {"lr_warmup_steps": 0, "lr_decay_style": "constant"}
        if keys.get("lr_scheduler.max_lr") is not None:  # the ends still follow the optimizer's own rate
            for end, share in {"init_lr": 0.1, "min_lr": 0.01}.items():
                if values[end] is None and isinstance(values["learning_rate"], int | float):
                    values[end] = values["learning_rate"] * share
            self._rename({"lr_scheduler.max_lr": ("learning_rate", None)})

    def _lora(self) -> None:
        keys, values = self.keys, self.values
        if not keys.has("peft"):
            return
        target(keys, "peft")
        self._rename(key_tables.LORA)
        lists = ("lora_target_modules", "lora_exclude_modules")
        for name in lists:
            values[name] = [values[name]] if isinstance(values[name], str) else values[name] or []
        named = any(values[name] for name in lists)
        if self._flag("peft.match_all_linear"):
            if named:
                raise keys.error("peft.match_all_linear", "Set it to false, or list no modules.")
        elif not named:
            values["lora_target_modules"] = ["*_proj"]

    def _freeze(self) -> None:
        keys = self.keys
        if not keys.has("freeze_config"):
            return
        selectors = keys.get("freeze_config.freeze_modules")
        patterns = []
        for switch, words in key_tables.FROZEN.items():
            if self._flag(f"freeze_config.{switch}", switch == "freeze_vision_tower" and selectors is None):
                patterns += [f"*{word}*" for word in words.split()]
        for selector in selectors if isinstance(selectors, list) else filter(None, [selectors]):
            if not isinstance(selector, dict) or list(selector) not in (["path"], ["glob"]):
                raise keys.error("freeze_config.freeze_modules", "List {path: NAME} or {glob: PATTERN}.")
            patterns += selector.values()
        self.values["frozen_modules"], self.sources["frozen_modules"] = patterns, "freeze_config"

    def _run(self) -> None:
        keys, values = self.keys, self.values
        if values["num_epochs"] is None:  # max_steps alone ends the run, and no epoch has less than one step
            values["num_epochs"] = values["max_steps"] or 10
        if values["checkpoint_every_steps"] is None:
            values["save_checkpoint_every_epoch"] = True
        if "://" in str(values["checkpoint_dir"]):
            raise keys.error("checkpoint.checkpoint_dir", "Cloud storage is not supported. Name a folder.")
        values["strategy"] = str(values["strategy"]).lower().replace("megatron_fsdp", "fsdp2")
        if values["activation_checkpointing"] in ("full", "selective", None):
            values["activation_checkpointing"] = bool(values["activation_checkpointing"])
        if isinstance(values["timeout_minutes"], int | float):
            values["timeout_minutes"] = max(values["timeout_minutes"], _SHORTEST_TIMEOUT)
        values["preemption_signal"] = _signal_name(values["preemption_signal"])
        enabled, wandb = self._flag("wandb.enable", True), keys.section("wandb")
        if keys.has("wandb") and enabled:
            arguments = {key.removeprefix("save_"): value for key, value in wandb.items() if key != "enable"}
            values["wandb"] = {"project": "automodel"} | arguments
        for tracker in ("mlflow", "comet"):
            if keys.has(tracker):
                log.warning("Nothing is sent to %s. The metrics are in training.jsonl.", tracker)
            keys.ignore("", tracker)

    def _own_settings(self) -> None:
        """Our settings are taken by their own names too, at the top level."""
        theirs = {"kind", "seed", "temperature", "tokenizer", "wandb", "teacher_model"}
        theirs |= {"score_temperature"} if self.recipe == "student" else set()
        for name in TrainConfig.model_fields.keys() - theirs:
            self.values[name] = self.keys.get(name, self.values.get(name, _UNSET))
            if self.keys.has(name):
                self.sources[name] = name
        if self.values["batching"] == "passages" and not self.keys.has("temperature"):
            self.values["temperature"] = None

    def _flag(self, key: str, default: bool = False) -> bool:
        self.keys.require(key, (True, False), "Write true or false.")
        return bool(self.keys.get(key, default))

    def _validated(self) -> TrainConfig:
        try:
            return TrainConfig.model_validate({k: v for k, v in self.values.items() if v is not _UNSET})
        except ValidationError as error:
            first = error.errors()[0]
            message = f"{first['msg'].removeprefix('Value error, ')}."
            if not first["loc"]:
                raise UserError(f"{self.keys.path}: {message}") from None
            place = [str(part) for part in first["loc"]]
            names = (".".join(place[:depth]) for depth in range(len(place), 0, -1))
            setting = next((name for name in names if name in self.sources), place[0])
            raise self.keys.error(self.sources.get(setting, setting), message) from None


def _signal_name(value: Any) -> Any:
    """A signal may be a number, a name with or without SIG, or a list of one."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if isinstance(value, str):
        return "SIG" + value.upper().removeprefix("SIG")
    return next((each.name for each in signal.Signals if each == value), value)
