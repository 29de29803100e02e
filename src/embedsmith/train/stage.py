"""The finetune stage, and the plain training run that `embedsmith train` starts."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from embedsmith import distributed
from embedsmith.artifacts import Output, Summary
from embedsmith.documents.prose import code_share
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set, source_digest
from embedsmith.models.source import model_digest, resolve_model
from embedsmith.records import TrainingSet, column, pick_questions, texts_of
from embedsmith.settings import DEFAULT_MODELS
from embedsmith.storage import STATE_DIR
from embedsmith.train.checkpoints import Checkpoints
from embedsmith.train.config import Sources, TrainConfig, plain
from embedsmith.train.data import as_collection, hold_out, read_rows
from embedsmith.version import __version__

if TYPE_CHECKING:
    from embedsmith.train.contest import Contest

log = logging.getLogger(__name__)

_HYBRID_WEIGHT_FOR_CODE = 0.1
_MOST_WEIGHTS_OF_A_WEAK_MODEL = 20_000_000  # in its layers


class FinetuneConfig(TrainConfig):
    base_candidates: list[str] = Field(default_factory=list)
    """Models to compare on the held-out queries before training, as in [a,b]. base_model joins them if it is
    set. The best one is tuned."""
    keep_best: bool = True
    """Hand back the base model unless the tuned one beats it on held-out queries."""
    min_confidence: float = Field(0.9, ge=0.5, lt=1)
    """How sure that gain must be, by a one-sided paired t-test."""
    tuned_share: float | None = Field(None, gt=0, le=1)
    """The tuned weights' share in the model; the rest is the base's. Default: 1, or 0.5 when a model with
    over 20 million weights in its layers was trained on cut-out queries alone."""
    blends: list[Annotated[float, Field(gt=0, lt=1)]] | None = None
    """Blends of tuned and base weights that compete too, by the tuned share. Default: 0.5, tried only when
    the tuned model does not win on real questions."""
    retrieval_model: str = DEFAULT_MODELS["embedder"]
    """Rerankers: the embedding model that finds the held-out queries' candidates."""
    top_k: PositiveInt | None = None
    """Rerankers: candidates for each held-out query. Default: 100 on a GPU, 20 on a CPU."""

    @property
    def bases(self) -> list[str]:
        named = [self.base_model] if self.base_model else []
        return list(dict.fromkeys(named + self.base_candidates)) or [self.model]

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


def finetune(
    config: FinetuneConfig, before_training: Callable[[FinetuneConfig], None] = lambda _: None
) -> Summary:
    """Train, then write the best of the tuned models and the base to `model/` under `artifact_root`."""
    layout = config.layout
    sources = config.train_data_path or str(layout.train_data)
    if not config.train_data_path and not layout.train_data.exists():
        raise UserError(f"There is no training data at {sources}. Run prep, or set train_data_path.")
    if not config.save_checkpoints:
        raise UserError("finetune takes its model from the last checkpoint. Leave save_checkpoints on.")
    for name in filter(None, [*config.bases, config.teacher_model]):
        folder = resolve_model(name).resolve()
        if any(folder.is_relative_to(own.resolve()) for own in (layout.model, layout.checkpoints)):
            role = "base" if name in config.bases else "teacher"
            raise UserError(
                f"This run would replace its own {role} model in {layout.root}. Choose another output folder."
            )
    dev_sources = config.val_data_path or (None if config.train_data_path else str(layout.dev_data))
    compares = config.keep_best or len(config.bases) > 1
    held_out = compares and [source_digest(plain(dev_sources)) if dev_sources else None]
    inputs = [
        [(name, _checkpoints(_from_base(config, name), sources, held_out).run) for name in config.bases],
        config.model_dump(
            include={"keep_best", "min_confidence", "tuned_share", "blends", "top_k", "restore_from"}
        ),
        model_digest(config.retrieval_model) if config.kind == "reranker" else None,
    ]

    def build(scratch: Path) -> Summary:
        data = read_rows(config, sources)
        dev = read_training_set(plain(dev_sources), config.data_seed) if dev_sources else None
        if compares and not (dev and dev.questions):
            data, dev = hold_out(data, config.data_seed)
        if config.base_model is None and not config.base_candidates:
            from embedsmith.documents.language import require_english

            require_english(texts_of(data.passages))

        from embedsmith.train.contest import Contest

        dev = dev if dev and dev.questions else None
        real = dev is not None and "cutout" not in column(dev.questions, "origin")
        contest = Contest(config, as_collection(dev, data), real) if dev and compares else None
        bases = contest.best_base(config) if contest and len(config.bases) > 1 else []
        for each in bases:
            log.info("%s: nDCG@10 %.3f on the dev queries", each["name"], each["ndcg"])
        chosen = _from_base(config, next((each["name"] for each in bases if each["chosen"]), config.bases[0]))
        before_training(chosen)

        data, summary = _teachable(chosen, data)
        summary |= {"base_model": chosen.model, "model_changes": chosen.model_changes(), "bases": bases}
        winner = None
        if data.questions:
            checkpoints = _checkpoints(chosen, sources, held_out)
            winner, result = _tune(chosen, data, dev, checkpoints, contest, scratch / STATE_DIR)
            summary |= result
        distributed.barrier()
        if distributed.rank() == 0:
            _write(chosen, winner, summary, data, scratch / layout.model.name)
        return summary

    summary = config.output.produce(inputs, build, together=True)
    log.info("%s", summary.get("verdict", "The tuned model was not compared with the base."))
    return summary


def _from_base(config: FinetuneConfig, name: str) -> FinetuneConfig:
    return config.model_copy(update={"base_model": name})


def _teachable(config: FinetuneConfig, data: TrainingSet) -> tuple[TrainingSet, Summary]:
    """Without the cut-out queries, if their teacher would mislead; and what the corpus says about that."""
    real = [row for row, origin in enumerate(column(data.questions, "origin")) if origin != "cutout"]
    if len(real) == len(data.questions) or config.distils or config.word_weight:
        return data, {}
    summary: Summary = {}
    if config.word_weight == 0:
        reason = "word_weight=0 turns off the teacher of cut-out queries"
    elif (share := code_share(texts_of(data.passages))) > 0.5:
        reason = (
            f"{share:.0%} of the passages look like source code. People do not ask in the words of code, so "
            "a teacher that matches words would do harm"
        )
        summary["hybrid_weight"] = _HYBRID_WEIGHT_FOR_CODE
    else:
        return data, {
            "evidence": [f"{1 - share:.0%} of the passages are prose, so the teacher counted matching words."]
        }
    if real:
        summary["evidence"] = [f"Cut-out queries were left out: {reason}."]
    else:
        verdict = (
            f"The base model is kept, untrained: {reason}. Give real questions with train_data_path, an LLM "
            "with qa_generation_model, or a stronger model as teacher_model."
        )
        summary |= {"selected": "base", "verdict": verdict, "steps": 0, "seconds": 0.0, "tokens": 0}
    return replace(data, questions=pick_questions(data.questions, real)), summary


def _tune(
    config: FinetuneConfig,
    data: TrainingSet,
    dev: TrainingSet | None,
    checkpoints: Checkpoints,
    contest: "Contest | None",
    scratch: Path,
) -> tuple[Path | None, Summary]:
    """The winner's folder, or None for the base, and the summary."""
    from embedsmith.search.vectors import VectorCache
    from embedsmith.train.contest import as_served, blended
    from embedsmith.train.job import run_training

    own_folder = config.overwrite or config.checkpoint_dir is None
    summary = run_training(
        config, data, dev, checkpoints, replace=own_folder, cache=VectorCache(config.layout.vectors)
    )
    summary |= {"selected": "finetuned", "keep_index": config.keep_index}
    last = resolve_model(checkpoints.folder / "LATEST")
    kept = {"tuned": last}
    for path in checkpoints.saved():
        if (folder := resolve_model(path)).resolve() != last.resolve():
            kept[f"checkpoint {path.name}"] = folder
    if (share := config.tuned_share or _tuned_share(config, data)) < 1:
        kept = {name: blended(config, folder, share, scratch / name) for name, folder in kept.items()}
        summary["tuned_share"] = share
    if not (contest and config.keep_best):
        return as_served(config, kept["tuned"], scratch / "towers"), summary
    winner, result = contest.select(config, kept, scratch)
    return winner, summary | result


def _tuned_share(config: FinetuneConfig, data: TrainingSet) -> float:
    """A strong base has less to learn from matching words and more to lose, which cut-outs cannot show."""
    from embedsmith.train.job import load_model

    if config.distils or set(column(data.questions, "origin")) != {"cutout"}:
        return 1
    blocks = load_model(config, trainable=False, device="cpu").network.blocks()
    weights = sum(weight.numel() for block in blocks for weight in block.parameters())
    return 0.5 if weights > _MOST_WEIGHTS_OF_A_WEAK_MODEL else 1


def _write(
    config: FinetuneConfig, winner: Path | None, summary: Summary, data: TrainingSet, folder: Path
) -> None:
    from embedsmith.models.folder import read_spec
    from embedsmith.report.card import CARD, model_card
    from embedsmith.train.job import load_model

    if winner:
        shutil.copytree(winner, folder)
    else:
        load_model(config, device="cpu").save(folder)
    origins = column(data.questions, "origin")
    card = model_card(summary, read_spec(folder), len(data.passages), origins, config.mathematics())
    (folder / CARD).write_text(card, encoding="utf-8")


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
