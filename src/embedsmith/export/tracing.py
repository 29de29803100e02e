"""A model as one ONNX graph from token ids to vectors or scores, with each attention left as one node."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from embedsmith.errors import UserError
from embedsmith.export.graphs import ATTENTION, DOMAIN, tidy
from embedsmith.export.runtime import padded_inputs
from embedsmith.models.model import TextModel
from embedsmith.models.network import Network
from embedsmith.models.packing import Pack
from embedsmith.models.tokenizing import Encoded

_NAME = "embedsmith_onnx"
OLDEST_TRACED_OPSET = 18


class _Whole(nn.Module):
    def __init__(self, network: Network, names: list[str]) -> None:
        super().__init__()
        self.network, self.names = network, names

    def forward(self, tensors: tuple[Tensor, ...]) -> Tensor:
        inputs = dict(zip(self.names, tensors, strict=True))
        pooled = inputs["attention_mask"] > 0
        if (skipped := inputs.pop("prompt_length", None)) is not None:
            pooled = pooled & (inputs["attention_mask"].cumsum(1) > skipped[:, None])
        return self.network(Pack(inputs, pooled))


def trace(model: TextModel, opset: int) -> ir.Model:
    """`model` must be on the CPU in fp32. `graphs.lower_attention` makes the result standard ONNX."""
    network, spec = model.network, model.spec
    names = ["input_ids", *["token_type_ids"] * model.tokenizer.uses_types, "attention_mask"]
    names += ["prompt_length"] * (not spec.include_prompt)
    texts = [Encoded(np.full(length, 5), np.zeros(length)) for length in (7, 4, 5)]
    example = padded_inputs(texts, names, model.tokenizer.pad_id)
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    try:
        with _marked_attention(network), _quiet(), torch.no_grad():
            program = torch.onnx.export(
                _Whole(network, names).eval(),
                (tuple(torch.from_numpy(array) for array in example.values()),),
                input_names=names,
                output_names=["embeddings" if spec.kind == "embedder" else "logits"],
                dynamic_shapes=(tuple({i: axes[i] for i in range(a.ndim)} for a in example.values()),),
                opset_version=max(opset, OLDEST_TRACED_OPSET),
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().splitlines()[0][:300]
        raise not_exportable(f"in {model.folder}", cause) from None
    assert program is not None
    traced = program.model
    for value in (*traced.graph.inputs, *traced.graph.outputs):
        assert value.shape is not None
        second = model.dimension if value.is_graph_output() else "seq_length"
        value.shape = ir.Shape(["batch_size", second][: len(value.shape)])
    for node in traced.graph:  # torch records stack traces, which hold the paths of this machine
        node.metadata_props.clear()
    traced.graph.metadata_props.clear()
    tidy(traced)
    _name_linears(traced, network)
    return traced


def not_exportable(model: object, cause: str) -> UserError:
    return UserError(
        f"The model {model} cannot be exported to ONNX ({cause}). Choose another model, or set "
        "enabled=false for the export and serve it with backend=torch."
    )


def _name_linears(traced: ir.Model, network: Network) -> None:
    """Tracing loses the layers' names, by which users keep some in fp32. Their weights tell them apart."""
    layers = ((name, layer) for name, layer in network.named_modules() if isinstance(layer, nn.Linear))
    names = {layer.weight[0].detach().numpy().tobytes(): name for name, layer in layers}
    for node in traced.graph:
        weights = node.inputs[1] if node.op_type == "MatMul" else None
        if weights is not None and weights.const_value is not None:
            name = names.get(weights.const_value.numpy()[..., 0].tobytes(), "")
            node.name = f"{name}/{node.name}"


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes `[texts, heads, tokens, size]`, and leaves a node over `[texts, tokens, heads * size]`."""
    heads, size = query.shape[1], query.shape[3]
    if (groups := heads // key.shape[1]) > 1:
        key, value = (each.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (key, value))
    flat = [each.transpose(1, 2).flatten(2) for each in (query, key, value)]
    causal = module.is_causal if is_causal is None else is_causal
    result = torch.onnx.ops.symbolic(
        f"{DOMAIN}::{ATTENTION}",
        (*flat, attention_mask),
        {
            "num_heads": heads,
            "scale": float(size**-0.5 if scaling is None else scaling),
            "masks_only_padding": int(not causal and sliding_window is None),
        },
        dtype=query.dtype,
        shape=flat[0].shape,
        version=1,
    )
    return result.unflatten(2, (heads, size)), None


@contextlib.contextmanager
def _marked_attention(network: Network) -> Iterator[None]:
    """A model that packs exactly has plain attention. Any other is traced with the attention it came with."""
    packed = network.packed
    network.use_packing(False)
    network.model.config._attn_implementation = _NAME if packed else "eager"
    try:
        yield
    finally:
        network.use_packing(packed)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporter warns of its own internals, and prints whole graphs when it fails."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, eager_mask)
