"""Lower precision, written into the graph. Only matrix products change: norms, sums and pooling stay fp32."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx_ir as ir

from embedsmith.export import graphs
from embedsmith.export.graphs import MICROSOFT, Writer, replace
from embedsmith.export.runtime import OnnxRunner
from embedsmith.models.tokenizing import Encoded

Peaks = dict[str, np.ndarray]
"""The largest magnitude seen in each channel of a value, by the value's name."""

_FP16, _FP32 = ir.DataType.FLOAT16, ir.DataType.FLOAT
_LARGEST_FP8 = 448.0
# On a CPU without VNNI, a pair of products is summed in 16 bits: 255 * 64 * 2 just fits.
_LARGEST_CPU_WEIGHT = 64


class Linear(NamedTuple):
    node: ir.Node
    weights: np.ndarray  # [in, out]
    bias: ir.Value | None
    result: ir.Value  # with the bias added


def _linears(model: ir.Model, kept: Sequence[str] = ()) -> dict[ir.Value, list[Linear]]:
    """The layers applied to every token, by their input. Names that hold one of `kept` are left out."""
    found: dict[ir.Value, list[Linear]] = {}
    for node in model.graph:
        if node.op_type != "MatMul" or any(part in (node.name or "") for part in kept):
            continue
        states, weights = node.inputs
        assert states is not None and weights is not None
        if weights.const_value is None or len(weights.const_value.shape) != 2 or len(states.shape or ()) != 3:
            continue
        bias, result = None, node.outputs[0]
        if len(users := result.consumers()) == 1 and users[0].op_type == "Add":
            other = users[0].inputs[1]
            if other is not None and other.const_value is not None and len(other.const_value.shape) == 1:
                bias, result = other, users[0].outputs[0]
        found.setdefault(states, []).append(Linear(node, weights.const_value.numpy(), bias, result))
    return found


def calibrate(traced: ir.Model, texts: Sequence[Encoded], scratch: Path) -> Peaks:
    """Run `texts`, and note the range of what each linear layer is given."""
    model = traced.clone()
    op, inputs = Writer(model.graph), list(_linears(model))
    peaks = [op.ReduceMax(op.Abs(states), [0, 1], keepdims=0) for states in inputs]
    for peak in peaks:
        peak.type = ir.TensorType(_FP32)
    names = [str(states.name) for states in inputs]
    graphs.fuse_for_cpu(model)
    graphs.save(model, scratch / "calibration.onnx", peaks)
    runner = OnnxRunner(scratch / "calibration.onnx", pad_id=0)
    seen = [runner.outputs([text])[1:] for text in texts]
    return {name: np.max(each, axis=0) for name, each in zip(names, zip(*seen, strict=True), strict=True)}


def _smoothing(peaks: np.ndarray, layers: Sequence[Linear]) -> np.ndarray:
    """What to divide each input channel by, and multiply its weights by, as in SmoothQuant.

    A few channels are far larger than the rest, and would use up the 8 bits alone. The weights take half of
    that excess, and more of it in a layer that narrows, whose input is sparse. Ordinary channels are left
    alone, which loses less than evening out all.
    """
    share = 0.8 if len(peaks) > sum(layer.weights.shape[1] for layer in layers) else 0.5
    return (np.maximum(peaks / max(np.median(peaks), 1e-6), 1) ** share).astype(np.float32)


def _rounded(weights: np.ndarray, largest: float, fp8: bool = False) -> tuple[np.ndarray, np.ndarray]:
    """8-bit weights, and the scale of each output channel."""
    scales = np.maximum(np.abs(weights).max(axis=0), 1e-12) / np.float32(largest)
    steps = np.clip(weights / scales, -largest, largest)
    return steps.astype(ml_dtypes.float8_e4m3fn) if fp8 else steps.round().astype(np.int8), scales


def to_cpu_int8(model: ir.Model, peaks: Peaks, kept: Sequence[str] = ()) -> None:
    """int8 products for ONNX Runtime on a CPU. The inputs' scale is found anew for each text."""
    for states, layers in _linears(model, kept).items():
        factors = _smoothing(peaks[str(states.name)], layers)
        op = Writer(model.graph, layers[0].node)
        steps, scale, zero = op.node("DynamicQuantizeLinear", op.Mul(states, 1 / factors), outputs=3).outputs
        for layer in layers:
            weights, scales = _rounded(layer.weights * factors[:, None], _LARGEST_CPU_WEIGHT)
            product = op.MatMulIntegerToFloat(
                steps, weights, scale, scales, zero, None, layer.bias, domain=MICROSOFT
            )
            replace(layer.result, product)


def to_calibrated(model: ir.Model, peaks: Peaks, fp8: bool, kept: Sequence[str] = ()) -> None:
    """FP8 or smoothed int8 with fixed scales, as the quantize and dequantize pairs that TensorRT reads."""
    largest, kind = (_LARGEST_FP8, ml_dtypes.float8_e4m3fn) if fp8 else (127, np.int8)
    headroom = 2 if fp8 else 1.2  # for values beyond those seen; it costs a floating format next to nothing
    for states, layers in _linears(model, kept).items():
        seen, op = peaks[str(states.name)], Writer(model.graph, layers[0].node)
        factors = np.ones_like(seen) if fp8 else _smoothing(seen, layers)
        scale = op.constant(float(max((seen / factors).max(), 1e-6) * headroom / largest))
        zero = op.constant(np.zeros((), kind))
        smooth = states if fp8 else op.Mul(states, 1 / factors)
        rounded = op.DequantizeLinear(op.QuantizeLinear(smooth, scale, zero), scale, zero)
        for layer in layers:
            weights, scales = _rounded(layer.weights * factors[:, None], largest, fp8)
            restored = op.DequantizeLinear(weights, scales, np.zeros(len(scales), kind), axis=1)
            replace(layer.node.outputs[0], op.MatMul(rounded, restored))


def to_fp16(model: ir.Model, kept: Sequence[str] = ()) -> None:
    for states, layers in _linears(model, kept).items():
        op = Writer(model.graph, layers[0].node)
        half = op.Cast(states, to=_FP16)
        for layer in layers:
            product = op.MatMul(half, layer.weights.astype(np.float16))
            replace(layer.node.outputs[0], op.Cast(product, to=_FP32))
    for node, table in list(_token_tables(model)):
        op = Writer(model.graph, node)
        replace(node.outputs[0], op.Cast(op.Gather(table.astype(np.float16), node.inputs[1]), to=_FP32))


def _token_tables(model: ir.Model) -> Iterator[tuple[ir.Node, np.ndarray]]:
    for node in model.graph.inputs[0].consumers():
        if (
            node.op_type == "Gather"
            and (table := node.inputs[0]) is not None
            and table.const_value is not None
        ):
            yield node, table.const_value.numpy()
