"""AutoModel's vision-language configs, run on a tiny real model and rendered pages."""

import pytest
import torch
from safetensors.torch import load_file

import automodel
import tiny
import tiny_images
from embedsmith import Embedder, Reranker
from embedsmith.cli.main import main
from embedsmith.formats.images import as_data_url


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder, words = tmp_path_factory.mktemp("vision"), tiny_images.word_lists(8)
    pages = [{"text": "", "image": as_data_url(tiny_images.page(each).read())} for each in words]
    rows = [
        {"query": " ".join(each), "pos_doc": pages[n], "neg_doc": pages[n - 1]}
        for n, each in enumerate(words)
    ]
    return tiny_images.make_model(folder / "model"), tiny.write_jsonl(folder / "rows.jsonl", rows)


def trained(values, tmp_path, **options):
    values = automodel.with_processor(values | {"device": "cpu"}, image_longest_edge=32, **options)
    assert main(["train", str(automodel.write(tmp_path / "config.yaml", values))]) == 0
    return tmp_path / "out"


def test_an_embedder_trains_on_a_normalized_bundle(parts, tmp_path):
    model, rows = parts
    bundle = tmp_path / "bundle"
    assert main(["data", "normalize", "--data-dir-list", str(rows), "--output-dir", str(bundle)]) == 0
    target = f"{automodel.LLM}.retrieval_dataset_normalized.NormalizedRetrievalDatasetConfig"
    values = automodel.config("bi", model, bundle, tmp_path / "out", dataset={"_target_": target})
    spec = Embedder.load(trained(values, tmp_path), "cpu").spec
    assert (spec.query_prefix, spec.passage_prefix, spec.is_causal) == ("query: ", "passage: ", False)
    assert (spec.use_text_in_document, spec.image_longest_edge) == (False, 32)


def test_a_student_with_a_frozen_language_model_learns_in_its_vision_parts(parts, tmp_path):
    model, rows = parts
    frozen = {"freeze_vision_tower": False, "freeze_language_model": True}
    out = trained(
        automodel.distillation(model, model, rows, tmp_path / "out", freeze_config=frozen), tmp_path
    )
    state = load_file(out / "LATEST/optim/state.safetensors")
    moved = [name for name in state if name.startswith("exp_avg/") and torch.any(state[name] != 0)]
    assert all(any(part in name for name in moved) for part in ("vision", "projector", "projection.weight"))
    assert not any("language_model" in name for name in state)


def test_a_reranker_trains_on_pages(parts, tmp_path):
    model, rows = parts
    out = trained(
        automodel.config("cross", model, rows, tmp_path / "out"), tmp_path, use_prompt_template=True
    )
    assert Reranker.load(out, "cpu").spec.prompt_template == "query: {query}\n\npassage: {passage}"
