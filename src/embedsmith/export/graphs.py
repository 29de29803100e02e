"""Rewrites of a traced graph that keep its precision: attention as real operators, and `dimensions`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

DOMAIN, ATTENTION = "embedsmith", "Attention"
MICROSOFT = "com.microsoft"

_LARGEST_SINGLE_FILE = 1900 << 20  # protobuf holds 2 GiB


class Writer:
    """Adds nodes to a graph, as in `op.Add(x, 1.0)`. What is not a value of the graph becomes a constant."""

    def __init__(self, graph: ir.Graph, before: ir.Node | None = None) -> None:
        self.graph, self.before = graph, before

    def __getattr__(self, kind: str) -> Callable[..., ir.Value]:
        return lambda *inputs, **attributes: self.node(kind, *inputs, **attributes).outputs[0]

    def node(self, kind: str, *inputs: Any, domain: str = "", outputs: int = 1, **attributes: Any) -> ir.Node:
        values = [
            each if each is None or isinstance(each, ir.Value) else self.constant(each) for each in inputs
        ]
        node = ir.node(kind, values, attributes, domain=domain, num_outputs=outputs)
        self.graph.opset_imports.setdefault(domain, 1)
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)
        return node

    def constant(self, data: Any) -> ir.Value:
        array = np.asarray(data, np.float32 if isinstance(data, float) else None)
        number = self.graph.meta["constants"] = self.graph.meta.get("constants", 0) + 1
        tensor = ir.tensor(array, name=f"constant_{number}")
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value


def replace(old: ir.Value, new: ir.Value) -> None:
    """Let the users of `old` read `new`. `save` drops what is no longer used."""
    new.type, new.shape = old.type, old.shape
    old.replace_all_uses_with(new, replace_graph_outputs=True)
    old.name, new.name = new.name, old.name


def attention_nodes(model: ir.Model) -> list[ir.Node]:
    return [node for node in model.graph if node.domain == DOMAIN]


def source(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    """The node that makes `value`, if it is of one of these kinds."""
    node = value.producer() if value is not None else None
    return node if node is not None and node.op_type in kinds else None


def tidy(model: ir.Model) -> None:
    """Undo two habits of tracing that cost time in every run."""
    for node in model.graph:
        # The heads are split before each attention node and joined again at once, and likewise after it.
        if node.op_type == "Reshape" and (first := source(node.inputs[0], "Reshape")):
            before, after = first.inputs[0], node.outputs[0]
            if before is not None and before.shape is not None and before.shape == after.shape:
                after.replace_all_uses_with(before)
        # GELU comes as x * (0.5 * y), and ONNX Runtime fuses only (x * y) * 0.5.
        elif node.op_type == "Mul" and (halved := source(node.inputs[1], "Mul")):
            half, shifted = halved.inputs
            if (addition := source(shifted, "Add")) and source(addition.inputs[0], "Erf"):
                op = Writer(model.graph, node)
                replace(node.outputs[0], op.Mul(op.Mul(node.inputs[0], shifted), half))
    passes.RemoveUnusedNodesPass()(model)


def finish_one_token(model: ir.Model, position: int) -> None:
    """When pooling reads one token (0 or -1) of unpadded text, the last layer computes only that one.

    Pooling needs no change: its weights sum to 1, and the single state is broadcast over them.
    """
    for last in attention_nodes(model)[-1:]:

        def narrow(node: ir.Node, index: int, axis: int) -> None:
            ends = [position], [position + 1 or 2**31], [axis]
            node.replace_input_with(index, Writer(model.graph, node).Slice(node.inputs[index], *ends))

        narrow(last, 0, axis=1)
        narrow(last, 3, axis=2)
        later = set(last.outputs)
        for node in list(model.graph):
            if not later.isdisjoint(node.inputs):
                for index, value in enumerate(node.inputs):  # the residual connection
                    if node.op_type == "Add" and value and value not in later and len(value.shape or ()) == 3:
                        narrow(node, index, axis=1)
                later.update(node.outputs)
        for value in later:
            if value.shape is not None and len(value.shape) == 3:
                value.shape = ir.Shape([value.shape[0], None, value.shape[2]])


def lower_attention(model: ir.Model, half: bool = False) -> None:
    """Attention in standard operators."""
    real, padding = next(value for value in model.graph.inputs if value.name == "attention_mask"), None
    for node in attention_nodes(model):
        op, (*states, mask) = Writer(model.graph, node), node.inputs
        if node.attributes.get_int("masks_only_padding"):  # one row for each text, in place of a square
            padding = padding or op.Mul(op.Sub(op.Cast(real, to=ir.DataType.FLOAT), 1.0), 1e30)
            mask = op.Unsqueeze(padding, [1, 2])
        scale = np.array(node.attributes.get_float("scale"), np.float16 if half else np.float32)
        if half:  # the mask's lowest fp32 number would become infinite, and a padded row's softmax NaN
            mask = op.Cast(op.Max(mask, -3e4), to=ir.DataType.FLOAT16)
            states = [op.Cast(each, to=ir.DataType.FLOAT16) for each in states]
        query, key, value = (
            op.Transpose(op.Reshape(each, [0, 0, node.attributes.get_int("num_heads"), -1]), perm=order)
            for each, order in zip(states, ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]), strict=True)
        )
        weights = op.Softmax(op.Add(op.MatMul(op.Mul(query, scale), key), mask), axis=-1)
        result = op.Reshape(op.Transpose(op.MatMul(weights, value), perm=[0, 2, 1, 3]), [0, 0, -1])
        replace(node.outputs[0], op.Cast(result, to=ir.DataType.FLOAT) if half else result)


def fuse_for_cpu(model: ir.Model) -> None:
    """Attention as ONNX Runtime's own kernel. The graph then takes one text a call, with no padding."""
    for node in attention_nodes(model):
        (*states, mask), attributes = node.inputs, node.attributes
        result = Writer(model.graph, node).MultiHeadAttention(
            *states,
            *(() if attributes.get_int("masks_only_padding") else (None, None, mask)),
            domain=MICROSOFT,
            num_heads=attributes.get_int("num_heads"),
            scale=attributes.get_float("scale"),
        )
        replace(node.outputs[0], result)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape([1, *list(value.shape or ())[1:]])


def add_dimensions(model: ir.Model, width: int, normalize: bool, fixed_width: bool = False) -> None:
    """The input `dimensions`: a vector keeps its first values, is zero after them, and is normalised again.

    TensorRT needs a `fixed_width`. Otherwise the output narrows to the widest size asked for, and the input
    may be left out.
    """
    graph, op = model.graph, Writer(model.graph)
    sizes = ir.val("dimensions", ir.DataType.INT64, ["batch_size" if fixed_width else "sizes"])
    graph.inputs.append(sizes)
    whole = graph.outputs[0]
    kept = op.Less(np.arange(width), op.Unsqueeze(sizes, [1]))
    result = op.Mul(whole, op.Cast(kept, to=ir.DataType.FLOAT))
    if normalize:
        length = op.Sqrt(op.ReduceSum(op.Mul(result, result), [1]))
        result = op.Div(result, op.Max(length, 1e-12))
    if not fixed_width:
        result = op.Slice(result, [0], op.ReduceMax(sizes), [1])
        sizes.const_value = ir.tensor(np.array([width]), name="dimensions")
        graph.register_initializer(sizes)
    result.type, result.shape = (
        whole.type,
        ir.Shape(["batch_size", width if fixed_width else "embedding_dim"]),
    )
    whole.name, result.name = "whole_embeddings", whole.name
    graph.outputs[0] = result


def set_opset(model: ir.Model, opset: int) -> None:
    """From the traced 18 to 19, which only adds to it, or to 17, where two operators take other arguments."""
    if opset < model.opset_imports[""]:
        for node in model.graph:
            if node.op_type == "Split":
                node.attributes.pop("num_outputs", None)
            elif node.op_type.startswith("Reduce") and node.op_type != "ReduceSum":
                node.attributes.pop("noop_with_empty_axes", None)
                if len(node.inputs) > 1 and node.inputs[1] is not None:
                    axes = ir.convenience.get_const_tensor(node.inputs[1])
                    assert axes is not None
                    node.attributes.add(ir.AttrInt64s("axes", axes.numpy().tolist()))
                node.resize_inputs(1)
    model.opset_imports[""] = opset


def save(model: ir.Model, path: Path, also: Sequence[ir.Value] = ()) -> None:
    """Weights past protobuf's limit go to `<name>.data`. `also` are further outputs."""
    model.graph.outputs.extend(also)
    passes.RemoveUnusedNodesPass()(model)
    passes.RemoveUnusedOpsetsPass()(model)
    passes.NameFixPass()(model)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(model, path, external_data=f"{path.name}.data" if size > _LARGEST_SINGLE_FILE else None)
