"""A full disk, a folder that may not be written, and a second run in the same folder."""

import errno
import os
import re
from pathlib import Path

import numpy as np
import pytest

import faulty
import tiny
from embedsmith import Embedder, Search, UserError
from embedsmith.cli.main import main
from embedsmith.search import vectors
from embedsmith.search.vectors import VectorCache
from embedsmith.storage import exclusive, writing
from embedsmith.train import stage
from faulty import COMMANDS, contents, files_limited_to, run, scratch
from scripted_llm import ScriptedLLM


def without_checkpoints(out):
    return {
        name: value
        for name, value in contents(out, ()).items()
        if "epoch_" not in name and "training" not in name
    }


@pytest.mark.parametrize(
    ("name", "size"),
    [
        *((name, 500) for name in COMMANDS),
        ("finetune", 100_000),  # safetensors
        ("export", 10_000),  # tokenizers
        ("export", 100_000),  # onnx
    ],
)
def test_a_full_disk_is_named_and_costs_nothing_finished(out, capsys, name, size):
    other, before = COMMANDS[name][1], without_checkpoints(out)
    with files_limited_to(size):
        assert run(name, other) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert re.match(r"error: Cannot write to (.*/)?out\b.*Make room", message)
    assert "partial" not in message and not scratch(out)
    assert before.items() <= contents(out, ()).items()
    assert run(name, other) == 0


@pytest.mark.parametrize("size", [100, 100_000])
def test_numpys_own_words_for_a_full_disk_are_understood(tmp_path, size):
    with pytest.raises(UserError, match="Make room"), files_limited_to(size), writing(tmp_path):
        np.save(tmp_path / "a.npy", np.zeros(1 << 16))


def test_other_errors_are_not_blamed_on_the_output(tmp_path):
    with pytest.raises(PermissionError), writing(tmp_path / "out"):
        raise PermissionError(errno.EACCES, "Permission denied", str(tmp_path / "docs" / "a.md"))
    with pytest.raises(ZeroDivisionError), writing(tmp_path):
        raise ZeroDivisionError


def test_a_disk_that_fills_under_the_journal_costs_only_the_calls_in_flight(here, capsys):
    with ScriptedLLM() as server:
        words = f"nvidia_api_base_url={server.url} similarity_threshold=1 max_parallel_requests_for_gen=2"
        with files_limited_to(5000):
            assert run("sdg", words) == 2
        assert "error: Cannot write to out/stage0_sdg" in capsys.readouterr().err
        assert run("sdg", words) == 0
    assert len(server.calls) > 10 and sum(call.repeats for call in server.calls) <= 2


def test_a_large_result_has_its_room_before_it_is_mapped(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(vectors, "_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(os, "posix_fallocate", full, raising=False)
    with pytest.raises(UserError, match="Make room"):
        VectorCache(tmp_path)._allocate(4, 4)


@pytest.fixture
def read_only(monkeypatch):
    """Modes do not bind root, so the refusal is made here."""

    def refuse(name, arguments):
        path = Path(str(arguments[-1] if name in ("rename", "replace") else arguments[0])).absolute()
        if path.is_relative_to(Path("out").absolute()) and not (name == "mkdir" and path.exists()):
            raise OSError(errno.EROFS, "Read-only file system", str(path))

    access = os.access
    monkeypatch.setattr(
        os,
        "access",
        lambda path, mode, **more: (
            access(path, mode, **more) and not (mode & os.W_OK and "out" in Path(path).parts)
        ),
    )
    return lambda: faulty.watching(refuse)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_read_only_folder_is_named(out, read_only, capsys, name):
    before = contents(out, ())
    with read_only():
        assert run(name, COMMANDS[name][1]) == 2
    message = capsys.readouterr().err.splitlines()[-1]
    assert message.startswith("error: Cannot write to") and "Get the right to write" in message
    assert contents(out, ()) == before


def test_a_read_only_run_can_be_searched_without_its_cache(out, read_only):
    for path in out.rglob("*.npz"):
        path.unlink()
    by_token = Embedder.load("base", "cpu", pooling="colbert")
    with read_only():
        hits = Search(out, device="cpu").hits("hive honey")
        found = VectorCache(out).encode(by_token, tiny.texts(3), "passage")
    assert not list(out.rglob("*.npz"))
    assert hits == Search(out, device="cpu").hits("hive honey")
    np.testing.assert_allclose(found[2], by_token.encode_passages(tiny.texts(3))[2], atol=1e-6)


@pytest.mark.parametrize(
    ("name", "folder", "lock"),
    [
        *((stage, "out", "run") for stage in ("sdg", "prep", "finetune")),
        ("eval", "out", "eval"),
        ("export", "out/onnx", "export"),
        ("mine", "out", "mine-mined.json"),
        ("train", "out/trained", "train"),
        ("normalize", "out/bundle/sources/source-00000", "normalize"),
    ],
)
def test_a_second_command_in_the_folder_is_refused(out, capsys, name, folder, lock):
    before = contents(out, ())
    with exclusive(Path(folder), lock):
        assert run(name, COMMANDS[name][1]) == 2
    assert "Another run is writing to out" in capsys.readouterr().err
    assert contents(out, ()) == before


def test_nothing_replaces_a_runs_data_between_its_stages(here, monkeypatch):
    words, seen = "run docs -o out --to finetune base_model=base num_cutouts=60", []

    def meanwhile(*_):
        seen.extend([main(words.split()), run("prep"), run("sdg", "seed=1"), run("sdg", "preview=true")])
        raise KeyboardInterrupt

    monkeypatch.setattr(stage, "finetune", meanwhile)
    assert (main(words.split()), seen) == (130, [2, 2, 2, 0])
