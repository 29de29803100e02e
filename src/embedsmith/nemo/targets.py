"""The `_target_` names that we know. They are only ever looked up here, never imported."""

from typing import Any, NamedTuple

from embedsmith.errors import did_you_mean
from embedsmith.nemo.config_file import Keys


class Adam(NamedTuple):
    """An optimizer's own defaults."""

    lr: float
    weight_decay: float
    decoupled: bool = True


# AutoModel exports a class under several paths, so its own names are matched by how they end.
_TARGETS: dict[str, dict[str, Any]] = {
    "recipe": {
        "TrainBiEncoderRecipe": "embedder",
        "TrainCrossEncoderRecipe": "reranker",
        "EmbeddingDistillRecipe": "student",
    },
    "model": {
        "NeMoAutoModelBiEncoder.from_pretrained": "embedder",
        "NeMoAutoModelCrossEncoder.from_pretrained": "reranker",
        "RetrieverStudentWithProjection.build": "student",
        "StudentWithProjection.build": "student",
    },
    "teacher_model": dict.fromkeys(
        ("RetrieverTeacherEmbeddingEncoder.build", "TeacherEmbeddingEncoder.build")
    ),
    "distill_loss": {"EmbeddingDistillLoss": None},
    "mse_loss": {"EmbeddingMSELoss": None},
    "score_loss": {"ScoreDistillLoss": None},
    "intermediate_loss": {"IntermediateDistillLoss": None},
    "infonce_loss": {"InfoNCELoss": None},
    "infonce_distill_loss": {"InfoNCEDistillLoss": None},
    "tokenizer": {
        "NeMoAutoTokenizer.from_pretrained": "nemo",
        "transformers.AutoTokenizer.from_pretrained": "plain",
        "LlamaNemotronVLProcessor.from_pretrained": "processor",
        "Mistral3BiEncoderProcessor.from_pretrained": "processor",
    },
    "dataset": {
        "retrieval_dataset_inline.make_retrieval_dataset": "inline",
        "InlineRetrievalDatasetConfig": "inline",
        "make_retrieval_dataset": "any",
        "RetrievalDatasetConfig": "any",
        "make_normalized_retrieval_dataset": "normalized",
        "NormalizedRetrievalDatasetConfig": "normalized",
    },
    "dataloader": {
        "torchdata.stateful_dataloader.StatefulDataLoader": "loader",
        "torch.utils.data.DataLoader": "loader",
    },
    "collate_fn": {
        "BiEncoderCollator": "embedder",
        "CrossEncoderCollator": "reranker",
        "BiEncoderDistillCollator": "student",
        "ProcessorMethodCollator": "processor",
        "make_vision_collator_from_processor_method": "processor",
    },
    "peft": {"PeftConfig": "lora"},
    "optimizer": {
        "torch.optim.AdamW": Adam(1e-3, 0.01),
        "torch.optim.adamw.AdamW": Adam(1e-3, 0.01),
        "torch.optim.Adam": Adam(1e-3, 0, decoupled=False),
        "transformer_engine.pytorch.optimizers.FusedAdam": Adam(1e-3, 0),
        "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam": Adam(1e-3, 0),
        "flashoptim.FlashAdamW": Adam(1e-3, 0.01),
        "AdamConfig": Adam(1e-4, 0.01, decoupled=False),
        **dict.fromkeys(("AdamWConfig", "FusedAdamConfig", "FlashAdamWConfig"), Adam(1e-4, 0.01)),
    },
}


def target(keys: Keys, section: str) -> Any:
    """What the section's `_target_` stands for; None if it has none."""
    key = f"{section}._target_"
    if keys.get(key) is None:
        return None
    name = str(keys.get(key))
    table = _TARGETS[section.rpartition(".")[2].removeprefix("validation_")]
    for known, meaning in table.items():
        if name == known or (name.startswith("nemo_automodel.") and name.endswith(f".{known}")):
            return meaning
    hint = did_you_mean(name, table) or f" Use one of: {', '.join(table)}."
    raise keys.error(key, f"{name} is not supported, and a target is never imported.{hint}")
