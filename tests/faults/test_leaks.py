"""No pickle is loaded, no key is written down, and nothing but the Hub is called."""

import json
import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch

import tiny
from embedsmith import Embedder, UserError
from embedsmith.cli.main import main
from embedsmith.errors import masked_urls
from embedsmith.generate.local_llm import LocalModel
from embedsmith.models import source
from embedsmith.train.distill.config import STORED_FILES
from scripted_llm import Response, ScriptedLLM

KEY = "madeup-0123456789abcdefABCDEF"


class Marker:
    """Makes an empty folder if it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.fixture
def marker(here, monkeypatch):
    """A harmless pickle. Even torch's restricted unpickler must not be given one."""
    monkeypatch.setattr(torch, "load", lambda *_, **__: pytest.fail("torch.load was called"))
    yield pickle.dumps(Marker())
    assert not Path("unpickled").exists()


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


@pytest.mark.parametrize("route", ["alone", "stray", "index", "named", "adapter"])
def test_no_route_leads_to_pickled_weights(marker, tiny_model, route):
    folder = Path(shutil.copytree(tiny_model("llama"), "model"))
    for name in ("pytorch_model.bin", "adapter_model.bin"):
        (folder / name).write_bytes(marker)
    if route == "alone":
        (folder / "model.safetensors").unlink()
    elif route in ("stray", "index"):
        (folder / "model.safetensors").rename(folder / "other.safetensors")
    if route == "index":
        edit(folder / "model.safetensors.index.json", metadata={}, weight_map={"a": "pytorch_model.bin"})
    elif route == "named":
        edit(folder / "config.json", transformers_weights="adapter_model.bin")
    elif route == "adapter":
        edit(folder / "adapter_config.json", peft_type="LORA", r=2, target_modules=["q_proj"])
    for load in (lambda: Embedder.load(folder, "cpu"), lambda: LocalModel("model", "cpu", False)):
        with pytest.raises(UserError, match="safetensors"):
            load()


def test_pickles_beside_safetensors_are_passed_over(marker):
    tuned, _ = tiny.make_two_towers(Path("base"), Path("towers").absolute())
    dense = next(Path("tuned").glob("*_Dense"))
    for path in ("tuned/pytorch_model.bin", "tuned/projection.pt", dense / "pytorch_model.bin"):
        Path(path).write_bytes(marker)
    found = Embedder.load("tuned", "cpu").encode_queries(["hive"])
    np.testing.assert_allclose(found, tuned.encode_queries(["hive"]), atol=1e-6)
    (dense / "model.safetensors").unlink()
    with pytest.raises(UserError, match=r"model\.safetensors is missing"):
        Embedder.load("tuned", "cpu")


def test_a_teachers_stored_objects_are_not_unpickled(marker, capsys):
    Path("teacher").mkdir()
    for name in STORED_FILES:
        if name.endswith(".npy"):
            np.save(Path("teacher", name), np.array([Marker()], object))
    edit(Path("teacher/index.json"), dim=32)
    words = "embed finetune -o out base_model=base train_data_path=pairs.jsonl keep_best=false"
    assert main([*words.split(), "teacher_vectors=teacher"]) == 2
    assert ".npy does not fit" in capsys.readouterr().err


def test_a_hub_data_sets_script_and_pickles_are_not_run(marker, monkeypatch, capsys):
    Path("snapshot").mkdir()
    Path("snapshot/set.py").write_text("import os; os.mkdir('unpickled')")
    for name in ("train.pkl", "train.pt", "train.npy"):
        Path("snapshot", name).write_bytes(marker)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: "snapshot")
    for name in ("hf://org/set", "hf://org/set/train.pkl", "hf://org/set/set.py"):
        assert main(["data", "check", name]) == 2
    assert main(["embed", "sdg", "corpus_dir=hf://org/set", "base_model=base", "-o", "out"]) == 2


def test_a_default_run_calls_the_hub_alone_and_fetches_no_pickle(here, monkeypatch):
    asked, connections = [], []

    def download(repo, **options):
        asked.append((repo, options))
        return str(Path("base").absolute())

    def refuse(*arguments, **_):
        connections.append(arguments)
        raise OSError("no network in this test")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(source, "_download", source._download.__wrapped__)
    monkeypatch.setattr("embedsmith.documents.language.require_english", lambda _: None)
    for owner, name in [
        (socket, "getaddrinfo"),
        *((socket.socket, each) for each in ("connect", "connect_ex", "sendto")),
    ]:
        monkeypatch.setattr(owner, name, refuse)
    for name in ("NVIDIA_API_KEY", "WANDB_API_KEY", "HF_TOKEN"):
        monkeypatch.setenv(name, KEY)
    words = "run docs -o out num_cutouts=60 max_steps=1 cpu_int8=false check_tokens=200"
    assert main(words.split()) == 0
    assert main(["search", "out", "hive"]) == 0
    assert asked and not connections and not holds_key(here)

    source.resolve_model("org/model@refs/pr/3")
    repo, options = asked[-1]
    assert (repo, options["revision"]) == ("org/model", "refs/pr/3")
    files = ["model.safetensors", "pytorch_model.bin", "2_Dense/pytorch_model.bin", "a.pt", "a.pkl", "a.ckpt"]
    wanted = huggingface_hub.utils.filter_repo_objects(files, allow_patterns=options["allow_patterns"])
    assert list(wanted) == ["model.safetensors"]


def test_onnx_runtime_is_loaded_with_its_telemetry_off():
    """It reports from C++, which no socket of Python's sees. The import is stopped before it can."""
    code = """if True:
        import os, sys
        def watch(event, arguments):
            if event == "import" and arguments[0] == "onnxruntime":
                os._exit(7 if os.environ.get("ORT_DISABLE_TELEMETRY") == "1" else 1)
        sys.addaudithook(watch)
        import embedsmith.serve.backends, embedsmith.export.runtime
    """
    environment = {name: value for name, value in os.environ.items() if not name.startswith("ORT_")}
    assert subprocess.run([sys.executable, "-c", code], env=environment).returncode == 7
    users = [
        path.name
        for path in Path(source.__file__).parents[1].rglob("*.py")
        if "import onnxruntime" in path.read_text()
    ]
    assert users == ["runtime.py"]


def holds_key(folder):
    return [path for path in folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize("place", ["setting", "environment", "path", "body"])
def test_a_key_reaches_the_endpoint_and_nothing_else(here, monkeypatch, capsys, caplog, place):
    def echo(call):
        return Response(404, f"no {call.path} for {call.headers.get('authorization')}")

    caplog.set_level(logging.DEBUG, "embedsmith")
    with ScriptedLLM() as server:
        url = server.url.replace("/v1", f"/{KEY}/v1") if place == "path" else server.url
        more = {"setting": [f"nvidia_api_key={KEY}"], "body": [f"llm_extra_body.api_key={KEY}"]}.get(
            place, []
        )
        monkeypatch.setenv("NVIDIA_API_KEY", KEY * (place == "environment"))
        words = "run docs -o out base_model=base similarity_threshold=1 max_steps=1 eval_compact=false --to"
        last = "eval" if place == "path" else "sdg"
        command = [*words.split(), last, f"nvidia_api_base_url={url}", *more]
        assert main([*command, "--dry-run"]) == main([*command, "dry_run=true"]) == main(command) == 0
        assert KEY in repr(server.calls[0])
        server.script = echo
        assert main([*command, "seed=1"]) == 2
    assert KEY not in str(capsys.readouterr()) + caplog.text and not holds_key(here)


@pytest.mark.parametrize(
    "word",
    [
        *(
            f"{setting}={url}"
            for setting in ("nvidia_api_base_url", "nim_url")
            for url in (
                f"http://:{KEY}@localhost",
                f"http://me:{KEY}/v1",
                f"http://localhost/v1?key={KEY}",
                f"http://localhost#{KEY}",
            )
        ),
        f"base_model=https://me:{KEY}@localhost/org/model",
        f"corpus_dir=https://localhost/docs?token={KEY}",
        KEY,
    ],
)
def test_a_refusal_does_not_repeat_a_key(here, capsys, word):
    assert main(["run", "docs", "-o", "out", "base_model=base", word]) == 2
    assert KEY not in str(capsys.readouterr()) and not holds_key(here)


def test_a_dry_run_shows_no_key(here, capsys):
    words = [f"wandb.settings.api_key={KEY}", "wandb.project=p", f"nim_url=http://localhost/{KEY}"]
    assert main(["run", "docs", "--dry-run", *words]) == 0
    shown = capsys.readouterr().out
    assert KEY not in shown and "project: p" in shown


@pytest.mark.parametrize(
    "word", [f"nvidia_api_base_url=http://localhost/{KEY}/v1", f"sdg={{nvidia_api_key: {KEY}}}"]
)
def test_a_key_enters_no_slurm_script(here, capsys, word):
    Path("env.toml").write_text('[cluster]\nexecutor = "slurm"\n')
    assert main(["run", "docs", "--batch", "cluster", "--dry-run"]) == 0
    assert main(["run", "docs", "--batch", "cluster", "--dry-run", word]) == 2
    assert KEY not in str(capsys.readouterr())


def test_ordinary_addresses_are_shown_whole():
    for url in (
        "Cannot reach http://localhost:11434/v1 (refused).",
        "https://integrate.api.nvidia.com/v1/chat/completions",
        "https://huggingface.co/ibm-granite/granite-embedding-small-english-r2",
    ):
        assert masked_urls(url) == url
