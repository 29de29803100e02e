import json
import random

import pytest

import tiny
from embedsmith.generate import endpoint
from embedsmith.generate.stage import SdgConfig, sdg


@pytest.fixture(autouse=True)
def _no_vendor(monkeypatch):
    monkeypatch.delenv("NVIDIA_API_KEY", raising=False)
    monkeypatch.delenv("NVIDIA_API_BASE_URL", raising=False)
    monkeypatch.setattr("embedsmith.generate.llm.NVIDIA_URL", "http://127.0.0.1:9/v1")
    monkeypatch.setattr(endpoint, "FIRST_DELAY", 0.002)


class Job:
    """A folder of three documents with four chunks each, and the sdg stage on it."""

    def __init__(self, root, model):
        self.docs, self.out, self.model = root / "docs", root / "out", model
        self.docs.mkdir()
        for topic in list(tiny.TOPICS)[:3]:
            self.add(topic)

    def add(self, topic, sections=4, name=None):
        rng = random.Random(name or topic)
        parts = [
            f"## Part {number}\n\n" + " ".join(tiny.sentence(rng, topic) for _ in range(5))
            for number in range(sections)
        ]
        (self.docs / f"{name or topic}.md").write_text(f"# {topic}\n\n" + "\n\n".join(parts))

    def settings(self, server=None, **changes):
        values = {"corpus_dir": str(self.docs), "artifact_root": str(self.out), "base_model": str(self.model)}
        if server:  # to a model with random weights all questions look alike
            values |= {"nvidia_api_base_url": server.url, "similarity_threshold": 1, "questions_per_chunk": 2}
        return values | changes

    def run(self, server=None, **changes):
        return sdg(SdgConfig.of(self.settings(server, **changes)))

    def records(self):
        return [json.loads(line) for line in (self.out / "stage0_sdg/corpus.jsonl").read_bytes().splitlines()]

    def pairs(self):
        return [pair for record in self.records() for pair in record["deduplicated_qa_pairs"]]


@pytest.fixture
def job(tmp_path, tiny_embedder):
    return Job(tmp_path, tiny_embedder)
