"""What finetune hands back, and why."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer

import embedsmith
import tiny
from embedsmith import Embedder, UserError
from embedsmith.documents.prose import code_share
from embedsmith.settings import DEFAULT_EMBEDDER, DEFAULT_RERANKER, GPU_EMBEDDER, default_model
from embedsmith.train import by_index, contest, recipe, stage
from embedsmith.train.teacher import Teacher

TEXTS = tiny.texts(6)
QUICK = {"cutouts_per_step": 32, "learning_rate": 2e-3}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory, tiny_embedder):
    root = tmp_path_factory.mktemp("prepared")
    docs = tiny.write_documents(root / "docs", 60)
    embedsmith.embed.run(
        last="prep", corpus_dir=docs, artifact_root=root / "out", base_model=tiny_embedder, num_cutouts=1400
    )
    return root / "out"


@pytest.fixture
def finetune(prepared, tmp_path, tiny_embedder):
    out = shutil.copytree(prepared, tmp_path / "out")

    def run(**settings):
        return embedsmith.embed.finetune(
            artifact_root=out, **{"base_model": tiny_embedder} | QUICK | settings
        )

    return run


def pairs(tmp_path, count=300):
    return tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.labelled_rows(count))


def same_vectors(one, other):
    return np.array_equal(*(Embedder.load(each).encode_queries(TEXTS) for each in (one, other)))


def test_a_teacher_that_scores_at_random_loses_to_the_base(finetune, tmp_path, monkeypatch):
    finetune()  # random weights would gain from any training at all
    good = shutil.copytree(tmp_path / "out/model", tmp_path / "good")
    noise = torch.Generator().manual_seed(0)
    monkeypatch.setattr(
        Teacher, "scores", lambda self, rows: 4 * torch.randn(len(rows), len(self.index), generator=noise)
    )
    summary = finetune(base_model=good)
    assert summary["selected"] == "base"
    assert "check the teacher" in summary["verdict"]
    assert same_vectors(tmp_path / "out", good)
    assert "base" in (tmp_path / "out/model/README.md").read_text()


def test_a_gain_from_passages_that_are_often_named_is_no_gain(finetune, tmp_path):
    rows, rng = tiny.labelled_rows(400), random.Random(0)
    popular = [row["pos_doc"] for row in rows[:8]]
    data = tiny.write_jsonl(
        tmp_path / "pairs.jsonl", [row | {"pos_doc": rng.choice(popular)} for row in rows]
    )
    summary = finetune(train_data_path=data, keep_index=True)
    assert summary["dev"]["low"] > 0
    assert summary["selected"] == "base"
    assert "the labels look random" in summary["verdict"]


@pytest.mark.parametrize("labelled", [False, True])
def test_keep_index_leaves_passage_vectors_as_they_were(finetune, tmp_path, tiny_embedder, labelled):
    data = {"train_data_path": pairs(tmp_path), "keep_best": False} if labelled else {}
    assert finetune(keep_index=True, **data)["selected"] == "finetuned"
    log = (tmp_path / "out/stage2_finetune/checkpoints/training.jsonl").read_text().splitlines()
    losses = [json.loads(line)["loss"] for line in log]
    assert np.mean(losses[-10:]) < np.mean(losses[:10])
    base, tuned = Embedder.load(tiny_embedder), Embedder.load(tmp_path / "out")
    np.testing.assert_array_equal(tuned.encode_passages(TEXTS), base.encode_passages(TEXTS))
    assert not same_vectors(tmp_path / "out", tiny_embedder)
    theirs = SentenceTransformer(str(tmp_path / "out/model"), device="cpu")
    np.testing.assert_allclose(theirs.encode_query(TEXTS), tuned.encode_queries(TEXTS), atol=1e-5)
    np.testing.assert_allclose(theirs.encode_document(TEXTS), base.encode_passages(TEXTS), atol=1e-5)


@pytest.mark.parametrize("labelled", [False, True])
def test_a_corpus_past_the_limit_is_sampled(finetune, tmp_path, monkeypatch, labelled):
    for module in (by_index, recipe):
        monkeypatch.setattr(module, "MOST_PASSAGES", 30)
    widths, batch = [], by_index.Batch

    def spy(**fields):
        widths.append(fields["target"].shape[1])
        torch.testing.assert_close(fields["target"].sum(1), torch.ones(len(fields["texts"])))
        return batch(**fields)

    monkeypatch.setattr(by_index, "Batch", spy)
    finetune(keep_index=True, keep_best=False, **{"train_data_path": pairs(tmp_path)} if labelled else {})
    assert widths
    assert max(widths) <= 30 + 16 * labelled


def test_the_best_of_several_bases_is_tuned_and_evaluated(finetune, prepared, tmp_path, tiny_embedder):
    assert finetune()["selected"] == "finetuned"
    better = shutil.copytree(tmp_path / "out/model", tmp_path / "better")
    results = embedsmith.embed.run(
        first="finetune",
        artifact_root=tmp_path / "out",
        base_model=tiny_embedder,
        base_candidates=[better],
        max_steps=2,
    )
    assert [(each["name"], each["chosen"]) for each in results["finetune"]["bases"]] == [
        (str(tiny_embedder), False),
        (str(better), True),
    ]
    assert results["eval"]["_metadata"]["base_model"] == str(better)


def test_blends_and_kept_checkpoints_compete(finetune, tmp_path, tiny_embedder, monkeypatch):
    blend, blended = contest._blend, {}

    def spy(config, tuned, share, folder):
        blend(config, tuned, share, folder)
        blended.update(tuned=tuned, weights=Embedder.load(folder).network.state_dict())

    monkeypatch.setattr(contest, "_blend", spy)
    summary = finetune(blends=[0.25], checkpoint_every_steps=20, max_recent_checkpoints=None)
    names = [each["name"] for each in summary["candidates"]]
    assert [name.split()[0] for name in names] == ["base", "tuned", "checkpoint", "a"]
    assert max(summary["candidates"], key=lambda each: each["ndcg"])["chosen"]
    base, tuned = (Embedder.load(each).network.state_dict() for each in (tiny_embedder, blended["tuned"]))
    base["dense.0.linear.weight"] = torch.eye(32)
    for name, weight in blended["weights"].items():
        torch.testing.assert_close(weight, 0.75 * base[name] + 0.25 * tuned[name])


def test_a_strong_base_keeps_half_of_its_weights_unless_there_are_labels(finetune, tmp_path, monkeypatch):
    monkeypatch.setattr(stage, "_MOST_WEIGHTS_OF_A_WEAK_MODEL", 1000)
    assert finetune(keep_best=False, max_steps=3)["tuned_share"] == 0.5
    whole, half = (
        Embedder.load(tmp_path / "out" / each).network.dense[0].linear.weight - torch.eye(32)
        for each in ("stage2_finetune/checkpoints", "model")
    )
    torch.testing.assert_close(half, whole / 2)
    assert "tuned_share" not in finetune(keep_best=False, max_steps=3, train_data_path=pairs(tmp_path))


def test_matryoshka_sizes_search_better_when_trained(finetune, prepared, tmp_path):
    def short(**settings):
        finetune(keep_best=False, **settings)
        model = Embedder.load(tmp_path / "out")
        rows = tiny.labelled_rows(200, seed=3)
        queries, passages = (
            torch.nn.functional.normalize(torch.from_numpy(model.encode(texts, role)[:, :6]))
            for texts, role in (
                ([row["query"] for row in rows], "query"),
                ([row["pos_doc"][0] for row in rows], "passage"),
            )
        )
        scores = queries @ passages.T
        return float((scores > scores.diagonal()[:, None]).sum(1).float().mean())

    assert short(matryoshka_dims=[6]) < short()


def test_source_code_is_not_tuned_by_matching_words(tmp_path, tiny_embedder):
    functions = [
        f"def get_{n}(self, key):\n    return self.items[key] + find_{n}(key, all=True) or none"
        for n in range(40)
    ]
    corpus = tiny.write_jsonl(
        tmp_path / "corpus.jsonl",
        [
            {"_id": str(n), "text": f"{text} # {note}"}
            for n, (text, note) in enumerate(zip(functions, tiny.texts(40, longest=14), strict=True))
        ],
    )
    settings = {"corpus_dir": corpus, "artifact_root": tmp_path / "out", "base_model": tiny_embedder}
    results = embedsmith.embed.run(**settings)
    assert (results["finetune"]["selected"], results["finetune"]["steps"]) == ("base", 0)
    assert "source code" in (tmp_path / "out/report.html").read_text()
    assert same_vectors(tmp_path / "out", tiny_embedder)
    assert embedsmith.embed.run(word_weight=1, last="finetune", **settings)["finetune"]["steps"] > 0


def test_code_is_told_from_prose():
    source = Path(contest.__file__).read_text()
    assert code_share([source[start : start + 900] for start in range(0, len(source), 900)]) > 0.8
    prose = [
        "See [the guide](https://example.com/a_b/c.html) or https://example.com/x_y for more.",
        "用人单位应当在 HR_System 中订立书面劳动合同，并且依法为劳动者缴纳社会保险费。",
        "",
    ]
    assert code_share([*prose, *tiny.texts(20)]) == 0


def test_keep_index_refuses_what_would_move_the_passages(finetune):
    with pytest.raises(UserError, match="keep_index"):
        finetune(keep_index=True, batching="groups")


def test_the_default_base_follows_the_device(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert [default_model("embedder", each) for each in (None, "cpu", "cuda:1")] == [
        DEFAULT_EMBEDDER,
        DEFAULT_EMBEDDER,
        GPU_EMBEDDER,
    ]
    assert default_model("reranker", "cuda") == DEFAULT_RERANKER
