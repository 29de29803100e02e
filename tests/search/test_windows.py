import random

import pytest

import tiny
from embedsmith import UserError
from embedsmith.models.tokenizing import TextTokenizer
from embedsmith.search.windows import windows


@pytest.fixture(scope="module")
def tokenizer(tiny_embedder):
    return TextTokenizer.load(tiny_embedder)


def page(seed, paragraphs):
    return f"Title{seed} " + "\n\n".join(tiny.texts(paragraphs, seed))


def test_mostly_read_text_stays_whole(tokenizer):
    passages = {str(n): page(n, 12 if n == 3 else 2) for n in range(20)}
    found = windows(passages, tokenizer)
    assert not found.chunked and 0 < found.beyond < 0.5
    assert list(zip(found.owners, found.texts, strict=True)) == sorted(passages.items())
    assert windows(passages, tokenizer, "chunk").owners.count("3") > 1


def test_chunks_fit_keep_every_word_and_carry_the_title(tokenizer):
    passages = {str(n): page(n, 40) for n in range(5)} | {"short": "Bees  make\r\nhoney", "empty": ""}
    found = windows(passages, tokenizer)
    assert found.chunked and not windows(passages, tokenizer, "truncate").chunked
    assert not any(text.cut for text in tokenizer.texts(found.texts, "passage"))
    for key, text in passages.items():
        mine = [chunk for owner, chunk in zip(found.owners, found.texts, strict=True) if owner == key]
        if not key.isdigit():
            assert mine == [text]
            continue
        titles, bodies = zip(*(chunk.split("\n", 1) for chunk in mine), strict=True)
        assert len(set(titles)) == 1 and titles[0].startswith(f"Title{key}")
        assert " ".join([titles[0], *bodies]).split() == text.split()
    shuffled = dict(random.Random(0).sample(sorted(passages.items()), len(passages)))
    again = windows(shuffled, tokenizer)
    assert (list(again.texts), again.owners) == (list(found.texts), found.owners)


@pytest.mark.parametrize("text", ["蜂" * 900, " " * 5000, "x" * 5000, "# a\n\n" * 400, "é " * 900])
def test_odd_text_is_cut_to_fit_or_left(tokenizer, text):
    found = windows({"a": text}, tokenizer, "chunk")
    assert set(found.owners) == {"a"}
    assert not text.strip() or not any(each.cut for each in tokenizer.texts(found.texts, "passage"))


def test_a_long_window_still_gets_chunks_of_512_tokens(tiny_model):
    long = TextTokenizer.load(tiny_model("modernbert", max_position_embeddings=8192), passage_max_length=8192)
    found = windows({"a": page(0, 100)}, long)
    assert 256 < max(len(text.ids) for text in long.texts(found.texts, "passage")) <= 512


def test_a_window_too_short_for_chunks(tiny_embedder):
    short = TextTokenizer.load(tiny_embedder, passage_max_length=8)
    assert not windows({"a": page(0, 9)}, short).chunked
    with pytest.raises(UserError, match="passage_max_length"):
        windows({"a": page(0, 9)}, short, "chunk")
