"""sentence-transformers at its best, and AutoModel's settings, for gpu.py.

Their training texts are tokenized and on the device beforehand, as if loader workers hid all of that.
Dropout is off on every side, and no side's weights change.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, inject_adapter_in_model
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.util import batch_to_device
from torch.nn.functional import cosine_similarity, cross_entropy
from transformers import AttentionInterface, modeling_flash_attention_utils

from embedsmith.models.attention import Boundaries, packed_attention
from embedsmith.models.device import autocast, compute_dtype
from shapes import GROUP, Group

ST, AUTOMODEL = "sentence-transformers", "AutoModel's settings"
LORA_DIM, TEMPERATURE = 16, 0.05
_FLASH = "flash_attention_of_torch"

Step = Callable[[int], tuple[torch.Tensor, torch.Tensor]]  # from its number to its loss and gradient norm


def _flash(module: Any, query: torch.Tensor, *states: Any, **options: Any) -> Any:
    offsets = options["cu_seq_lens_q"]
    lengths = tuple(offsets.diff().tolist()) if query.is_cpu else ()
    boundaries = Boundaries(lengths, offsets, options["max_length_q"])
    return packed_attention(module, query, *states, boundaries=boundaries, **options)


AttentionInterface.register(_FLASH, _flash)


def _use_flash(model: SentenceTransformer, on: bool) -> None:
    """It drops padding only for flash-attn, which an offline machine lacks. Torch has the same kernel."""
    model[0].model.config._attn_implementation = _FLASH if on else "sdpa"
    with patch.object(
        modeling_flash_attention_utils, "lazy_import_flash_attention", return_value=([_flash] * 5, None)
    ):
        model[0].unpad_inputs = on
    assert model[0].can_flatten_inputs == on


def _attentions(device: torch.device) -> dict[str, bool]:
    has_flash = device.type == "cpu" or compute_dtype(device) == torch.bfloat16
    return {"SDPA": False} | ({"unpadded": True} if has_flash else {})


def encoders(
    folder: Path, device: torch.device, sizes: tuple[int, ...], compiled: bool
) -> Iterator[tuple[str, Callable[[list[str]], Any]]]:
    """Each is valid until the next one is asked for."""
    model = SentenceTransformer(
        str(folder), device=str(device), model_kwargs={"dtype": compute_dtype(device)}
    )
    encode = partial(model.encode_document, normalize_embeddings=True)
    for name, flash in _attentions(device).items():
        _use_flash(model, flash)
        for size in sizes:
            yield f"{ST}, {name}, batch {size}", partial(encode, batch_size=size)
    if compiled:
        for layers in (each for each in model.modules() if isinstance(each, torch.nn.ModuleList)):
            for layer in layers:
                layer.compile(dynamic=True)
        yield f"{ST}, {name}, batch {size}, compiled", partial(encode, batch_size=size)


def trainers(
    folder: Path, device: torch.device, steps: list[list[Group]], lora: bool
) -> Iterator[tuple[str, Step]]:
    """Each is valid until the next one is asked for. The last has our loss."""
    cross, half = folder.name == "reranker", compute_dtype(device)
    model = (CrossEncoder if cross else SentenceTransformer)(
        str(folder), device=str(device), model_kwargs={"dtype": half if lora else torch.float32}
    ).eval()
    if lora:
        config = LoraConfig(r=LORA_DIM, lora_alpha=32, target_modules=r".*_proj")
        inject_adapter_in_model(config, model[0].model)
        for weight in model.parameters():
            weight.data = weight.data.float() if weight.requires_grad else weight.data

    def features(texts: list[Any]) -> dict[str, Any]:
        return batch_to_device(model.preprocess(list(texts)), device)

    def pairs(groups: list[Group]) -> list[dict[str, Any]]:
        return [features([(query, text) for query, texts in groups for text in texts])]

    def columns(groups: list[Group]) -> list[dict[str, Any]]:
        return [features(each) for each in zip(*([query, *texts] for query, texts in groups), strict=True)]

    def two_passes(groups: list[Group]) -> list[dict[str, Any]]:
        return [features([query for query, _ in groups]), features([t for _, texts in groups for t in texts])]

    def group_loss(inputs: list[dict[str, Any]]) -> torch.Tensor:
        if cross:
            scores = model(inputs[0])["scores"].float().view(-1, GROUP)
        else:
            queries, passages = (model(each)["sentence_embedding"].float() for each in inputs)
            scores = cosine_similarity(queries[:, None], passages.unflatten(0, (-1, GROUP)), 2) / TEMPERATURE
        return cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.int64))

    def trainer(collate: Callable[..., Any], loss: Callable[..., torch.Tensor], size: int) -> Step:
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        adam = torch.optim.AdamW(weights, lr=0.0, fused=True)
        batches = [[collate(each[at : at + size]) for at in range(0, len(each), size)] for each in steps]

        def step(number: int) -> tuple[torch.Tensor, torch.Tensor]:
            total = torch.zeros((), device=device)
            adam.zero_grad()
            for inputs in batches[number]:
                with autocast(device):
                    part = loss([dict(each) for each in inputs]) / len(batches[number])
                part.backward()
                total += part.detach()
            norm = torch.nn.utils.clip_grad_norm_(weights, 1.0)
            adam.step()
            return total, norm

        return step

    if cross:  # a model with a classification head is never unpadded
        for size in (2, 8):
            yield f"{ST}, SDPA, {size} queries a pass", trainer(pairs, group_loss, size)
    else:
        loss = partial(MultipleNegativesRankingLoss(model, scale=1 / TEMPERATURE), labels=None)
        for name, flash in _attentions(device).items():
            _use_flash(model, flash)
            for size in (8, 16) if flash else (8,):
                yield f"{ST}, {name}, {size} queries a pass", trainer(columns, loss, size)
        _use_flash(model, False)
    model.zero_grad()
    for weight in model.parameters():  # not the buffers, which hold the rotary frequencies
        weight.data = weight.data.to(half)
    yield f"{AUTOMODEL}: 4 queries a pass, padded", trainer(pairs if cross else two_passes, group_loss, 4)
