"""The settings of distillation."""

from typing import Any, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from embedsmith.errors import UserError
from embedsmith.hashing import digest
from embedsmith.models.source import model_digest
from embedsmith.settings import LocalPath, Settings, SpecSettings

STORED_FILES = ("index.json", "queries.npy", "docs.npy")

TokenizerOptions = dict[Literal["fix_mistral_regex", "split_special_tokens"], bool]


class TeacherOptions(SpecSettings):
    tokenizer_options: TokenizerOptions | None = None
    extract_submodel: str | None = None
    trust_remote_code: bool | None = None


class Contrast(Settings):
    """A loss over each query's candidates: its positive, its negatives and its batch's other positives."""

    weight: NonNegativeFloat = 0
    temperature: PositiveFloat = 0.05
    direction: Literal["q2d", "d2q", "symmetric"] = "q2d"
    use_in_batch_negatives: bool = True
    cross_device_negatives: bool = True
    normalize: bool = True

    @model_validator(mode="after")
    def _has_candidates(self) -> Self:
        if self.weight and self.direction != "q2d" and not self.use_in_batch_negatives:
            raise ValueError("Without use_in_batch_negatives, a passage has no queries to rank. Use q2d")
        return self


class TeacherContrast(Contrast):
    divergence: Literal["kl", "ce", "mse"] = "kl"


class Losses(Settings):
    """The terms of AutoModel's distillation loss."""

    cosine_weight: NonNegativeFloat = 1
    cosine_reduction: Literal["mean", "sum"] = "mean"
    mse_weight: NonNegativeFloat = 0
    mse_normalize: bool = False
    mse_reduction: Literal["mean", "sum", "batchmean"] = "mean"
    score_weight: NonNegativeFloat = 0
    score_temperature: PositiveFloat = 0.02
    nce: Contrast = Contrast()
    nce_distill: TeacherContrast = TeacherContrast()
    projection_lr_factor: NonNegativeFloat = 1

    @model_validator(mode="after")
    def _trains(self) -> Self:
        if not (self.projects or self.score_weight or self.contrasts):
            raise ValueError("Every loss has the weight 0, so nothing would be learnt. Raise one")
        return self

    @property
    def projects(self) -> bool:
        return bool(self.cosine_weight or self.mse_weight)

    @property
    def contrasts(self) -> list[Contrast]:
        return [each for each in (self.nce, self.nce_distill) if each.weight]


class DistillSettings(Settings):
    teacher_model: str | None = None
    """Distil this embedding model into base_model: a Hub name, a model folder or another run's folder."""
    teacher_options: TeacherOptions | None = None
    """Changes to what the teacher's folder says, as in teacher_options.query_prefix="query: "."""
    teacher_vectors: LocalPath | None = None
    """In place of teacher_model, a folder of its vectors in the format of AutoModel's teacher cache."""
    teacher_vectors_prefixed: bool = False
    """That folder knows each text by its prefix and the text together."""
    teacher_epochs: PositiveInt | None = None
    """Passes over the queries under teacher_model. Default: 1, or up to 4 when there are few."""
    distill_losses: Losses | None = None
    """Distil as AutoModel does, in fixed groups and with these losses, as in distill_losses.mse_weight=1."""

    @property
    def distils(self) -> bool:
        return bool(self.teacher_model or self.teacher_vectors)

    @model_validator(mode="after")
    def _one_teacher(self) -> Self:
        if self.teacher_model and self.teacher_vectors:
            raise ValueError("Name teacher_model or teacher_vectors, not both")
        if not self.distils and (self.distill_losses or self.teacher_options or self.teacher_epochs):
            raise ValueError("Distillation needs a teacher. Set teacher_model")
        return self

    def teacher_digests(self) -> dict[str, Any]:
        """The teacher by its content, in place of the setting that says where it is."""
        if self.teacher_vectors:
            files = [self.teacher_vectors / name for name in STORED_FILES]
            for missing in (file for file in files if not file.is_file()):
                raise UserError(f"There is no {missing}. Stored vectors need {', '.join(STORED_FILES)}.")
            return {"teacher_vectors": [digest(file) for file in files]}
        return {"teacher_model": model_digest(self.teacher_model)} if self.teacher_model else {}
