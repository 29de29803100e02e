"""Low-rank adapters, through peft."""

import copy
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Any

from torch import nn

from embedsmith.errors import UserError
from embedsmith.models.device import compute_dtype
from embedsmith.models.model import TextModel
from embedsmith.models.network import Network


def add_adapter(
    model: TextModel,
    *,
    dim: int,
    alpha: float,
    dropout: float = 0.0,
    targets: Sequence[str] = (),
    excluded: Sequence[str] = (),
    dora: bool = False,
    dropout_after: bool = False,
    xavier: bool = False,
) -> Any:
    """Freeze the backbone and give its linear layers (or `targets`) adapters. Returns peft's wrapper.

    The layers after pooling stay trainable, since a new scoring head has everything to learn.
    """
    from peft import LoraConfig, get_peft_model

    backbone = model.network.model

    def named(name: str, patterns: Sequence[str]) -> bool:
        return any(
            fnmatch(f"model.{name}", pattern) or fnmatch(f".{name}", f"*.{pattern}") for pattern in patterns
        )

    inside = set(backbone.base_model.modules())
    linear = [
        name for name, part in backbone.named_modules() if isinstance(part, nn.Linear) and part in inside
    ]
    chosen = [name for name in linear if named(name, targets or ["*"]) and not named(name, excluded)]
    chosen = [name for name in chosen if model.network.classifier or not name.startswith("pooler")]
    if not chosen:
        kinds = ", ".join(sorted({name.rsplit(".", 1)[-1] for name in linear}))
        raise UserError(f"No layer matches the LoRA target modules {list(targets)}. This model has: {kinds}.")
    before = 0.0 if dropout_after else dropout
    config = LoraConfig(r=dim, lora_alpha=alpha, lora_dropout=before, target_modules=chosen, use_dora=dora)
    if model.network.classifier:
        config.task_type = "SEQ_CLS"  # peft then trains the head and saves it with the adapter
    adapter = get_peft_model(backbone, config)
    for layer in map(backbone.get_submodule, chosen):
        if xavier:
            nn.init.xavier_normal_(layer.lora_A.default.weight)
        if dropout and dropout_after:
            layer.lora_B.default.lora_dropout = nn.Dropout(dropout)
            layer.lora_B.default.register_forward_hook(lambda part, _, output: part.lora_dropout(output))
    return adapter.eval()


def round_frozen(network: Network) -> None:
    """Hold the blocks' frozen linear layers as autocast hands them to every product: on a GPU, in bf16."""
    for layer in (layer for block in network.blocks() for layer in block.modules()):
        if isinstance(layer, nn.Linear) and not any(each.requires_grad for each in layer.parameters()):
            layer.to(compute_dtype(network.device))


def merged(model: TextModel, adapter: Any) -> TextModel:
    """A standalone copy of `model` with the adapter folded into its weights."""
    network, adapter = copy.deepcopy((model.network, adapter))
    adapter.merge_and_unload()
    return type(model)(network, model.tokenizer, model.folder)
