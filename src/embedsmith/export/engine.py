"""TensorRT engines: building one from a graph that carries its own precision, and running it."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch

from embedsmith.errors import UserError
from embedsmith.export.runtime import padded_inputs
from embedsmith.models.device import pick_device
from embedsmith.models.packing import plan_packs
from embedsmith.models.spec import ModelSpec
from embedsmith.models.tokenizing import Encoded

if TYPE_CHECKING:
    from embedsmith.export.stage import ExportConfig


class Profile(NamedTuple):
    """The smallest, the usual and the largest (batch, length)."""

    least: tuple[int, int]
    usual: tuple[int, int]
    most: tuple[int, int]

    @classmethod
    def covering(cls, config: "ExportConfig", spec: ModelSpec) -> Self:
        """The profile asked for, widened to every length that the model reads."""
        longest = max(config.trt_max_seq_len or 0, spec.query_max_length, spec.passage_max_length)
        longest = min(longest, spec.position_limit)
        return cls(
            (config.trt_min_batch, min(config.trt_min_seq_len, longest)),
            (config.trt_opt_batch, min(config.trt_opt_seq_len, longest)),
            (config.trt_max_batch, longest),
        )


def cuda_device(name: str | None) -> torch.device:
    if (device := pick_device(name)).type != "cuda":
        raise UserError("TensorRT needs an NVIDIA GPU and a CUDA build of torch, and this run has none.")
    return device


def build_engine(onnx: Path, engine: Path, profile: Profile, verbosity: str, device: str | None) -> None:
    import tensorrt as trt

    with torch.cuda.device(cuda_device(device)):
        logger = trt.Logger(trt.Logger.WARNING)
        builder = trt.Builder(logger)
        # Strong typing is the only mode from version 11 on.
        typed = int(trt.__version__.split(".")[0]) >= 11
        network = builder.create_network(
            0 if typed else 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        )
        parser = trt.OnnxParser(network, logger)
        if not parser.parse_from_file(str(onnx)):
            causes = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise UserError(f"TensorRT cannot read the model's graph ({causes}). Set export_to_trt=false.")
        shapes = builder.create_optimization_profile()
        for tensor in map(network.get_input, range(network.num_inputs)):
            shapes.set_shape(tensor.name, *(shape[: len(tensor.shape)] for shape in profile))
        settings = builder.create_builder_config()
        settings.add_optimization_profile(shapes)
        settings.profiling_verbosity = getattr(trt.ProfilingVerbosity, verbosity.upper())
        if (plan := builder.build_serialized_network(network, settings)) is None:
            raise UserError(
                "TensorRT could not build the engine; its reasons are above. If memory ran out, lower "
                "trt_max_batch. quant_cfg=fp8 needs an Ada, Hopper or newer GPU."
            )
    engine.parent.mkdir(exist_ok=True)
    engine.write_bytes(plan)


def profiled_batches(texts: Sequence[Encoded], profile: Profile) -> list[list[int]]:
    """Texts of like length, in batches that the engine takes."""
    batch, length = profile.most
    packs = plan_packs([len(text.ids) for text in texts], batch * length, padded=True)
    return [pack[start : start + batch] for pack in packs for start in range(0, len(pack), batch)]


def profiled_inputs(
    texts: Sequence[Encoded], names: Sequence[str], pad_id: int, profile: Profile
) -> dict[str, np.ndarray]:
    """One batch, filled up to the engine's smallest shape."""
    batch, length = profile.least
    return padded_inputs([*texts, *[texts[0]] * (batch - len(texts))], names, pad_id, length)


class EngineRunner:
    """For one thread. torch lends the device memory and the stream."""

    def __init__(self, path: Path, pad_id: int, device: str | None) -> None:
        import tensorrt as trt

        self.device, self.pad_id = cuda_device(device), pad_id
        with torch.cuda.device(self.device):
            self._runtime = trt.Runtime(trt.Logger(trt.Logger.WARNING))  # must outlive the engine
            self._engine = self._runtime.deserialize_cuda_engine(path.read_bytes())
            self._context: Any = self._engine and self._engine.create_execution_context()
        if not self._context:
            raise UserError(
                f"{path} does not fit this GPU or this TensorRT. Export it again on this machine."
            )
        tensors = [self._engine.get_tensor_name(index) for index in range(self._engine.num_io_tensors)]
        self.names = [
            name for name in tensors if self._engine.get_tensor_mode(name) == trt.TensorIOMode.INPUT
        ]
        (self._output,) = set(tensors) - set(self.names)
        self.profile = Profile(
            *((each[0], each[1]) for each in self._engine.get_tensor_profile_shape("input_ids", 0))
        )
        self._stream = torch.cuda.Stream(self.device)

    def run(self, texts: Sequence[Encoded]) -> np.ndarray:
        batches = profiled_batches(texts, self.profile)
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            outputs = np.concatenate([self._batch([texts[index] for index in batch]) for batch in batches])
        return outputs[np.argsort(np.concatenate(batches))]

    def run_alone(self, texts: Sequence[Encoded]) -> np.ndarray:
        return np.concatenate([self.run([text]) for text in texts])

    def faults_at_limits(self, text: Encoded) -> list[str]:
        """fp16 overflows at the extremes first."""
        faults = []
        for batch, length in (self.profile.least, self.profile.most):
            types = None if text.types is None else np.resize(text.types, length)
            if not np.isfinite(self.run([Encoded(np.resize(text.ids, length), types)] * batch)).all():
                faults.append(f"results are not finite for {batch} texts of {length} tokens")
        return faults

    def _batch(self, texts: Sequence[Encoded]) -> np.ndarray:
        context, arrays = self._context, profiled_inputs(texts, self.names, self.pad_id, self.profile)
        inputs = {name: torch.from_numpy(array).to(self.device) for name, array in arrays.items()}
        for name, tensor in inputs.items():
            if not context.set_input_shape(name, tuple(tensor.shape)):
                raise RuntimeError(f"the engine does not take {name} of shape {tuple(tensor.shape)}")
            context.set_tensor_address(name, tensor.data_ptr())
        output = torch.empty(
            tuple(context.get_tensor_shape(self._output)), dtype=torch.float32, device=self.device
        )
        context.set_tensor_address(self._output, output.data_ptr())
        if not context.execute_async_v3(self._stream.cuda_stream):
            raise RuntimeError("TensorRT failed to run a batch")
        return output[: len(texts)].cpu().numpy()  # waits for the stream, so the inputs may then go
