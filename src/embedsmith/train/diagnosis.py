"""Why a step's loss or gradients are not finite."""

import textwrap
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from embedsmith import distributed
from embedsmith.errors import UserError
from embedsmith.models.model import TextModel
from embedsmith.train.batch import Batch

_HUGE_WEIGHT = 1e4  # no trained model has one


def first_not_finite(tensors: Iterable[tuple[str, Tensor]]) -> str | None:
    """Its name. The extremes tell, and they need no copy of the tensor."""
    for name, tensor in tensors:
        if tensor.numel() and not all(each.isfinite() for each in tensor.detach().aminmax()):
            return name
    return None


def not_finite(model: TextModel, batches: Sequence[Batch], step: int, loss: float, norm: float) -> UserError:
    """The error for a step that failed. `model` has the weights from before that step."""
    cause = _cause(model, batches, step, loss) if distributed.size() == 1 else "Lower learning_rate."
    return UserError(
        f"At step {step} the loss is {loss} (gradient norm {norm}). {cause} "
        "The checkpoints saved so far are kept."
    )


@torch.no_grad()
def _cause(model: TextModel, batches: Sequence[Batch], step: int, loss: float) -> str:
    weights = dict(model.network.named_parameters())
    name = first_not_finite(weights.items()) or max(weights, key=lambda key: float(weights[key].abs().max()))
    if not (largest := float(weights[name].abs().max())) < _HUGE_WEIGHT:
        if not step:
            return f"The base model is damaged: {name} holds {largest:.3g}. Fetch it again."
        return (
            f"Training has diverged: {name} holds {largest:.3g}. Lower learning_rate, and start afresh or "
            f"from a checkpoint before step {step - 1}."
        )
    for batch in batches:
        if not batch.target.isfinite().all():
            return "The teacher's scores or vectors are not finite. Check teacher_model or teacher_vectors."
        outputs = model.results(batch.texts)
        bad = [
            text
            for text, row in zip(batch.texts, outputs, strict=True)
            if not torch.tensor(row).isfinite().all()
        ]
        if bad:
            example = textwrap.shorten(model.tokenizer.backend.decode(bad[0].ids[:200].tolist()), 80)
            return (
                f"The model's output is not finite for {len(bad)} of {len(batch.texts)} texts, such as "
                f"'{example}'. Remove them from the data, or lower learning_rate."
            )
    what = "gradients" if torch.tensor(loss).isfinite() else "scores"
    return f"Weights and outputs are finite, but the {what} are not. Raise temperature."
