"""SIGKILL, Ctrl-C and loss of power, at seeded places among a command's changes to the file system."""

import json
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest

import faulty
import tiny
from embedsmith import Embedder, UserError
from embedsmith.artifacts import Output, settle
from embedsmith.cli.main import main
from embedsmith.formats.training import read_training_set
from embedsmith.storage import atomic, write_json
from embedsmith.train import loop
from faulty import COMMANDS, contents, events, interrupt, restore, run, scratch
from scripted_llm import ScriptedLLM

RANDOM_PLACES = 1


def results(out):
    path = out / "eval_results.json"
    scores = json.loads(path.read_bytes()) if path.exists() else {}
    return contents(out), {key: value for key, value in scores.items() if key != "_metadata"}


def into_view(changes):
    """The changes that give a file a visible name."""
    return [
        at
        for at, (name, paths) in enumerate(changes)
        if name in ("rename", "replace") and not any(part[0] == "." for part in Path(paths[1]).parts)
    ]


def survives(work, out, seed):
    """Both kinds of stop, before the last file moves into place and at random."""
    before, killed = Path("before"), Path("killed")
    out.mkdir(exist_ok=True)
    restore(out, before)
    changes = events(lambda: work() == 0 or pytest.fail("the command failed"))
    expected = results(out)
    for at in {into_view(changes)[-1], *random.Random(seed).sample(range(len(changes)), RANDOM_PLACES)}:
        restore(before, out)
        interrupt(work, at, out, killed)
        for _ in ("Ctrl-C", "SIGKILL"):
            with faulty.watching(lambda *_: None):
                status = work()
            assert results(out) == expected, changes[at]
            if not (status == 2 and at > into_view(changes)[-1]):  # convert says that its output is there
                assert (status, scratch(out)) == (0, []), changes[at]
            restore(killed, out)
    restore(before, out)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_stopped_command_ends_as_an_undisturbed_one(out, name):
    other = COMMANDS[name][1]
    if name in ("export", "mine", "train", "convert", "beir", "normalize"):
        survives(lambda: run(name), out, name)
        assert not other or run(name) == 0
    if other:
        survives(lambda: run(name, other), out, other)


def test_a_stopped_first_run_ends_as_an_undisturbed_one(here):
    words = "run docs -o out --to eval base_model=base num_cutouts=60 max_steps=2 eval_compact=false"
    survives(lambda: main(words.split()), here, 0)


def test_a_stopped_llm_run_ends_as_an_undisturbed_one(here):
    with ScriptedLLM() as server:
        words = f"nvidia_api_base_url={server.url} similarity_threshold=1 num_files=3 buffer_size=2"
        survives(lambda: run("sdg", words), here, 0)


def test_a_checkpoint_that_was_about_to_go_does_not_stay(here):
    here.mkdir()
    restore(here, Path("before"))
    changes = events(lambda: run("train"))
    expected = contents(here)
    deleting = next(at for at, (_, paths) in enumerate(changes) if ".partial-old" in str(paths[-1]))
    restore(Path("before"), here)
    interrupt(lambda: run("train"), deleting, here, Path("killed"))
    restore(Path("killed"), here)
    assert len(list(here.glob("trained/epoch_*"))) == 2
    assert run("train") == 0 and contents(here) == expected


@pytest.mark.parametrize(
    ("presses", "left"), [(1, ["epoch_0_step_1", "epoch_0_step_2"]), (2, ["epoch_0_step_1"])]
)
def test_ctrl_c_saves_the_step_under_way_unless_it_is_pressed_twice(here, monkeypatch, presses, left):
    assert run("train") == 0
    expected, update, calls = contents(here), loop.update, iter(range(100))
    shutil.rmtree(here)

    def pressed(*arguments):
        for _ in range(presses * (next(calls) == 2)):
            signal.raise_signal(signal.SIGINT)
        return update(*arguments)

    monkeypatch.setattr(loop, "update", pressed)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    try:
        assert run("train") == 130
        assert sorted(path.name for path in here.glob("trained/epoch_*")) == left
        assert run("train") == 0 and contents(here) == expected
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)


def test_restoring_once_gives_no_right_to_delete_the_other_run(here, capsys):
    assert run("train") == 0
    expected = contents(here)
    assert (
        run("train", "--optimizer.lr 0.01 --checkpoint.restore_from LATEST") == 0
    )  # which saves nothing new
    assert run("train", "--optimizer.lr 0.01") == 2
    assert "learning_rate was 0.001" in capsys.readouterr().err and contents(here) == expected


def test_a_stage_is_wholly_old_or_wholly_new_wherever_it_is_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    out, killed, before, builds = tmp_path / "out", tmp_path / "killed", tmp_path / "before", []

    def produce(version):
        def build(folder):
            builds.append(version)
            (folder / "model").mkdir()
            for name in ("model/a", f"model/only-{version}", "notes"):
                (folder / name).write_text(version)
            return {"version": version}

        return Output(out, "stage", ["model", "notes"]).produce(version, build)

    produce("old")
    restore(out, before)
    old, changes, new = contents(out), events(lambda: produce("new")), contents(out)
    for at in range(len(changes)):
        restore(before, out)
        interrupt(lambda: produce("new"), at, out, killed)
        for _ in ("Ctrl-C", "SIGKILL"):
            settle(out / "model")
            assert contents(out) in (old, new)
            builds.clear()
            assert produce("new") == {"version": "new"}
            assert (contents(out), scratch(out)) == (new, [])
            assert not builds or at < into_view(changes)[0]
            restore(killed, out)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("finetune", lambda: Embedder.load("out", "cpu").encode_queries(["hive"]).tolist()),
        (
            "prep",
            lambda: [each.text for each in read_training_set("out/stage1_data_prep/val.json").questions],
        ),
    ],
)
def test_a_reader_finishes_an_interrupted_move_or_refuses(out, name, read):
    def work():
        return run(name, COMMANDS[name][1])

    restore(out, Path("before"))
    old, changes, new = read(), events(work), read()
    restore(Path("before"), out)
    first = next(at for at in into_view(changes) if f"{name}.partial" in str(changes[at][1][0]))
    interrupt(work, first + 1, out, Path("killed"))
    assert read() == new != old

    restore(Path("killed"), out)
    shutil.rmtree(next(out.rglob(f"{name}.partial")))
    with pytest.raises(UserError, match=f"{name} was interrupted"):
        read()
    assert work() == 0 and read() == new


def test_a_replaced_conversion_is_never_half_old(here):
    assert run("convert") == 0
    tiny.write_jsonl(Path("pairs.jsonl"), tiny.labelled_rows(16, seed=1))
    restore(here, Path("before"))
    old, changes, new = contents(here), events(lambda: run("convert", "--overwrite")), contents(here)
    for at in range(len(changes)):
        restore(Path("before"), here)
        interrupt(lambda: run("convert", "--overwrite"), at, here, Path("killed"))
        assert contents(Path("killed")) in (old, new) or not Path("killed/pairs.json").exists()


@pytest.mark.parametrize("name", ["prep", "finetune", "convert"])
def test_a_file_is_on_the_disk_before_it_gets_its_name(out, name):
    synced, moved = set(), []

    def check(change, arguments):
        if change == "fsync":
            synced.add(os.fstat(arguments[0]).st_ino)
        elif change in ("rename", "replace") and not Path(arguments[1]).name.startswith("."):
            source = Path(arguments[0])
            files = [path for path in (source, *source.rglob("*")) if path.is_file()]
            moved.extend((path, path.stat().st_ino in synced) for path in files if not source.is_symlink())

    with faulty.watching(check):
        assert run(name, COMMANDS[name][1]) == 0
    assert moved and [path for path, safe in moved if not safe] == []


def test_only_abandoned_scratch_is_swept(tmp_path):
    stale, fresh = (tmp_path / f".partial-0123abcd-1-{name}" for name in ("stale", "fresh"))  # another host's
    theirs = tmp_path / ".partial-notes"
    for path in (stale, fresh, theirs):
        path.write_text("")
    for path in (stale, theirs):
        os.utime(path, (time.time() - 2 * 86400,) * 2)
    with atomic(tmp_path / "a") as under_way:
        under_way.write_text("")
        write_json(tmp_path / "b", {})
        assert set(scratch(tmp_path)) == {fresh, theirs, under_way}
