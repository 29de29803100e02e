"""Running an ONNX file on tokenized texts. Needs no torch."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

# ONNX Runtime reports to Microsoft unless this is set before it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as state

from embedsmith.models.tokenizing import Encoded

RUNTIME_ERRORS = (
    state.Fail,
    state.InvalidArgument,
    state.InvalidGraph,
    state.NotImplemented,
    state.RuntimeException,
)


def cores() -> int:
    """The CPUs that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def padded_inputs(
    texts: Sequence[Encoded], names: Sequence[str], pad_id: int, least_length: int = 0
) -> dict[str, np.ndarray]:
    """The graph inputs `names`, padded on the right."""
    lengths = np.array([len(text.ids) for text in texts])
    real = np.arange(max(lengths.max(), least_length)) < lengths[:, None]

    def grid(rows: list, fill: int) -> np.ndarray:
        result = np.full(real.shape, fill, np.int64)
        result[real] = np.concatenate(rows)
        return result

    makers = {
        "input_ids": lambda: grid([text.ids for text in texts], pad_id),
        "token_type_ids": lambda: grid([text.types for text in texts], 0),
        "attention_mask": lambda: real.astype(np.int64),
        "prompt_length": lambda: np.minimum([text.unpooled for text in texts], lengths - 1),
        "dimensions": lambda: np.full(len(texts), 2**31 - 1, np.int64),
    }
    return {name: makers[name]() for name in names}


class OnnxRunner:
    """Threads may share one."""

    def __init__(self, path: Path, pad_id: int, threads: int | None = None, as_written: bool = False) -> None:
        """`threads` is a server's share of the CPU. Unset, all cores are used, and none spins while it waits.

        `as_written` turns off the rewriting that would put this CPU's own 8-bit kernels in the graph.
        """
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or cores()
        options.log_severity_level = 4  # failures are raised anyway
        options.enable_mem_pattern = False  # it keeps a plan for every length ever seen
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.add_session_config_entry("session.intra_op.allow_spinning", "1" if threads else "0")
        if as_written:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        # On a CPU, the fused sum and norm is several times slower than the two operators that it replaces.
        self.session = onnxruntime.InferenceSession(
            path, options, ["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
        )
        self.names, self.pad_id = [each.name for each in self.session.get_inputs()], pad_id

    def outputs(self, texts: Sequence[Encoded]) -> list[np.ndarray]:
        return self.session.run(None, padded_inputs(texts, self.names, self.pad_id))

    def run(self, texts: Sequence[Encoded]) -> np.ndarray:
        """One text a call: nothing is padded, and no result depends on another text."""
        return np.concatenate([self.outputs([text])[0] for text in texts])

    def run_together(self, texts: Sequence[Encoded]) -> np.ndarray:
        """One padded batch, if the graph takes batches."""
        single = self.session.get_inputs()[0].shape[0] == 1
        return self.run(texts) if single else self.outputs(texts)[0]
