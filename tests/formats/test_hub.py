"""The real huggingface_hub client, against a stand-in for the Hub on loopback."""

import hashlib
import json
import re
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest

import retrieval_files as files
from embedsmith.errors import UserError
from embedsmith.formats.hub import local_path
from embedsmith.formats.training import read_training_set, source_digest
from embedsmith.records import Instructions


def sha(data):
    return hashlib.sha1(data).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder with a subfolder for each revision of the data set org/data."""
    root = tmp_path / "hub"

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            pattern = r"(?:/api)?/datasets/org/data(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
            route = re.fullmatch(pattern, urlsplit(self.path).path)
            revision = route and (route[2] or "main")
            folder = next((f for f in root.iterdir() if revision in (f.name, sha(f.name.encode()))), None)
            commit = sha(folder.name.encode()) if folder else ""
            if not folder:
                body = b"{}"
            elif route[1] == "resolve":
                body = (folder / unquote(route[3])).read_bytes()
            else:
                stored = {f.relative_to(folder).as_posix(): f.read_bytes() for f in folder.rglob("*.*")}
                tree = [{"type": "file", "path": n, "size": len(d), "oid": sha(d)} for n, d in stored.items()]
                info = {"id": "org/data", "sha": commit, "siblings": [{"rfilename": n} for n in stored]}
                body = json.dumps(tree if route[1] == "tree" else info).encode()
            self.send_response(200 if folder else 404)
            for name, value in {
                "X-Repo-Commit": commit,
                "ETag": sha(body),
                "Content-Length": len(body),
            }.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        here = {"endpoint": f"http://127.0.0.1:{server.server_port}", "cache_dir": tmp_path / "cache"}
        download = partial(huggingface_hub.snapshot_download, token=False, **here)
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield root
        server.shutdown()


def subset(folder, text, corpus="corpus.parquet", **metadata):
    files.parquet(folder / "queries.parquet", [{"question": f"{text}?", "pos_doc": [{"id": "d_0"}]}])
    files.parquet(folder / corpus, [{"id": "d_0", "text": text}])
    (folder / "dataset_metadata.json").write_text(json.dumps({"corpus_id": folder.name, **metadata}))


def test_revision_and_subfolder(hub):
    for revision in ("main", "v2"):
        files.jsonl(hub / revision / "docs[1]/a.jsonl", [revision])
        files.jsonl(hub / revision / "other/b.jsonl", [])
    folder = local_path("hf://org/data@v2/docs[1]/")
    assert (folder / "a.jsonl").read_text() == '"v2"\n'
    assert not (folder.parent / "other").exists()
    assert local_path(Path("hf://datasets/org/data/docs[1]/a.jsonl")).read_text() == '"main"\n'


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("hf://org", "Write hf://org/dataset"),
        ("hf://org/data/../x", "Write hf://org/dataset"),
        ("hf://org/none", "Cannot download"),
        ("hf://org/data@v9", "Cannot download"),
        ("hf://org/data/none", "nothing at 'none'"),
    ],
)
def test_bad_addresses(hub, uri, message):
    files.jsonl(hub / "main/a.jsonl", [])
    with pytest.raises(UserError, match=message):
        local_path(uri)


def test_automodel_subsets(hub, tmp_path):
    subset(hub / "main/A", "apples", query_instruction="Find:")
    subset(hub / "main/B", "pears", corpus="../B_corpus/train-00000-of-00001.parquet")
    inline = files.jsonl(tmp_path / "own.jsonl", [{"query": "own", "pos_doc": "text"}])

    one = read_training_set([inline, "hf://org/data/B"])
    both = read_training_set("hf://org/data")

    assert [question.id for question in one.questions] == ["B:0", "own.jsonl:0"]
    assert [both.passages[question.positives[0]] for question in both.questions] == ["apples", "pears"]
    assert both.instructions == {"A": Instructions("Find:", "")}
    assert source_digest("hf://org/data/A") != source_digest("hf://org/data/B")


def test_a_plain_table_of_pairs(hub):
    files.parquet(hub / "main/data/train-00000.parquet", [{"anchor": "q", "positive": "p"}])
    files.parquet(hub / "main/data/test-00000.parquet", [{"anchor": "held out", "positive": "p"}])
    assert [question.text for question in read_training_set("hf://org/data").questions] == ["q"]


def test_ids_only_subsets_are_refused(hub):
    subset(hub / "main/A", "", ids_only=True)
    with pytest.raises(UserError, match="ids_only"):
        read_training_set("hf://org/data/A")
