"""Training and test data as spreadsheets, pandas, Windows and other tools leave it."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import retrieval_files as files
from embedsmith.errors import UserError
from embedsmith.formats import tables
from embedsmith.formats.beir import read_collection
from embedsmith.formats.training import read_training_set

QRELS = {"q1": {"007": 2, "12": 0}}


@pytest.fixture
def folder(tmp_path):
    passages, judgments = {"007": "A", "12": "B"}, [("q1", "007", 2), ("q1", "12", 0)]
    return files.beir(tmp_path, passages, {"q1": "one?", "05": "five?"}, test=judgments)


@pytest.fixture
def rows(tmp_path):
    """Save a file, and read each row's query, positives and negatives."""

    def read(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        data = read_training_set(tmp_path / name)
        return [
            (row.text, *([data.passages[key] for key in keys] for keys in (row.positives, row.negatives)))
            for row in data.questions
        ]

    return read


@pytest.mark.parametrize(
    "qrels",
    [
        "q1 0 007 2\nq1 0 12 0 \n",
        "q1\tQ0\t007\t2\r\nq1\tQ0\t12\t0\r\n",
        "query-id corpus-id score\nq1  007 2\nq1  12  0\n",
        "query-id \tcorpus-id \tscore \nq1\t007\t2\nq1\t12\t0\n",
        "sep=;\nq1;007;2,0\nq1;12;0,0\n;;\n",
        "My judgments\n\nQuery ID;Corpus ID;Score\nq1;007;2E+00\nq1;12;-0\n",
    ],
)
def test_qrels_from_trec_and_spreadsheets(folder, qrels):
    (folder / "qrels/test.tsv").write_text(qrels)
    assert read_collection(folder).qrels == QRELS


def test_a_beir_folder_in_any_letter_case(folder):
    (folder / "qrels/test.tsv").rename(folder / "qrels/Test.TSV")
    for name in ("qrels", "corpus.jsonl", "queries.jsonl"):
        (folder / name).rename(folder / name.title())
    assert read_collection(folder).qrels == QRELS
    assert len(read_training_set(folder / "Qrels/Test.TSV").questions) == 1


@pytest.mark.parametrize("line", ["q1\t7\t1", "q1\t12.0\t1", "q1\t1,23457E+11\t1", "5\t12\t1"])
def test_ids_that_a_program_took_for_numbers_are_not_counted_as_misses(folder, line):
    (folder / "qrels/test.tsv").write_text(f"q1\t12\t1\n{line}\n")
    with pytest.raises(UserError, match=r"test\.tsv names .* format their columns as text"):
        read_collection(folder)


@pytest.mark.parametrize("spell", [json.dumps, repr, lambda texts: str(np.array(texts))])
def test_a_list_in_a_cell_stays_a_list(rows, spell):
    texts = ["It's a\nbee.", 'A "wasp" 🐝 ' * 9, "c:\\new"]
    cell = spell(texts).replace('"', '""')
    assert rows("a.csv", f'query,pos_doc,neg_docs\nq,[1] A,"{cell}"') == [("q", ["[1] A"], texts)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "\ufeffquery,answer\r\na,A\r\n\ufeffquery,answer\r\nb,B\r\n"),
        ("a.jsonl", '\ufeff{"query": "a", "pos": "A"}\n\ufeff{"query": "b", "pos": "B"}\n\ufeff'),
        ("a.csv", "Question;;\n;;\nNo.;Question;Answer\n1;a;A\n2;b;B\n"),
        ("a.csv", "query,answer" + "," * 16_000 + "\na,A\nb,B,,\n"),
    ],
    ids=["joined csv", "joined jsonl", "a title like a column", "empty columns"],
)
def test_joined_files_and_spreadsheet_margins(rows, name, content):
    assert rows(name, content) == [("a", ["A"], []), ("b", ["B"], [])]


def test_windows_paths(tmp_path, monkeypatch):
    source = files.corpus_json(tmp_path / "data", {"a": "A"}, [files.row("q", "?", ["a"])])
    source.write_text(source.read_text().replace("./corpus/", r".\\corpus\\"))
    monkeypatch.chdir(tmp_path)
    assert dict(read_training_set("data\\train.json").passages) == {"a": "A"}


def test_a_querys_many_negatives_are_shared_out_among_its_rows(rows):
    read = rows("a.csv", "query,passage,label\n" + "".join(f"q,p{n},{n % 2}\n" for n in range(600)))
    assert {len(negatives) for *_, negatives in read} == {100}
    assert {text for *_, negatives in read for text in negatives} == {f"p{n}" for n in range(0, 600, 2)}


BAD = {
    "cp1252.csv": ("query,answer\ra,b\rc,café\r".encode("cp1252"), "line 3 is not UTF-8.*CSV UTF-8"),
    "nan.csv": ("query,passage,label\na,b,1\na,c,NaN\n", "line 3: 'label' is 'nan'"),
    "records.csv": ("query,pos_doc\na,\"[{'id': 1, 'text': 'b'}]\"", "line 2.*Save it as JSONL"),
    "wide.csv": ("query," + ",".join(map(str, range(3000))), "over 2,000 columns"),
    "digits.jsonl": ('{"query": ' + "1" * 5000 + "}", "line 1 holds a number"),
    "digits.json": ('\n[{"query": ' + "1" * 5000 + "}]", "line 2 holds a number"),
    "deep.jsonl": ('{"query": "a", "pos": "b"}\n{"query": ' + "[" * 100_000, "line 2 nests"),
    "image.jsonl": (json.dumps({"query": "a", "pos": {"image": "a" * 300}}), "line 1.*is not a file"),
    "home.json": ('{"corpus": {"path": "~no-such-user/c"}, "data": []}', "there is no folder"),
    "packed.jsonl.gz": (b"\x1f\x8b", "Unpack it"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_cannot_be_read_names_the_place_and_the_fix(rows, name):
    content, message = BAD[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        rows(name, content)


@pytest.mark.parametrize("read", [read_training_set, tables.read_rows])
def test_a_pipe_is_not_waited_for(tmp_path, read):
    os.mkfifo(tmp_path / "a.json")
    with pytest.raises(UserError, match="a pipe"):
        read(tmp_path / "a.json")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv"])
def test_a_giant_line_meets_the_limit(rows, monkeypatch, name):
    monkeypatch.setattr(tables, "MAX_LINE_CHARS", 1 << 20)
    with pytest.raises(UserError, match="line 2 is longer than 1 MB"):
        rows(name, "\n" + "x" * (2 << 20))


@pytest.mark.parametrize("repeated", [True, False])
def test_parquet_may_not_unpack_without_bound(tmp_path, monkeypatch, repeated):
    monkeypatch.setattr(tables, "_PARQUET_BYTES", (1 << 20, 1))
    texts = ["a" * 20_000 + ("" if repeated else str(n)) for n in range(200)]
    with pytest.raises(UserError, match="unpacks to more than 1 MB"):
        next(tables.read_rows(files.parquet(tmp_path / "a.parquet", [{"text": text} for text in texts])))


def test_a_column_of_categories_counts_by_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_PARQUET_BYTES", (1 << 20, 1))
    texts = [f"{n} " + "a" * 200 for n in range(2000)]
    pq.write_table(pa.table({"text": pa.array(texts).dictionary_encode()}), tmp_path / "a.parquet")
    assert [row.text("text") for row in tables.read_rows(tmp_path / "a.parquet")] == texts
