"""Exports, against sentence-transformers and the checkpoint, read with nothing but ONNX Runtime."""

import json
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer, BertModel

import exported
import tiny
from embedsmith.errors import UserError
from embedsmith.export import build, graphs, precision, sample
from embedsmith.export.manifest import Manifest
from embedsmith.export.stage import ExportConfig, check_exportable, export
from embedsmith.models.embedder import Embedder
from embedsmith.models.folder import NEMOTRON_TEMPLATE
from embedsmith.models.reranker import Reranker
from exported import PAIRS, TEXTS


def outputs(file, *texts, **extra):
    tokenizer = AutoTokenizer.from_pretrained(file.parent / "tokenizer")
    session = onnxruntime.InferenceSession(file)
    inputs = tokenizer(*texts, padding=True, truncation=True, return_tensors="np")
    return session.run(None, {each.name: inputs[each.name] for each in session.get_inputs()} | extra)[0]


@pytest.fixture(scope="module")
def embedder():
    return exported.run_folder("embedder")


def test_pooling_dense_and_normalisation_are_in_the_graph(embedder):
    theirs = SentenceTransformer(str(embedder / "model"), device="cpu").encode_query(TEXTS)
    found = outputs(embedder / "onnx/model.onnx", [f"find: {text}" for text in TEXTS])
    np.testing.assert_allclose(found, theirs, atol=1e-5)


def test_a_rerankers_graph_gives_raw_logits():
    root = exported.run_folder("reranker")
    pairs = [pair for pair in PAIRS if pair[1]]
    found = outputs(root / "onnx/model.onnx", *map(list, zip(*pairs, strict=True)))
    np.testing.assert_allclose(found[:, 0], CrossEncoder(str(root / "model")).predict(pairs), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "names", "opset", "variants"),
    [
        (
            "embedder",
            "input_ids attention_mask dimensions embeddings",
            17,
            {"fp32", "int8", "fp16", "int8_sq"},
        ),
        ("reranker", "input_ids token_type_ids attention_mask logits", 18, {"fp32", "int8", "fp8"}),
    ],
)
def test_files_are_valid_and_have_nvidias_names(kind, names, opset, variants):
    folder = exported.run_folder(kind) / "onnx"
    model, manifest = onnx.load(folder / "model.onnx"), Manifest.read(folder)
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == names.split()
    assert [(each.domain, each.version) for each in model.opset_import] == [("", opset)]
    assert {name for name, each in manifest.variants.items() if not each.problems} == variants
    for variant in manifest.variants.values():
        onnx.checker.check_model(folder / variant.file, full_check=True)
        assert b"site-packages" not in (folder / variant.file).read_bytes()
    assert manifest.variants["int8"].measures["batch_drift"] == 0


def test_mixed_dimensions_are_cut_before_normalising(embedder):
    whole, sizes = outputs(embedder / "onnx/model.onnx", TEXTS[:3]), np.array([4, 16, 9])
    short = outputs(embedder / "onnx/model.onnx", TEXTS[:3], dimensions=sizes)
    assert short.shape == (3, 16)
    for row, full, size in zip(short, whole, sizes, strict=True):
        np.testing.assert_allclose(row[:size], full[:size] / np.linalg.norm(full[:size]), atol=1e-6)
        assert not row[size:].any()
    assert list(export(exported.config_for(embedder, "embedder"))["ndcg@10_by_dimensions"]) == [
        "24",
        "12",
        "6",
        "3",
    ]


@pytest.mark.parametrize("file", ["model_fp16.onnx", "model_int8_sq.onnx"])
def test_norms_and_pooling_stay_fp32(embedder, file):
    graph = onnx.shape_inference.infer_shapes(onnx.load(embedder / "onnx" / file)).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.value_info, *graph.output)}
    kinds = {}
    for node in graph.node:
        kinds.setdefault(node.op_type, set()).add(types.get(node.output[0]))
    assert kinds["LayerNormalization"] == kinds["ReduceL2"] == kinds["ReduceSum"] == {onnx.TensorProto.FLOAT}
    assert onnx.TensorProto.FLOAT16 in kinds["MatMul"]
    assert ("QuantizeLinear" in kinds) == ("int8" in file)


@pytest.mark.parametrize(
    ("family", "model", "changes"),
    [
        ("modernbert", Embedder, {"pooling": "cls"}),
        ("mpnet", Embedder, {"query_prefix": "find: ", "include_prompt": False}),
        ("llama", Reranker, {"is_causal": False, "pooling": "avg", "prompt_template": NEMOTRON_TEMPLATE}),
        ("qwen3", Embedder, {"pooling": "last", "add_eos_token": True}),
    ],
)
def test_other_families_with_weights_beside_the_graph(
    tiny_model, tmp_path, monkeypatch, family, model, changes
):
    monkeypatch.setattr(graphs, "_LARGEST_SINGLE_FILE", 0)
    depth = {} if family == "modernbert" else {"num_hidden_layers": 1}
    ours = model.load(tiny_model(family, classifier=model is Reranker, **depth), "cpu", **changes)
    ours.save(tmp_path / "model")
    export(ExportConfig(artifact_root=tmp_path, check_tokens=1000))
    assert (tmp_path / "onnx/model.onnx.data").stat().st_size > 50000
    texts = ours.tokenizer.pairs(PAIRS) if model is Reranker else ours.tokenizer.texts(TEXTS, "query")
    for quantized, tolerance in ((False, 1e-5), (True, 0.05)):
        backend = exported.backend_of(tmp_path, backend="onnx", allow_quantized=quantized)
        again = (
            backend.tokenizer.pairs(PAIRS) if model is Reranker else backend.tokenizer.texts(TEXTS, "query")
        )
        assert [text.ids.tolist() for text in again] == [text.ids.tolist() for text in texts]
        np.testing.assert_allclose(backend.run(again), ours.run(texts).numpy(), atol=tolerance)
    assert not Manifest.read(tmp_path / "onnx").variants["int8"].problems


@pytest.fixture
def traced_once(monkeypatch, traces={}):  # noqa: B006
    """For tests that export the shared embedder again."""
    real = build.trace
    monkeypatch.setattr(build, "trace", lambda *given: traces.get(0) or traces.setdefault(0, real(*given)))


def test_a_variant_out_of_tolerance_is_reported_and_not_served(tmp_path, monkeypatch, traced_once, caplog):
    root = exported.copy("embedder", tmp_path)
    monkeypatch.setattr(precision, "_LARGEST_CPU_WEIGHT", 0.6)
    summary = export(ExportConfig(artifact_root=root))
    assert not summary["variants"]["int8"]["passed"] and "int8 export is left out" in caplog.text
    assert sorted(file.name for file in root.glob("onnx/*.onnx")) == ["model.onnx"]
    assert exported.backend_of(root, backend="onnx").name == "onnx-fp32"


def test_a_graph_that_reads_padding_fails_and_replaces_nothing(tmp_path, monkeypatch, traced_once):
    root = exported.copy("embedder", tmp_path)
    before, lower = (root / "onnx/model.onnx").read_bytes(), graphs.lower_attention

    def without_mask(model, half):
        for node in graphs.attention_nodes(model):
            node.attributes.pop("masks_only_padding")
            node.replace_input_with(3, graphs.Writer(model.graph).constant(0.0))
        lower(model, half)

    monkeypatch.setattr(graphs, "lower_attention", without_mask)
    with pytest.raises(UserError, match="in a mixed batch"):
        export(ExportConfig(artifact_root=root))
    assert (root / "onnx/model.onnx").read_bytes() == before


def test_named_layers_stay_fp32_and_nvidias_folders_are_used(tmp_path, embedder, traced_once):
    settings = {"model_path": embedder, "output_dir": tmp_path, "pooling_mode": "avg", "normalize": True}
    export(
        ExportConfig.of(settings | {"override_layers_to_fp32": ["intermediate.dense"], "check_tokens": 500})
    )

    def quantized(folder):
        return [node.op_type for node in onnx.load(folder / "onnx/model_int8.onnx").graph.node].count(
            "MatMulIntegerToFloat"
        )

    assert (quantized(tmp_path), quantized(embedder)) == (5, 6)
    assert Manifest.read(tmp_path / "onnx").changes == {}


def test_a_moved_run_is_reused_without_torch(tmp_path):
    code = (
        "import json, sys; from embedsmith.export.stage import *;"
        "export(ExportConfig(artifact_root=sys.argv[1], **json.loads(sys.argv[2])));"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    arguments = exported.copy("reranker", tmp_path), json.dumps(exported.SETTINGS["reranker"])
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)


def test_bad_settings_are_refused_before_any_work(tmp_path, tiny_embedder):
    def refused(cause, **settings):
        with pytest.raises(UserError, match=cause):
            export(ExportConfig.of({"artifact_root": tmp_path, "model_path": tiny_embedder} | settings))

    refused("no model folder", model_path=None)
    refused("not a folder", eval_data_path=tmp_path / "absent")
    refused("holds the model itself", onnx_export_path=tiny_embedder)
    refused("must not decrease", trt_opt_batch=100)
    refused("opset", opset=14)
    refused("TensorRT", export_to_trt=True, device="cpu")
    (tmp_path / "onnx").mkdir(exist_ok=True)
    (tmp_path / "onnx/model.onnx").write_text("mine")
    refused("already there")
    assert export(ExportConfig(artifact_root=tmp_path, enabled=False)) == {"skipped": True}


def test_an_unexportable_model_is_found_before_training(tiny_embedder, monkeypatch):
    check_exportable(tiny_embedder, False, "reranker")  # with a head that is still to be trained
    forward = BertModel.forward

    def depends_on_data(self, input_ids, **others):
        return forward(self, input_ids if torch.unique(input_ids).tolist()[0] >= 0 else None, **others)

    monkeypatch.setattr(BertModel, "forward", depends_on_data)
    with pytest.raises(UserError, match="cannot be exported to ONNX"):
        check_exportable(tiny_embedder, False, "embedder")


def test_the_sample_is_bounded_and_calibration_sees_no_judged_query(embedder, monkeypatch):
    data, tokenizer = (
        ExportConfig(artifact_root=embedder).layout.eval_data,
        exported.checkpoint("embedder").tokenizer,
    )
    drawn = sample.draw_sample(data, tokenizer, 300)
    assert drawn.origin == "judged queries" and 4 <= len(drawn.queries) < 12
    assert set(drawn.spare) <= set(exported.collection().passages.values()) - set(drawn.passages)
    calibration = drawn.calibration(tokenizer, 3, 10**6, None)
    assert [tokenizer.backend.decode(text.ids)[:5] for text in calibration] == ["text:", "find:"] * 3
    monkeypatch.setattr(sample, "_LARGEST_CORPUS_READ_WHOLE", 0)
    monkeypatch.setattr(sample, "_ROWS_OF_A_LARGER_ONE", 10)
    assert set(sample.draw_sample(data, tokenizer, 10**6).passages) == set(tiny.texts(10, seed=3))
