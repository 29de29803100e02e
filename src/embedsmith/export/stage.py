"""The export stage: a checkpoint as ONNX files and a TensorRT engine, each checked against it."""

import logging
import os
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from embedsmith.artifacts import Output, Summary, settle
from embedsmith.errors import UserError
from embedsmith.hashing import digest
from embedsmith.models.folder import folder_kind
from embedsmith.models.source import model_digest, resolve_model
from embedsmith.models.spec import Kind
from embedsmith.settings import LoadSettings, LocalPath, StageSettings

log = logging.getLogger(__name__)


class ExportConfig(StageSettings, LoadSettings):
    enabled: bool = True
    """Set to false to skip the export."""
    model_path: str | None = None
    """The model to export: a folder or a Hub name. Default: the run's model."""
    eval_data_path: str | None = None
    """A BEIR folder, of which a sample checks and calibrates the export. Default: the run's, if any."""
    output_dir: LocalPath | None = None
    """Write to onnx/ and tensorrt/ in this folder. Default: onnx/ in the run's folder."""
    onnx_export_path: LocalPath | None = None
    """The folder for the ONNX files, in place of output_dir/onnx."""
    opset: int = Field(18, ge=17, le=22)
    """The ONNX operator set. FP8 raises it to 19 for its own file."""
    use_dimension_arg: bool = True
    """Give an embedder's graph the optional input `dimensions`, which shortens the vectors."""
    cpu_int8: bool = True
    """Also write model_int8.onnx, the fastest file for a CPU."""
    export_dtype: Literal["fp32", "fp16"] = "fp32"
    """With fp16, also write model_fp16.onnx. model.onnx is always fp32."""
    quant_cfg: Literal["fp8", "int8_sq"] | None = None
    """Also write a graph with fixed 8-bit scales for TensorRT, calibrated on the corpus."""
    calibration_batch_size: PositiveInt = 64
    """The most passages that calibration reads."""
    calibration_query: str | None = None
    """The query of a reranker's calibration pairs. Default: words cut from the passages."""
    check_tokens: PositiveInt = 10000
    """The size of the sample that each file is checked on."""
    ndcg_tolerance: NonNegativeFloat = 0.005
    """The loss of nDCG@10 on that sample beyond which a file fails."""
    pooling_mode: Literal["avg", "mean", "cls", "last", "max", "weighted_avg"] | None = None
    """Pool differently from the model. Default: the model's own."""
    normalize: bool | None = None
    """Scale vectors to length 1. Default: the model's own."""
    prompt_template: str | None = None
    """A reranker's pair as one text. Default: the model's own."""
    export_to_trt: bool = False
    """Also build a TensorRT engine, in fp16 or as quant_cfg says. Needs a GPU and the tensorrt extra."""
    trt_model_path: LocalPath | None = None
    """A folder that gets a copy of the engine, in place of output_dir/tensorrt."""
    trt_min_batch: PositiveInt = 1
    """The engine's smallest batch."""
    trt_opt_batch: PositiveInt = 16
    """The batch that the engine is tuned for."""
    trt_max_batch: PositiveInt = 64
    """The engine's largest batch."""
    trt_min_seq_len: PositiveInt = 3
    """The engine's shortest length. Shorter texts are padded."""
    trt_opt_seq_len: PositiveInt = 128
    """The length that the engine is tuned for."""
    trt_max_seq_len: PositiveInt | None = None
    """The engine's longest length. It is raised to the length that the model reads."""
    override_layernorm_precision_to_fp32: bool = True
    """Accepted from NVIDIA's configs: norms and pooling are always fp32."""
    override_layers_to_fp32: list[str] = Field(default_factory=list)
    """Linear layers whose name holds one of these, such as layer.0.output, stay fp32 in every file."""
    profiling_verbosity: Literal["none", "layer_names_only", "detailed"] = "layer_names_only"
    """How much the engine can tell a profiler about its layers."""

    @model_validator(mode="after")
    def _ordered_profile(self) -> Self:
        if not self.trt_min_batch <= self.trt_opt_batch <= self.trt_max_batch:
            raise ValueError("trt_min_batch, trt_opt_batch and trt_max_batch must not decrease")
        if self.trt_min_seq_len > self.trt_opt_seq_len:
            raise ValueError("trt_min_seq_len must not be more than trt_opt_seq_len")
        return self

    @property
    def output(self) -> Output:
        names = ["model.onnx", "export.json", "tokenizer"] * self.enabled
        return Output(self.folder, "export", names, self.overwrite)

    @property
    def folder(self) -> Path:
        return self.onnx_export_path or (self.output_dir / "onnx" if self.output_dir else self.layout.onnx)


def export(config: ExportConfig) -> Summary:
    """Write the files that pass their check. Only a failure of model.onnx itself is an error."""
    if not config.enabled:
        log.info("export: skipped, as enabled=false")
        return {"skipped": True}
    from embedsmith.export.sample import data_files
    from embedsmith.formats.hub import local_path

    if config.export_to_trt and not find_spec("tensorrt"):
        raise UserError("export_to_trt=true needs TensorRT: pip install tensorrt")
    name = config.model_path or str(config.layout.model.absolute())
    source = resolve_model(name)
    if config.folder.resolve() == source.resolve():
        raise UserError(f"{config.folder} holds the model itself. Choose another folder for the export.")
    settle(config.layout.eval_data)
    default_data = config.layout.eval_data if config.layout.eval_data.is_dir() else None
    data = local_path(config.eval_data_path) if config.eval_data_path else default_data
    local = Path(name).expanduser().exists()
    origin = os.path.relpath(source.resolve(), config.folder.resolve()) if local else name
    places = ("model_path", "eval_data_path", "output_dir", "onnx_export_path", "trt_model_path")
    inputs = [
        config.identity(*places),
        origin,
        model_digest(source),
        data and [*map(digest, data_files(data))],
    ]

    def build(scratch: Path) -> Summary:
        from embedsmith.export.build import build_export

        return build_export(config, origin, source, folder_kind(source), data, scratch)

    summary = config.output.produce(inputs, build)
    for variant, outcome in summary["variants"].items():
        if outcome["problems"]:
            log.warning("The %s export is left out: %s.", variant, "; ".join(outcome["problems"]))
    _copy_engine(config)
    return {"onnx": str(config.folder / "model.onnx"), **summary}


def _copy_engine(config: ExportConfig) -> None:
    from embedsmith.export.manifest import ENGINE_FILE, files_by_role

    paths = (config.folder / name for name in files_by_role(ENGINE_FILE, two_towers=True).values())
    engines = [path for path in paths if path.is_file()]
    folder = config.trt_model_path or (config.output_dir and config.output_dir / "tensorrt")
    if folder and engines and folder.resolve() != engines[0].parent.resolve():
        Output(folder, "engine", [engine.name for engine in engines], config.overwrite).produce(
            [*map(digest, engines)],
            lambda scratch: {"files": [shutil.copyfile(each, scratch / each.name).name for each in engines]},
        )


def check_exportable(
    model_name: str | Path, trust_remote_code: bool, kind: Kind, **spec_changes: Any
) -> None:
    """Raise a UserError if this model could be trained but not exported. It tries the first layers only."""
    from embedsmith.export.build import try_export

    try_export(model_name, trust_remote_code, kind, spec_changes)
