import pytest

from embedsmith.errors import UserError
from embedsmith.overrides import parse_overrides, read_config
from embedsmith.train.config import TrainConfig


def test_every_way_to_write_an_override():
    words = [
        "a.b=1",
        "--a.c",
        "[1,5]",
        "--top-k=null",
        "--fast",
        "--no-slow",
        "prefix=query: ",
        "--id",
        "007",
        "x=no",
    ]
    expected = {"a": {"b": 1, "c": [1, 5]}, "top_k": None, "fast": True, "slow": False}
    assert parse_overrides(words) == expected | {"prefix": "query: ", "id": "007", "x": "no"}
    template = "{query} ${x} # {passage}"
    assert parse_overrides([f"t={template}", "m={a: 1}", "e="]) == {"t": template, "m": {"a": 1}, "e": ""}
    assert TrainConfig.of(parse_overrides(["learning_rate=1e-5"])).learning_rate == 1e-5


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"learning_rte": 1}, "Did you mean 'learning_rate'"),
        ({"num_epochs": "many"}, "'num_epochs'.*integer"),
        ({"learning_rate": "nan"}, "'learning_rate'"),
        ({"kind": "reranker", "batching": "passages"}, "trains in groups"),
    ],
)
def test_bad_settings_are_named(values, message):
    with pytest.raises(UserError, match=message):
        TrainConfig.of(values)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_inherit_and_interpolate(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("CORPUS", "docs")
    (tmp_path / "base.yaml").write_text("root: a\nout: ${root}/é\nrate: 1e-5\n", encoding="utf-8")
    (tmp_path / "mine.yaml").write_bytes("defaults: [base]\r\ncorpus: ${oc.env:CORPUS}\r\n".encode(encoding))
    assert read_config(tmp_path / "mine.yaml", {"root": "b"}) == {
        "root": "b",
        "out": "b/é",
        "rate": 1e-5,
        "corpus": "docs",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [("a: [1\nb: 2", "line 2"), ("- a", "not a list"), ("a: ${b}", "key 'a'"), ("defaults: bad", "itself")],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=f"(?s)bad.yaml.*{message}"):
        read_config(tmp_path / "bad.yaml")
