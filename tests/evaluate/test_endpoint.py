"""`eval_nim=true`, against our own server and against one that misbehaves."""

import dataclasses
import json
import socket

import httpx
import numpy as np
import pytest

import exported
from embedsmith.errors import UserError
from embedsmith.evaluate import endpoint
from embedsmith.evaluate.endpoint import Endpoint, EndpointSettings, compare_metrics
from embedsmith.evaluate.stage import EvalConfig, evaluate


def exact(kind):
    return exported.backend_of(exported.run_folder(kind), backend="onnx", allow_quantized=False)


def config_for(kind, client, tmp_path, **changes):
    root = exported.run_folder(kind)
    settings = {
        "kind": kind,
        "artifact_root": tmp_path,
        "eval_data_path": root / "stage1_data_prep/eval_beir",
        "finetuned_model_path": root,
        "retrieval_model": exported.run_folder("embedder"),
        "eval_base": False,
        "eval_nim": True,
        "nim_url": f"{client.base_url}/v1",
        "nim_batch_size": 15,
        "device": "cpu",
    }
    return EvalConfig.of(settings | changes)


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
@pytest.mark.parametrize("protocol", ["nim", "vllm"])
def test_a_faithful_server_has_no_drift(tmp_path, monkeypatch, kind, protocol):
    monkeypatch.setenv("MY_KEY", "s3cret")
    with exported.serving(exact(kind), key="s3cret") as client:
        results = evaluate(
            config_for(kind, client, tmp_path, embedding_api_backend=protocol, nim_api_key_env="MY_KEY")
        )
    assert results[protocol] == results["finetuned"]
    assert results["_metadata"][f"{protocol}_metric_comparison"]["within_tolerance"]
    assert results["_metadata"]["nim_model"] == "tiny"
    assert not any(b"s3cret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


@pytest.mark.parametrize("kind", ["embedder", "reranker"])
def test_drift_is_saved_then_fails_and_is_never_cached(tmp_path, kind):
    real, broken = exact(kind), []

    def run(texts):
        rows = real.run(texts)
        return np.sin(rows * 1e4) if broken else rows

    with exported.serving(dataclasses.replace(real, run=run)) as client:
        config = config_for(kind, client, tmp_path, fail_on_nim_metric_drift=kind == "embedder" or None)
        evaluate(config)
        broken.append(True)
        with pytest.raises(UserError, match="drifts from the checkpoint: NDCG@"):
            evaluate(config)
    saved = json.loads((tmp_path / "eval_results.json").read_bytes())
    assert not saved["_metadata"]["nim_metric_comparison"]["within_tolerance"]


def test_a_plain_openai_server_is_sent_the_prefixes(tmp_path):
    real = exact("embedder")
    real.tokenizer.spec = real.tokenizer.spec.changed(query_prefix="", passage_prefix="")
    with exported.serving(real) as client:
        results = evaluate(config_for("embedder", client, tmp_path, embedding_api_backend="openai"))
    assert results["openai"] == results["finetuned"]


def test_tolerances_are_wider_at_low_k():
    def section(first, fifth):
        return {"NDCG": {"NDCG@1": first, "NDCG@5": fifth}, "Recall": {}}

    def within(*served):
        comparison = compare_metrics(section(0.5, 0.5), section(*served), EndpointSettings(), "embedder")
        assert not comparison["fail_on_drift"]
        return comparison["within_tolerance"]

    assert within(0.47, 0.51) and not within(0.469, 0.5) and not within(0.5, 0.511)


def answer(vector, index=0, **others):
    return httpx.Response(200, json={"data": [{"index": index, "embedding": vector}], **others})


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([httpx.Response(429), answer(None), answer([None, 1]), answer([1, 0])], None),
        ([answer(None)] * 3, "null or non-finite"),
        ([answer([1, 0, 0])], "length 3, not 2"),
        ([answer([1, 0], index=1)], "indices"),
        ([answer([1, 0], model="other")], "as the model 'other'"),
        ([httpx.Response(200, text="<html>")], "cannot be used"),
        ([httpx.Response(401, text="bad key s3cret")], r"401: bad key \*\*\*"),
    ],
)
def test_a_misbehaving_server(monkeypatch, answers, cause):
    monkeypatch.setenv("MY_KEY", "s3cret")
    monkeypatch.setattr(endpoint, "_FIRST_DELAY", 0)
    monkeypatch.setattr(httpx.Client, "request", lambda *_, **__: answers.pop(0))
    settings = EndpointSettings(
        nim_model="m", nim_embedding_dimension=2, nim_invalid_embedding_retries=2, nim_api_key_env="MY_KEY"
    )
    if cause:
        with pytest.raises(UserError, match=cause):
            Endpoint(settings, "embedder")
    else:
        diagnostics = Endpoint(settings, "embedder").metadata({}, "embedder")["nim_diagnostics"]
        assert diagnostics["invalid_embedding_retry_requests"] == 2
    assert not answers


def test_a_wrong_address_names_the_cause():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="Start the server"):
            Endpoint(EndpointSettings(nim_url=f"http://127.0.0.1:{unused.getsockname()[1]}"), "embedder")
    for url in ("localhost:8000", "http://me:s3cret@localhost", "http://localhost:port"):
        with pytest.raises(UserError, match="nim_url") as caught:
            EndpointSettings.of({"nim_url": url})
        assert "s3cret" not in str(caught.value)
