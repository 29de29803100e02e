import itertools
import shutil

import pytest

import retrieval_files as files
from embedsmith.cli.data import main
from embedsmith.errors import UserError
from embedsmith.formats.training import read_training_set
from retrieval_files import row, rows_of

PASSAGES = {"a": 'He said "a,\tb"', "b": "two\nlines", "c": "字", "d": "D", "b2": "Two lines"}
ROWS = [row("q1", "one; or?", ["a", "b"], ["c", "d"], origin="llm"), row("q2", "two", ["c"], team="x")]


def data(*words):
    return main([str(word) for word in words])


def meaning(path):
    content, result = read_training_set(path), {}
    for question in content.questions:
        positives, negatives = (
            [content.passages[key] for key in keys] for keys in (question.positives, question.negatives)
        )
        result.setdefault(question.text, ([], negatives, question.origin))[0].extend(positives)
    return result


def scored(*keys):
    return [{"id": key, "score": 0.5} for key in keys]


@pytest.fixture
def source(tmp_path):
    return files.corpus_json(tmp_path / "in", PASSAGES, ROWS)


def test_check(source, capsys):
    assert data("check", source) == 0
    assert "positives  1 to 2 a row" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("first", "second"), list(itertools.product([".json", ".jsonl", ".csv", ".tsv", ""], repeat=2))
)
def test_every_conversion_keeps_the_meaning(source, tmp_path, first, second):
    data("convert", source, tmp_path / f"first{first}")
    data("convert", tmp_path / f"first{first}", tmp_path / f"new/second{second}")
    assert meaning(tmp_path / f"new/second{second}") == meaning(source)


def test_outputs_and_inputs_are_safe(source, tmp_path):
    (tmp_path / "beir").mkdir()
    for output, mine in (("out.csv", "out.csv"), ("beir", "beir/queries.jsonl")):
        (tmp_path / mine).write_text("mine")
        with pytest.raises(UserError, match="already there"):
            data("convert", source, tmp_path / output)
        assert (tmp_path / mine).read_text() == "mine" and not (tmp_path / "beir/corpus.jsonl").exists()
        assert data("convert", source, tmp_path / output, "--overwrite") == 0
    with pytest.raises(UserError, match="part of the input"):
        data("convert", source, source, "--overwrite")
    with pytest.raises(UserError, match="End it in"):
        data("convert", source, tmp_path / "out.xlsx")


def test_unroll(tmp_path):
    source = files.corpus_json(tmp_path, PASSAGES, [*ROWS, row("q1_1", "three", ["d"])])
    data("unroll", source)
    rows = rows_of(tmp_path / "train_unrolled.json")
    assert rows[0] == row("q1_0", "one; or?", ["a"], ["c", "d"], origin="llm", original_question_id="q1")
    assert rows[2] == ROWS[1]
    assert len({each["question_id"] for each in rows}) == 4


@pytest.mark.parametrize(
    ("bad", "message", "negatives"),
    [
        (row("ok", "x", scored("a"), scored("c")), "question ids are used more than once", ["c"]),
        (row("q", "x", scored("a"), scored("c"), "old"), "does not declare", ["c"]),
        (row("q", "x", scored("a"), scored("zz", "c")), "not in the corpus", ["c"]),
        (row("q", "x", scored("a"), scored("a", "c")), "known positives", ["c"]),
        (row("q", "Fine?", scored("a"), scored("b", "c")), "known positives", ["c"]),
        (row("q", "x", scored("b"), scored("b2", "c")), "known positives", ["c"]),
        (row("q", "x", scored("a"), scored("b", "b", "b2")), "2 negatives repeat", ["b"]),
        (
            row("q", "x", scored("a"), [*scored("c"), {"id": "d", "score": -float("inf")}]),
            "not finite",
            ["c"],
        ),
    ],
)
def test_audit_finds_and_repairs(tmp_path, capsys, bad, message, negatives):
    source = files.corpus_json(tmp_path, PASSAGES, [row("ok", "fine", scored("b"), scored("d")), bad])
    assert data("audit", source, "--n-passages", 2) == 1
    report = capsys.readouterr().out
    assert message in report and "record 2" in report
    assert data("audit", source, "--n-passages", 2, "--repair", tmp_path / "fixed.json") == 0
    assert data("audit", tmp_path / "fixed.json", "--n-passages", 2) == 0
    assert read_training_set(tmp_path / "fixed.json").questions[1].negatives == negatives


def test_what_repair_cannot_supply_is_reported(tmp_path, capsys):
    rows = [
        row("1", "x", scored("a"), scored("c")),
        row("2", "y", ["a"]),
        row("3", "z", ["a"], origin="cutout"),
    ]
    audit = ["audit", files.corpus_json(tmp_path, PASSAGES, rows), "--n-passages", 2, "--repair"]
    assert data(*audit, tmp_path / "kept.json") == 1
    report = capsys.readouterr().out
    assert "1 passages lack the score" in report and "1 rows have too few" in report
    assert data(*audit, tmp_path / "cut.json", "--drop-short") == 0
    assert [each["question_id"] for each in rows_of(tmp_path / "cut.json")] == ["1", "3"]


def test_audit_mends_a_moved_file_and_joins_its_lineage(source, tmp_path):
    moved = files.corpus_json(tmp_path / "moved", PASSAGES, [row("q1_0", "one; or?", ["a"], ["b", "c"])])
    shutil.rmtree(tmp_path / "moved/corpus")
    with pytest.raises(UserError, match="--corpus FOLDER"):
        data("audit", moved)
    options = ["--corpus", source.parent / "corpus", "--original", source, "--n-passages", 2]
    assert data("audit", moved, *options, "--repair", tmp_path / "fixed.json") == 0
    [question] = read_training_set(tmp_path / "fixed.json").questions
    assert (question.negatives, question.origin, question.extra) == (
        ["c"],
        "llm",
        {"original_question_id": "q1"},
    )
