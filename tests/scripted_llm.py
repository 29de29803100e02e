"""An OpenAI-compatible server on loopback that answers our prompts well, or as badly as a test asks."""

import json
import random
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG = object()


@dataclass
class Response:
    status: int
    body: object = "error"
    headers: dict = field(default_factory=dict)


@dataclass
class Call:
    path: str
    body: dict
    headers: dict
    at: float
    repeats: int
    """How many earlier calls had the same prompt."""

    @property
    def prompt(self):
        return self.body["messages"][0]["content"] if "messages" in self.body else ""

    @property
    def step(self):
        starts = {"Write searches": "generate", "Score each": "judge", "List the concepts": "extract"}
        for start, step in starts.items():
            if self.prompt.startswith(start):
                return step
        if not self.prompt:
            return "embed"
        return "simple_judge" if "yes or no" in self.prompt else "simple_generate"

    @property
    def segments(self):
        found = re.findall(r"<segment id=(\d+)[^>]*>\n(.*?)\n</segment>", self.prompt, re.DOTALL)
        return {int(number): text for number, text in found}

    def good(self):
        """What a capable model would reply, as JSON data or as plain text."""
        rng = random.Random(f"{self.prompt}{self.body.get('seed')}")
        concepts = [{"type": "entities", "text": "a main thing", "description": "what the text is about"}]
        if self.step == "simple_judge":
            return "Yes."
        if self.step == "simple_generate":
            return _question(self.prompt.split("\n\n", 1)[1].rsplit("\n\n", 1)[0], rng)
        if self.step == "extract":
            return {"concepts": concepts}
        if self.step == "judge":
            scores = {"note": "fine", "relevance": 9, "accuracy": 9, "context_support": 9, "clarity": 8}
            return {
                "scores": [{"n": int(n), **scores} for n in re.findall(r"^(\d+)\. cites", self.prompt, re.M)]
            }
        segments, questions = self.segments, []
        for n, start, kind in re.findall(r"^(\d+): (\d+), \w+, (\w+), \w+$", self.prompt, re.MULTILINE):
            cited = [int(start)]
            if kind == "multi_hop":
                cited.append(rng.choice([other for other in segments if other != cited[0]]))
            text = " ".join(segments[number] for number in cited)
            questions.append(
                {
                    "n": int(n),
                    "question": _question(text, rng),
                    "answer": " ".join(text.split()[-18:])[-200:],
                    "hops": [{"segments": [number], "summary": f"step in {number}"} for number in cited],
                    "complexity": 3,
                }
            )
        return (
            {"concepts": concepts, "questions": questions}
            if "First list" in self.prompt
            else {"questions": questions}
        )


def _question(text, rng):
    words = re.findall(r"[\u4e00-\u9fff]{2}|[^\W\d_]{4,}", text) or ["nothing"]
    picked = [rng.choice(words) for _ in range(8)]
    return (
        "".join(picked) + "吗？"
        if "\u4e00" <= picked[0] <= "\u9fff"
        else f"How does {' '.join(picked)} work?"
    )


def chat(content, finish_reason="stop", usage=None, **message):
    """A completion with full control over its fields."""
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return Response(200, {"choices": [choice], **({"usage": usage} if usage is not None else {})})


class ScriptedLLM:
    """`script(call)` returns the reply's text or JSON data, a Response, HANG, or None for a good reply."""

    def __init__(
        self, script=lambda call: None, delay=0.0, models=("scripted",), count=lambda text: len(text) // 4
    ):
        self.script, self.delay, self.models, self.count = script, delay, models, count
        self.calls, self.answered = [], []
        self.usage = {"prompt": 0, "completion": 0}
        self.in_flight = self.most_in_flight = 0
        self._seen, self._lock, self._stopped = {}, threading.Lock(), threading.Event()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.llm = self
        self.url = f"http://127.0.0.1:{self._server.server_port}/v1"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._stopped.set()
        self._server.shutdown()
        self._server.server_close()

    def steps(self, step):
        return [call for call in self.calls if call.step == step]

    def respond(self, path, body, headers):
        call = Call(path, body, headers, time.monotonic(), 0)
        with self._lock:
            call.repeats = self._seen[call.prompt] = self._seen.get(call.prompt, -1) + 1
            self.calls.append(call)
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            return self._respond(call)
        finally:
            with self._lock:
                self.in_flight -= 1

    def _respond(self, call):
        reply = self.script(call)
        if reply is HANG:
            self._stopped.wait()
            return Response(503)
        if reply is None and call.step == "embed":
            seeded = (random.Random(text) for text in call.body["input"])
            data = [
                {"index": at, "embedding": [rng.gauss() for _ in range(64)]} for at, rng in enumerate(seeded)
            ]
            return Response(200, {"data": data})
        if not isinstance(reply, Response):
            reply = call.good() if reply is None else reply
            reply = chat(reply if isinstance(reply, str) else json.dumps(reply, ensure_ascii=False))
        if reply.status == 200 and isinstance(reply.body, dict) and "choices" in reply.body:
            text = reply.body["choices"][0]["message"]["content"] or ""
            usage = reply.body.setdefault(
                "usage", {"prompt_tokens": self.count(call.prompt), "completion_tokens": self.count(text)}
            )
            with self._lock:
                self.answered.append(call)
                for name in self.usage:
                    self.usage[name] += usage.get(f"{name}_tokens", 0)
        time.sleep(max(0, call.at + self.delay - time.monotonic()))
        return reply


class _Server(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        """A client that gave up on a hung call is no error."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send(Response(200, {"data": [{"id": name} for name in self.server.llm.models]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self._send(self.server.llm.respond(self.path, body, headers))

    def _send(self, response):
        data = (response.body if isinstance(response.body, str) else json.dumps(response.body)).encode()
        self.send_response(response.status)
        for name, value in {"Content-Length": len(data), **response.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
