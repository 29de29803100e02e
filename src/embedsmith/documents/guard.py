"""Run parsers in a child process with limits on time and memory.

A small file can keep any of them busy for hours, fill the memory or crash it. Here that costs one file.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import IO, Any, TypeVar

from embedsmith.documents.document import Damaged, Unreadable

SECONDS = 10
SECONDS_PER_MB = 10  # several times what a sound file takes
SLOW_KINDS = {"pdf": 10, "rst": 10}  # one is compressed, and the other has a slow parser
MEMORY_BYTES = 2 << 30
MEMORY_PER_BYTE = 100

T = TypeVar("T")

_one_at_a_time = threading.Lock()


def guarded(parse: Callable[..., T], *arguments: Any, kind: str, size: int) -> T:
    """`parse(*arguments)`, with allowances that grow with the `size` in bytes of what it reads."""
    seconds = SECONDS + SECONDS_PER_MB * SLOW_KINDS.get(kind, 1) * size / (1 << 20)
    memory = MEMORY_BYTES + MEMORY_PER_BYTE * size
    with _one_at_a_time:
        if _child(os.getpid()).poll() is not None:
            _child.cache_clear()
        child = _child(os.getpid())
        assert child.stdin and child.stdout
        try:
            _send((parse, arguments, seconds, memory), child.stdin)
            failed, result = pickle.load(child.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            if child.wait() == -getattr(signal, "SIGPROF", 0):
                raise Unreadable(f"not read within {seconds:.0f} s: split it, or save it again") from None
            raise Unreadable(f"damaged, or needs over {memory >> 30} GB of memory: save it again") from None
        except BaseException:
            _stop(child)  # or its answer would be taken for the next file's
            raise
    if failed:
        raise result
    return result


@cache
def _child(parent: int) -> "subprocess.Popen[bytes]":
    """It serves until its parent ends. -P keeps the folder of documents from being searched for modules."""
    child = subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        # numpy would claim 40 MB of the allowance for each of the machine's cores.
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # so that a Ctrl-C is not taken for a damaged file
    )
    atexit.register(_stop, child)
    return child


def _stop(child: "subprocess.Popen[bytes]") -> None:
    child.kill()
    child.wait()


def _send(value: object, pipe: IO[bytes]) -> None:
    pipe.write(pickle.dumps(value))
    pipe.flush()


def _limit(seconds: float, memory: int) -> None:
    """The kernel keeps both, so they hold inside C code too. The time is processor time."""
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, seconds)
    if sys.platform == "linux":
        import resource

        most = resource.getrlimit(resource.RLIMIT_DATA)[1]
        resource.setrlimit(resource.RLIMIT_DATA, (memory if most < 0 else min(memory, most), most))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a parser prints stays out of the answers
    with suppress(EOFError, pickle.UnpicklingError):  # the parent has ended
        while True:
            _answer(answers, *pickle.load(sys.stdin.buffer))


def _answer(answers: IO[bytes], parse: Any, arguments: Any, seconds: float, memory: int) -> None:
    _limit(seconds, memory)
    try:
        _send((False, parse(*arguments)), answers)
    except MemoryError:
        os._exit(1)
    except Unreadable as error:
        _send((True, error), answers)
    except RecursionError:
        _send((True, Unreadable("its markup is nested too deeply")), answers)
    except Exception as error:  # parsers raise whatever they meet in a damaged file
        _send((True, Damaged(f"{type(error).__name__}: {str(error)[:100]}")), answers)
    _limit(0, memory)


if __name__ == "__main__":
    _serve()
