"""Stored files that were emptied, cut short or had a bit flipped."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

import tiny
from embedsmith import Embedder, UserError
from embedsmith.cli.main import main
from embedsmith.generate.journal import Journal
from embedsmith.search.vectors import VectorCache
from exported import backend_of
from faulty import contents, flip, run
from scripted_llm import Response, ScriptedLLM

DAMAGES = {
    "emptied": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "other JSON": lambda data: b"[1]",
}


def damaged(path):
    """Damage `path` in each way in turn."""
    data = path.read_bytes()
    for damage in DAMAGES.values():
        path.write_bytes(damage(data))
        yield
    path.write_bytes(data)


@pytest.mark.parametrize("pooling", ["mean", "colbert"])
def test_no_damage_to_cached_vectors_changes_a_result(tiny_embedder, tmp_path, monkeypatch, pooling):
    embedder, texts = Embedder.load(tiny_embedder, "cpu", pooling=pooling), tiny.texts(40, longest=3)
    texts = list(dict.fromkeys(texts))
    expected = embedder.encode(texts, "passage")
    monkeypatch.setattr(embedder, "encode", lambda *_: expected)

    def check():
        found = VectorCache(tmp_path).encode(embedder, texts, "passage")
        np.testing.assert_array_equal(np.concatenate(list(found)), np.concatenate(list(expected)))

    check()
    rng = random.Random(0)
    for path in sorted(tmp_path.glob("*/*")):
        data = path.read_bytes()
        for _ in damaged(path):
            check()
        shapes = [at + 10 for at in range(len(data)) if data.startswith(b"'shape': (", at)]
        for place in (*shapes, *rng.sample(range(len(data)), 20), *rng.sample(range(-150, 0), 20)):
            path.write_bytes(data)
            flip(path, place, 0 if place in shapes else rng.randrange(8))
            check()


def test_a_journal_never_gives_back_a_changed_reply(tmp_path):
    journal = Journal(tmp_path, True, 100)
    replies = {key: [f"reply {key}", "", False, 3, 4] for key in "abc"}
    for key, reply in replies.items():
        journal.add(key, reply)
    journal.close()
    data = journal.path.read_bytes()
    start = data.index(b"\n") + 1
    for place in range(start, data.index(b"\n", start)):
        journal.path.write_bytes(data)
        flip(journal.path, place, place % 8)
        again = Journal(tmp_path, True, 100)
        found = [again.get(key) for key in "abc"]
        again.close()
        assert found in ([replies["a"], None, replies["c"]], list(replies.values()))


def test_an_llm_that_goes_away_mid_run_costs_no_finished_call(here, capsys):
    def dropped(call):
        if len(server.answered) >= 5:
            raise ConnectionResetError

    with ScriptedLLM() as server:
        words = f"nvidia_api_base_url={server.url} similarity_threshold=1 max_parallel_requests_for_gen=1"
        assert run("sdg", words) == 0
        expected, calls = contents(here), len(server.answered)
        shutil.rmtree(here)
        server.answered.clear()
        for server.script in (dropped, lambda call: Response(200, '{"choices": [{"mess')):
            run("sdg", words)
            assert "failed" in capsys.readouterr().err
        server.script = lambda call: None
        assert run("sdg", words) == 0
    assert (contents(here), len(server.answered)) == (expected, calls)


@pytest.mark.parametrize(
    ("name", "manifest"),
    [("sdg", "stage0_sdg/.embedsmith/sdg.json"), ("finetune", ".embedsmith/finetune.json")],
)
def test_a_damaged_manifest_is_named_and_overwrite_mends_it(out, capsys, name, manifest):
    expected = contents(out)
    for _ in damaged(out / manifest):
        assert run(name) == 2
        assert f"{manifest} is damaged. Run {name} again with overwrite=true" in capsys.readouterr().err
    (out / manifest).write_bytes(b"")
    if name == "finetune":  # it names the base model, so eval would compare with another
        assert run("eval") == main(["search", "out", "hive"]) == 2
    assert run(name, "overwrite=true") == 0 and contents(out) == expected


def test_damaged_notes_do_not_stop_a_run(out):
    expected = contents(out)
    for path in (*out.glob(".embedsmith/*.settings.json"), *out.rglob("run.json")):
        path.write_bytes(b"")
    log = next(out.rglob("training.jsonl"))
    log.write_bytes(bytes(20) + log.read_bytes()[20:-9])
    (out / "report.html").unlink()
    assert run("eval") == 0
    shutil.rmtree(out / "model")
    assert run("finetune") == 0 and contents(out) == expected
    assert json.loads((out / ".embedsmith/finetune.settings.json").read_bytes())["version"] == 1


def test_a_damaged_checkpoint_is_not_trained_on(here, capsys):
    keep = "--checkpoint.max_recent_checkpoints 2"
    assert run("train", keep) == 0
    expected, last = contents(here), (here / "trained/LATEST").resolve().relative_to(Path.cwd())
    for name in ("optim/state.safetensors", "model/consolidated/model.safetensors", "progress.json"):
        data = (last / name).read_bytes()
        flip(last / name, -1)
        assert run("train", keep) == 2
        assert f"{last / name} is damaged. Delete or move {last}" in capsys.readouterr().err
        (last / name).write_bytes(data)
    shutil.rmtree(last)
    assert run("train", keep) == 0 and contents(here) == expected
    assert "Resuming from" in capsys.readouterr().err


def test_a_damaged_model_is_named(tiny_embedder, tmp_path):
    tiny.make_two_towers(tiny_embedder, tmp_path / "towers")
    folder = tmp_path / "tuned"
    for path in sorted(file for file in folder.rglob("*") if file.is_file()):
        for _ in damaged(path):
            with pytest.raises(UserError, match=str(folder)):
                Embedder.load(folder, "cpu")


def test_a_damaged_output_is_not_taken_for_finished(out, capsys):
    expected = contents(out)
    flip(out / "model/model.safetensors", -1)
    assert run("finetune") == 2 and "model.safetensors has changed" in capsys.readouterr().err
    assert run("finetune", "overwrite=true") == 0 and contents(out) == expected


def test_a_damaged_export_is_not_served(here):
    assert run("export") == 0
    for name in ("model.onnx", "export.json", "tokenizer/tokenizer.json"):
        for _ in damaged(here / "onnx" / name):
            with pytest.raises(UserError, match="Run the export again"):
                backend_of(here / "onnx", backend="onnx")
    assert backend_of(here / "onnx", backend="onnx").name == "onnx-fp32"
    flip(here / "onnx/model.onnx", 50_000)
    with pytest.raises(UserError, match="not the file that was checked"):
        backend_of(here / "onnx", backend="onnx")
