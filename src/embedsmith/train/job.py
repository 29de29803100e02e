"""A training run from its settings: load, resume, fit, save."""

import logging
import math
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from embedsmith import distributed
from embedsmith.artifacts import Summary
from embedsmith.errors import UserError
from embedsmith.models.embedder import Embedder
from embedsmith.models.model import TextModel
from embedsmith.models.network import Network
from embedsmith.models.reranker import Reranker
from embedsmith.progress import duration
from embedsmith.records import TrainingSet
from embedsmith.search.vectors import VectorCache
from embedsmith.storage import STATE_DIR, exclusive
from embedsmith.train import head, lora, rates, recipe
from embedsmith.train.batch import Phase, Plan
from embedsmith.train.checkpoints import STATE_FILE, Checkpoints, progress_of
from embedsmith.train.config import TrainConfig
from embedsmith.train.distill.plan import distillation_plan
from embedsmith.train.gradients import Runner
from embedsmith.train.loop import fit, validate
from embedsmith.train.matryoshka import nested_phase, trained_sizes
from embedsmith.train.memory import token_budget
from embedsmith.train.monitor import Monitor, Snapshot
from embedsmith.train.optimizer import Optimizer, shard

log = logging.getLogger(__name__)


def load_model(config: TrainConfig, trainable: bool = True, device: str | None = None) -> TextModel:
    """The base model as `config` has it."""
    kind = Embedder if config.kind == "embedder" else Reranker
    device = device or config.device
    return kind.load(
        config.model, device, config.trust_remote_code, trainable=trainable, **config.model_changes()
    )


def run_training(
    config: TrainConfig,
    data: TrainingSet,
    held_out: TrainingSet | None,
    checkpoints: Checkpoints,
    *,
    replace: bool,
    cache: VectorCache | None = None,
) -> Summary:
    """Train to the end, or resume to it. `replace` lets this run delete another one's checkpoints."""
    distributed.join(config.timeout_minutes)
    with ExitStack() as stack:
        distributed.on_first_rank(lambda: stack.enter_context(exclusive(checkpoints.folder, "train")))
        model = load_model(config)
        sharded = config.strategy == "fsdp2" and distributed.size() > 1
        if sharded and model.tokenizer.images:
            log.warning("Sharded weights cannot be trained on images, so each rank holds the whole model.")
            sharded = False
        cache = cache or VectorCache(checkpoints.folder / STATE_DIR / "vectors")
        _ = model.identity  # taken before adapters are added: untrained, they change no vector
        sizes = trained_sizes(config.matryoshka_dims, model.dimension) if config.matryoshka_dims else None
        _add_adapter(config, model)
        network, random = model.network, config.dropout or config.lora_dropout > 0
        _freeze(config, network)
        # DoRA takes norms of the fp32 weights, and a shard has one precision.
        if config.lora_dim and not (config.use_dora or sharded):
            lora.round_frozen(network)
        _choose_passes(config, network, random)

        def budget() -> int:
            return config.max_tokens_in_memory or token_budget(network, sharded)

        plan, heads = _plan(config, data, model, budget(), cache)
        tokens = budget()  # the plan may have put vectors on the GPU
        if sizes:
            plan = Plan(*(nested_phase(phase, sizes, model.spec.l2_normalize) for phase in plan.phases))
        validating = held_out and (config.val_every_steps or config.validate_checkpoints)
        checks = recipe.validation_plan(config, held_out, model, tokens) if held_out and validating else None
        start = distributed.on_first_rank(lambda: checkpoints.open(config.restore_from, replace))

        snapshot = None
        if distributed.rank() == 0 and config.save_checkpoints:
            twin = load_model(config, device="cpu")
            head.match(twin.network, network)
            snapshot = Snapshot(twin, _add_adapter(config, twin))
        if sharded:
            shard(network)
        optimizer = Optimizer(
            network,
            sharded=sharded,
            weight_decay=config.weight_decay,
            betas=config.adam_betas,
            eps=config.adam_eps,
            max_grad_norm=config.max_grad_norm,
            heads=heads,
            head_lr_factor=config.distill_losses.projection_lr_factor if config.distill_losses else 1,
        )
        total = min(len(plan), config.max_steps or len(plan))
        steps = range(_restore(optimizer, start) if start else 0, total)
        _announce(plan.phases, steps, start)
        runner = Runner(model, tokens, lockstep=sharded, random=random)

        def check() -> dict[str, float]:
            assert checks
            network.eval()
            result = validate(runner, checks)
            _training_mode(network, config)
            return result

        _training_mode(network, config)
        monitor = Monitor(
            config, plan, total - 1, checkpoints, optimizer.state, snapshot, check if checks else None
        )
        stop_signal = signal.Signals[config.preemption_signal] if config.preemption_signal else None
        with closing(monitor):
            finished = fit(
                runner,
                optimizer,
                plan,
                steps,
                rates.schedule(config, model, plan, total),
                monitor,
                word_factor=rates.word_factor(config, data, model, plan),
                seed=config.seed,
                stop_signal=stop_signal,
            )
        distributed.barrier()
    if stop_signal and not finished:
        log.warning("Stopped by %s. Run the same command to go on.", stop_signal.name)
        raise SystemExit(128 + stop_signal)
    planned = {"phases": [phase.description for phase in plan.phases], "matryoshka_dims": sizes}
    return distributed.on_first_rank(partial(_summary, checkpoints, total)) | planned


def _plan(
    config: TrainConfig, data: TrainingSet, model: TextModel, tokens: int, cache: VectorCache
) -> tuple[Plan, dict[str, Tensor]]:
    if config.distils and isinstance(model, Embedder):
        return distillation_plan(config, data, model, tokens, cache)
    return recipe.training_plan(config, data, model, tokens, cache), {}


def _choose_passes(config: TrainConfig, network: Network, random: bool) -> None:
    if config.activation_checkpointing:
        network.passes.checkpoint()
    # A pass that is repeated for its gradient must draw the same dropout, which two graphs need not.
    network.passes.may_compile = config.compile is not False and not random
    if config.compile:
        network.compile_for(math.inf)
        if not network.passes.compiled:
            log.warning("Not compiling: that needs a GPU with bf16, a model that packs, and no dropout.")


def _freeze(config: TrainConfig, network: Network) -> None:
    if not config.frozen_modules:
        return
    frozen = [
        module.requires_grad_(False)
        for name, module in network.named_modules()
        if any(fnmatchcase(name, pattern) for pattern in config.frozen_modules)
    ]
    parts = ", ".join(f"model.{name}" for name, _ in network.model.named_children())
    if not frozen:
        log.warning("Nothing is frozen: %s matches no part of the model (%s).", config.frozen_modules, parts)
    if not any(weight.requires_grad for weight in network.parameters()):
        raise UserError(f"Freezing {config.frozen_modules} leaves nothing to train. The model has: {parts}.")


def _add_adapter(config: TrainConfig, model: TextModel) -> Any:
    if not config.lora_dim:
        return None
    torch.manual_seed(config.seed)
    return lora.add_adapter(
        model,
        dim=config.lora_dim,
        alpha=config.lora_alpha,
        dropout=config.lora_dropout,
        targets=config.lora_target_modules,
        excluded=config.lora_exclude_modules,
        dora=config.use_dora,
        dropout_after=config.lora_dropout_position == "post",
        xavier=config.lora_init == "xavier",
    )


def _training_mode(network: Network, config: TrainConfig) -> None:
    """Training mode does nothing here but turn dropout on."""
    network.train(config.dropout)
    for name, module in network.named_modules():
        if "lora_dropout" in name:
            module.train()


def _restore(optimizer: Optimizer, folder: Path) -> int:
    try:
        with safe_open(folder / STATE_FILE, "pt") as stored:
            optimizer.restore(stored)
    except (SafetensorError, RuntimeError, OSError) as error:
        raise UserError(
            f"Cannot resume from {folder}: it is damaged or holds another model ({error}). Delete or move it."
        ) from None
    return progress_of(folder)["step"] + 1


def _announce(phases: Sequence[Phase], steps: range, start: Path | None) -> None:
    if not steps:
        log.info("%s already holds the finished run; nothing is left to train.", start)
        return
    for phase in phases:
        log.info("Training on %s: %d steps", phase.description, phase.epochs * phase.steps_per_epoch)
    if steps.stop < sum(phase.epochs * phase.steps_per_epoch for phase in phases):
        log.info("max_steps ends the run after %d steps", steps.stop)
    if start:
        log.info("Resuming from %s", start)


def _summary(checkpoints: Checkpoints, steps: int) -> Summary:
    rows = checkpoints.history("training")
    seconds, tokens = (sum(row[key] for row in rows) for key in ("time_per_step", "tokens"))
    if rows:
        log.info("Trained %d steps in %s, %.0f tokens/s", len(rows), duration(seconds), tokens / seconds)
    return {"steps": steps, "seconds": seconds, "tokens": tokens, "checkpoint_dir": str(checkpoints.folder)}
