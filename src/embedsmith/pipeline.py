"""The stages in order: which settings each one gets, and running them."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from embedsmith import distributed
from embedsmith.artifacts import Summary
from embedsmith.errors import UserError, did_you_mean
from embedsmith.layout import Layout
from embedsmith.models.source import resolve_model
from embedsmith.models.spec import Kind
from embedsmith.nemo import nemotron
from embedsmith.overrides import merged, read_config
from embedsmith.report.history import record_settings
from embedsmith.settings import Settings
from embedsmith.storage import STATE_DIR, exclusive

log = logging.getLogger(__name__)

# Each stage's package, and the names of its settings and its function in that package's stage.py.
STAGES = {
    "sdg": ("generate", "SdgConfig", "sdg"),
    "prep": ("prepare", "PrepConfig", "prep"),
    "finetune": ("train", "FinetuneConfig", "finetune"),
    "eval": ("evaluate", "EvalConfig", "evaluate"),
    "export": ("export", "ExportConfig", "export"),
    "deploy": ("serve", "DeployConfig", "deploy"),
}
COMMANDS: dict[Kind, str] = {"embedder": "embed", "reranker": "rerank"}

_DEFAULTS: dict[Kind, dict[str, Any]] = {
    "embedder": {},
    # A reranker has to learn to reject the retriever's very best candidates, which a margin would filter out.
    "reranker": {"artifact_root": "output/rerank", "prep": {"hard_neg_margin": None}, "num_cutouts": 0},
}
_RERANKER_ONLY = ("base_model", "pooling", "is_causal", "add_bos_token", "add_eos_token")


def settings_class(stage: str) -> type[Settings]:
    return getattr(_module(stage), STAGES[stage][1])


def _module(stage: str) -> ModuleType:
    return import_module(f"embedsmith.{STAGES[stage][0]}.stage")


class Recipe:
    """The stages for one kind of model: `embedsmith.embed` and `embedsmith.rerank`.

    Each method takes the command's settings as keywords, and `config` for a profile or a YAML file.
    """

    def __init__(self, kind: Kind) -> None:
        self.kind = kind

    def sdg(self, config: str | Path | None = None, **settings: Any) -> Summary:
        """Read documents, chunk them and write questions."""
        return self.stage("sdg", config, settings)

    def prep(self, config: str | Path | None = None, **settings: Any) -> Summary:
        """Split the questions and mine negatives."""
        return self.stage("prep", config, settings)

    def finetune(self, config: str | Path | None = None, **settings: Any) -> Summary:
        """Train, and keep the better of the tuned and the base model."""
        return self.stage("finetune", config, settings)

    def eval(self, config: str | Path | None = None, **settings: Any) -> Summary:
        """Compare base, tuned and BM25 on a BEIR folder."""
        return self.stage("eval", config, settings)

    def export(self, config: str | Path | None = None, **settings: Any) -> Summary:
        """Write the model as ONNX and check it."""
        return self.stage("export", config, settings)

    def deploy(self, config: str | Path | None = None, **settings: Any) -> Summary:
        """Serve the model over HTTP."""
        return self.stage("deploy", config, settings)

    def run(
        self, config: str | Path | None = None, first: str = "sdg", last: str = "eval", **settings: Any
    ) -> dict[str, Summary]:
        """Run the stages from `first` to `last`. A dict under a stage's name holds settings for it alone."""
        return self.execute(self.configure(between(first, last), config, settings, chained=True))

    def stage(self, stage: str, config: str | Path | None, settings: Mapping[str, Any]) -> Summary:
        return self.execute(self.configure([stage], config, settings, chained=False))[stage]

    def configure(
        self, stages: Sequence[str], config: str | Path | None, settings: Mapping[str, Any], chained: bool
    ) -> dict[str, Any]:
        """Each stage's validated settings: the profile or file, then `settings`."""
        _check_keys(settings, list(STAGES) if chained else stages)
        layers: list[Mapping[str, Any]] = [_DEFAULTS[self.kind]]
        if (profile := nemotron.profile(str(config or "default"), self.kind)) is not None:
            layers += [profile, settings]
        elif "/" in str(config) or str(config).lower().endswith((".yaml", ".yml")):
            layers.append(read_config(Path(str(config)).expanduser(), settings))
            _check_keys(layers[1], list(STAGES), f" in {config}")
            layers.append(settings)  # a shared key on the command line beats a stage's own in the file
        else:
            raise UserError(
                f"There is no profile '{config}'. Use default, llama, or the path of a YAML file."
            )

        values: dict[str, dict[str, Any]] = {stage: {} for stage in stages}
        for layer in layers:
            layer = self._for_a_run(layer, stages) if chained else layer
            for stage in stages:
                shared = {
                    key: value for key, value in layer.items() if key not in STAGES and _takes(stage, key)
                }
                values[stage] = merged(values[stage], merged(shared, layer.get(stage) or {}))
        if chained:
            _chain(values, self.kind)
        configs: dict[str, Any] = {}
        for stage, chosen in values.items():
            fixed = {"kind": self.kind} if "kind" in settings_class(stage).model_fields else {}
            configs[stage] = settings_class(stage).of(nemotron.translate(stage, chosen | fixed))
        if {"prep", "finetune"} <= configs.keys() and "keep_cutouts" not in values["prep"]:
            # Beside labels, cut-out queries serve our own batches and a teacher, but not NVIDIA's recipe.
            wanted = configs["finetune"].distils or not configs["finetune"].grouped
            configs["prep"] = configs["prep"].model_copy(update={"keep_cutouts": wanted})
        return configs

    def execute(self, configs: Mapping[str, Any]) -> dict[str, Summary]:
        """Run configured stages. One whose inputs have not changed is not run again."""
        labelled = "prep" in configs and configs["prep"].labelled
        if self.kind == "reranker" and "sdg" in configs and not (configs["sdg"].uses_llm or labelled):
            raise UserError(
                "A reranker cannot learn from queries cut from the text. Give `rerank run` your own pairs "
                "with train_data_path, or name an LLM with qa_generation_model."
            )
        results = {}
        with ExitStack() as stack:
            if len(configs) > 1:
                distributed.on_first_rank(partial(_prepare_run, configs, stack))
            elif configs.keys() & {"sdg", "prep", "finetune"}:
                distributed.on_first_rank(partial(_keep_runs_out, next(iter(configs.values())), stack))
            for stage, config in configs.items():
                function: Callable[..., Summary] = getattr(_module(stage), STAGES[stage][2])
                if stage == "finetune" and "export" in configs and configs["export"].enabled:
                    function = partial(function, before_training=_check_exportable)
                if stage == "deploy":
                    stack.close()
                if len(configs) > 1:
                    log.info("== %s", stage)
                results[stage] = function(config)
                if stage == "sdg" and (config.preview or config.dry_run):
                    break
                if distributed.rank() == 0:
                    record_settings(stage, config)
        return results

    def _for_a_run(self, layer: Mapping[str, Any], stages: Sequence[str]) -> dict[str, Any]:
        """Move the shared keys that mean different things to different stages to where they belong."""
        shared = dict(layer)
        moved: dict[str, dict[str, Any]] = {stage: {} for stage in STAGES}
        if "output_dir" in shared:
            shared["artifact_root"] = shared.pop("output_dir")
        if "train_data_path" in shared:
            if "prep" not in stages:  # finetune would train on the questions that prep held out
                raise UserError(
                    "train_data_path goes to prep, which this run skips. Start from prep, or remove it."
                )
            moved["prep"]["train_data_path"] = shared.pop("train_data_path")
        if self.kind == "reranker":
            own = {key: shared.pop(key) for key in _RERANKER_ONLY if key in shared}
            moved["finetune"] |= own
            moved["eval"] |= {"base_model": own["base_model"]} if "base_model" in own else {}
            for stage in ("sdg", "prep") if "retrieval_model" in shared else ():
                moved[stage]["base_model"] = shared["retrieval_model"]
        return merged(moved, shared)


embed = Recipe("embedder")
rerank = Recipe("reranker")


def run(
    docs: str | Path, output: str | Path, config: str | Path | None = None, **settings: Any
) -> dict[str, Summary]:
    """Documents in; a tuned model, its evaluation and its ONNX export out. Returns the stages' summaries."""
    return embed.run(config, last="export", corpus_dir=docs, artifact_root=output, **settings)


def between(first: str, last: str) -> list[str]:
    names = list(STAGES)
    for name in {first, last} - set(names):
        raise UserError(f"There is no stage '{name}'.{did_you_mean(name, names)}")
    if names.index(first) > names.index(last):
        raise UserError(f"{first} comes after {last}. The order is {', '.join(names)}.")
    return names[names.index(first) : names.index(last) + 1]


def _keys(stage: str) -> set[str]:
    return (settings_class(stage).model_fields.keys() - {"kind"}) | nemotron.their_keys(stage)


def _takes(stage: str, key: str) -> bool:
    return key in _keys(stage)


def _check_keys(values: Mapping[str, Any], stages: Sequence[str], where: str = "") -> None:
    for key, value in values.items():
        if key in stages and isinstance(value, Mapping):
            _check_keys(value, [key], f" for {key}{where}")
        elif not any(_takes(stage, key) for stage in stages):
            others = [stage for stage in STAGES if _takes(stage, key)]
            hint = did_you_mean(str(key), [known for stage in stages for known in sorted(_keys(stage))])
            hint = f" It belongs to {' and '.join(others)}." if others else hint
            raise UserError(f"Unknown setting '{key}'{where}.{hint}")


def _chain(values: dict[str, dict[str, Any]], kind: Kind) -> None:
    """Point each stage at the one before it, wherever that was told to write."""

    def default(stage: str, key: str, value: Path | str) -> None:
        if stage in values:
            values[stage].setdefault(key, value)

    prep = values.get("prep", {})
    has_data = any(prep.get(key) for key in ("train_data_path", "sdg_input_path", "train_input_file"))
    if has_data and "sdg" in values and not values["sdg"].get("corpus_dir"):
        del values["sdg"]
        prep.setdefault("sdg_input_path", None)
    if candidates := values.get("finetune", {}).get("base_candidates"):
        values.get("eval", {}).pop("base_model", None)  # it is the one that finetune chooses
        for stage in ("sdg", "prep") if kind == "embedder" and isinstance(candidates, list) else ():
            default(stage, "base_model", candidates[0])
    if folder := values.get("sdg", {}).get("output_dir"):
        default("prep", "sdg_input_path", folder)
    if folder := prep.get("output_dir"):
        names = Layout(Path())
        default("finetune", "train_data_path", Path(folder, names.train_data.name))
        default("finetune", "val_data_path", Path(folder, names.dev_data.name))
        default("eval", "eval_data_path", Path(folder, names.eval_data.name))


def _prepare_run(configs: Mapping[str, Any], stack: ExitStack) -> None:
    """Find what would stop a later stage before the first one starts."""
    root = next(iter(configs.values())).artifact_root
    docs = getattr(configs.get("sdg"), "corpus_dir", None)
    if docs and Path(docs).expanduser().resolve() == root.resolve():
        raise UserError(f"{root} is the folder of the documents. Put the output in a folder of its own.")
    for config in configs.values():
        if hasattr(config, "output"):
            config.output.check_writable()
    if "finetune" in configs:
        for name in filter(None, [*configs["finetune"].bases, configs["finetune"].teacher_model]):
            resolve_model(name)
    stack.enter_context(exclusive(root, "run"))


def _keep_runs_out(config: Any, stack: ExitStack) -> None:
    """A stage on its own must not replace the files that a run in the same folder is reading."""
    root = config.artifact_root
    only_looks = getattr(config, "preview", False) or getattr(config, "dry_run", False)
    if not only_looks and not getattr(config, "output_dir", None) and os.access(root / STATE_DIR, os.W_OK):
        stack.enter_context(exclusive(root, "run"))


def _check_exportable(config: Any) -> None:
    from embedsmith.export.stage import check_exportable

    check = partial(
        check_exportable, config.model, config.trust_remote_code, config.kind, **config.model_changes()
    )
    distributed.on_first_rank(check)
