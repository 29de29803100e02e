import json
import subprocess
import sys

import numpy as np
import pytest

import retrieval_files as files
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set
from embedsmith.models.embedder import Embedder
from embedsmith.prepare.mine import MineConfig, mine
from retrieval_files import prose, row, rows_of

PASSAGES = {f"p{n}": prose(n, 3 + n % 9) for n in range(60)}
ROWS = [row(f"q{n}", prose(-n - 1, 4), [f"p{n}", f"p{n + 20}"][: 1 + n % 2]) for n in range(12)]


@pytest.fixture
def run(tmp_path, tiny_embedder):
    def run(source, output="mined/out.json", **settings):
        paths = {"train_qa_file_path": source, "train_file_output_path": tmp_path / output}
        return mine(MineConfig.of({"model_name_or_path": tiny_embedder, **paths, **settings}))

    return run


def negatives(path):
    return [[item["id"] for item in each["neg_doc"]] for each in rows_of(path)]


@pytest.mark.parametrize(("margin", "kind"), [(0.98, "perc"), (0.01, "abs"), (None, "perc")])
def test_equals_brute_force(tmp_path, run, tiny_embedder, margin, kind):
    source = files.corpus_json(tmp_path, PASSAGES, ROWS)
    run(
        source,
        hard_negatives_to_mine=7,
        hard_neg_margin=margin,
        hard_neg_margin_type=kind,
        query_prefix="bow ",
    )

    embedder, keys = Embedder.load(tiny_embedder), list(PASSAGES)
    passages = embedder.encode_passages(list(PASSAGES.values()))
    mined = rows_of(tmp_path / "mined/out.json")
    for each in mined:
        scores = dict(
            zip(keys, passages @ embedder.encode_queries(["bow " + each["question"]])[0], strict=True)
        )
        own = [scores.pop(item["id"]) for item in each["pos_doc"]]
        ceiling = np.inf if margin is None else min(own) * margin if kind == "perc" else min(own) - margin
        best = sorted((key for key in scores if scores[key] <= ceiling), key=lambda key: -scores[key])[:7]
        assert each["neg_doc"] == [{"id": key, "score": pytest.approx(scores[key], abs=1e-5)} for key in best]
        assert [item["score"] for item in each["pos_doc"]] == pytest.approx(own, abs=1e-5)
    assert sum(len(each["neg_doc"]) for each in mined) > 20


def test_no_known_positive_copy_or_repeat_and_the_shortfall_is_reported(tmp_path, run, caplog):
    passages = {
        "a": "moon ocean",
        "a2": "Moon  ocean",
        "b": "flour",
        "c": "pawn",
        "c2": "pawn",
        "d": "rail",
        "e": "",
    }
    listed = ["a2", "c2", "c", {"id": "d", "score": -float("inf")}]
    rows = [
        row("same", "tide?", ["a"], listed),
        row("same", "Tide", ["b"]),
        row("cut", "x", ["d"], origin="cutout"),
    ]
    summary = run(
        files.corpus_json(tmp_path, passages, rows), hard_neg_margin=None, use_negatives_from_file=True
    )
    kept, fresh, cutout = negatives(tmp_path / "mined/out.json")
    assert (kept, sorted(fresh), cutout) == (["c2", "d"], ["c", "d"], [])
    assert summary["questions_short"] == 2 and "fewer than 20" in caplog.text
    assert "Infinity" not in (tmp_path / "mined/out.json").read_text()


def test_extra_fields_and_the_corpus_path_survive(tmp_path, run):
    rows = [row("q", "moon", [{"id": "p1", "page": 3}], ["p2"], team={"name": "x"})]
    source = files.corpus_json(tmp_path / "in", PASSAGES, rows, header={"licence": "MIT"})
    for output in ("near/out.json", "far/away/down/out.json"):
        run(source, output, hard_negatives_to_mine=1)
        content = json.loads((tmp_path / output).read_text())
        assert (content["licence"], content["mining"]["args"]["pooling"]) == ("MIT", "mean")
        assert (content["data"][0]["team"], content["data"][0]["pos_doc"][0]["page"]) == ({"name": "x"}, 3)
        assert read_training_set(tmp_path / output).passages == PASSAGES


def test_inline_data_with_two_corpora(tmp_path, run):
    rows = [{"query": prose(-n - 1, 4), "pos_doc": prose(n), "corpus_id": "xy"[n % 2]} for n in range(6)]
    run(files.jsonl(tmp_path / "a.jsonl", rows), hard_neg_margin=None)
    data = read_training_set(tmp_path / "mined/out.json")
    for n, question in enumerate(data.questions):
        others = {prose(other) for other in range(n % 2, 6, 2) if other != n}
        assert {data.passages[key] for key in question.negatives} == others


def test_instructions_replace_the_prefixes(tmp_path, run):
    source = files.corpus_json(tmp_path, PASSAGES, ROWS, query_instruction="honey")
    run(source, "a.json", use_dataset_instruction=True, query_prefix="rail ")
    run(source, "b.json", query_prefix="honey ")
    assert rows_of(tmp_path / "a.json") == rows_of(tmp_path / "b.json")


def test_nothing_is_overwritten_unasked(tmp_path, run):
    source = files.corpus_json(tmp_path, PASSAGES, ROWS)
    assert run(source) == run(source, mining_batch_size=3)
    with pytest.raises(UserError, match="already there"):
        run(source, hard_negatives_to_mine=1)
    with pytest.raises(UserError, match="is the input"):
        run(source, "train.json", overwrite=True)
    run(source, hard_negatives_to_mine=1, overwrite=True)
    assert max(map(len, negatives(tmp_path / "mined/out.json"))) == 1


def test_a_shared_cache_is_hit_only_when_nothing_changed(tmp_path, run, tiny_model, monkeypatch):
    encoded, encode = [], Embedder.encode
    monkeypatch.setattr(
        Embedder, "encode", lambda self, texts, *rest: encoded.extend(texts) or encode(self, texts, *rest)
    )

    def passages_encoded(passages=PASSAGES, **settings):
        encoded.clear()
        source = files.corpus_json(tmp_path, passages, ROWS)
        run(source, overwrite=True, cache_embeddings_dir=tmp_path / "cache", **settings)
        return len(set(encoded) & set(passages.values()))

    assert passages_encoded() == 60
    assert passages_encoded(hard_negatives_to_mine=2) == 0
    assert passages_encoded(PASSAGES | {"p3": "hive wax"}) == 1
    other = tiny_model("xlm-roberta")
    for change in (
        {"passage_prefix": "a "},
        {"passage_max_length": 6},
        {"pooling": "cls"},
        {"model_name_or_path": other},
    ):
        assert passages_encoded(**change) == 60


def test_the_absolute_margin_has_a_default_of_its_own():
    paths = {"model_name_or_path": "m", "train_qa_file_path": "a", "train_file_output_path": "b.json"}
    assert MineConfig.of({**paths, "hard_neg_margin_type": "abs"}).margin == 0.05
    assert MineConfig.of({**paths, "hard_neg_margin_type": "abs", "hard_neg_margin": 0.95}).margin == 0.95


TWO_RANKS = """
import json, sys
from embedsmith.prepare.mine import MineConfig, mine
from embedsmith.prepare.stage import PrepConfig, prep
mining, preparing = json.loads(sys.argv[1])
mine(MineConfig.of(mining))
prep(PrepConfig.of(preparing))
"""


def test_two_ranks_equal_one(tmp_path, tiny_embedder):
    from embedsmith.prepare.stage import PrepConfig, prep

    source, model = str(files.corpus_json(tmp_path, PASSAGES, ROWS[:11])), str(tiny_embedder)

    margin = {"hard_neg_margin": 0.995}

    def settings(name):
        mining = {"model_name_or_path": model, "train_file_output_path": str(tmp_path / name / "out.json")}
        preparing = {"base_model": model, "artifact_root": str(tmp_path / name), "train_data_path": source}
        return mining | {"train_qa_file_path": source} | margin, preparing | margin

    (tmp_path / "job.py").write_text(TWO_RANKS)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    job = ["--nproc-per-node=2", tmp_path / "job.py", json.dumps(settings("two"))]
    subprocess.run(launch + job, check=True, timeout=600)
    mine(MineConfig.of(settings("one")[0]))
    prep(PrepConfig.of(settings("one")[1]))
    for name in ("out.json", "stage1_data_prep/train_mined.automodel.json"):
        assert negatives(tmp_path / "two" / name) == negatives(tmp_path / "one" / name)
        assert any(negatives(tmp_path / "two" / name))
