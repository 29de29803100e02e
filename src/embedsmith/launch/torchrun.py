"""Ranks on this machine, started with torchrun's environment.

torch's own agent is not used: it kills ranks 30 seconds after a stop signal, which is too soon for a large
checkpoint, and it kills the rank that is about to print a user's error.
"""

import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

log = logging.getLogger(__name__)

Process = subprocess.Popen[bytes]

_PASSED_ON = ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SECONDS_TO_FOLLOW = 15  # after one rank fails, the others get this long to end by themselves
_TRACEBACK = 1  # Python's exit status after one


def torchrun(argv: list[str], nproc: int) -> int:
    """Run `embedsmith *argv` on `nproc` ranks and return the exit status. Stop signals reach every rank."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    linux = sys.platform == "linux"
    cores = len(os.sched_getaffinity(0)) if linux else os.cpu_count() or 1
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // nproc)),
        "GLOO_SOCKET_IFNAME": "lo" if linux else "lo0",
    }
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": nproc, "LOCAL_WORLD_SIZE": nproc}
    with ExitStack() as stack:
        # Rank 0 speaks for all. What another one says is shown only if it failed for a reason of its own.
        outputs = [stack.enter_context(tempfile.TemporaryFile()) if rank else None for rank in range(nproc)]
        ranks: list[Process] = []
        stack.enter_context(_passing_signals(ranks))
        for rank, output in enumerate(outputs):
            place = {name: str(value) for name, value in {**job, "RANK": rank, "LOCAL_RANK": rank}.items()}
            environment = {**defaults, **os.environ, **place}
            command = [sys.executable, "-m", "embedsmith", *argv]
            ranks.append(subprocess.Popen(command, env=environment, stderr=output))
        failed = _first_failure(ranks)
        if failed is None:
            return 0
        status = _status(ranks[failed])
        if (output := outputs[failed]) and (status == _TRACEBACK or status != _status(ranks[0])):
            output.seek(0)
            said = output.read().decode(errors="replace").strip()
            log.error("Rank %d ended with status %d. %s", failed, status, said)
        return status


def run(command: Sequence[str], environment: Mapping[str, str], feed: bytes | None = None) -> int:
    """Run one command, with stop signals passed on to it, and return its exit status."""
    running: list[Process] = []
    with _passing_signals(running):
        stdin = None if feed is None else subprocess.PIPE
        running.append(subprocess.Popen(command, env={**os.environ, **environment}, stdin=stdin))
        running[0].communicate(feed)
    return _status(running[0])


def _first_failure(ranks: list[Process]) -> int | None:
    """Wait for all ranks. Those that hang on one that has failed are killed."""
    while not any(statuses := [process.poll() for process in ranks]) and None in statuses:
        time.sleep(0.05)
    deadline = time.monotonic() + _SECONDS_TO_FOLLOW
    for process in ranks:
        try:
            process.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
    return next((rank for rank, status in enumerate(statuses) if status), None)


def _status(process: Process) -> int:
    return process.returncode if process.returncode >= 0 else 128 - process.returncode


@contextmanager
def _passing_signals(processes: list[Process]) -> Iterator[None]:
    def pass_on(number: int, _: object) -> None:
        if number != signal.SIGINT or not os.isatty(2):  # a terminal sends Ctrl-C to all of them itself
            for process in processes:
                process.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    # A signal that is ignored, as under nohup, stays ignored.
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, pass_on) for number in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
