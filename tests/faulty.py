"""Faults at counted events: every change to a file system passes through a few functions of `os`."""

import os
import re
import resource
import shutil
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from embedsmith.cli.main import main
from embedsmith.hashing import digest

_FINETUNE = "batching=passages passages_per_batch=4 max_steps=4 checkpoint_every_steps=2 keep_best=false"
_MINE = "--model_name_or_path base --train_qa_file_path pairs.jsonl --train_file_output_path out/mined.json"
# Each command, and the words that make it replace its output with another.
COMMANDS = {
    "sdg": ("embed sdg -o out corpus_dir=docs base_model=base num_cutouts=60", "seed=1"),
    "prep": ("embed prep -o out base_model=base train_data_path=pairs.jsonl", "conversion_seed=1"),
    "finetune": (f"embed finetune -o out base_model=base {_FINETUNE}", "learning_rate=0.01"),
    "eval": ("embed eval -o out eval_compact=false", "k_values=[1,3]"),
    "export": (
        "embed export -o out model_path=base cpu_int8=false check_tokens=200",
        "use_dimension_arg=false",
    ),
    "mine": (f"mine {_MINE}", "--hard_negatives_to_mine 2 --overwrite"),
    "train": ("train train.yaml --device cpu", "--optimizer.lr 0.01 --overwrite"),
    "convert": ("data convert pairs.jsonl out/pairs.json", ""),
    "beir": ("data convert pairs.jsonl out/beir", ""),
    "normalize": ("data normalize --data-dir-list pairs.jsonl -o out/bundle --docs-per-shard 9 --resume", ""),
}
TIMED = ("training.jsonl", "report.html", "README.md", "export.json", "eval_results.json")

_CHANGES = ("mkdir", "rename", "replace", "symlink", "unlink", "rmdir", "fsync")
_NO_SUCH_PROCESS = 9_999_999


def run(name, more=""):
    return main(f"{COMMANDS[name][0]} {more}".split())


@contextmanager
def watching(action):
    """Call `action(function's name, its arguments)` before each change in the working folder.

    What libraries do elsewhere, some of it only once, does not count. Nothing is really synced.
    """

    def watched(name):
        real = getattr(os, name)

        def call(*arguments, **options):
            path = Path(str(arguments[0])).absolute()
            if not busy and "dir_fd" not in options and path.is_relative_to(here) and path.suffix != ".lock":
                busy.append(True)
                try:
                    action(name, arguments)
                finally:
                    busy.clear()
            return None if name == "fsync" else real(*arguments, **options)

        return call

    busy, here = [], Path.cwd()
    with pytest.MonkeyPatch.context() as patch:
        for name in _CHANGES:
            patch.setattr(os, name, watched(name))
        yield


def events(work):
    """The changes that `work` makes."""
    seen = []
    with watching(lambda name, arguments: seen.append((name, arguments))):
        work()
    return seen


def interrupt(work, at, folder, killed):
    """Press Ctrl-C before change number `at`, and copy `folder` to `killed` as a SIGKILL there leaves it."""
    count = iter(range(10**9))

    def stop(*_):
        if next(count) == at:
            restore(folder, killed)
            raise KeyboardInterrupt

    with watching(stop), suppress(KeyboardInterrupt):
        assert work() == 130
    assert next(count) > at
    for each in (folder, killed):  # the next run is another process
        for path in sorted(each.rglob(".partial-*"), reverse=True):
            path.rename(
                path.with_name(re.sub(rf"-{os.getpid()}-", f"-{_NO_SUCH_PROCESS}-", path.name, count=1))
            )


def restore(saved, folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(saved, folder, symlinks=True)


def contents(folder, timed=TIMED):
    """Each visible file's hash. Files named in `timed` hold timings, so only their presence counts."""
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        name.as_posix(): name.name in timed or digest(path)
        for name, path in files.items()
        if not any(part.startswith(".") for part in name.parts)
    }


def scratch(folder):
    return [path for path in folder.rglob("*") if "partial" in path.name]


@contextmanager
def files_limited_to(size):
    """A write past `size` bytes really fails, in whichever library it is made."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "dont_write_bytecode", True)  # Python would keep half a .pyc file
        patch.setenv("PYTHONDONTWRITEBYTECODE", "1")
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)


def flip(path: Path, place, bit=0):
    data = bytearray(path.read_bytes())
    data[place] ^= 1 << bit
    path.write_bytes(data)
