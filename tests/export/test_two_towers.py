"""A model with tuned queries over the base's passages, exported and served."""

import json

import numpy as np
import pytest

import exported
import tiny
from embedsmith.errors import UserError
from embedsmith.export.stage import ExportConfig, export
from embedsmith.serve.backends import locate
from embedsmith.serve.containers import Container
from embedsmith.serve.stage import DeployConfig


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("towers")
    tuned, base = tiny.make_two_towers(tiny_model("bert", num_hidden_layers=1), root / "model")
    return root, tuned, base, export(ExportConfig(artifact_root=root, check_tokens=2000))


def test_each_variant_has_a_checked_file_for_each_tower(run):
    root, *_, summary = run
    assert summary["variants"]["fp32"]["passed"]
    manifest = json.loads((root / "onnx" / "export.json").read_text())
    assert manifest["version"] == 2
    assert manifest["variants"]["fp32"]["digests"].keys() == {"model.onnx", "query_model.onnx"}
    assert (root / "onnx" / "query_model_int8.onnx").exists() == summary["variants"]["int8"]["passed"]


@pytest.mark.parametrize("backend", ["onnx", "torch"])
def test_the_server_picks_the_tower_by_input_type(run, backend):
    root, tuned, base, _ = run
    texts = exported.TEXTS
    with exported.serving(exported.backend_of(root, backend=backend, allow_quantized=False)) as client:
        for role, model in (("query", tuned), ("passage", base)):
            rows = client.post("/v1/embeddings", json={"input": texts, "input_type": role}).json()["data"]
            np.testing.assert_allclose(
                [row["embedding"] for row in rows], model.encode(texts, role), atol=1e-4
            )


def test_a_container_would_run_one_tower_and_is_refused(run):
    config = DeployConfig(model_dir=str(run[0] / "onnx"), backend="nim")
    with pytest.raises(UserError, match="cannot serve two towers"):
        Container(config, locate(config), 8000)
