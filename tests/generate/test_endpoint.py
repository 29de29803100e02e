"""Servers that misbehave, and runs that are cut short."""

import json
import logging
import subprocess
import sys
import threading
import time
from email.utils import formatdate

import httpx
import pytest

from embedsmith.errors import UserError
from embedsmith.generate.endpoint import retry_after
from scripted_llm import HANG, Response, ScriptedLLM, chat


def test_retry_after_holds_back_every_call(job):
    def limited(call):
        if call is server.calls[0]:
            return Response(429, headers={"Retry-After": "2"})
        if call is server.calls[1]:
            time.sleep(1)  # so that the refusal is sure to arrive before this reply frees a place
        return None

    with ScriptedLLM(limited, delay=0.05) as server:
        assert job.run(server, max_parallel_requests_for_gen=2)["questions"] == 24
    refused, _, *later = server.calls
    assert min(call.at for call in later) >= refused.at + 2
    assert server.most_in_flight == 2


def test_retry_after_may_be_a_date_or_nonsense():
    def wait(value):
        return retry_after(httpx.Headers({"Retry-After": value}))

    assert wait(formatdate(time.time() + 60, usegmt=True)) == pytest.approx(60, abs=5)
    assert [wait(value) for value in ("2", "-1", "soon", "nan", "")] == [2, 0, None, None, None]


@pytest.mark.parametrize("fault", [HANG, Response(503), Response(429), Response(200, "<html>Gateway</html>")])
def test_a_passing_fault_costs_only_a_retry(job, fault):
    with ScriptedLLM(lambda call: fault if call is server.calls[0] else None) as server:
        summary = job.run(server, request_timeout=1 if fault is HANG else 60)
    assert (summary["questions"], summary["failed_calls"]) == (24, 0)


def test_a_call_that_keeps_failing_is_skipped_and_made_by_the_next_run(job):
    with ScriptedLLM(lambda call: Response(500) if "bread" in call.prompt else None) as server:
        summary = job.run(server)
        assert (summary["questions"], summary["failed_calls"]) == (16, 1)
        server.script = lambda call: None
        assert job.run(server)["questions"] == job.run(server)["questions"] == 24
    assert len(server.answered) == 6


def test_a_killed_run_repeats_no_finished_call(job):
    stuck = threading.Event()

    def stall(call):
        if len(server.answered) == 4:
            stuck.set()
            return HANG

    with ScriptedLLM(stall) as server:
        settings = job.settings(server, max_parallel_requests_for_gen=1)
        code = f"from embedsmith.generate.stage import *; sdg(SdgConfig.of({settings!r}))"
        process = subprocess.Popen([sys.executable, "-c", code])
        try:
            assert stuck.wait(180)
        finally:
            process.kill()
            process.wait()
        with next(job.out.rglob("llm-journal-*")).open("a") as journal:
            journal.write('{"key": "torn')
        server.script = lambda call: None
        summary = job.run(server)
        assert (summary["questions"], summary["tokens"], len(server.answered)) == (24, server.usage, 6)
        job.add("tides", sections=5)
        job.run(server)
        assert len(server.answered) == 8
        job.run(server, resume="never", quality_threshold=6)
        assert len(server.answered) == 14


def test_a_token_budget_stops_the_run_and_a_larger_one_goes_on(job):
    with ScriptedLLM() as server:
        for _ in range(2):
            with pytest.raises(UserError, match="max_llm_tokens=2000"):
                job.run(server, max_llm_tokens=2000)
            assert len(server.calls) == 2
        assert job.run(server, max_llm_tokens=100_000)["tokens"] == server.usage
        assert len(server.calls) == 6


@pytest.mark.parametrize(
    ("field", "refusal"),
    [
        ("response_format", Response(400, "Bad request")),
        ("response_format", Response(500, "Failed to compile the grammar")),
        ("max_tokens", Response(400, "Unsupported parameter: 'max_tokens'")),
        ("seed", Response(422, "Unexpected fields in the request: {'seed'}")),
    ],
)
def test_a_refused_field_is_left_out_from_then_on(job, field, refusal):
    with ScriptedLLM(lambda call: refusal if field in call.body else None) as server:
        assert job.run(server, max_parallel_requests_for_gen=1)["questions"] == 24
    assert len(server.calls) == 7


def test_a_silently_cut_prompt_is_refused_and_not_remembered(job):
    def cutting(call):
        return chat(json.dumps(call.good()), usage={"prompt_tokens": 200, "completion_tokens": 9})

    with ScriptedLLM(cutting) as server:
        with pytest.raises(UserError, match=r"read only 200 tokens.*num_ctx.*llm_context_tokens"):
            job.run(server)
        server.script = lambda call: None
        assert job.run(server)["tokens"]["prompt"] > 6 * 200


@pytest.mark.parametrize(
    ("response", "message"),
    [
        (Response(401), "NVIDIA_API_KEY"),
        (Response(404, "model not found"), "does not serve 'scripted'"),
        (Response(400, "the request exceeds the available context size"), "llm_context_tokens"),
        (Response(429, headers={"Retry-After": "7200"}), "120 minutes"),
        (Response(429, '{"error": {"code": "insufficient_quota"}}'), "payment"),
        (Response(500, "out of order"), "out of order"),
    ],
)
def test_a_lasting_fault_stops_the_run_with_its_cause(job, response, message):
    with ScriptedLLM(lambda call: response) as server, pytest.raises(UserError, match=message):
        job.run(server)
    assert len(server.calls) <= 15


def test_a_server_that_is_not_running_is_named(job):
    with ScriptedLLM() as server:
        pass
    with pytest.raises(UserError, match=f"Cannot reach {server.url}"):
        job.run(server)


def test_text_goes_to_the_named_endpoint_alone(job, monkeypatch):
    with ScriptedLLM() as other, ScriptedLLM() as server:
        monkeypatch.setenv("HTTP_PROXY", other.url.removesuffix("/v1"))
        monkeypatch.setenv("OPENAI_API_KEY", "meant-for-another-service")
        job.run(server)
        assert "meant-for" not in str([call.headers for call in server.calls])
        server.script = lambda call: Response(307, headers={"Location": f"{other.url}/chat/completions"})
        with pytest.raises(UserError, match="final address"):
            job.run(server, seed=1)
    assert not other.calls


def test_the_key_reaches_no_file_or_log(job, caplog):
    key = "made-up-key-1234"
    caplog.set_level(logging.DEBUG)
    with ScriptedLLM(lambda call: Response(500, f"bad {key}") if "bread" in call.prompt else None) as server:
        job.run(server, nvidia_api_key=key)
    assert server.calls[0].headers["authorization"] == f"Bearer {key}"
    assert "bad ***" in caplog.text and key not in caplog.text
    assert not any(key.encode() in path.read_bytes() for path in job.out.rglob("*") if path.is_file())
