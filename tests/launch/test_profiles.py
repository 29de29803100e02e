"""Profiles. docker, ssh and sbatch are small scripts here, which record what they are given."""

import os
import sys
import time
from pathlib import Path

import pytest

from embedsmith.errors import UserError
from embedsmith.launch.env_file import read_profile
from embedsmith.launch.profiles import launch

EXAMPLE = Path(__file__).parents[2] / "examples/env.toml"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HOME", str(tmp_path / "hub"))
    monkeypatch.delenv("NEMOTRON_ENV_FILE", raising=False)
    monkeypatch.setenv("SECRET", "")
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")


def program(name, body):
    Path("bin", name).write_text(f"#!/bin/sh\n{body}\n")
    Path("bin", name).chmod(0o755)


def start(text, argv=("--version",), detached=False, dry_run=False, ranks=True):
    Path("env.toml").write_text(f"[p]\n{text}")
    return launch(list(argv), "p", detached=detached, dry_run=dry_run, ranks=ranks)


def test_the_file_is_found_above_or_by_name(tmp_path, monkeypatch):
    (tmp_path / "env.toml").write_bytes(b"\xef\xbb\xbf[wandb]\r\nproject='w'\r\n[p]\r\ncontainer='image'\r\n")
    monkeypatch.chdir(tmp_path / "bin")
    assert read_profile("p").container_image == "image"
    assert read_profile("p").env_vars == {"WANDB_PROJECT": "w"}
    Path("pyproject.toml").touch()
    with pytest.raises(UserError, match=r"no env\.toml"):
        read_profile("p")
    monkeypatch.setenv("NEMOTRON_ENV_FILE", str(EXAMPLE))
    large = read_profile("cluster-large")
    assert (large.executor, large.nodes, large.ranks_per_node) == ("slurm", 4, 8)
    assert [read_profile(name).executor for name in ("workstation", "container")] == ["local", "docker"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("executor = 'lepton'\nnode_group = 'a'", "'lepton' is not supported"),
        ("partiton = 'a'", "Did you mean 'partition'"),
        ("extends = 'p'", "extends itself"),
        ("extends = 'q'", "no profile 'q'"),
        ("executor = 'docker'", "needs container_image"),
        ("nodes = 2", "need the slurm executor"),
        ("time = 'soon'", "'time'"),
        ("nodes = two", "line 2"),
    ],
)
def test_a_bad_profile_is_refused(text, message):
    with pytest.raises(UserError, match=rf"env\.toml.*{message}"):
        start(text)


@pytest.mark.parametrize("words", [["sdg.nvidia_api_key=abc123"], ["--nvidia-api-key", "abc123"]])
def test_a_key_never_enters_a_jobs_command(words):
    with pytest.raises(UserError, match="environment") as error:
        start("", ["embed", "sdg", *words], dry_run=True)
    assert "abc123" not in str(error.value)


@pytest.mark.parametrize("word", ["nim_api_key_env=my_api_key", "eval_data_path=tests/api-key"])
def test_a_value_that_speaks_of_keys_is_none(word):
    assert start("", ["embed", "eval", word], dry_run=True) == 0


def test_a_local_profile_runs_here_or_in_the_background(tmp_path):
    profile = "env_vars = {SECRET = 'set'}\nstartup_commands = ['echo $SECRET > seen']"
    assert start(profile, ["no such command"], ranks=False) == 2
    assert Path("seen").read_text() == "set\n"
    assert start("", ["$(no)"], detached=True, ranks=False) == 0
    (log,) = tmp_path.glob("output/jobs/*.log")
    deadline = time.monotonic() + 60
    while "no command '$(no)'" not in log.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_docker_gets_the_folder_the_gpus_and_variables_by_name(tmp_path):
    program("docker", 'printf "%s\\n" "$@" > words; echo $SECRET > seen; exit 3')
    profile = "executor='docker'\ncontainer='img'\ngpus_per_node=2\nmounts=['./d:/d:ro']"
    profile += "\nenv_vars={SECRET='abc123'}"
    assert start(profile, ["train", "a b.yaml"]) == 3
    words = Path("words").read_text().splitlines()
    assert words[-6:] == ["img", "-m", "embedsmith", "train", "a b.yaml", "--nproc-per-node=2"]
    wanted = {
        "--rm",
        "--gpus=2",
        f"--volume={tmp_path}:{tmp_path}",
        f"--volume={tmp_path}/d:/d:ro",
        "--env=SECRET",
    }
    assert wanted <= set(words)
    assert "abc123" not in str(words)
    assert Path("seen").read_text() == "abc123\n"


SLURM = """executor='slurm'
nodes=2
gpus_per_node=4
partition='short'
batch_partition='long'
container='img.sqsh'
env_vars={SECRET='abc123'}"""


def test_slurm_gets_a_task_for_each_rank(tmp_path):
    pytest.importorskip("submitit")
    program("srun", "")
    program("sbatch", 'cp "$1" script; echo $SECRET > seen; echo Submitted batch job 17')
    assert start(SLURM, detached=True) == 0
    lines = Path("script").read_text().splitlines()
    wanted = (
        "nodes=2",
        "ntasks-per-node=4",
        "gpus-per-node=4",
        "partition=long",
        "time=04:00:00",
        "signal=TERM@180",
    )
    assert {f"#SBATCH --{option}" for option in wanted} <= set(lines)
    assert "--container-image=img.sqsh" in lines[-1]
    assert Path("seen").read_text() == "abc123\n"
    assert not any(b"abc123" in file.read_bytes() for file in tmp_path.glob("output/jobs/*"))

    program("squeue", "echo FAILED")
    assert start(SLURM, ranks=False) == 1
    assert {"#SBATCH --nodes=1", "#SBATCH --partition=short"} <= set(Path("script").read_text().splitlines())
    program("sbatch", "echo invalid partition >&2; exit 1")
    with pytest.raises(UserError, match="Slurm refused the job: invalid partition"):
        start(SLURM)


@pytest.mark.parametrize(("limit", "seconds"), [("5", 30), ("5:30", 33), ("00:10:00", 60), ("0-1", 180)])
def test_a_short_job_is_not_stopped_as_it_starts(limit, seconds, caplog):
    caplog.set_level("INFO", "embedsmith")
    start(f"{SLURM}\ntime='{limit}'", dry_run=True)
    assert f"--signal=TERM@{seconds}\n" in caplog.text


def test_a_dry_run_shows_the_job_and_starts_nothing(tmp_path, caplog):
    caplog.set_level("INFO", "embedsmith")
    assert start(SLURM, ["train", "c.yaml"], dry_run=True) == 0
    shown = caplog.text
    assert "#SBATCH --nodes=2" in shown
    assert "python -m embedsmith train c.yaml" in shown
    assert "abc123" not in shown
    assert not (tmp_path / "output").exists()


def test_ssh_hands_the_command_and_the_profile_to_the_host():
    program("ssh", 'echo "$@" > words; for last; do :; done; exec sh -c "$last"')
    program("embedsmith", 'printf "%s\\n" "$@" > words; cat $NEMOTRON_ENV_FILE > env.toml')
    Path("far away").mkdir()
    tunnel = "\ntunnel='ssh'\nhost='login'\nuser='me'\nremote_job_dir='far away'"
    assert start(SLURM + tunnel, ["train", "it's.yaml"], detached=True) == 0
    assert Path("words").read_text().startswith("-l me -- login ")
    os.chdir("far away")
    assert Path("words").read_text().splitlines() == ["train", "it's.yaml", "--batch", "remote"]
    remote = read_profile("remote")
    assert (remote.tunnel, remote.nodes, remote.env_vars) == (None, 2, {"SECRET": "abc123"})
