"""The commands that users type, end to end on tiny models."""

import json
import random
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoTokenizer

import embedsmith
import tiny
from embedsmith import Embedder, Reranker
from embedsmith.cli.main import main
from embedsmith.models import source
from embedsmith.settings import DEFAULT_EMBEDDER
from embedsmith.train import job

TEXTS = tiny.texts(6)


def written(folder):
    return {
        path: path.stat().st_mtime_ns
        for path in folder.rglob("*")
        if path.is_file() and path.suffix != ".lock"
    }


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_embedder):
    """A whole run from documents alone, and its command."""
    root = tmp_path_factory.mktemp("run")
    docs = tiny.write_documents(root / "docs", 60)
    settings = [
        f"base_model={tiny_embedder}",
        "num_cutouts=1400",
        "cutouts_per_step=32",
        "learning_rate=2e-3",
    ]
    command = ["run", str(docs), "-o", str(root / "out"), *settings]
    assert main(command) == 0
    return root, command


def test_documents_in_a_better_model_out(finished):
    out = finished[0] / "out"
    results = json.loads((out / "eval_results.json").read_text())
    assert results["_comparisons"]["finetuned_vs_base"]["NDCG@10"]["low"] > 0
    assert results["_metadata"]["query_origins"].keys() == {"cutout"}
    assert "weak evidence" in (out / "report.html").read_text()

    ours = Embedder.load(out, "cpu").encode_passages(TEXTS)
    np.testing.assert_allclose(
        SentenceTransformer(str(out / "model"), device="cpu").encode(TEXTS), ours, atol=1e-5
    )
    session = onnxruntime.InferenceSession(out / "onnx" / "model.onnx")
    tokens = dict(AutoTokenizer.from_pretrained(out / "model")(TEXTS, padding=True, return_tensors="np"))
    tokens["dimensions"] = np.full(len(TEXTS), 32)
    np.testing.assert_allclose(
        session.run(None, {each.name: tokens[each.name] for each in session.get_inputs()})[0], ours, atol=1e-5
    )


def test_a_second_run_reuses_everything_without_torch(finished):
    root, command = finished
    before = written(root / "out")
    script = "import sys; from embedsmith.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", script, *command], capture_output=True, text=True, check=True
    )
    assert written(root / "out") == before
    assert "NDCG@10" in done.stdout
    assert done.stdout.strip().endswith(f"embedsmith embed deploy model_dir={root / 'out'}")


@pytest.mark.parametrize("stage", ["sdg", "finetune"])
def test_the_default_english_model_is_not_given_other_languages(tmp_path, monkeypatch, tiny_embedder, stage):
    monkeypatch.setattr(source, "_download", lambda name: tiny_embedder)
    rows = [
        {
            "query": f"Frage {n}",
            "pos_doc": [f"Der Zug Nummer {n} fährt heute wegen einer Störung nicht weiter."],
        }
        for n in range(20)
    ]
    data = tiny.write_beir(tmp_path / "data", rows, "train")
    settings = {
        "corpus_dir" if stage == "sdg" else "train_data_path": data,
        "artifact_root": tmp_path / "out",
    }
    with pytest.raises(embedsmith.UserError, match="mostly in German"):
        getattr(embedsmith.embed, stage)(**settings)
    assert getattr(embedsmith.embed, stage)(base_model=DEFAULT_EMBEDDER, **settings)


def test_a_changed_document_or_setting_is_never_answered_from_the_cache(finished, tmp_path, tiny_embedder):
    docs = shutil.copytree(finished[0] / "docs", tmp_path / "docs")
    out = tmp_path / "docs" / "out"  # inside the documents, where it must not be read as one

    def vectors(**settings):
        results = embedsmith.embed.run(
            corpus_dir=docs,
            artifact_root=out,
            base_model=tiny_embedder,
            num_cutouts=300,
            keep_best=False,
            **settings,
        )
        assert results["sdg"]["documents"] == 60
        return Embedder.load(out).encode_queries(TEXTS).tobytes(), results["eval"]["base"]["NDCG"]["NDCG@10"]

    first = vectors()
    assert vectors() == first
    faster = vectors(finetune={"learning_rate": 1e-3})
    assert (faster[0] != first[0], faster[1]) == (True, first[1])
    assert vectors() == first
    assert vectors(query_prefix="find: ")[1] != first[1]
    (docs / "0.md").write_text(" ".join(tiny.texts(5, seed=9)))
    assert vectors()[0] != first[0]


def test_shuffled_labels_keep_the_base_and_say_so(tmp_path, tiny_embedder, capsys):
    rows = tiny.labelled_rows(250)
    queries = random.Random(0).sample([row["query"] for row in rows], len(rows))
    data = tiny.write_jsonl(
        tmp_path / "pairs.jsonl", [row | {"query": query} for row, query in zip(rows, queries, strict=True)]
    )
    settings = [f"train_data_path={data}", f"base_model={tiny_embedder}", "learning_rate=1e-3"]
    assert main(["embed", "run", "-o", str(tmp_path / "out"), *settings]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "The base model is kept" in printed
    assert "the labels look random" in printed
    np.testing.assert_array_equal(
        *(Embedder.load(each).encode_queries(TEXTS) for each in (tmp_path / "out", tiny_embedder))
    )


def test_labels_train_the_model_and_test_queries_do_not(tmp_path, tiny_embedder, monkeypatch):
    rows = tiny.labelled_rows(400)
    train, test = (
        tiny.write_beir(tmp_path / "train", rows[:330], "train"),
        tiny.write_beir(tmp_path / "test", rows[300:]),
    )
    seen, run_training = [], job.run_training

    def spy(config, data, held_out, *rest, **options):
        seen.extend({q.text for q in each.questions if q.origin == "user"} for each in (data, held_out))
        return run_training(config, data, held_out, *rest, **options)

    monkeypatch.setattr(job, "run_training", spy)
    settings = {
        "train_data_path": train,
        "eval_data_path": test,
        "num_cutouts": 500,
        "base_model": tiny_embedder,
        "learning_rate": 2e-3,
    }
    results = embedsmith.embed.run(
        corpus_dir=train / "corpus.jsonl", artifact_root=tmp_path / "out", **settings
    )
    assert seen[0] | seen[1] == {row["query"] for row in rows[:300]}
    assert not seen[0] & seen[1]
    assert results["finetune"]["selected"] == "finetuned"
    assert ["cut-out" in phase for phase in results["finetune"]["phases"]] == [True, False]
    assert results["eval"]["_comparisons"]["finetuned_vs_base"]["NDCG@10"]["low"] > 0


def test_a_reranker_run(tmp_path, tiny_embedder, tiny_reranker, capsys):
    data = tiny.write_jsonl(tmp_path / "pairs.jsonl", tiny.labelled_rows(60))
    models = [f"base_model={tiny_reranker}", f"retrieval_model={tiny_embedder}"]
    assert (
        main(["rerank", "run", "-o", str(tmp_path / "out"), f"train_data_path={data}", "top_k=10", *models])
        == 0
    )
    printed = capsys.readouterr().out
    assert "reranking is not shown to pay" in printed
    assert "the retriever alone" in printed
    assert "of the relevant passages" in printed
    pairs = [("hive", text) for text in TEXTS]
    theirs = CrossEncoder(str(tmp_path / "out" / "model"), device="cpu").predict(pairs)
    np.testing.assert_allclose(Reranker.load(tmp_path / "out", "cpu").score(pairs), theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run empty -o out", "empty is empty"),
        ("run absent -o out", "absent"),
        ("run one -o out", "only one document"),
        ("run bad/corpus.jsonl -o out", "corpus.jsonl, line 2"),
        ("run docs -o out train_data_path=bad/pairs.jsonl", "pairs.jsonl, line 2"),
        ("run docs -o out eval_data_path=docs", "has no corpus.jsonl"),
        ("run docs -o out base_model=./absent", "no model folder"),
        ("run docs -o out lerning_rate=1", "Did you mean 'learning_rate'"),
        ("run docs -o out finetune.num_epoch=1", "Did you mean 'num_epochs'"),
        ("run docs -o out num_epochs=-1", "'num_epochs'"),
        ("run docs -o taken", "model/notes.txt is already there"),
        ("run docs -o docs", "a folder of its own"),
        ("run docs -o out -c nope", "no profile 'nope'"),
        ("run docs -o out --from finetune train_data_path=x", "goes to prep"),
        ("run -o out", "Name the documents"),
        ("embed finetun", "Did you mean 'finetune'"),
        ("embed finetune corpus_dir=docs", "belongs to sdg"),
        ("embed finetune", "Run prep"),
        ("search docs", "no finished run"),
        ("embed eval", "Run prep"),
        ("rerank run corpus_dir=docs", "your own pairs"),
        ("rerank finetune batching=passages", "trains in groups"),
    ],
)
def test_mistakes_get_a_message_before_any_model_runs(
    tmp_path, monkeypatch, capsys, tiny_embedder, words, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Embedder, "load", None)
    tiny.write_documents(tmp_path / "docs", 12)
    tiny.write_documents(tmp_path / "one", 1)
    for folder in ("empty", "bad", "taken/model"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "taken/model/notes.txt").write_text("mine")
    (tmp_path / "bad/corpus.jsonl").write_text(
        '{"_id": "1", "text": "hive"}\n{"_id": "2", \n{"_id": "3", "text": "wax"}'
    )
    (tmp_path / "bad/pairs.jsonl").write_text(
        '{"query": "a", "pos_doc": "b", "neg_doc": []}\n{"query": "c"}\n'
    )
    model = [] if "base_model" in words else [f"base_model={tiny_embedder}"]
    assert main([*words.split(), *model]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "words", ["--help", "run --help", "embed --help", "embed finetune --help", "mine --help"]
)
def test_help_needs_no_heavy_imports(words):
    script = "import sys; from embedsmith.cli.main import main\n"
    script += "try: main()\nfinally: assert 'torch' not in sys.modules"
    done = subprocess.run(
        [sys.executable, "-c", script, *words.split()], capture_output=True, text=True, check=True
    )
    assert "embedsmith" in done.stdout


def test_a_dry_run_shows_where_each_setting_goes(tmp_path, capsys):
    import yaml

    (tmp_path / "mine.yaml").write_text(
        "seed: 1\nfinetune:\n  num_epochs: 2\n  seed: 3\nnvidia_api_key: secret-key\n"
    )
    words = [
        "rerank",
        "run",
        "-d",
        "-c",
        str(tmp_path / "mine.yaml"),
        "base_model=a/b",
        "retrieval_model=c/d",
    ]
    assert main([*words, "sdg.seed=4", "--learning-rate", "1e-5"]) == 0
    printed = capsys.readouterr().out
    plan = yaml.safe_load(printed)
    assert [plan[stage]["base_model"] for stage in ("sdg", "prep", "finetune", "eval")] == [
        "c/d",
        "c/d",
        "a/b",
        "a/b",
    ]
    assert (plan["sdg"]["seed"], plan["finetune"]["seed"], plan["finetune"]["learning_rate"]) == (4, 3, 1e-5)
    assert "secret-key" not in printed
