"""eval with token vectors, two towers and images, against scores worked out here."""

import json

import httpx
import numpy as np
import pytest
from sklearn.metrics import ndcg_score

import tiny
import tiny_images
from embedsmith import Embedder, UserError, embed
from embedsmith.evaluate.endpoint import Endpoint, EndpointSettings
from embedsmith.formats.beir import write_collection
from embedsmith.formats.images import as_data_url
from embedsmith.records import Collection
from embedsmith.search.windows import whole

ROWS = tiny.labelled_rows(20)
QUERIES, PASSAGES = [row["query"] for row in ROWS], [row["pos_doc"][0] for row in ROWS]


def check(results, name, scores):
    expected = ndcg_score(np.eye(len(scores)), scores, k=10)
    assert results[name]["NDCG"]["NDCG@10"] == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def common(tmp_path, tiny_embedder):
    data = tiny.write_beir(tmp_path / "beir", ROWS)
    return {"eval_data_path": data, "artifact_root": tmp_path / "out", "base_model": tiny_embedder}


@pytest.fixture
def pages():
    words = dict(enumerate(tiny_images.word_lists(12)))
    return Collection(
        {f"p{n}": tiny_images.page(each, text="a caption" if n == 0 else "") for n, each in words.items()},
        {str(n): " ".join(each) for n, each in words.items()},
        {str(n): {f"p{n}": 1} for n in words},
    )


def test_token_vectors_score_by_maxsim(common, tiny_embedder):
    results = embed.eval(pooling="colbert", **common)
    model = Embedder.load(tiny_embedder, pooling="colbert")
    queries, passages = model.encode_queries(QUERIES), model.encode_passages(PASSAGES)
    check(results, "base", [[(query @ each.T).max(1).sum() for each in passages] for query in queries])
    assert results["_compact"] == {} and "hybrid" in results
    with pytest.raises(UserError, match="one for each token"):
        embed.eval(pooling="colbert", eval_nim=True, **common)


def test_two_towers_embed_the_corpus_once(common, tiny_embedder, tmp_path):
    tuned, base = tiny.make_two_towers(tiny_embedder, tmp_path / "two")
    results = embed.eval(finetuned_model_path=tmp_path / "two", query_prefix="find: ", **common)
    check(results, "finetuned", tuned.encode_queries(QUERIES) @ base.encode_passages(PASSAGES).T)
    assert len(list(tmp_path.glob("out/.embedsmith/vectors/*-passage"))) == 1


def test_images_are_searched_and_shown(pages, tmp_path):
    write_collection(pages, tmp_path / "beir")
    base, other = (tiny_images.make_model(tmp_path / family, family) for family in ("clip", "llava"))
    results = embed.eval(
        eval_data_path=tmp_path / "beir", artifact_root=tmp_path, base_model=base, finetuned_model_path=other
    )
    model = Embedder.load(other)
    queries, passages = list(pages.queries.values()), list(pages.passages.values())
    check(results, "finetuned", model.encode_queries(queries) @ model.encode_passages(passages).T)
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert '<img src="data:image/jpeg;base64,' in report
    assert not any(page.digest in report for page in passages)


def test_an_endpoint_is_sent_images_as_data_urls(pages, monkeypatch):
    sent = []

    def answer(_, request):
        sent.extend(texts := json.loads(request.content)["input"])
        return httpx.Response(
            200, json={"data": [{"index": n, "embedding": [1.0]} for n in range(len(texts))]}
        )

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    Endpoint(EndpointSettings(nim_model="any"), "embedder").search(pages, whole(pages.passages), 3)
    first, second = (as_data_url(pages.passages[key].read()) for key in ("p0", "p1"))
    assert sent[1:3] == [f"a caption {first}", second]
