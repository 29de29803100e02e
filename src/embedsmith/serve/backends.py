"""Finding what can run a model here, and loading the fastest that gives the checkpoint's results."""

import ctypes.util
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from embedsmith.errors import UserError
from embedsmith.export import manifest as manifests
from embedsmith.export.manifest import Manifest, errors, files_by_role, probe_texts
from embedsmith.export.runtime import RUNTIME_ERRORS, OnnxRunner, cores
from embedsmith.hashing import digest
from embedsmith.models.folder import folder_kind, read_spec
from embedsmith.models.images import reads_images
from embedsmith.models.rows import Run, by_role
from embedsmith.models.source import holds_model, model_digest, resolve_model
from embedsmith.models.tokenizing import Encoded, TextTokenizer
from embedsmith.records import Role

if TYPE_CHECKING:
    from embedsmith.serve.stage import DeployConfig

log = logging.getLogger(__name__)

_CPU_VARIANTS = ("int8", "fp32")
_TORCH_TOLERANCES = {"cpu": 0.001, "cuda": 0.15}  # a GPU computes in bf16
_CPU_BATCH_TOKENS = 64
_THREADS_FOR_A_LONE_TEXT = 4
_LEAST_TOKENS_A_SECOND = 1000  # for one text, so that a query takes some 20 ms at most


@dataclass
class Backend:
    name: str
    tokenizer: TextTokenizer
    dimension: int
    run: Run
    batch_tokens: int
    workers: int = 1  # the calls of `run` that may be under way at once
    on_gpu: bool = False
    by_token: bool = False  # `run` gives token vectors
    two_towers: bool = False


class Found(NamedTuple):
    """A model's folder, its export, or both."""

    model: Path | None
    export: Path | None


def locate(config: "DeployConfig") -> Found:
    """An export counts only while it is the export of the model beside it."""
    name = config.model_dir or str(config.artifact_root.absolute())
    path = Path(name).expanduser()
    if not (path / "model").is_dir() and not holds_model(path):
        for folder in (path, path / "onnx"):
            if (folder / manifests.FILE).is_file():
                return Found(_source_of(folder), folder)
    model = resolve_model(name)
    for folder in dict.fromkeys([path / "onnx", model.parent / "onnx", config.layout.onnx]):
        if (folder / manifests.FILE).is_file():
            manifest = Manifest.read(folder)
            if manifest.source_digest == model_digest(model) and not manifest.changes:
                return Found(model, folder)
            if folder.parent == model.parent:
                log.warning("%s does not match %s, so it is not served. Run the export again.", folder, model)
    return Found(model, None)


def _source_of(export: Path) -> Path | None:
    """The model that an export was made from, if it is still here and can stand in for it."""
    manifest = Manifest.read(export)
    source = (export / manifest.source).resolve()
    if not holds_model(source):
        return None
    if model_digest(source) != manifest.source_digest:
        raise UserError(f"{source} has changed since {export} was made from it. Run the export again.")
    return None if manifest.changes else source


def load_backend(config: "DeployConfig", found: Found) -> Backend:
    manifest = Manifest.read(found.export) if found.export else None
    names, failures = _candidates(config, found, manifest), []
    for name in names:
        try:
            backend = _load(name, config, found, manifest)
            _replay(name, backend, manifest)
        except (UserError, *RUNTIME_ERRORS) as error:
            failures.append(str(error))
            if name != names[-1]:
                log.warning("Not serving with %s: %s", name, error)
            continue
        backend.batch_tokens = config.batch_tokens or backend.batch_tokens
        return backend
    raise UserError(failures[-1])


def _candidates(config: "DeployConfig", found: Found, manifest: Manifest | None) -> list[str]:
    """Variants of the export and "torch", the fastest first by the export's own timings."""
    choice = "onnx" if config.use_onnx and config.backend == "auto" else config.backend
    if choice == "auto" and found.model and reads_images(found.model):  # an export reads only text
        return ["torch"]
    variants = manifest.variants if manifest else {}
    passed = {name: each.tokens_per_second for name, each in variants.items() if not each.problems}
    gpu = choice != "onnx" and _has_gpu(config.device)
    ranks: dict[str, tuple[bool, float]] = {}
    if choice in ("auto", "onnx"):
        ranks |= {name: (False, passed[name]) for name in _CPU_VARIANTS if name in passed}
    if choice in ("auto", "tensorrt") and "tensorrt" in passed and gpu and find_spec("tensorrt"):
        ranks["tensorrt"] = (True, passed["tensorrt"])
    if choice in ("auto", "torch") and found.model:
        speeds = manifest.torch_tokens_per_second if manifest else {}
        ranks["torch"] = (gpu, speeds.get("cuda" if gpu else "cpu", 0))
    if not config.allow_quantized:
        ranks.pop("int8", None)
        if manifest and "tensorrt" in ranks and variants["tensorrt"].precision != "fp16":
            del ranks["tensorrt"]
    if not ranks:
        needs = {
            "torch": "the model's own folder. Name it as model_dir",
            "tensorrt": "a GPU, TensorRT, and a checked engine. Export with export_to_trt=true",
        }.get(choice, "an export of this model. Run the export stage")
        raise UserError(f"backend={choice} needs {needs}, or leave backend unset.")
    if not manifest and not gpu and found.model and not read_spec(found.model).by_token:
        log.info("This model has no export. Run the export stage for a faster server.")
    return sorted(ranks, key=ranks.__getitem__, reverse=True)


def _has_gpu(device: str | None) -> bool:
    if device is not None:
        return device != "cpu"
    if not (ctypes.util.find_library("cuda") or ctypes.util.find_library("nvcuda")):
        return False  # with no driver, torch need not be imported to ask
    import torch

    return torch.cuda.is_available()


def _load(name: str, config: "DeployConfig", found: Found, manifest: Manifest | None) -> Backend:
    if name == "torch":
        assert found.model
        return _load_torch(found.model, config)
    assert manifest and found.export
    variant = manifest.variants[name]
    for file, expected in variant.digests.items():
        if not (found.export / file).is_file() or digest(found.export / file) != expected:
            raise UserError(f"{found.export / file} is not the file that was checked. Run the export again.")
    tokenizer, files = manifest.load_tokenizer(found.export), files_by_role(variant.file, manifest.two_towers)
    runs: dict[Role, Run] = {}
    workers, tokens = 1, _CPU_BATCH_TOKENS
    for role, file in files.items():
        if name == "tensorrt":
            from embedsmith.export.engine import EngineRunner

            engine = EngineRunner(found.export / file, tokenizer.pad_id, config.device)
            runs[role], tokens = engine.run, min(math.prod(engine.profile.most), 16384)
        else:
            runs[role], workers = _share_cores(
                found.export / file, tokenizer.pad_id, config.threads or cores(), variant.tokens_per_second
            )
    return Backend(
        f"tensorrt-{variant.precision}" if name == "tensorrt" else f"onnx-{name}",
        tokenizer,
        manifest.dimension,
        by_role(runs),
        tokens,
        workers,
        on_gpu=name == "tensorrt",
        two_towers=manifest.two_towers,
    )


def _share_cores(path: Path, pad_id: int, available: int, tokens_per_second: float) -> tuple[Run, int]:
    """A core for each text gives the most texts a second, as no thread waits for another.

    A slow model needs several cores to answer in time, and a text that comes alone may as well have more.
    """
    workers = max(1, available // math.ceil(_LEAST_TOKENS_A_SECOND / max(tokens_per_second, 1)))
    shared = OnnxRunner(path, pad_id, threads=available - workers + 1)
    if available == 1 or workers < available:
        return shared.run, workers
    wide = OnnxRunner(path, pad_id, threads=min(available, _THREADS_FOR_A_LONE_TEXT))
    calls: list[None] = []

    def run(texts: Sequence[Encoded]) -> np.ndarray:
        calls.append(None)  # a count that threads can change safely
        try:
            return (wide if len(calls) == 1 else shared).run(texts)
        finally:
            calls.pop()

    return run, workers


def _load_torch(folder: Path, config: "DeployConfig") -> Backend:
    import torch

    from embedsmith.models.embedder import Embedder, TwoTowers
    from embedsmith.models.reranker import Reranker

    if config.threads:
        torch.set_num_threads(config.threads)
    kind = Reranker if folder_kind(folder) == "reranker" else Embedder
    model = kind.load(folder, config.device, config.trust_remote_code)
    device = model.network.device.type
    try:
        _ = model.tokenizer.images and model.tokenizer.images.processor
    except UserError as error:
        log.warning("Serving text only. %s", error)
        model.tokenizer.images = None
    return Backend(
        f"torch-{device}",
        model.tokenizer,
        model.dimension,
        model.results,
        min(model.pack_tokens, 512 if device == "cpu" else 16384),  # what a query may have to wait for
        on_gpu=device != "cpu",
        by_token=model.spec.by_token,
        two_towers=isinstance(model, TwoTowers),
    )


def _replay(name: str, backend: Backend, manifest: Manifest | None) -> None:
    """Run the probes alone and together: another CPU, GPU or library version may compute differently."""
    texts = probe_texts(backend.tokenizer)
    alone, together = np.concatenate([backend.run([text]) for text in texts]), backend.run(texts)
    if backend.by_token:
        alone, together = np.concatenate(list(alone)), np.concatenate(list(together))
    expected, spread = alone, float(backend.tokenizer.spec.kind == "reranker") * max(1.0, float(alone.std()))
    tolerance = _TORCH_TOLERANCES["cuda" if backend.on_gpu else "cpu"]
    if manifest:
        expected, spread = np.array(manifest.probes), manifest.score_spread
        tolerance = manifest.variants[name].tolerance if name in manifest.variants else tolerance
    error = max(errors(results, expected, spread).max() for results in (alone, together))
    if error > tolerance:
        raise UserError(
            f"{backend.name} gives wrong results on this machine: its probes are off by {error:.2g} "
            f"(allowed: {tolerance}). Run the export again here, or choose another backend."
        )
