"""The launcher, with a short script in the place of `python -m embedsmith`."""

import signal
import subprocess
import sys
import time

import pytest

from embedsmith.launch import torchrun as launcher


@pytest.fixture
def ranks_run(tmp_path, monkeypatch):
    def write(body):
        (tmp_path / "embedsmith").mkdir()
        (tmp_path / "embedsmith/__init__.py").touch()
        header = "import os, pathlib, signal, sys, time\nrank = int(os.environ['RANK'])\n"
        (tmp_path / "embedsmith/__main__.py").write_text(header + body)
        monkeypatch.chdir(tmp_path)

    return write


def test_an_error_of_all_ranks_shows_once(ranks_run, capfd, caplog):
    ranks_run("time.sleep(0 if rank else 0.3); print('error: no', sys.argv[1], file=sys.stderr); sys.exit(2)")
    assert launcher.torchrun(["a b"], 3) == 2
    assert capfd.readouterr().err == "error: no a b\n"
    assert not caplog.text


def test_an_error_of_one_rank_is_shown_and_ends_the_others(ranks_run, caplog, monkeypatch):
    monkeypatch.setattr(launcher, "_SECONDS_TO_FOLLOW", 0.1)
    ranks_run("time.sleep(0 if rank else 600); print('error: mine', file=sys.stderr); sys.exit(2)")
    assert launcher.torchrun([], 2) == 2
    assert "Rank 1 ended with status 2. error: mine" in caplog.text


def test_a_stop_signal_reaches_every_rank_and_they_are_waited_for(ranks_run, tmp_path):
    ranks_run(
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]); pathlib.Path(f'ready{rank}').touch()\n"
        "signal.sigwait([signal.SIGTERM]); time.sleep(0.3)\n"
        "pathlib.Path(f'saved{rank}').touch(); sys.exit(143)"
    )
    script = "import sys; from embedsmith.launch.torchrun import torchrun; sys.exit(torchrun([], 2))"
    process = subprocess.Popen([sys.executable, "-P", "-c", script])
    while len(list(tmp_path.glob("ready*"))) < 2:
        assert process.poll() is None
        time.sleep(0.02)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 143
    assert len(list(tmp_path.glob("saved*"))) == 2
