import json
import random
import subprocess
import sys

import pytest

import retrieval_files as files
from embedsmith.errors import UserError
from embedsmith.formats.copies import known_positives
from embedsmith.formats.training import read_training_set, source_digest
from embedsmith.lazy import Keyed, Lazy
from embedsmith.records import Instructions, Question, TrainingSet, content_id
from retrieval_files import row

PASSAGES = {"a": "Apples", "b": "Bees", "7": "Seven"}


def texts(data):
    return [
        (
            question.text,
            *([data.passages[key] for key in keys] for keys in (question.positives, question.negatives)),
        )
        for question in data.questions
    ]


def test_corpus_json(tmp_path, caplog):
    rows = [
        row("q", "one", ["a"], origin="llm", team="x") | {"neg_doc": [7, {"id": "b", "score": 0.2}]},
        row("q", "two", ["b"], [{"id": "a", "score": -float("inf")}]),
    ]
    data = read_training_set(files.corpus_json(tmp_path, PASSAGES, rows, passage_instruction="P:"))
    assert data.passages == PASSAGES
    assert data.questions == [
        Question("q", "one", ["a"], ["7", "b"], "llm", "c", {"team": "x"}),
        Question("q", "two", ["b"], [], "user", "c"),
    ]
    assert data.instructions == {"c": Instructions("", "P:")}
    assert "Dropped 1 negatives" in caplog.text


def test_corpus_key_after_the_data_and_a_jsonl_corpus(tmp_path):
    path = files.corpus_json(tmp_path, PASSAGES, [])
    (tmp_path / "corpus/train.parquet").unlink()
    files.jsonl(tmp_path / "corpus/data/train-0.jsonl", [{"id": "a", "text": "A"}])
    files.jsonl(tmp_path / "corpus/data/test-0.jsonl", [{"id": "z", "text": "Z"}])
    path.write_text(
        json.dumps({"data": [row("q", "?", ["a"])], "corpus": [{"path": str(tmp_path / "corpus")}]})
    )
    assert read_training_set(path).passages == {"a": "A"}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", '{"query": "q", "question": "no", "pos_doc": "p x", "neg_doc": ["n", {"text": "m"}]}'),
        (
            "a.json",
            '{"data": [{"question": "q", "pos_doc": [{"title": "p", "text": "x"}], "neg": ["n", "m"]}]}',
        ),
        ("a.jsonl", '{"Query": "q", "Positive": "p x", "Hard-Negatives": ["n", "m"]}'),
        ("a.csv", 'Query, Pos Doc, Neg Doc 1, Neg Doc 2\nq, "p x", n, m\n'),
        ("a.csv", "Query;Positive;Negative 1;Negative 2;negative 3\nq;p x;n;m;\n"),
        ("a.csv", ",query,pos_doc,neg_doc\n0,q,['p x'],\"['n', 'm']\"\n"),
        ("a.tsv", "question\tanswer\tcontext\tlabel\nq\t-\tn\t0\nq\t-\tp x\t1\nq\t-\tm\tFALSE\n"),
    ],
)
def test_inline_forms(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    data = read_training_set(tmp_path / name)
    assert texts(data) == [("q", ["p x"], ["n", "m"])]
    assert data.questions[0].positives == [content_id("p x")]


def test_beir_train_split(tmp_path):
    judged = [("1", "a", 1), ("1", "b", 2), ("1", "7", 0), ("3", "a", 0)]
    queries = {"1": "one", "2": "held out", "3": "no answer"}
    files.beir(tmp_path, PASSAGES, queries, train=judged, test=[("2", "a", 1)])
    assert texts(read_training_set(tmp_path)) == [("one", ["Bees", "Apples"], ["Seven"])]
    assert texts(read_training_set(tmp_path / "qrels/test.tsv")) == [("held out", ["Apples"], [])]


def test_order_and_sampling_are_automodels(tmp_path):
    inline = files.jsonl(tmp_path / "a.jsonl", [{"query": f"i{n}", "pos_doc": "p"} for n in range(30)])
    by_id = files.corpus_json(tmp_path, PASSAGES, [row(f"q{n}", f"c{n}", ["a"]) for n in range(3)])
    data = read_training_set([{"path": str(inline), "num_samples": 4}, {"path": by_id, "num_samples": 9}], 5)
    sampled = random.Random(5).sample([f"i{n}" for n in range(30)], 4)
    assert [question.text for question in data.questions] == ["c0", "c1", "c2", *sampled]


def test_ids_that_collide_across_corpora_stay_apart(tmp_path):
    paths = [files.corpus_json(tmp_path / n, {"0": n}, [row("q", f"{n}?", ["0"])]) for n in "xyz"]
    data = read_training_set(paths + paths)
    assert texts(data) == [(f"{n}?", [n], []) for n in "xyzxyz"]
    assert len(data.passages) == 3


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row("q", "?", ["a"], ["zz"]), "record 2: the corpus 'c' has no passage 'zz'"),
        (row("q", "?", []), "record 2: pos_doc is empty"),
        (row("q", " ", ["a"]), "record 2: 'question' is empty"),
        (row("q", "?", ["a"], corpus_id="other"), "record 2: the corpus_id 'other'"),
        (row("q", "?", [{"text": "A"}]), "record 2: an item of pos_doc has no id"),
    ],
)
def test_bad_rows_fail_at_load(tmp_path, bad, message):
    with pytest.raises(UserError, match=message):
        read_training_set(files.corpus_json(tmp_path, PASSAGES, [row("ok", "?", ["a"]), bad]))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (
            {"query": "q", "pos_doc": {"text": "", "image": "a.png"}},
            "line 1: the image 'a.png' is not a file",
        ),
        ({"query": "q", "pos_doc": [{"id": "a"}]}, "named by id"),
        ({"query": "q", "reply": "p"}, "no 'pos_doc' field"),
        ({"query": "q", "pos_doc": " "}, "line 1: pos_doc is empty"),
        ({"query": "q", "pos_doc": "p", "label": "maybe"}, "'label' is 'maybe'"),
    ],
)
def test_bad_inline_rows(tmp_path, bad, message):
    with pytest.raises(UserError, match=message):
        read_training_set(files.jsonl(tmp_path / "a.jsonl", [bad]))


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "is empty"),
        ({"path": "a.json", "samples": 1}, "Did you mean 'num_samples'"),
        ({"path": "a.json", "num_samples": -1}, "whole number"),
        ([5], "Cannot read the data source"),
        ("no/such.json", "no training data at"),
    ],
)
def test_bad_sources(sources, message):
    with pytest.raises(UserError, match=message):
        read_training_set(sources)


def test_digest_covers_rows_corpus_and_sampling_but_not_the_place(tmp_path):
    def made(name, passages=PASSAGES, question="?", **metadata):
        return files.corpus_json(tmp_path / name, passages, [row("q", question, ["a"])], **metadata)

    changed = [made("b", PASSAGES | {"b": "new"}), made("c", question="!"), made("d", query_instruction="x")]
    sources = [made("a"), *changed, {"path": made("e"), "num_samples": 1}]
    assert len(set(map(source_digest, sources))) == 5
    assert source_digest(made("f")) == source_digest(sources[0])


def test_known_positives_cover_siblings_and_copies(tmp_path):
    pairs = [("Why?", "one"), ("why", "two"), ("other", "  ONE\n"), ("third", "three")]
    data = read_training_set(
        files.jsonl(tmp_path / "a.jsonl", [{"query": q, "pos_doc": p} for q, p in pairs])
    )
    one, two, copy, three = data.passages
    assert list(known_positives(data)) == [{one, two, copy}, {one, two, copy}, {one, copy}, {three}]


def test_asking_whether_a_passage_is_known_reads_only_the_passages_concerned():
    read = []
    texts = Lazy(lambda row: read.append(row) or ("spam" if row % 2 else f"text {row}"), range(1000))
    data = TrainingSet(Keyed(list(map(str, range(1000))), texts), [Question("q", "review", ["1"])])
    [known] = known_positives(data)
    assert "999" in known and "2" not in known and "absent" not in known
    assert sorted(read) == [1, 2, 999]
    assert len(known) == 500


def test_formats_import_nothing_heavy():
    code = (
        "import sys, embedsmith.formats.writing; print({'torch', 'pydantic', 'datasets'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
