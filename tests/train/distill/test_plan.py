"""Distillation from settings: with and without labels, from a model and from stored vectors."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import normalize

import automodel
import embedsmith
import tiny
from embedsmith import Embedder, UserError
from embedsmith.records import Question, TrainingSet
from embedsmith.train import loop
from embedsmith.train.checkpoints import Checkpoints
from embedsmith.train.config import TrainConfig
from embedsmith.train.distill import by_ranking
from embedsmith.train.job import run_training
from embedsmith.train.stage import train

PASSAGES = list(dict.fromkeys(tiny.texts(40, 1)))


@pytest.fixture
def teacher(tiny_model):
    return tiny_model("llama", hidden_size=48)


@pytest.fixture
def config(tiny_embedder, teacher, tmp_path):
    data = tiny.write_jsonl(tmp_path / "rows.jsonl", automodel.rows())

    def make(name="out", **values):
        shared = {"base_model": tiny_embedder, "teacher_model": teacher, "train_data_path": data}
        shared |= {"checkpoint_dir": tmp_path / name, "learning_rate": 3e-3, "device": "cpu"}
        return TrainConfig.of(shared | values)

    return make


def cutouts(count):
    questions = [Question(text, text, ["0"], origin="cutout") for text in tiny.texts(count, 2, 8)]
    return TrainingSet({str(number): text for number, text in enumerate(PASSAGES)}, questions)


def weights(config):
    return load_file(config.checkpoint_dir / "LATEST" / "optim" / "state.safetensors")


def test_without_labels_the_student_comes_to_rank_new_queries_as_its_teacher(config, tiny_embedder, teacher):
    from sentence_transformers import SentenceTransformer

    chosen = config(embedding_lr_factor=5)
    run_training(chosen, cutouts(512), None, Checkpoints(chosen.checkpoint_dir, {}), replace=False)
    queries = tiny.texts(60, 3, 8)

    def scores(name):
        model = Embedder.load(name, "cpu")
        result = model.encode_queries(queries) @ model.encode_passages(PASSAGES).T
        return (result - result.mean(1, keepdims=True)).ravel()

    wanted, before, after = map(scores, (teacher, tiny_embedder, chosen.checkpoint_dir))
    assert np.corrcoef(wanted, after)[0, 1] > np.corrcoef(wanted, before)[0, 1] + 0.2
    saved = chosen.checkpoint_dir / "LATEST" / "model" / "consolidated"
    theirs = SentenceTransformer(str(saved), device="cpu").encode(queries)
    np.testing.assert_allclose(theirs, Embedder.load(saved, "cpu").encode_queries(queries), atol=1e-5)
    assert theirs.shape[1] == 32


@pytest.mark.parametrize(("teacher_width", "width"), [(8, 8), (20, 8), (6, 8)])
def test_the_projection_undoes_a_change_of_basis(teacher_width, width):
    generator = torch.Generator().manual_seed(teacher_width)
    student = normalize(torch.randn(2, 50, 6, generator=generator) + 1, dim=-1)
    bases = [torch.linalg.qr(torch.randn(size, 6, generator=generator)).Q for size in (teacher_width, width)]
    pairs = [(0.3 * role @ bases[0].T + shift, role @ bases[1].T) for shift, role in enumerate(student)]
    for projection, (theirs, ours) in zip(by_ranking.fit_projections(*pairs), pairs, strict=True):
        torch.testing.assert_close(projection(theirs), ours, atol=1e-4, rtol=0)


def test_a_large_corpus_is_sampled(config, monkeypatch):
    monkeypatch.setattr(by_ranking, "MOST_PASSAGES", 10)
    assert train(config(max_steps=1))["phases"][0].endswith("14 queries, 10 passages")


def test_labels_follow_the_teacher_whose_vectors_are_computed_once(config, monkeypatch):
    first, second = train(config(num_epochs=2, matryoshka_dims=[8]))["phases"]
    assert "teacher" in first and "by passage" in second
    assert [row["phase"] for row in automodel.history(config().checkpoint_dir)] == [0] * 4 + [1] * 2
    monkeypatch.setattr(Embedder, "encode", None)
    assert train(config(num_epochs=1, overwrite=True))["steps"] == 5


@pytest.mark.parametrize("values", [{}, {"distill_losses": {"mse_weight": 1}, "global_batch_size": 8}])
def test_a_broken_run_resumes_to_the_same_weights(config, monkeypatch, values):
    train(config("whole", **values))
    update, steps = loop.update, iter(range(3))
    monkeypatch.setattr(loop, "update", lambda *arguments: (next(steps), update(*arguments))[1])
    with pytest.raises(StopIteration):
        train(config(checkpoint_every_steps=2, **values))
    monkeypatch.undo()
    train(config(**values))
    torch.testing.assert_close(weights(config()), weights(config("whole")), atol=0, rtol=0)
    assert ("weight/projection.weight" in weights(config())) == bool(values)


def test_the_teacher_counts_by_its_content(config, teacher, tiny_model, tmp_path):
    moved = shutil.copytree(teacher, tmp_path / "moved")
    assert config(teacher_model=moved).mathematics() == config().mathematics()
    shutil.copytree(tiny_model("llama"), moved, dirs_exist_ok=True)
    assert config(teacher_model=moved).mathematics() != config().mathematics()


def test_stored_vectors_stand_for_the_teacher(config, teacher, tmp_path):
    folder = automodel.teacher_cache(tmp_path / "stored", Embedder.load(teacher, "cpu"), automodel.rows())
    stored = {"teacher_model": None, "teacher_vectors": folder}
    train(config("live", max_steps=2))
    train(config("kept", max_steps=2, **stored))
    live, kept = ([row["loss"] for row in automodel.history(tmp_path / name)] for name in ("live", "kept"))
    assert kept == pytest.approx(live, rel=1e-2)

    with pytest.raises(UserError, match="no vector for 42 passage texts"):
        train(config(**stored, teacher_vectors_prefixed=True, passage_prefix="text: "))
    np.save(folder / "docs.npy", np.zeros((3, 48)))
    with pytest.raises(UserError, match=r"docs\.npy does not fit"):
        train(config(**stored))
    (folder / "index.json").unlink()
    with pytest.raises(UserError, match=r"There is no .*index\.json"):
        train(config(**stored))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"kind": "reranker"}, "for embedders"),
        ({"teacher_vectors": "folder"}, "not both"),
        ({"teacher_model": None, "distill_losses": {}}, "needs a teacher"),
        ({"distill_losses": {"cosine_weight": 0}}, "weight 0"),
        ({"teacher_model": "./nowhere"}, "no model folder"),
        ({"l2_normalize": False}, "l2_normalize=true"),
        ({"pooling": "colbert"}, "one vector for each text"),
        ({"frozen_modules": ["model"]}, "nothing to train"),
    ],
)
def test_what_cannot_work_is_refused(config, values, message):
    with pytest.raises(UserError, match=message):
        train(config(**values))


def test_frozen_modules_keep_their_weights(config, tiny_embedder):
    train(config(frozen_modules=["*.embeddings", "*layer.0"], max_steps=2))
    saved = config().checkpoint_dir / "LATEST" / "model" / "consolidated"
    before, after = (load_file(folder / "model.safetensors") for folder in (tiny_embedder, saved))
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed and all(name.startswith("encoder.layer.1.") for name in changed)


def test_a_run_from_documents_takes_a_teacher(tiny_embedder, teacher, tmp_path):
    settings = {"base_model": tiny_embedder, "teacher_model": teacher, "num_cutouts": 200, "keep_best": False}
    settings |= {"corpus_dir": tiny.write_documents(tmp_path / "docs"), "artifact_root": tmp_path / "out"}
    (phase,) = embedsmith.embed.run(last="finetune", **settings)["finetune"]["phases"]
    assert "teacher model" in phase
    assert Embedder.load(tmp_path / "out", "cpu").dimension == 32
