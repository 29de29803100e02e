import json
import shutil

import numpy as np
import pytest

import tiny
from embedsmith import Embedder, Reranker, UserError, embed
from embedsmith.artifacts import Output
from embedsmith.cli.main import main
from embedsmith.formats.training import read_training_set
from embedsmith.layout import Layout
from embedsmith.search.lookup import Search, side_by_side

QUESTION = "honey from the hive"


@pytest.fixture(scope="module")
def out(tmp_path_factory, tiny_model):
    root = tmp_path_factory.mktemp("out")
    rows = tiny.labelled_rows(40)
    rows[0]["pos_doc"] = ["\x1b[2J[bold]zebra"]
    embed.prep(
        artifact_root=root,
        train_data_path=tiny.write_jsonl(root / "rows.jsonl", rows),
        hard_negatives_to_mine=0,
    )
    summary = {"base_model": str(tiny_model("bert")), "model_changes": {}, "hybrid_weight": 0.9}
    Output(root, "finetune", []).produce([], lambda _: summary)
    shutil.copytree(tiny_model("modernbert"), root / "model")
    return root


def test_each_systems_hits_are_its_best(out, tiny_embedder, tiny_reranker):
    texts = list(read_training_set(Layout(out).train_data).passages.values())
    search = Search(out, rerank=tiny_reranker, candidates=8)
    hits = search.hits(QUESTION, 3)
    for name, model in {"base": Embedder.load(tiny_embedder), "finetuned": Embedder.load(out)}.items():
        scores = model.encode_passages(texts) @ model.encode_queries([QUESTION])[0]
        assert [hit.text for hit in hits[name]] == [texts[row] for row in np.argsort(-scores)[:3]]
    assert all("honey" in hit.text.lower() or "hive" in hit.text.lower() for hit in hits["hybrid"])
    candidates = [hit.text for hit in search.hits(QUESTION, 8)["hybrid"]]
    order = Reranker.load(tiny_reranker).rank(QUESTION, candidates, 3)
    assert [hit.text for hit in hits["reranked"]] == [candidates[each.position] for each in order]


@pytest.mark.parametrize("columns", ["60", "200"])
def test_the_terminal_gets_tables_that_a_document_cannot_steer(out, capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", columns)
    assert main(["search", str(out), "zebra", "--hybrid-weight", "1"]) == 0
    printed = capsys.readouterr().out
    assert "[bold]zebra" in printed and "\x1b[2J" not in printed
    assert printed.count("#") == (3 if columns == "60" else 1)


def test_json_holds_what_python_gets(out, capsys):
    assert main(["search", str(out), QUESTION, "-k", "2", "--json"]) == 0
    expected = {
        name: [hit._asdict() for hit in each] for name, each in side_by_side(out, QUESTION, 2).items()
    }
    assert json.loads(capsys.readouterr().out) == expected


@pytest.mark.parametrize(
    ("question", "options", "message"),
    [
        (" ", {}, "Give a question"),
        ("caf\udce9", {}, "not valid Unicode"),
        ("a", {"hybrid_weight": float("nan")}, "from 0 to 1"),
        ("a", {"candidates": 0}, "one candidate"),
        ("a", {"rerank": "./absent"}, "no model folder"),
    ],
)
def test_bad_input_is_named(out, question, options, message):
    with pytest.raises(UserError, match=message):
        side_by_side(out, question, **options)
