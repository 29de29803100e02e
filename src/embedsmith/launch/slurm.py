"""A command as a Slurm job, through submitit: one task for each rank."""

import logging
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from embedsmith.errors import UserError
from embedsmith.launch.containers import pyxis_arguments
from embedsmith.launch.env_file import Profile

log = logging.getLogger(__name__)

_SECONDS_TO_SAVE = 180
_ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
)


def sbatch_options(profile: Profile, detached: bool, ranks: bool) -> dict[str, Any]:
    named = {"account", "time", "job_name", "cpus_per_task", "mem", "exclusive", "gpus_per_node"}
    named |= {"qos", "constraint", "gres", "exclude", "reservation", "comment"}
    options = profile.model_dump(include=named) | {
        "partition": (profile.batch_partition if detached else profile.run_partition) or profile.partition,
        "nodes": profile.nodes if ranks else 1,
        "ntasks_per_node": profile.ranks_per_node if ranks else 1,
        "signal": f"TERM@{_warning_seconds(profile.time)}",
    }
    return {name: value for name, value in options.items() if value}


def _warning_seconds(limit: str) -> int:
    """How long before the time limit training is told to save: a tenth of it, at most."""
    days, _, clock = limit.rpartition("-")
    parts = clock.split(":")
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    seconds = 86400 * int(days or 0) + sum(int(part) * unit for part, unit in zip(parts, units, strict=False))
    return min(_SECONDS_TO_SAVE, seconds // 10)


def srun_arguments(profile: Profile) -> list[str]:
    """Once a rank has ended, the others get two minutes to follow it."""
    return [
        "--kill-on-bad-exit=0",
        "--wait=120",
        *(pyxis_arguments(profile) if profile.container_image else ()),
    ]


def submit(profile: Profile, command: list[str], detached: bool, ranks: bool) -> int:
    if not shutil.which("sbatch"):
        raise UserError(
            "There is no sbatch here. Run this on the cluster, or set tunnel = 'ssh' in the profile."
        )
    try:
        import submitit
    except ImportError:
        raise UserError("Slurm profiles need submitit: pip install submitit") from None

    options = sbatch_options(profile, detached, ranks)
    executor = submitit.SlurmExecutor(
        profile.log_folder, python="python" if profile.container_image else None
    )
    executor.update_parameters(
        stderr_to_stdout=True,
        srun_args=srun_arguments(profile),
        additional_parameters=options,
    )
    os.environ.update(profile.env_vars)  # sbatch hands its environment on, so that no value is written down
    try:
        job = executor.submit(_become_rank, command)
    except submitit.core.utils.FailedJobError as error:
        raise UserError(f"Slurm refused the job: {str(error).strip()}") from None
    output = profile.log_folder / f"{job.job_id}_0_log.out"
    log.info("Submitted Slurm job %s. Its log is %s", job.job_id, output)
    if detached:
        return 0
    try:
        state = _follow(job.job_id, output)
    except KeyboardInterrupt:
        job.cancel()
        raise
    if state != "COMPLETED":
        log.error("Slurm job %s ended as %s. The other ranks' logs are beside %s", job.job_id, state, output)
    return int(state != "COMPLETED")


def _become_rank(command: list[str]) -> None:
    """Runs in each task. The command replaces this process, so Slurm signals it and sees its exit status."""
    from submitit.helpers import TorchDistributedEnvironment

    TorchDistributedEnvironment().export(set_cuda_visible_devices=False, overwrite=True)
    sys.stdout.flush()
    os.execvp(command[0], command)


def _follow(job: str, output: Path) -> str:
    """Copy the job's log to ours until it ends. squeue answers on clusters without accounting too."""
    shown, pause = 0, 1.0
    while True:
        time.sleep(pause)
        pause = min(10, pause * 1.2)
        query = ["squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}"]
        reply = subprocess.run(query, capture_output=True, text=True)
        if output.exists():
            with output.open("rb") as file:
                file.seek(shown)
                for line in file:
                    if line.endswith(b"\n"):
                        log.info("%s", line.decode(errors="replace").rstrip())
                        shown += len(line)
        state = "UNKNOWN" if "Invalid job id" in reply.stderr else reply.stdout.strip()
        if state in (*_ENDED, "UNKNOWN"):
            return state
