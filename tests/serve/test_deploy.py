"""What `deploy` serves, where it listens, and how it stops."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest

import exported
from embedsmith.errors import UserError
from embedsmith.export.manifest import Manifest
from embedsmith.models.embedder import Embedder
from embedsmith.serve import server
from embedsmith.serve.stage import DeployConfig, deploy


@pytest.fixture
def root(tmp_path):
    """A run whose export timed int8 as the fastest, then fp32, then torch."""
    root = exported.copy("embedder", tmp_path)
    edit(root, int8={"tokens_per_second": 3e9}, fp32={"tokens_per_second": 2e9})
    return root


def edit(root, **variants):
    manifest = Manifest.read(root / "onnx")
    for name, changes in variants.items():
        vars(manifest.variants[name]).update(changes)
    manifest.write(root / "onnx")


def served(folder, **settings):
    return exported.backend_of(folder, **settings).name


def test_the_fastest_that_passed_is_the_default(root, tmp_path, tiny_embedder):
    assert {served(root / inside) for inside in ("", "model", "onnx")} == {"onnx-int8"}
    assert served(shutil.copytree(root / "onnx", tmp_path / "shipped" / "alone")) == "onnx-int8"
    assert served(root, allow_quantized=False) == "onnx-fp32"
    assert served(root, backend="torch") == served(tiny_embedder, artifact_root=root) == "torch-cpu"
    edit(root, int8={"tokens_per_second": 1})
    assert served(root) == "onnx-fp32"
    for folder, backend in (
        (tiny_embedder, "onnx"),
        (root, "tensorrt"),
        (tmp_path / "shipped/alone", "torch"),
    ):
        with pytest.raises(UserError, match=f"backend={backend} needs"):
            served(folder, backend=backend)


def test_a_stale_export_is_never_served(root, caplog):
    Embedder.load(root, "cpu", pooling="cls").save(root / "model")
    assert served(root) == served(root / "model") == "torch-cpu" and "does not match" in caplog.text
    with pytest.raises(UserError, match="has changed since"):
        served(root / "onnx")


def test_changed_files_and_wrong_probes_fall_back(root, caplog):
    with (root / "onnx/model_int8.onnx").open("ab") as file:
        file.write(b"\0")
    assert served(root) == "onnx-fp32" and "not the file that was checked" in caplog.text
    manifest = Manifest.read(root / "onnx")
    manifest.probes = np.negative(manifest.probes).tolist()
    manifest.write(root / "onnx")
    with pytest.raises(UserError, match="probes are off"):
        served(root, backend="onnx")


@pytest.mark.parametrize(
    ("text", "cause"), [('{"version": 99}', "newer"), ("[]", "damaged"), ("{", "not valid")]
)
def test_an_unreadable_manifest_names_the_cause(root, text, cause):
    (root / "onnx/export.json").write_text(text)
    with pytest.raises(UserError, match=cause):
        served(root / "onnx")


def test_only_loopback_is_open_by_default(root, monkeypatch):
    monkeypatch.delenv("EMBEDSMITH_API_KEY", raising=False)
    monkeypatch.setattr(server, "serve", lambda *_: None)  # so that nothing here listens

    def allowed(**settings):
        try:
            return deploy(DeployConfig(model_dir=str(root), **settings)) == {}
        except UserError as error:
            assert "allow_unauthenticated" in str(error) or "api_key_env" in str(error)
            return False

    assert all(allowed(bind_address=address) for address in ("127.0.0.1", "::1", "localhost"))
    assert not any(allowed(bind_address=address) for address in ("0.0.0.0", "::", "", "example.invalid"))
    assert allowed(bind_address="0.0.0.0", allow_unauthenticated=True)
    assert not allowed(api_key_env="A_VARIABLE_THAT_IS_NOT_SET")
    monkeypatch.setenv("EMBEDSMITH_API_KEY", "k3y")
    assert allowed(bind_address="0.0.0.0") and not allowed(bind_address="0.0.0.0", backend="vllm")


def test_a_taken_port_or_a_wrong_fingerprint_is_refused(root):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(UserError, match="Change host_port"):
        deploy(DeployConfig(model_dir=str(root), host_port=taken.getsockname()[1]))
    with pytest.raises(UserError, match="hidden_size=32"):
        deploy(
            DeployConfig(model_dir=str(root), host_port=0, expected_model_fingerprint={"hidden_size": 2048})
        )


def test_sigterm_drains_and_torch_is_never_imported(root):
    code = (
        "import logging, sys; from embedsmith.serve.stage import *; logging.basicConfig(level='INFO');"
        "deploy(DeployConfig(model_dir=sys.argv[1], host_port=0, device='cpu'));"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    with subprocess.Popen([sys.executable, "-c", code, root], stderr=subprocess.PIPE, text=True) as process:
        try:
            url = httpx.URL(next(line for line in process.stderr if "Serving" in line).split()[-1])
            body = json.dumps({"input": exported.TEXTS}).encode()
            with socket.create_connection((url.host, url.port)) as connection:
                connection.sendall(b"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\n")
                connection.sendall(b"Content-Length: %d\r\n\r\n" % len(body))
                assert b" 100 " in connection.recv(100)
                process.send_signal(signal.SIGTERM)

                def closed():
                    with socket.socket() as another:
                        return another.connect_ex((url.host, url.port)) != 0

                exported.wait_until(closed)
                connection.sendall(body)
                answer = connection.makefile("rb").read()
            assert len(json.loads(answer.partition(b"\r\n\r\n")[2])["data"]) == len(exported.TEXTS)
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_detach_returns_a_healthy_server(root):
    summary = deploy(DeployConfig(artifact_root=root, host_port=0, detach=True, health_check_interval=0.05))
    try:
        assert httpx.get(f"{summary['url']}/v1/models", trust_env=False).json()["data"][0]["id"] == "out"
    finally:
        os.kill(int(summary["stop"].split()[1]), signal.SIGTERM)
