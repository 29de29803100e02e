import pytest

import retrieval_files as files
from embedsmith.errors import UserError
from embedsmith.formats.beir import read_collection, read_corpus, write_collection
from embedsmith.records import Collection


@pytest.fixture
def folder(tmp_path):
    queries = {"q1": "one?", "q2": "two?"}
    return files.beir(tmp_path, {"a": "A", "b": "B"}, queries, test=[("q1", "a", 2)], train=[("q2", "b", 1)])


def test_title_and_text_are_embedded_together(tmp_path):
    rows = [{"_id": 7, "title": "T", "text": "x"}, {"_id": "8", "title": None, "text": "y "}]
    corpus = list(read_corpus(files.jsonl(tmp_path / "c.jsonl", rows + rows)))
    assert [(row.id, row.embedded) for row in corpus] == [("7", "T x"), ("8", "y")]


def test_only_the_splits_queries_are_read(folder):
    assert read_collection(folder) == Collection({"a": "A", "b": "B"}, {"q1": "one?"}, {"q1": {"a": 2}})
    assert list(read_collection(folder, "train").queries) == ["q2"]


def test_round_trip(tmp_path):
    passages = {'a"\tb': "line\u2028\nbreak", "c": "字"}
    collection = Collection(passages, {"q": "?"}, {"q": {'a"\tb': 1, "c": 0}}, {"q": {"origin": "llm"}})
    write_collection(collection, tmp_path)
    assert read_collection(tmp_path) == collection


@pytest.mark.parametrize(
    "qrels", ["q1\ta\t2\n", "\ufeffQuery-ID,Corpus-ID,Score\r\nq1,a,2.0\r\n", "score\tqid\tdocid\n2\tq1\ta\n"]
)
def test_qrels_as_people_save_them(folder, qrels):
    (folder / "qrels/test.tsv").write_text(qrels, encoding="utf-8")
    assert read_collection(folder).qrels == {"q1": {"a": 2}}


def test_an_absent_passage_stays_as_a_miss(folder, caplog):
    (folder / "qrels/test.tsv").write_text("q1\ta\t1\nq1\tgone\t1\n")
    assert read_collection(folder).qrels == {"q1": {"a": 1, "gone": 1}}
    assert "'gone'" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("qrels/test.tsv", "q1\ta\thigh\n", "line 1: the score 'high'"),
        ("qrels/test.tsv", "q1\ta\t0.5\n", "not a whole number"),
        ("qrels/test.tsv", "q9\ta\t1\n", "the query 'q9'"),
        ("qrels/test.tsv", "q1\tz\t1\n", "No passage"),
        ("qrels/test.tsv", "q1\ta\t1\nq1\ta\t0\n", "line 2.*two grades"),
        ("qrels/test.tsv", "", "no judgments"),
        ("corpus.jsonl", '{"_id": "a", "text": "1"}\n{"_id": "a", "text": "2"}', "line 2: the id 'a'"),
        ("corpus.jsonl", '{"_id": "a", "body": "1"}', "no 'text' field .found: _id, body"),
    ],
)
def test_bad_collections(folder, name, content, message):
    (folder / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_collection(folder)


def test_a_missing_split_lists_the_others(folder):
    with pytest.raises(UserError, match="test, train"):
        read_collection(folder, "dev")
