import csv
import json
import random

import pytest

import retrieval_files as files
from embedsmith.errors import UserError
from embedsmith.formats.tables import Row, read_rows

ROWS = [{"id": "1", "text": "a, b"}, {"id": "2", "text": "é"}]


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_rows(tmp_path / name, **options))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("a.jsonl", json.dumps(ROWS, indent=2)),
        ("a.jsonl", json.dumps({"data": ROWS})),
        ("a.JSON", "\ufeff" + json.dumps(ROWS)),
        ("a.json", json.dumps({"data": ROWS}, indent=1)),
        ("a.json", "\n".join(map(json.dumps, ROWS))),
        ("a.csv", '\ufeffID, Text \r\n1,"a, b"\r\n,\r\n\r\n2,é\r\n'),
        ("a.csv", "sep=;\nid;text\n1;a, b\n2;é"),
        ("a.csv", "Exported, Monday\n\nid|text\n1|a, b\nid|text\n2|é"),
        ("a.csv", "id\ttext\r1\ta, b\r2\té\t\t"),
        ("a.tsv", 'id\ttext\n1\t"a, b"\n2\té\n'),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert [row.values for row in read(tmp_path, name, content, columns=("id", "text"))] == ROWS


def test_parquet(tmp_path):
    rows = list(read_rows(files.parquet(tmp_path / "a.parquet", [{"ID": 7, "text": None}])))
    assert (rows[0].text("id"), rows[0].text("text"), rows[0].place[-5:]) == ("7", "", "row 1")


def test_a_title_row_is_passed_over_without_known_columns(tmp_path):
    assert read(tmp_path, "a.csv", "Report,,\nx,y,z\n1,2,3\n")[0].values == {"x": "1", "y": "2", "z": "3"}


@pytest.mark.parametrize(
    "texts", [['"Hello" he said', "b"], ['"open', 'a 5" disk', "c"], ['"never shut', "b"]]
)
def test_quotation_marks_in_an_unquoted_tsv_are_text(tmp_path, texts):
    lines = "".join(f"{text}\t{number}\n" for number, text in enumerate(texts))
    assert [row.values["text"] for row in read(tmp_path, "a.tsv", "text\tid\n" + lines)] == texts


@pytest.mark.parametrize("separator", [",", "\t", ";"])
def test_reads_what_the_csv_module_writes(tmp_path, separator):
    rng = random.Random(0)
    rows = [["x" + "".join(rng.choices('a,;\t"\n|é \u2028', k=9)) for _ in range(3)] for _ in range(99)]
    rows.append(["long" * 100_000, "", "z"])
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([["a", "b", "c"], *rows])
    assert [list(row.values.values()) for row in read_rows(tmp_path / "a.csv")] == rows


def test_places_count_lines_not_rows(tmp_path):
    rows = read(tmp_path, "a.csv", 'id,text\n1,"a\nb"\n\n2,c\n')
    assert [row.place.rpartition(", ")[2] for row in rows] == ["line 2", "line 5"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"id": 1}\n\n{"id": \n', "line 3 is not valid JSON"),
        ("a.jsonl", '{"id": 1}\n5\n', "line 2 must be a JSON object"),
        ("a.json", '[\n{"id": 1},\n]', "line 3 is not valid JSON"),
        ("a.json", "[" * 100_000, "too deeply"),
        ("a.csv", "id,text\n1,é".encode("utf-16"), "not UTF-8"),
        ("a.csv", "id,text\n1,a, b\n", "line 2 has 3 cells under 2 columns"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2.*double quotes"),
        ("a.csv", "id,text,Text\n1,a,b\n", "two columns are named 'text'"),
        ("a.csv", "1,a\n", "no header line"),
        ("a.parquet", "not parquet", "as Parquet"),
        ("a.xlsx", "", "Save it as one of"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_place(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content, columns=("id",))


@pytest.mark.parametrize("value", [["a"], True, "\ud83d"], ids=ascii)
def test_values_that_are_not_text(value):
    with pytest.raises(UserError, match="here: 'text'"):
        Row("here", {"text": value}).text("text")
