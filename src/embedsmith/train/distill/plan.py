"""The plan of a run that has a teacher."""

from dataclasses import replace

from torch import Tensor

from embedsmith.errors import UserError
from embedsmith.models.embedder import Embedder
from embedsmith.records import TrainingSet, column, pick_questions
from embedsmith.search.vectors import VectorCache
from embedsmith.train import recipe
from embedsmith.train.batch import Plan
from embedsmith.train.config import TrainConfig
from embedsmith.train.distill.by_losses import by_losses
from embedsmith.train.distill.by_ranking import by_ranking
from embedsmith.train.distill.teacher import open_teacher, require_one_vector


def distillation_plan(
    config: TrainConfig, data: TrainingSet, model: Embedder, tokens: int, cache: VectorCache
) -> tuple[Plan, dict[str, Tensor]]:
    """The plan, and the weights outside the model that it trains. `model` is still the base."""
    require_one_vector(model, config.model)
    examples, device = recipe.examples_of(config, data, model), model.network.device
    if config.distill_losses:
        pooled = config.model_copy(update={"in_batch_negatives": True})
        phase, projection = by_losses(
            examples,
            recipe.grouping_of(pooled, model, len(data.questions), tokens),
            open_teacher(config, model, cache),
            config.distill_losses,
            model.dimension,
            device,
            instructed=config.use_dataset_instruction
            and bool(config.teacher_model or config.teacher_vectors_prefixed),
            epochs=config.num_epochs or 3,
            seed=config.seed,
        )
        return Plan(phase), projection

    if not model.spec.l2_normalize:
        raise UserError(f"A student learns unit vectors, which {config.model} lacks. Set l2_normalize=true.")
    after = Plan()
    if labelled := [row for row, origin in enumerate(column(data.questions, "origin")) if origin != "cutout"]:
        with_labels = replace(data, questions=pick_questions(data.questions, labelled))
        after = recipe.training_plan(config, with_labels, model, tokens, cache)
    phase = by_ranking(
        examples,
        open_teacher(config, model, cache),
        lambda texts, role: cache.encode(model, texts, role),
        device,
        epochs=config.teacher_epochs,
        seed=config.seed,
    )
    return Plan(phase, *after.phases), {}
