"""Work in threads: several packs at once on a CPU, and input made while the device works.

Threads that split one small operation wait for each other after it. Threads with a pack each never do.
"""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")

_FEWEST_TOKENS = 256  # a lane with less would spend its time in Python


def count_lanes(device: torch.device, tokens: int) -> int:
    """How many packs to run at once, for work of `tokens` tokens. The threads are shared out evenly."""
    threads = torch.get_num_threads() if device.type == "cpu" else 1
    return next(
        (lanes for lanes in (4, 3, 2) if threads % lanes == 0 and tokens >= lanes * _FEWEST_TOKENS), 1
    )


def in_lanes(work: Callable[[T], R], items: Iterable[T], lanes: int) -> Iterator[R]:
    """`map(work, items)`. Gradient modes belong to a thread, so `work` must set its own."""
    if lanes == 1:
        return map(work, items)
    return _pool(lanes, torch.get_num_threads(), os.getpid()).map(work, items)


def ahead(work: Callable[[T], R], items: Sequence[T], depth: int) -> Iterator[R]:
    """`map(work, items)`, with the next `depth` results in the making while the caller uses one."""
    if not depth or len(items) < 2:
        yield from map(work, items)
        return
    with ThreadPoolExecutor(depth, "embedsmith-ahead") as pool:
        pending = deque(pool.submit(work, item) for item in items[:depth])
        for item in items[depth:]:
            pending.append(pool.submit(work, item))
            yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@cache
def _pool(lanes: int, threads: int, process: int) -> ThreadPoolExecutor:
    started = Barrier(lanes)

    def limit(_: int) -> None:
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(threads // lanes)
        started.wait()

    pool = ThreadPoolExecutor(lanes, "embedsmith-lane")
    list(pool.map(limit, range(lanes)))
    torch.set_num_threads(threads)  # it also sets what later threads start with
    return pool
