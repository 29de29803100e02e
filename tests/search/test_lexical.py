import bm25s
import numpy as np
import Stemmer

import tiny
from embedsmith.search.lexical import Bm25, Latent, terms


def test_bm25_equals_bm25s_with_its_own_tokenizer():
    passages, query = tiny.texts(50), "Which waves follow the moons?"
    options = {"stemmer": Stemmer.Stemmer("english"), "return_ids": False, "show_progress": False}
    peer = bm25s.BM25()
    peer.index(bm25s.tokenize(passages, **options), show_progress=False)
    expected = peer.get_scores(bm25s.tokenize([query], **options)[0])
    assert expected.any()
    np.testing.assert_allclose(Bm25(terms(passages)).scores(next(terms([query]))), expected, rtol=1e-5)


def test_chinese_and_wordless_text():
    index = Bm25(terms(["劳动合同应当以书面形式订立", "机动车应当右侧通行", "..."]))
    assert index.scores(next(terms(["怎样订立合同"]))).argsort().tolist()[-1] == 0
    assert not index.scores(next(terms(["the unknown"]))).any()
    assert not Bm25(terms(["", "?"])).scores(["word"]).any()


def test_latent_search_finds_a_topic_without_a_shared_word():
    passages = ["hive honey", "honey wax", "wax hive", "wax honey pollen"] * 2 + [
        "rail steam",
        "steam track",
        "track rail ticket",
        "rail signal",
    ] * 2
    index = Bm25(terms(passages))
    latent = Latent(index)
    scores = latent.passages @ latent.vectors(index.counts(terms(["pollen"])))[0]
    assert scores[0] > 0.9 > 0.1 > scores[8]


def test_ascii_text_has_the_terms_that_it_has_in_any_other():
    texts = [*tiny.texts(20), "It's x_1, A4 & 2nd-hand: __init__()", " ".join(bm25s.stopwords.STOPWORDS_EN)]
    assert list(terms(texts)) == list(terms(f"{text} …" for text in texts))
    assert next(terms(texts[-1:])) == []
