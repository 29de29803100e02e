"""The finetune stage, and the plain training run that `embedsmith train` starts."""

import logging
import shutil
from collections.abc import Callable
from pathlib import Path

from pydantic import Field, PositiveInt

from embedsmith import distributed
from embedsmith.artifacts import Output, Summary
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set, source_digest
from embedsmith.models.source import model_digest, resolve_model
from embedsmith.settings import DEFAULT_MODELS
from embedsmith.train.checkpoints import Checkpoints
from embedsmith.train.config import Sources, TrainConfig, plain
from embedsmith.train.data import as_collection, hold_out, read_rows
from embedsmith.version import __version__

log = logging.getLogger(__name__)


class FinetuneConfig(TrainConfig):
    keep_best: bool = True
    """Hand back the base model unless the tuned one beats it on held-out queries."""
    min_confidence: float = Field(0.9, ge=0.5, lt=1)
    """How sure that gain must be, by a one-sided paired t-test."""
    retrieval_model: str = DEFAULT_MODELS["embedder"]
    """Rerankers: the embedding model that finds the held-out queries' candidates."""
    top_k: PositiveInt | None = None
    """Rerankers: candidates for each held-out query. Default: 100 on a GPU, 20 on a CPU."""

    @property
    def output(self) -> Output:
        return Output(self.artifact_root, "finetune", [self.layout.model.name], self.overwrite)


def train(config: TrainConfig) -> Summary:
    """Train on all of the data and leave checkpoints. Nothing is held out and no model is chosen."""
    if not config.train_data_path:
        raise UserError("There is no training data. Set train_data_path.")
    checkpoints = _checkpoints(config, config.train_data_path)
    data = read_rows(config, config.train_data_path)
    held_out = (
        read_training_set(plain(config.val_data_path), config.data_seed) if config.val_data_path else None
    )

    from embedsmith.train.job import run_training

    return run_training(config, data, held_out, checkpoints, replace=config.overwrite)


def finetune(config: FinetuneConfig, before_training: Callable[[], None] = lambda: None) -> Summary:
    """Train, then write the better of the tuned and the base model to `model/` under `artifact_root`."""
    layout = config.layout
    sources = config.train_data_path or str(layout.train_data)
    if not config.train_data_path and not layout.train_data.exists():
        raise UserError(f"There is no training data at {sources}. Run prep, or set train_data_path.")
    if not config.save_checkpoints:
        raise UserError("finetune takes its model from the last checkpoint. Leave save_checkpoints on.")
    base = resolve_model(config.model).resolve()
    if base == layout.model.resolve() or base.is_relative_to(layout.checkpoints.resolve()):
        raise UserError(
            f"This run would replace its own base model in {layout.root}. Choose another output folder."
        )
    dev_sources = config.val_data_path or (None if config.train_data_path else str(layout.dev_data))
    dev_digest = source_digest(plain(dev_sources)) if dev_sources else None
    checkpoints = _checkpoints(config, sources, config.keep_best and [dev_digest])
    retriever = model_digest(config.retrieval_model) if config.kind == "reranker" else None
    inputs = [
        checkpoints.run,
        config.model,
        config.min_confidence,
        retriever,
        config.top_k,
        config.restore_from,
    ]

    def build(scratch: Path) -> Summary:
        data = read_rows(config, sources)
        dev = read_training_set(plain(dev_sources), config.data_seed) if dev_sources else None
        if config.keep_best and not (dev and dev.questions):
            data, dev = hold_out(data, config.data_seed)
        if config.base_model is None:
            from embedsmith.documents.language import require_english

            require_english(list(data.passages.values()))
        before_training()

        from embedsmith.search.vectors import VectorCache
        from embedsmith.train.job import load_model, run_training
        from embedsmith.train.selection import select

        replace = config.overwrite or config.checkpoint_dir is None  # the default folder is this stage's own
        held_out = dev if dev and dev.questions else None
        summary = run_training(
            config, data, held_out, checkpoints, replace=replace, cache=VectorCache(layout.vectors)
        )
        tuned = resolve_model(checkpoints.folder / "LATEST")
        summary |= {
            "base_model": config.model,
            "model_changes": config.model_changes(),
            "selected": "finetuned",
        }
        if config.keep_best and held_out:
            summary |= select(config, tuned, as_collection(held_out, data))
        if distributed.rank() == 0 and summary["selected"] == "base":
            load_model(config, device="cpu").save(scratch / layout.model.name)
        elif distributed.rank() == 0:
            shutil.copytree(tuned, scratch / layout.model.name)
        return summary

    summary = config.output.produce(inputs, build, together=True)
    log.info("%s", summary.get("verdict", "The tuned model was not compared with the base."))
    return summary


def _checkpoints(config: TrainConfig, sources: Sources, held_out: object = None) -> Checkpoints:
    origin = {
        "embedsmith": __version__,
        "settings": config.mathematics(),
        "base_model_digest": model_digest(config.model),
        "data_digest": source_digest(plain(sources)),
        "held_out_digest": held_out,
    }
    folder = config.checkpoint_dir or config.layout.checkpoints
    return Checkpoints(folder, origin, config.max_recent_checkpoints)
