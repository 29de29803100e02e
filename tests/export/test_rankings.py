"""An export must keep the rankings, at every length."""

import numpy as np
import onnxruntime
import pytest

import exported
import tiny
from embedsmith.cli.main import main
from embedsmith.errors import UserError
from embedsmith.export import check, sample, stage
from embedsmith.export.manifest import Manifest
from embedsmith.train import job


def test_a_loss_of_order_or_of_ndcg_is_refused_whatever_error_is_allowed(monkeypatch):
    monkeypatch.setitem(check.TOLERANCES, "int8", 9)
    model, root = exported.checkpoint("embedder"), exported.run_folder("embedder")
    drawn = sample.draw_sample(exported.config_for(root, "embedder").layout.eval_data, model.tokenizer, 10**6)

    best = (model.encode_queries(drawn.queries) @ model.encode_passages(drawn.passages).T).argmax(1)
    drawn.relevant = [{int(position): 1} for position in best]

    def problems(run):
        return " ".join(check.Check(model, drawn, 0.01).measure("file", "int8", run, run).problems)

    def scrambled(texts):
        return np.stack([np.random.default_rng(text.ids).normal(size=24) / 24**0.5 for text in texts])

    assert not problems(lambda texts: np.concatenate([model.run([text]).numpy() for text in texts]))
    assert "keep their order" in problems(scrambled) and "nDCG@10 falls" in problems(scrambled)


def test_an_exported_reranker_keeps_the_order_of_pairs():
    variants = Manifest.read(exported.run_folder("reranker") / "onnx").variants
    assert min(each.measures["order_agreement"] for each in variants.values()) >= 0.99


@pytest.mark.parametrize(("text", "tokens"), [("", 2), (exported.TEXTS[-1], 64)], ids=["shortest", "longest"])
def test_half_precision_matches_at_both_ends(text, tokens):
    model = exported.checkpoint("embedder")
    [encoded] = model.tokenizer.texts([text], "passage", prefix="")
    assert len(encoded.ids) == tokens
    ids = encoded.ids[None].astype(np.int64)
    session = onnxruntime.InferenceSession(exported.run_folder("embedder") / "onnx/model_fp16.onnx")
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "dimensions": np.array([24])}
    np.testing.assert_allclose(session.run(None, inputs)[0], model.run([encoded]), atol=0.01)


def test_a_run_stops_before_training_a_model_that_cannot_be_exported(
    tmp_path, tiny_embedder, monkeypatch, capsys
):
    def refuse(*_, **__):
        raise UserError("This model cannot be exported.")

    monkeypatch.setattr(stage, "check_exportable", refuse)
    monkeypatch.setattr(job, "run_training", None)
    docs = tiny.write_documents(tmp_path / "docs", 12)
    assert main(["run", str(docs), "-o", str(tmp_path), f"base_model={tiny_embedder}", "num_cutouts=60"]) == 2
    assert "cannot be exported" in capsys.readouterr().err
