"""Tiny exports that several test files share, as tracing takes seconds, and a real server around them."""

import atexit
import shutil
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import httpx
import uvicorn

import tiny
from embedsmith.export.stage import ExportConfig, export
from embedsmith.formats.beir import write_collection
from embedsmith.models.embedder import Embedder
from embedsmith.models.reranker import Reranker
from embedsmith.records import Collection
from embedsmith.serve.app import create_app
from embedsmith.serve.backends import load_backend, locate
from embedsmith.serve.server import bind
from embedsmith.serve.service import Service
from embedsmith.serve.stage import DeployConfig

TEXTS = [*tiny.texts(6, seed=5), "", " ".join(tiny.texts(20))]
PAIRS = [("which hive?", text) for text in TEXTS]
SETTINGS = {
    "embedder": {"export_dtype": "fp16", "quant_cfg": "int8_sq", "opset": 17},
    "reranker": {"quant_cfg": "fp8"},
}


def collection():
    passages = {f"d{index}": text for index, text in enumerate(tiny.texts(40, seed=3))}
    queries = {f"q{index}": " ".join(passages[f"d{index}"].split()[:6]) for index in range(20)}
    return Collection(passages, queries, {key: {f"d{key[1:]}": 1} for key in queries})


def config_for(root, kind, **changes):
    return ExportConfig(artifact_root=root, **SETTINGS[kind] | changes)


@cache
def run_folder(kind):
    """A run's folder with a model, a test set and an export. Tests that change it take a `copy`."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    root = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, root)
    base = tiny.make_model(
        root / "base", classifier=kind == "reranker", num_hidden_layers=1 + (kind == "reranker")
    )
    if kind == "embedder":
        parts = [
            modules.Transformer(str(base), max_seq_length=64),
            modules.Pooling(32),
            modules.Dense(32, 24),
        ]
        model = SentenceTransformer(
            modules=parts, prompts={"query": "find: ", "document": "text: "}, device="cpu"
        )
        model.save(str(base := root / "dense"), create_model_card=False)
    (Embedder if kind == "embedder" else Reranker).load(base, "cpu").save(root / "model")
    config = config_for(root, kind)
    write_collection(collection(), config.layout.eval_data)
    export(config)
    return root


def copy(kind, tmp_path):
    return shutil.copytree(run_folder(kind), tmp_path / "out")


@cache
def checkpoint(kind):
    return (Embedder if kind == "embedder" else Reranker).load(run_folder(kind), "cpu")


def backend_of(folder, **settings):
    config = DeployConfig(**{"model_dir": str(folder), "device": "cpu", "threads": 1} | settings)
    return load_backend(config, locate(config))


@contextmanager
def serving(backend, key=None, **settings):
    """A client of a server on a free loopback port."""
    service = Service(backend, DeployConfig(**settings))
    server = uvicorn.Server(uvicorn.Config(create_app(service, "tiny", key), log_config=None))
    with bind("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=url, trust_env=False, verify=False, timeout=60) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()
            service.scheduler.close()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
