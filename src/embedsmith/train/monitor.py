"""What happens between steps: logs, validation and checkpoints."""

import io
import logging
import math
import signal
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.models.model import TextModel
from embedsmith.storage import write_json
from embedsmith.train import lora
from embedsmith.train.batch import Plan
from embedsmith.train.checkpoints import STATE_FILE, Checkpoints, progress_of
from embedsmith.train.config import TrainConfig
from embedsmith.train.diagnosis import first_not_finite
from embedsmith.train.loop import Metrics

log = logging.getLogger(__name__)


class Snapshot:
    """A plain copy of the model on the CPU, from which checkpoints are written while training goes on."""

    def __init__(self, model: TextModel, adapter: Any) -> None:
        self._model, self._adapter, self.base_folder = model, adapter, model.folder

    def save(self, state: dict[str, Tensor], folder: Path) -> None:
        """Write the model with the weights of an optimizer's `state`: `consolidated/`, and any adapter."""
        weights = {
            name.removeprefix("weight/"): each for name, each in state.items() if name.startswith("weight/")
        }
        if "projection.weight" in weights:  # a distilled student's, under AutoModel's file name and keys
            weight, bias = weights.pop("projection.weight"), weights.pop("projection.bias")
            sizes = {"in_features": weight.shape[1], "out_features": weight.shape[0]}
            torch.save({"weight": weight, "bias": bias, **sizes}, data := io.BytesIO())
            (folder.parent / "projection.pt").write_bytes(data.getvalue())  # torch hides a full disk's error
        unknown = self._model.network.load_state_dict(weights, strict=False).unexpected_keys
        assert not unknown
        if self._adapter:
            self._adapter.save_pretrained(folder, save_embedding_layers=False)
        (lora.merged(self._model, self._adapter) if self._adapter else self._model).save(
            folder / "consolidated"
        )


class Monitor:
    """The loop's `after_step`. Every rank calls it; rank 0 writes."""

    def __init__(
        self,
        config: TrainConfig,
        plan: Plan,
        last_step: int,
        checkpoints: Checkpoints,
        state: Callable[[], dict[str, Tensor]],
        snapshot: Snapshot | None,
        validate: Callable[[], Metrics] | None,
    ) -> None:
        self._config, self._plan, self._last, self._checkpoints = config, plan, last_step, checkpoints
        self._state, self._snapshot, self._validate = state, snapshot, validate
        self._phases = [number for number, phase in enumerate(plan.phases) for _ in range(phase.epochs)]
        self._writes = distributed.rank() == 0
        earlier = [row["loss"] for row in checkpoints.history("training")] if self._writes else []
        self._losses = deque(earlier, config.loss_average_window_steps)
        self._remote = _start_wandb(config) if config.wandb is not None and self._writes else None
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._unpruned = self._writes
        self._interrupted = False
        alone = distributed.size() == 1 and threading.current_thread() is threading.main_thread()
        if (
            alone
            and config.save_checkpoints
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        ):
            signal.signal(signal.SIGINT, self._interrupt)

    def __call__(self, step: int, metrics: Metrics, stopping: bool) -> None:
        config, epoch, interrupted = self._config, self._plan.epoch(step), self._interrupted
        stopping = stopping or (interrupted and step != self._last)

        def due(every: int | None) -> bool:
            return bool(every and (step + 1) % every == 0)

        # Only a step with a finite loss shows that the checkpoint before it can take the older ones' place.
        if self._unpruned and (self._writing is None or self._writing.done()):
            self._prune(step - 1)
        self._losses.append(metrics["loss"])
        metrics = {**metrics, "loss_avg_window": sum(self._losses) / len(self._losses)}
        self._record("training", step, epoch, metrics, remote=due(config.log_remote_every_steps))
        epoch_ends = config.save_checkpoint_every_epoch and self._plan.epoch(step + 1) != epoch
        regular = due(config.checkpoint_every_steps) or epoch_ends or step == self._last
        losses = {"train_loss": metrics["loss"]}
        with_checkpoint = regular and config.validate_checkpoints is not False
        if self._validate and not stopping and (with_checkpoint or due(config.val_every_steps)):
            result = self._validate()
            if not math.isfinite(result["val_loss"]):
                raise _diverged(step, f"the validation loss is {result['val_loss']}")
            log.info(
                "Step %d: validation loss %.4f, accuracy %.3f", step, result["val_loss"], result["val_acc1"]
            )
            self._record("validation", step, epoch, result, remote=True)
            losses["val_loss"] = result["val_loss"]
        if config.save_checkpoints and (regular or stopping):
            if self._unpruned:
                self._prune(step - 1)
            state = self._state()
            if name := distributed.on_first_rank(lambda: first_not_finite(state.items())):
                raise _diverged(step, f"{name} is not finite")
            if self._writes:
                self._unpruned = True
                job = (epoch, step, losses, lambda folder: self._write(folder, state))
                self._writing = self._writer.submit(self._checkpoints.save, *job)
            if not config.async_checkpoints:
                distributed.on_first_rank(self._wait)
        if interrupted:
            raise KeyboardInterrupt

    def _interrupt(self, *_: object) -> None:
        """The first Ctrl-C lets the step end and be saved. A second one stops at once."""
        self._interrupted = True
        signal.signal(signal.SIGINT, signal.default_int_handler)

    def close(self) -> None:
        if signal.getsignal(signal.SIGINT) == self._interrupt:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            self._wait()
            saved = self._checkpoints.saved() if self._unpruned else []
            if saved and progress_of(saved[-1])["step"] >= self._last:
                self._prune(self._last)
        finally:
            self._writer.shutdown()
            if self._remote:
                self._remote.finish()
        if self._interrupted:
            raise KeyboardInterrupt

    def _prune(self, good_step: int) -> None:
        self._wait()
        self._checkpoints.prune(good_step)
        self._unpruned = False

    def _wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def _record(self, name: str, step: int, epoch: int, metrics: Metrics, remote: bool) -> None:
        values = {"epoch": epoch, "phase": self._phases[epoch], **metrics}
        if self._writes:
            self._checkpoints.record(name, {"step": step, **values})
        if self._remote and remote:
            self._remote.log(values, step=step)

    def _write(self, folder: Path, state: dict[str, Tensor]) -> None:
        assert self._snapshot
        (folder / STATE_FILE).parent.mkdir(parents=True)
        save_file(state, folder / STATE_FILE)
        self._snapshot.save(state, folder / "model")
        versions = {name: version(name) for name in ("torch", "transformers", "tokenizers")}
        source = {"base_model_folder": self._snapshot.base_folder}  # a Hub model's ends in its revision
        write_json(folder / "origin.json", self._checkpoints.origin | source | versions)
        settings = self._config.model_dump(mode="json", exclude={"wandb"})
        (folder / "config.yaml").write_text(yaml.safe_dump(settings, allow_unicode=True), encoding="utf-8")


def _diverged(step: int, what: str) -> UserError:
    return UserError(
        f"After step {step} {what}, so these weights are not saved. Lower learning_rate. "
        "The checkpoints saved so far are kept."
    )


def _start_wandb(config: TrainConfig) -> Any:
    try:
        import wandb
    except ImportError:
        raise UserError("Logging to Weights & Biases needs its package: pip install wandb") from None
    try:
        return wandb.init(config=config.mathematics(), **(config.wandb or {}))
    except (TypeError, wandb.Error) as error:
        raise UserError(f"Weights & Biases did not start: {error}") from None
