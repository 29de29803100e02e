"""The container launchers, against a stand-in for docker that notes its arguments."""

import os
import shutil

import pytest

import exported
from embedsmith.errors import UserError
from embedsmith.serve.backends import locate
from embedsmith.serve.containers import Container
from embedsmith.serve.stage import DeployConfig, deploy

DOCKER = """#!/bin/sh
echo "$*" >> "$CALLS"
case "$1" in
  run) echo "$AFTER_RUN" > "$CALLS.state"; echo "$NGC_API_KEY" > "$CALLS.key" ;;
  container) cat "$CALLS.state" ;;
  rm) rm "$CALLS.state" ;;
  wait) echo 0 ;;
  logs) echo "no GPU found" ;;
esac
"""


@pytest.fixture
def calls(tmp_path, monkeypatch):
    (tmp_path / "docker").write_text(DOCKER)
    (tmp_path / "docker").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert shutil.which("docker") == str(tmp_path / "docker")
    for name, value in {
        "CALLS": tmp_path / "calls",
        "AFTER_RUN": "running",
        "XDG_CACHE_HOME": tmp_path,
    }.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    return lambda: [line.split()[0] for line in (tmp_path / "calls").read_text().splitlines()]


@pytest.fixture(scope="module")
def launch(tiny_embedder):
    """The built-in server answers the health check in the container's place."""
    root = exported.run_folder("embedder")
    with exported.serving(exported.backend_of(root, backend="onnx")) as client:
        settings = {"model_dir": str(tiny_embedder), "backend": "nim", "host_port": client.base_url.port}
        yield lambda **changes: deploy(DeployConfig(**settings | changes))


def arguments(folder, **settings):
    config = DeployConfig(model_dir=str(folder), **settings)
    return " ".join(Container(config, locate(config), 8123).arguments)


def test_nim_gets_the_model_read_only_on_loopback(tiny_embedder):
    line = arguments(tiny_embedder, backend="nim", max_seq_len=512, pipeline_id="padded")
    for part in (
        "--publish 127.0.0.1:8123:8000",
        f"source={tiny_embedder.resolve()},target=/model,readonly",
        "--env=NIM_MODEL_PATH=/model --env=NIM_MAX_SEQ_LEN=512 --env=NIM_PIPELINE_ID=padded",
        f"--user {os.getuid()}:",
    ):
        assert part in line
    assert line.endswith("nemotron-3-embed-1b:2.2.0") and "NGC_API_KEY" not in line


def test_nim_is_not_given_a_folder_whose_dense_layer_it_would_skip():
    with pytest.raises(UserError, match="use_onnx=true"):
        arguments(exported.run_folder("embedder"), backend="nim")


def test_a_reranker_gets_only_the_portable_graph(monkeypatch):
    monkeypatch.setenv("NGC_API_KEY", "s3cret")
    line = arguments(exported.run_folder("reranker"), backend="nim")
    assert "target=/opt/nim/custom_model/model.onnx," in line and "tokenizer/tokenizer.json" in line
    assert "--env=NIM_CUSTOM_MODEL=" in line and "int8" not in line and "s3cret" not in line


def test_vllm_follows_links_and_odd_paths(tiny_embedder, tmp_path, monkeypatch):
    monkeypatch.setenv("EMBEDSMITH_API_KEY", "s3cret")
    real, linked = shutil.copytree(tiny_embedder, tmp_path / "a,b:c"), tmp_path / "snapshot"
    shutil.copytree(real, linked, copy_function=os.symlink)
    line = arguments(linked, backend="vllm", nim_model="mine")
    assert f'"source={real.resolve()}/config.json",target=/model/config.json' in line
    assert "serve /model --runner pooling --served-model-name mine" in line
    assert "--env=VLLM_API_KEY " in line and "s3cret" not in line


def test_another_container_is_removed_only_when_asked(calls, launch, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_KEY", "s3cret")
    assert launch(
        model_dir=str(exported.run_folder("embedder")), detach=True, use_onnx=True, ngc_api_key_env="MY_KEY"
    )["healthy"]
    assert (tmp_path / "calls.key").read_text() == "s3cret\n" and "s3cret" not in (
        tmp_path / "calls"
    ).read_text()
    with pytest.raises(UserError, match="replace_existing"):
        launch()
    assert "rm" not in calls() and "stop" not in calls()
    launch(replace_existing=True)
    assert [call for call in calls() if call not in ("container", "logs")] == [
        "run",
        "rm",
        "run",
        "wait",
        "stop",
        "rm",
    ]


@pytest.mark.parametrize("keep", [False, True])
def test_a_container_that_dies_shows_its_log(calls, launch, monkeypatch, keep):
    monkeypatch.setenv("AFTER_RUN", "exited")
    with pytest.raises(UserError, match="no GPU found"):
        launch(detach=True, keep_failed_container=keep, allow_unhealthy_detached=True)
    assert ("rm" in calls()) != keep
