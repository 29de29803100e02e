import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import tiny
from embedsmith.documents.chunking import Chunker
from embedsmith.documents.document import Block, Document


def squeezed(text):
    return "".join(text.split())


@pytest.fixture(scope="module", params=["byte pairs", "word pieces"])
def any_backend(request, backend):
    if request.param == "byte pairs":
        return backend
    letters = "abcdefghijklmnopqrstuvwxyz"
    pieces = ["[UNK]", *letters, *(f"##{letter}" for letter in letters), *dict.fromkeys(tiny.FILLER[2:])]
    tokenizer = Tokenizer(models.WordPiece({piece: n for n, piece in enumerate(pieces)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
    return tokenizer


@pytest.mark.parametrize(
    "text",
    [
        "员工每年可以享受十天带薪年假。申请需要提前两周提交，逾期无效！" * 60,
        "没有标点的长句子" * 300,
        "moon ocean gravity " * 1500,
        "Zm9vYmFy" * 700,
        "👩‍👩‍👧🙂" * 200,
    ],
    ids=["chinese", "unpunctuated", "one line", "one word", "emoji"],
)
def test_any_text_fits_the_limit_and_none_is_lost(any_backend, text):
    chunks = Chunker(any_backend, 60).split(Document("a", [Block(text)], "a very long title " * 40))
    assert max(len(any_backend.encode(chunk.text, add_special_tokens=False)) for chunk in chunks) <= 60
    assert max(len(chunk.body) for chunk in chunks) <= 60 * 16
    assert squeezed("".join(chunk.body for chunk in chunks)) == squeezed(text)


@pytest.mark.parametrize("seed", range(25))
def test_random_outlines_fit_keep_their_text_and_know_their_place(any_backend, seed):
    rng = random.Random(seed)
    blocks = [
        Block(f"H{n}", rng.randint(1, 4))
        if rng.random() < 0.4
        else Block(" ".join(tiny.texts(rng.randint(1, 5), n, 14)))
        for n in range(rng.randint(1, 25))
    ]
    document, limit = Document("a", blocks), rng.choice([64, 100, 250])
    chunks = Chunker(any_backend, limit).split(document)
    words, bodies = document.text.split(), squeezed("".join(chunk.body for chunk in chunks))
    for chunk in chunks:
        assert len(any_backend.encode(chunk.text, add_special_tokens=False)) <= limit
        assert words[chunk.start : chunk.end] == chunk.body.split()
    for block in blocks:
        assert squeezed(block.text) in (" ".join(chunk.text for chunk in chunks) if block.level else bodies)


def test_chunks_follow_headings_and_end_with_sentences(backend):
    rng = random.Random(1)
    tides, bread = (" ".join(tiny.sentence(rng, topic) for _ in range(20)) for topic in ("tides", "bread"))
    blocks = [Block("Sea", 1), Block("Tides", 2), Block(tides, 0, 3), Block("Bread", 1), Block(bread, 0, 4)]
    chunks = Chunker(backend, 100).split(Document("a", blocks, "Guide"))
    assert {(chunk.title, chunk.page) for chunk in chunks} == {
        ("Guide > Sea > Tides", 3),
        ("Guide > Bread", 4),
    }
    assert all(chunk.text == f"{chunk.title}\n{chunk.body}" and chunk.body.endswith(".") for chunk in chunks)
    assert min(len(chunk.body) for chunk in chunks) > max(len(chunk.body) for chunk in chunks) / 2
    capped = Chunker(backend, 100, max_sentences=2).split(Document("a", blocks))
    assert max(chunk.body.count(".") for chunk in capped) == 2


def test_short_sections_share_a_chunk_under_their_common_heading(backend):
    blocks = [Block("Bees", 1), Block("Hive", 2), Block("wax"), Block("Food", 2), Block("honey")]
    (chunk,) = Chunker(backend, 100).split(Document("a", blocks))
    assert chunk.text == "Bees\nHive\n\nwax\n\nFood\n\nhoney"
