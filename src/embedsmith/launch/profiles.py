"""`--run PROFILE` and `--batch PROFILE`: run a command here, in Docker or on Slurm."""

import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

from embedsmith.errors import UserError, masked_urls
from embedsmith.launch import containers, slurm
from embedsmith.launch.env_file import FILE_VARIABLE, Profile, read_profile
from embedsmith.launch.torchrun import run

log = logging.getLogger(__name__)

_KEY_SETTING = re.compile(r"(?<![\w./=-])[\w.-]*api[_-]key(?=['\"]?[=:]|$)")


def launch(argv: list[str], profile: str, *, detached: bool, dry_run: bool, ranks: bool) -> int:
    """Run `embedsmith *argv` under a profile of env.toml. `ranks` says whether it can use several."""
    chosen = read_profile(profile)
    for match in filter(None, map(_KEY_SETTING.search, argv)):
        raise UserError(
            f"A job's command is stored and shown to others, so it cannot hold {match[0].lstrip('-')}. "
            "Put the key in the environment, or in the profile's env_vars."
        )
    if any(masked_urls(word) != word for word in argv):
        raise UserError(
            "A job's command is stored and shown to others, and an address in this one seems to hold a key. "
            "Put it in NVIDIA_API_BASE_URL, or in a config file."
        )
    if chosen.tunnel == "ssh":
        return _through_ssh(chosen, argv, detached, dry_run)
    contained = chosen.container_image and chosen.executor != "local"
    command = ["python" if contained else sys.executable, "-m", "embedsmith", *argv]
    if ranks and chosen.executor != "slurm":
        command.append(f"--nproc-per-node={chosen.ranks_per_node}")
    if chosen.startup_commands:
        command = ["bash", "-ec", "\n".join([*chosen.startup_commands, 'exec "$@"']), "bash", *command]
    if chosen.executor == "docker":
        command = containers.docker_command(chosen, command, detached)

    if dry_run and chosen.executor == "slurm":
        options = slurm.sbatch_options(chosen, detached, ranks).items()
        lines = [
            f"#SBATCH --{name.replace('_', '-')}={value}".removesuffix("=True") for name, value in options
        ]
        return _show(["srun", *slurm.srun_arguments(chosen), *command], *lines)
    if dry_run:
        return _show(command)
    if contained:
        containers.hub_cache().mkdir(parents=True, exist_ok=True)  # or Docker would make it, as root
    if chosen.executor == "slurm":
        return slurm.submit(chosen, command, detached, ranks)
    if chosen.executor == "local" and detached:
        return _in_background(chosen, command)
    return run(_installed(command), chosen.env_vars)


def _in_background(profile: Profile, command: list[str]) -> int:
    profile.log_folder.mkdir(parents=True, exist_ok=True)
    path = profile.log_folder / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.log"
    with path.open("ab") as output:
        process = subprocess.Popen(
            command,
            env=os.environ | profile.env_vars,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    log.info("Started process %d. Its log is %s", process.pid, path)
    return 0


def _through_ssh(profile: Profile, argv: list[str], detached: bool, dry_run: bool) -> int:
    """Give the same command to the embedsmith on `host`, with the profile on its standard input."""
    folder = shlex.quote(str(profile.remote_job_dir).removeprefix("~/"))  # ssh starts in the home folder
    remote = shlex.join(["embedsmith", *argv, "--batch" if detached else "--run", "remote"])
    command = [
        "ssh",
        *(["-i", str(Path(profile.identity_file).expanduser())] if profile.identity_file else ()),
        *(["-l", profile.user] if profile.user else ()),
        *("--", str(profile.host), f"cd {folder} && {FILE_VARIABLE}=/dev/stdin {remote}"),
    ]
    if dry_run:
        return _show(command)
    local = {"tunnel", "host", "user", "identity_file", "remote_job_dir", "env_vars"}
    values = profile.model_dump(exclude=local, exclude_none=True) | {"remote_job_dir": "."}
    lines = []
    for name, table in {"remote": values, "remote.env_vars": profile.env_vars}.items():
        lines += [
            f"[{name}]",
            *(f'"{key}" = {json.dumps(value, ensure_ascii=False)}' for key, value in table.items()),
        ]
    return run(_installed(command), {}, "\n".join(lines).encode())


def _installed(command: list[str]) -> list[str]:
    if not shutil.which(command[0]):
        raise UserError(f"This profile needs {command[0]}, which is not installed here.")
    return command


def _show(command: list[str], *before: str) -> int:
    log.info("%s", "\n".join([*before, shlex.join(command)]))
    return 0
