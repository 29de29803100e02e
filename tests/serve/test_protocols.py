"""The routes, over real HTTP, against the checkpoint and OpenAI's SDK."""

import base64
import json
import re

import numpy as np
import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from scipy.special import expit

import exported
from embedsmith.serve import service
from exported import PAIRS, TEXTS


def client_of(kind):
    with exported.serving(
        exported.backend_of(exported.run_folder(kind), backend="onnx", allow_quantized=False)
    ) as client:
        yield client


@pytest.fixture(scope="module")
def embedder():
    yield from client_of("embedder")


@pytest.fixture(scope="module")
def reranker():
    yield from client_of("reranker")


def expected(role, texts=TEXTS):
    return exported.checkpoint("embedder").encode(texts, role)


def vectors(client, path="/v1/embeddings", **body):
    answer = client.post(path, json={"input": TEXTS} | body).raise_for_status().json()
    return np.array([item["embedding"] for item in answer["data"]])


def test_nvidias_tutorial_request(embedder):
    question = "What cooling is needed for 8 H100 GPUs in a 2U chassis?"
    answer = embedder.post(
        "/v1/embeddings", json={"input": [question], "model": "custom", "input_type": "query"}
    )
    tokens = len(exported.checkpoint("embedder").tokenizer.backend.encode(f"find: {question}"))
    vector = pytest.approx(expected("query", [question])[0].tolist(), abs=1e-5)
    assert answer.json() == {
        "object": "list",
        "data": [{"object": "embedding", "index": 0, "embedding": vector}],
        "model": "custom",
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


@pytest.mark.parametrize(
    ("prefix", "model", "extra", "role"),
    [
        ("", "tiny", {}, "passage"),
        ("", "tiny-query", {}, "query"),
        ("/query", "text-embedding-3-small", {}, "query"),
        ("/query", "tiny-passage", {}, "passage"),
        ("/passage", "tiny-passage", {"input_type": "query"}, "query"),
    ],
)
def test_the_stock_sdk_and_each_way_to_name_the_role(embedder, prefix, model, extra, role):
    sdk = openai.OpenAI(base_url=str(embedder.base_url.join(f"{prefix}/v1")), api_key="none")
    answer = sdk.embeddings.create(model=model, input=TEXTS, extra_body=extra)
    np.testing.assert_allclose([item.embedding for item in answer.data], expected(role), atol=1e-5)
    assert [each.id for each in sdk.models.list()] == ["tiny"]


def test_dimensions_and_number_formats(embedder):
    whole = expected("passage")
    short = whole[:, :10] / np.linalg.norm(whole[:, :10], axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(embedder, dimensions=10), short, atol=1e-5)
    packed = vectors(embedder, dimensions=10, encoding_format="base64")
    np.testing.assert_allclose(
        [np.frombuffer(base64.b64decode(row), "<f4") for row in packed], short, atol=1e-5
    )
    np.testing.assert_allclose(vectors(embedder, embedding_type="int8"), whole * 127, atol=0.51)
    np.testing.assert_allclose(vectors(embedder, embedding_type="uint8"), whole * 127 + 128, atol=0.51)
    bits = vectors(embedder, embedding_type="ubinary", encoding_format="base64")
    np.testing.assert_array_equal(np.unpackbits(bits.astype(np.uint8), axis=1), whole > 0)
    np.testing.assert_array_equal(vectors(embedder, embedding_type="binary"), bits - 128)


def test_truncation(embedder):
    model, text = exported.checkpoint("embedder"), TEXTS[-1]
    refused = embedder.post("/v1/embeddings", json={"input": ["bee", text], "truncate": "NONE"})
    assert refused.status_code == 400 and "Text 1 exceeds maximum allowed token size 64" in refused.text
    ids, start = (
        model.tokenizer.backend.encode(f"text: {text}").ids,
        model.tokenizer.backend.encode("text:").ids[:-1],
    )
    (kept,) = model.tokenizer.texts([text], "passage", cut_side="left")
    assert kept.ids.tolist() == start + ids[len(start) - 64 :]
    np.testing.assert_allclose(vectors(embedder, input=text, truncate="START"), model.run([kept]), atol=1e-5)


@pytest.mark.parametrize("ids", [[5, 6, 7], [[5, 6], [7]]])
def test_token_ids_are_never_read_as_ours(embedder, monkeypatch, ids):
    answer = embedder.post("/v1/embeddings", json={"input": ids})
    assert answer.status_code == 400 and "check_embedding_ctx_length=False" in answer.text
    words = {5: "honey", 6: " bee", 7: " wax"}
    monkeypatch.setattr(
        service, "_openai_tokenizer", lambda _: lambda row: "".join(words[each] for each in row)
    )
    with exported.serving(
        exported.backend_of(exported.run_folder("embedder"), allow_quantized=False)
    ) as client:
        texts = ["honey bee wax"] if len(ids) == 3 else ["honey bee", " wax"]
        np.testing.assert_allclose(vectors(client, input=ids), expected("passage", texts), atol=1e-5)
        assert client.post("/v1/embeddings", json={"input": [8]}).status_code == 400


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "Invalid JSON"),
        (b"\xff\xfe", "Invalid JSON"),
        (b'{"input": "\\ud800"}', "Invalid JSON"),
        (b'{"input": ' + b"[" * 5000, "Invalid JSON"),
        (b"{}", "input: Field required"),
        (b'{"input": []}', "input: .*list of texts"),
        (b'{"input": ["a", 1]}', "input"),
        (b'{"input": "a", "dimensions": 25}', "from 1 to 24"),
        (b'{"input": "a", "dimensions": 0}', "dimensions"),
        (b'{"input": "a", "input_type": "question"}', "'query', 'passage'"),
        (b'{"input": "data:image/png;base64,AAAA"}', "not images"),
    ],
    ids=range(11),
)
def test_bad_requests_name_the_cause_in_openais_shape(embedder, body, cause):
    answer = embedder.post("/v1/embeddings", content=body)
    assert answer.status_code == 400 and answer.json()["error"].keys() == {"message", "type", "param", "code"}
    assert re.search(cause, answer.json()["error"]["message"])


def test_a_body_saved_with_a_byte_order_mark(embedder):
    assert (
        embedder.post("/v1/embeddings", content='{"input": "é"}\r\n'.encode("utf-8-sig")).status_code == 200
    )


def test_nim_ranking(reranker):
    scores = exported.checkpoint("reranker").score(PAIRS)
    body = {"model": "m", "query": {"text": PAIRS[0][0]}, "passages": [{"text": text} for text in TEXTS]}
    best_first = [
        {"index": index, "logit": pytest.approx(scores[index], abs=1e-5)} for index in np.argsort(-scores)
    ]
    assert reranker.post("/v1/ranking", json=body).json()["rankings"] == best_first
    assert reranker.post("/v1/ranking", json=body | {"truncate": "NONE"}).status_code == 400


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_cohere_and_jina_rerank(reranker, path):
    scores = exported.checkpoint("reranker").score(PAIRS)
    body = {"query": PAIRS[0][0], "documents": [*TEXTS[:4], *({"text": text} for text in TEXTS[4:])]}
    assert len(reranker.post(path, json=body | {"top_n": 99}).json()["results"]) == len(TEXTS)
    assert reranker.post(path, json=body | {"top_n": 3, "return_documents": True}).json()["results"] == [
        {
            "index": i,
            "relevance_score": pytest.approx(expit(scores[i]), abs=1e-5),
            "document": {"text": TEXTS[i]},
        }
        for i in np.argsort(-scores)[:3]
    ]


def test_a_long_query_is_cut_as_transformers_cuts_it():
    tokenizer, query = exported.checkpoint("reranker").tokenizer, " ".join([TEXTS[-1]] * 3)
    for text in TEXTS[:3]:
        theirs = tokenizer._pretrained(query, text, truncation=True)["input_ids"]
        assert tokenizer.pairs([(query, text)])[0].ids.tolist() == theirs


def test_status_routes(embedder, reranker):
    assert embedder.get("/v1/health/ready").json()["ready"] and embedder.get("/v1/health/live").is_success
    assert "/v1/ranking" in reranker.post("/v1/embeddings", json={}).json()["error"]["message"]
    vectors(embedder)
    families = {each.name: each for each in text_string_to_metric_families(embedder.get("/v1/metrics").text)}
    assert {"route": "/v1/embeddings", "status": "200"} in [
        s.labels for s in families["embedsmith_requests"].samples
    ]
    assert families["embedsmith_truncated_texts"].samples[0].value >= 1
    for client in (embedder, reranker):
        document = client.get("/openapi.json").json()
        named = {part.split('"')[0] for part in json.dumps(document).split("#/components/schemas/")[1:]}
        assert named and named <= document["components"]["schemas"].keys()


_TEXT = st.text(max_size=8) | st.sampled_from(["query", "START", "NONE", "binary", "base64"])
_VALUES = st.recursive(
    _TEXT | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.fixed_dictionaries({"text": inner}),
)
_OPTIONS = dict.fromkeys(
    ["model", "input_type", "truncate", "dimensions", "embedding_type", "top_n"], _VALUES
)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.fixed_dictionaries({"texts": st.lists(_TEXT) | _VALUES, "query": _TEXT}, optional=_OPTIONS))
def test_no_request_is_a_server_error(embedder, reranker, body):
    body |= dict.fromkeys(["input", "documents", "passages"], body["texts"])
    for client, path in ((embedder, "/v1/embeddings"), (embedder, "/v2/embed"), (reranker, "/v1/rerank")):
        assert client.post(path, json=body).status_code in (200, 400)
