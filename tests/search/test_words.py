import pytest

import tiny
from embedsmith.search import words
from embedsmith.search.words import Words

PASSAGES = {f"p{n}": text for n, text in enumerate([*tiny.texts(60), "劳动合同 Größe", ""])}
QUERIES = ["honey from the hive", "合同", "größe", "unheard"]


@pytest.fixture(autouse=True)
def any_corpus_is_stored(monkeypatch):
    monkeypatch.setattr(words, "_FEWEST_STORED", 1)


def test_the_index_is_built_once_for_each_corpus(tmp_path, monkeypatch):
    expected = Words(PASSAGES).hits(QUERIES, 5)
    assert [len(hits) for hits in expected] == [5, 1, 1, 0]
    assert Words(PASSAGES, tmp_path).hits(QUERIES, 5) == expected
    assert list(Words(PASSAGES | {"p3": "unheard"}, tmp_path).hits(QUERIES, 5)[3]) == ["p3"]
    monkeypatch.setattr(words.Bm25, "__init__", None)
    assert Words(PASSAGES, tmp_path).hits(QUERIES, 5) == expected


@pytest.mark.parametrize("keep", [0, 10, 2000])
def test_a_damaged_index_is_built_again(tmp_path, caplog, keep):
    expected = Words(PASSAGES, tmp_path).hits(QUERIES, 5)
    (path,) = tmp_path.iterdir()
    whole = path.read_bytes()
    path.write_bytes(whole[:keep] + bytes(64) + whole[keep + 64 :] if keep else b"")
    assert Words(PASSAGES, tmp_path).hits(QUERIES, 5) == expected
    assert "is damaged" in caplog.text and path.stat().st_size == len(whole)


def test_a_folder_that_cannot_be_written_still_searches(tmp_path):
    (tmp_path / "file").touch()
    assert Words(PASSAGES, tmp_path / "file" / "cache").hits(QUERIES, 5) == Words(PASSAGES).hits(QUERIES, 5)
