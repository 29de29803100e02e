"""Making and checking the files of an export."""

import logging
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir
from torch import nn

from embedsmith.artifacts import Summary
from embedsmith.errors import UserError
from embedsmith.export import graphs, precision
from embedsmith.export.check import TOLERANCES, Check
from embedsmith.export.engine import EngineRunner, Profile, build_engine, cuda_device
from embedsmith.export.manifest import ENGINE_FILE, Manifest, Variant, errors, files_by_role, probe_texts
from embedsmith.export.runtime import RUNTIME_ERRORS, OnnxRunner
from embedsmith.export.sample import draw_sample
from embedsmith.export.tracing import not_exportable, trace
from embedsmith.hashing import digest
from embedsmith.models.embedder import Embedder, TwoTowers
from embedsmith.models.model import TextModel
from embedsmith.models.reranker import Reranker
from embedsmith.models.rows import by_role
from embedsmith.models.source import model_digest
from embedsmith.models.spec import Kind, ModelSpec
from embedsmith.models.tokenizing import TextTokenizer
from embedsmith.progress import progress
from embedsmith.records import Role
from embedsmith.storage import scratch_path

if TYPE_CHECKING:
    from embedsmith.export.stage import ExportConfig

log = logging.getLogger(__name__)

_MODELS: dict[Kind, type[TextModel]] = {"embedder": Embedder, "reranker": Reranker}
_FIRST_OPSET_WITH_FP8 = 19


def build_export(
    config: "ExportConfig", origin: str, source: Path, kind: Kind, data: Path | None, folder: Path
) -> Summary:
    if config.export_to_trt:
        cuda_device(config.device)
    changes = _changes(config, source, kind)
    model = _MODELS[kind].load(source, "cpu", config.trust_remote_code, **changes)
    _require_single_vectors(model.spec)
    model.tokenizer.save(folder / "tokenizer")
    sample = draw_sample(data, model.tokenizer, config.check_tokens)
    wanted = ["fp32", *["int8"] * config.cpu_int8, *["fp16"] * (config.export_dtype == "fp16")]
    wanted += filter(None, [config.quant_cfg])
    with progress("Exporting", len(wanted) + config.export_to_trt + 1) as advance:
        check = Check(model, sample, config.ndcg_tolerance)
        if not check.same_tokens(TextTokenizer.restore(folder / "tokenizer", model.tokenizer.describe())):
            raise UserError(
                f"The tokenizer in {source} gives other tokens once saved, so it cannot be exported."
            )
        files, variants = _Files(config, model, check, folder), {}
        speeds = {"cpu": check.tokens_per_second}
        advance(1)
        for variant in wanted:
            variants[variant] = files.onnx(variant)
            if problems := variants["fp32"].problems:
                raise UserError(
                    f"The ONNX export of {source} failed its check: {'; '.join(problems)}. "
                    "Nothing was written. Serve the model with backend=torch."
                )
            advance(1)
        if config.export_to_trt:
            variants["tensorrt"] = files.engine()
            on_gpu = _MODELS[kind].load(source, config.device, config.trust_remote_code, **changes)
            speeds["cuda"] = check.timed(lambda texts: on_gpu.run(texts).cpu().numpy(), on_gpu=True)[1]
            advance(1)
    Manifest(
        source=origin,
        source_digest=model_digest(source),
        changes=changes,
        tokenizer=model.tokenizer.describe(),
        dimension=model.dimension,
        score_spread=check.score_spread,
        probes=check.probes.tolist(),
        variants=variants,
        torch_tokens_per_second=speeds,
        two_towers=isinstance(model, TwoTowers),
    ).write(folder)
    return {
        "kind": kind,
        "checked_on": f"{len(sample.queries)} queries and passages ({sample.origin})",
        "variants": {
            variant: {
                "file": each.file,
                "passed": not each.problems,
                "problems": each.problems,
                **each.measures,
            }
            for variant, each in variants.items()
        },
    } | ({"ndcg@10_by_dimensions": check.ndcg_by_dimensions()} if kind == "embedder" else {})


def _require_single_vectors(spec: ModelSpec) -> None:
    if spec.by_token:
        raise UserError(
            "A model with colbert pooling has no ONNX export. Set export.enabled=false for the run; "
            "deploy serves the model folder itself."
        )


def _changes(config: "ExportConfig", source: Path, kind: Kind) -> dict[str, Any]:
    """The settings that differ from what the model's folder says."""
    asked: dict[str, Any] = {"pooling": config.pooling_mode, "l2_normalize": config.normalize}
    if kind == "reranker":
        asked = {"prompt_template": config.prompt_template}
    if all(value is None for value in asked.values()):
        return {}
    own = TextTokenizer.load(source, config.trust_remote_code).spec
    changed = own.changed(**asked)
    changes = {key: getattr(changed, key) for key in asked if getattr(changed, key) != getattr(own, key)}
    if changes:
        log.warning(
            "Exporting with %s, which is not how the model was saved. Its results will differ.", changes
        )
    return changes


class _Graphs:
    """One network in each precision."""

    def __init__(self, config: "ExportConfig", model: TextModel, check: Check, folder: Path) -> None:
        self.config, self.model, self.check, self.folder = config, model, check, folder
        self.traced = trace(model, config.opset)

    @cached_property
    def peaks(self) -> precision.Peaks:
        config = self.config
        texts = self.check.sample.calibration(
            self.model.tokenizer,
            config.calibration_batch_size,
            config.check_tokens // 2,
            config.calibration_query,
        )
        texts += probe_texts(self.model.tokenizer)[:2]  # the shortest texts have the largest values
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            return precision.calibrate(self.traced, texts, Path(scratch))

    def graph(self, variant: str, for_engine: bool = False) -> ir.Model:
        config, model = self.config, self.traced.clone()
        kept, opset = config.override_layers_to_fp32, config.opset
        if variant == "int8":
            if (position := _pooled_token(self.model)) is not None:
                graphs.finish_one_token(model, position)
            precision.to_cpu_int8(model, self.peaks, kept)
            graphs.fuse_for_cpu(model)
        elif variant == "fp16":
            precision.to_fp16(model, kept)
        elif variant != "fp32":
            opset = max(opset, _FIRST_OPSET_WITH_FP8) if variant == "fp8" else opset
            precision.to_calibrated(model, self.peaks, variant == "fp8", kept)
        graphs.lower_attention(model, half=variant != "fp32")
        if config.use_dimension_arg and self.model.kind == "embedder":
            graphs.add_dimensions(model, self.model.dimension, self.model.spec.l2_normalize, for_engine)
        graphs.set_opset(model, opset)
        return model


class _Files:
    """A variant's files, which are checked together: one, or one for each of two towers."""

    def __init__(self, config: "ExportConfig", model: TextModel, check: Check, folder: Path) -> None:
        self.config, self.model, self.check, self.folder = config, model, check, folder
        self.graphs = {
            role: _Graphs(config, model.tower(role) if isinstance(model, Embedder) else model, check, folder)
            for role in self._names("model")
        }

    def _names(self, file: str) -> dict[Role, str]:
        return files_by_role(file, isinstance(self.model, TwoTowers))

    def onnx(self, variant: str) -> Variant:
        file = "model.onnx" if variant == "fp32" else f"model_{variant}.onnx"

        def measure() -> Variant:
            runners, as_written = {}, variant in ("fp8", "int8_sq")
            for role, name in self._names(file).items():
                graphs.save(self.graphs[role].graph(variant), path := self.folder / name)
                runners[role] = OnnxRunner(path, self.model.tokenizer.pad_id, as_written=as_written)
            alone = by_role({role: each.run for role, each in runners.items()})
            mixed = by_role({role: each.run_together for role, each in runners.items()})
            return self.check.measure(file, variant, alone, mixed)

        return self._kept_if_right(file, variant, measure)

    def engine(self) -> Variant:
        config, variant = self.config, self.config.quant_cfg or "fp16"

        def measure() -> Variant:
            runners, profile = {}, Profile.covering(config, self.model.spec)
            for role, name in self._names(ENGINE_FILE).items():
                with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
                    onnx, path = Path(scratch) / "model.onnx", self.folder / name
                    graphs.save(self.graphs[role].graph(variant, for_engine=True), onnx)
                    build_engine(onnx, path, profile, config.profiling_verbosity, config.device)
                runners[role] = EngineRunner(path, self.model.tokenizer.pad_id, config.device)
            alone = by_role({role: each.run_alone for role, each in runners.items()})
            mixed = by_role({role: each.run for role, each in runners.items()})
            result = self.check.measure(ENGINE_FILE, variant, alone, mixed, on_gpu=True)
            for runner in runners.values():
                result.problems += runner.faults_at_limits(self.check.texts[-1])
            return result

        return self._kept_if_right(ENGINE_FILE, variant, measure)

    def _kept_if_right(self, file: str, variant: str, measure: Callable[[], Variant]) -> Variant:
        try:
            result = measure()
        except RUNTIME_ERRORS as error:
            result = Variant(
                file, variant, TOLERANCES[variant], problems=[f"ONNX Runtime cannot run it ({error})"]
            )
        for name in (each + ending for each in self._names(file).values() for ending in ("", ".data")):
            if result.problems:
                (self.folder / name).unlink(missing_ok=True)
            elif (self.folder / name).exists():
                result.digests[name] = digest(self.folder / name)
        return result


def _pooled_token(model: TextModel) -> int | None:
    """The position of the only token that the result is read from, if there is one."""
    inner, pooling = model.network.model, model.spec.pooling
    if model.network.classifier and not hasattr(inner, "score"):
        pooling = getattr(inner.config, "classifier_pooling", "cls")
    return {"cls": 0, "lasttoken": -1}.get(pooling) if model.spec.include_prompt else None


def try_export(name: str | Path, trust_remote_code: bool, kind: Kind, changes: dict[str, Any]) -> None:
    model = _MODELS[kind].load(name, "cpu", trust_remote_code, trainable=True, **changes)
    _require_single_vectors(model.spec)
    _keep_first_layers(model.network.model)
    texts = probe_texts(model.tokenizer, repeats=3)
    expected, graph = model.run(texts).numpy(), trace(model, 0)
    graphs.lower_attention(graph)
    with scratch_path(Path(tempfile.gettempdir())) as scratch:
        scratch.mkdir(mode=0o700)
        graphs.save(graph, path := scratch / "model.onnx")
        try:
            found = OnnxRunner(path, model.tokenizer.pad_id).run_together(texts)
            error = errors(found, expected, float(kind == "reranker")).max()
            problem = f"its results change by {error:.2g}" if error > TOLERANCES["fp32"] else None
        except RUNTIME_ERRORS as failure:
            problem = str(failure)
    if problem:
        raise not_exportable(name, problem)


def _keep_first_layers(model: Any) -> None:
    """Tracing takes as long as the model is deep, and one layer of each type shows whether it works."""
    config = model.config.get_text_config()
    types = getattr(config, "layer_types", None) or [None]
    depth, count = getattr(config, "num_hidden_layers", 0), max(map(types.index, types)) + 1
    for layers in list(model.modules()):
        if isinstance(layers, nn.ModuleList) and len(layers) == depth:
            del layers[count:]
