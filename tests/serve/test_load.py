"""Batching, fairness, limits and failures. The model is held at a gate, so nothing depends on timing."""

import dataclasses
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import exported
import tiny
from embedsmith.models.tokenizing import Encoded
from embedsmith.serve.backends import Backend
from embedsmith.serve.scheduler import Scheduler


class Held:
    """The tiny embedder, which notes its batches and runs none until `go` is set."""

    def __init__(self):
        real = exported.backend_of(exported.run_folder("embedder"), backend="onnx")
        self.batches, self.go = [], threading.Event()

        def run(texts):
            self.batches.append(texts)
            assert self.go.wait(60)
            return real.run(texts)

        self.backend = dataclasses.replace(real, run=run)


def post(client, texts, **options):
    return client.post("/v1/embeddings", json={"input": texts}, **options)


def queued(client, count):
    exported.wait_until(lambda: f"embedsmith_queued_texts {count}.0" in client.get("/metrics").text)


@pytest.mark.parametrize("seed", range(5))
def test_every_row_reaches_its_request_within_the_token_budget(seed):
    rng, sizes = np.random.default_rng(seed), []

    def run(texts):
        sizes.append([len(text.ids) for text in texts])
        if any(text.ids[0] < 0 for text in texts):
            raise MemoryError
        return np.array([[text.ids[0]] for text in texts])

    scheduler = Scheduler(Backend("echo", None, 1, run, batch_tokens=40, workers=3))
    jobs = [rng.integers(-1, 40, rng.integers(1, 20)) for _ in range(40)]
    futures = [
        scheduler.submit([Encoded(np.full(rng.integers(1, 50), value)) for value in job]) for job in jobs
    ]
    for job, future in zip(jobs, futures, strict=True):
        if job.min() < 0:
            assert isinstance(future.exception(60), MemoryError)
        else:
            assert future.result(60)[:, 0].tolist() == job.tolist()
    scheduler.close()
    assert all(len(batch) == 1 or sum(batch) <= 40 for batch in sizes) and max(map(len, sizes)) > 1


def test_queries_are_merged_and_pass_a_bulk_upload():
    held = Held()
    scheduler, tokenizer = Scheduler(held.backend), held.backend.tokenizer
    bulk = scheduler.submit(tokenizer.texts([exported.TEXTS[-1]] * 30, "passage"))
    exported.wait_until(lambda: held.batches)
    queries = tokenizer.texts(["bee", "wax", "hive"], "query")
    for query in queries:
        scheduler.submit([query])
    held.go.set()
    bulk.result(60)
    scheduler.close()
    assert [id(text) for text in held.batches[1]] == [
        id(text) for text in sorted(queries, key=lambda q: len(q.ids))
    ]


@pytest.mark.parametrize(("backend", "tolerance"), [("onnx", 0), ("torch", 1e-5)])
def test_concurrent_and_solo_results_agree(backend, tolerance):
    texts = tiny.texts(24)
    with exported.serving(
        exported.backend_of(
            exported.run_folder("embedder"), backend=backend, threads=2 if backend == "onnx" else None
        )
    ) as client:

        def ask(some):
            return [item["embedding"] for item in post(client, some).json()["data"]]

        solo = [ask([text])[0] for text in texts]
        with ThreadPoolExecutor(6) as pool:
            merged = np.concatenate(list(pool.map(ask, [texts[at : at + 4] for at in range(0, 24, 4)])))
    np.testing.assert_allclose(merged, solo, atol=tolerance, rtol=0)


def test_a_full_queue_answers_429_but_lets_a_query_in():
    held = Held()
    with (
        exported.serving(held.backend, max_queued_texts=5, max_requests=2) as client,
        ThreadPoolExecutor() as pool,
    ):
        waiting = [pool.submit(post, client, ["bee"] * 5)]
        queued(client, 5)
        refused = [post(client, ["bee"] * 2)]
        waiting.append(pool.submit(post, client, "bee"))
        queued(client, 6)
        refused.append(post(client, "bee"))
        held.go.set()
        assert [each.result().status_code for each in waiting] == [200, 200]
        for answer in refused:
            assert (answer.status_code, answer.headers["retry-after"]) == (429, "1")
            assert answer.json()["error"]["type"] == "rate_limit_error"
        assert post(client, ["bee"] * 5).status_code == 200


def test_sizes_past_the_limits_answer_413():
    backend = exported.backend_of(exported.run_folder("embedder"), backend="onnx")
    with exported.serving(backend, max_body_bytes=500, max_inputs=3, max_text_chars=100) as client:
        chunked = client.post("/v1/embeddings", content=iter([b" " * 400] * 3))
        for answer in (post(client, "a" * 600), chunked, post(client, ["a"] * 4), post(client, "a" * 101)):
            assert (answer.status_code, answer.json()["error"]["code"]) == (413, "request_too_large")
        assert post(client, ["a" * 100] * 3).status_code == 200


def test_work_stops_when_its_client_leaves():
    held, body = Held(), json.dumps({"input": [exported.TEXTS[-1]] * 50}).encode()
    with exported.serving(held.backend) as client:
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(
                b"POST /v1/embeddings HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            exported.wait_until(lambda: held.batches)
        queued(client, 0)
        held.go.set()
        assert post(client, exported.TEXTS[-1]).status_code == 200
    assert len(held.batches) == 2


@pytest.mark.parametrize("fault", ["nan", "exception"])
def test_a_failing_model_is_never_a_200_and_no_text_is_logged(fault, caplog):
    real, text = exported.backend_of(exported.run_folder("embedder"), backend="onnx"), "secret"

    def run(texts):
        if fault == "exception":
            raise RuntimeError(text)
        return real.run(texts) * np.nan

    with (
        caplog.at_level("DEBUG", "embedsmith"),
        exported.serving(dataclasses.replace(real, run=run)) as client,
    ):
        answer = client.post("/v1/embeddings", json={"input": text, "embedding_type": "binary"})
    assert (answer.status_code, answer.json()["error"]["type"]) == (500, "server_error")
    assert "ERROR" in caplog.text and text not in caplog.text + answer.text


def test_the_key_guards_all_but_health():
    with exported.serving(
        exported.backend_of(exported.run_folder("embedder"), backend="onnx"), key="k3y"
    ) as client:
        for header in (b"", b"Bearer wrong", b"Basic k3y", "Bearer é".encode()):
            assert post(client, "bee", headers={"Authorization": header}).status_code == 401
        assert [client.get(path).status_code for path in ("/v1/models", "/metrics", "/health")] == [
            401,
            401,
            200,
        ]
        assert post(client, "bee", headers={"Authorization": "Bearer k3y"}).status_code == 200
