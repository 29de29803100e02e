"""The settings of a training run. `finetune` and `embedsmith train` both end up here."""

import signal
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from embedsmith.settings import (
    FreeForm,
    LoadSettings,
    LocalPath,
    PairSettings,
    Settings,
    SpecSettings,
    StageSettings,
    default_model,
)
from embedsmith.train.distill.config import DistillSettings, TokenizerOptions


class Source(Settings):
    path: str
    num_samples: PositiveInt | None = None


Sources = str | list[str | Source] | Source


class TrainConfig(DistillSettings, StageSettings, LoadSettings, SpecSettings, PairSettings):
    kind: Literal["embedder", "reranker"] = "embedder"
    """What is trained. The embed and rerank commands set it."""
    base_model: str | None = None
    """The model to start from: a Hub name, a model folder, a run's folder or a checkpoint. Default for an
    embedder: granite-embedding-small-english-r2, or granite-embedding-english-r2 on a GPU."""
    tokenizer: str | None = None
    """Take the tokenizer from this model instead."""
    tokenizer_options: TokenizerOptions | None = None
    """Passed to transformers as it loads the tokenizer, and saved with it."""
    extract_submodel: str | None = None
    """Train only this part of a composite model, such as language_model."""

    train_data_path: Sources | None = None
    """Training data in any supported format, or a list of paths or {path, num_samples}. Default: prep's."""
    val_data_path: Sources | None = None
    """Held-out data. Default: prep's, or a share of the training questions when you name those."""
    max_train_samples: PositiveInt | None = None
    """Train on only this many rows."""
    train_data_select_offset: NonNegativeInt = 0
    """Rows skipped before max_train_samples are taken."""
    shuffle_before_select: bool = False
    """Shuffle the rows as they are read, before any max_train_samples are taken."""
    use_dataset_instruction: bool = False
    """Put each corpus's own instructions before its texts, in place of the prefixes."""
    data_seed: NonNegativeInt = 42
    """Seeds which rows are sampled."""
    seed: NonNegativeInt = 42
    """Seeds the order of batches and all else."""

    batching: Literal["passages", "groups"] | None = None
    """passages: similar passages with all their questions. groups: NVIDIA's fixed groups. Default: passages,
    unless you set a size of the groups or train a reranker."""
    passages_per_batch: int | None = Field(None, ge=2)
    """Positives in a batch by passage. Default: 24, rising to 252 for large sets."""
    negatives_per_batch: NonNegativeInt | None = None
    """Listed negatives that join a batch by passage. Default: a sixth of its positives."""
    keep_index: bool = False
    """Tune only the query side, so that passage vectors stored with the base model stay valid."""
    word_weight: NonNegativeFloat | None = None
    """What matching words count for in the teacher of cut-out queries. 0 turns that teacher off. Default: 1
    for prose, 0 for source code."""
    cutouts_per_step: PositiveInt = 128
    """Cut-out queries in each step of training without labels."""
    global_batch_size: PositiveInt | None = None
    """Groups in a step. Default: 128, or an eighth of a small set but 16 to 64; 8 for a small reranker."""
    local_batch_size: PositiveInt | None = None
    """Groups that a rank adds to each pool of in-batch negatives. Default: 4. It does not bound memory."""
    train_n_passages: PositiveInt | None = None
    """Passages in a group, the positive included. Default: 5."""
    val_n_passages: PositiveInt | None = None
    """Passages in a validation group. Default: as in training."""
    positives: Literal["first", "cycle", "all"] = "all"
    """Which of a question's positives get a group: the first, another in each epoch, or all."""
    in_batch_negatives: bool = False
    """Groups also use the passages of the other groups in their local batch, on all ranks."""
    detach_remote_negatives: bool = True
    """In-batch negatives from another rank's local batch carry no gradient."""
    shuffle: bool = True
    """Shuffle the groups in each epoch."""
    drop_last: bool = False
    """Leave out the groups that do not fill a local batch on every rank."""
    temperature: PositiveFloat | None = None
    """Divides the scores in the loss. Default: by passage, half the spread of the model's cosines, from 0.02
    to 0.0625; 0.02 in groups; 1 for rerankers."""
    matryoshka_dims: list[PositiveInt] | None = None
    """Also train each vector's first dimensions, at these sizes, to work alone, as in [256,128,64]."""

    num_epochs: PositiveInt | None = None
    """Passes over the questions. Default: 3, or 1 for a reranker. Cut-out queries are seen once."""
    max_steps: PositiveInt | None = None
    """Stop after this many steps."""
    learning_rate: PositiveFloat | None = None
    """The peak learning rate. Default: by the model's width, the kind of batch and the run's length."""
    embedding_lr_factor: PositiveFloat | None = None
    """The word embeddings' learning rate over the others'. Default: for a small embedder 5 by passage, 60 on
    cut-out queries alone, else 20; 1 in groups and for other models."""
    lr_warmup_steps: NonNegativeInt | None = 5
    """Steps in which the learning rate rises. null: a tenth of the run, at most 1000."""
    lr_decay_style: Literal["linear", "cosine", "constant", "inverse-square-root"] = "linear"
    """How the learning rate falls."""
    lr_decay_steps: PositiveInt | None = None
    """The step at which it reaches min_lr. Default: the last."""
    init_lr: NonNegativeFloat | None = None
    """The first step's learning rate. Default: a tenth of the peak."""
    min_lr: NonNegativeFloat | None = None
    """The final learning rate. Default: a hundredth of the peak."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay; biases and norms get none."""
    adam_betas: tuple[float, float] = (0.9, 0.999)
    """AdamW's betas."""
    adam_eps: PositiveFloat = 1e-8
    """AdamW's epsilon."""
    max_grad_norm: PositiveFloat | None = 1.0
    """Gradients are clipped to this norm."""
    dropout: bool = False
    """Use the model's own dropout. It nearly doubles the time of a CPU step."""
    frozen_modules: list[str] = Field(default_factory=list)
    """Wildcard patterns of the parts of the model that are not trained, as in ["*vision*"]."""

    lora_dim: PositiveInt | None = None
    """Train LoRA adapters of this rank instead of all weights."""
    lora_alpha: PositiveFloat = 32
    """The adapters' output is scaled by lora_alpha / lora_dim."""
    lora_dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapters."""
    lora_dropout_position: Literal["pre", "post"] = "pre"
    """Whether that dropout acts on an adapter's input or on its output."""
    lora_init: Literal["kaiming", "uniform", "xavier"] = "kaiming"
    """How each adapter's first matrix is drawn. uniform is AutoModel's other name for kaiming."""
    lora_target_modules: list[str] = Field(default_factory=list)
    """Names or wildcard patterns of the layers to adapt. Default: every linear layer."""
    lora_exclude_modules: list[str] = Field(default_factory=list)
    """Names or wildcard patterns of layers to leave alone."""
    use_dora: bool = False
    """Train a magnitude beside each adapter (DoRA)."""

    max_tokens_in_memory: PositiveInt | None = None
    """Tokens whose activations a rank holds at once. It changes speed, never results. Default: what fits."""
    activation_checkpointing: bool = False
    """Recompute each block's activations in the backward pass. A GPU short of memory does so unasked."""
    compile: bool | None = None
    """Run the model's blocks through torch.compile, on a GPU with bf16 and without dropout. Default: when the
    run is long enough to repay it."""
    strategy: Literal["ddp", "fsdp2"] = "ddp"
    """With several ranks: each holds the whole model, or the weights are sharded."""
    timeout_minutes: PositiveFloat = 60
    """How long a rank waits for the others."""

    checkpoint_dir: LocalPath | None = None
    """Where checkpoints and logs go. Default: stage2_finetune/checkpoints under artifact_root."""
    save_checkpoints: bool = True
    """Off, only the logs are written there."""
    checkpoint_every_steps: PositiveInt | None = 200
    """Steps between checkpoints. The last step and a stop signal always save one."""
    save_checkpoint_every_epoch: bool = False
    """Also save at the end of each epoch."""
    val_every_steps: PositiveInt | None = None
    """Steps between validations."""
    validate_checkpoints: bool | None = None
    """Validate at each checkpoint too. Default: when val_every_steps is set."""
    max_recent_checkpoints: PositiveInt | None = 1
    """Older checkpoints are deleted, except the one with the lowest validation loss. null keeps all."""
    async_checkpoints: bool = False
    """Write checkpoints while training goes on."""
    restore_from: str | None = None
    """LATEST or a checkpoint to go on from, even if it is another run's. The same run resumes unasked."""
    preemption_signal: str | None = "SIGTERM"
    """The signal on which the run saves a checkpoint and stops."""
    loss_average_window_steps: PositiveInt = 50
    """Steps in the logged running mean of the loss."""
    wandb: FreeForm | None = None
    """Log to Weights & Biases, with these arguments for wandb.init, as in wandb.project=search."""
    log_remote_every_steps: PositiveInt = 1
    """Steps between reports to Weights & Biases."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "reranker" and (self.batching == "passages" or self.in_batch_negatives):
            raise ValueError(
                "A reranker reads each pair anew, so it trains in groups without in-batch negatives"
            )
        if self.kind == "embedder" and self.pair_changes():
            raise ValueError("prompt_template, rerank_max_length and score_temperature are for rerankers")
        if self.kind == "reranker" and (self.distils or self.matryoshka_dims):
            raise ValueError("A teacher and matryoshka_dims are for embedders")
        if self.keep_index and (self.grouped or self.distils or self.matryoshka_dims):
            raise ValueError(
                "keep_index trains an embedder's queries against the whole index. It cannot be combined with "
                "groups, a teacher model or matryoshka_dims"
            )
        if self.distill_losses and self.batching == "passages":
            raise ValueError("AutoModel's distillation losses need fixed groups. Remove batching")
        shares = self.in_batch_negatives or self.distill_losses
        if self.train_n_passages == 1 and self.grouped and not shares:
            raise ValueError("Groups of one passage have no negatives. Use more, or in-batch negatives")
        if self.use_dora and self.lora_dropout and self.lora_dropout_position == "post":
            raise ValueError("DoRA takes dropout only on its input. Set the dropout's position to pre")
        if self.preemption_signal not in (None, *signal.Signals.__members__):
            raise ValueError(
                f"preemption_signal '{self.preemption_signal}' is no signal. Use one such as SIGTERM"
            )
        return self

    @property
    def model(self) -> str:
        return self.base_model or default_model(self.kind, self.device)

    @property
    def grouped(self) -> bool:
        sized = (
            self.global_batch_size
            or self.local_batch_size
            or self.train_n_passages
            or self.in_batch_negatives
            or self.distill_losses
        )
        return self.batching == "groups" or (
            self.batching is None and (self.kind == "reranker" or bool(sized))
        )

    def model_changes(self) -> dict[str, Any]:
        """Keyword arguments that load the base model as it is trained."""
        parts = self.model_dump(
            include={"tokenizer", "tokenizer_options", "extract_submodel"}, exclude_none=True
        )
        return self.spec_changes() | self.pair_changes() | parts

    def mathematics(self) -> dict[str, Any]:
        """The settings that can change the trained weights. Models and data count by their content."""
        incidental = """base_model train_data_path val_data_path device attn_implementation trust_remote_code
            max_tokens_in_memory activation_checkpointing strategy timeout_minutes checkpoint_dir
            save_checkpoints checkpoint_every_steps save_checkpoint_every_epoch val_every_steps
            validate_checkpoints val_n_passages max_recent_checkpoints async_checkpoints restore_from
            preemption_signal loss_average_window_steps wandb log_remote_every_steps compile"""
        values = self.identity(*incidental.split()) | self.teacher_digests()
        return {key: value for key, value in values.items() if key in TrainConfig.model_fields}


def plain(sources: Sources) -> list[Any]:
    """`sources` as the readers take them."""
    listed = sources if isinstance(sources, list) else [sources]
    return [each if isinstance(each, str) else each.model_dump(exclude_none=True) for each in listed]
