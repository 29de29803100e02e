"""The processes of one job, as torchrun starts them. One process alone needs no torch."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from datetime import timedelta
from typing import Any, TypeVar

from embedsmith.errors import UserError

T = TypeVar("T")

_alone = ContextVar("alone", default=False)
_own_group: list[Any] = []


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if size() > 1 else 0


def size() -> int:
    return 1 if _alone.get() else int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def join(timeout_minutes: float = 60) -> None:
    """Connect to the other ranks, once: gloo for CPU tensors and NCCL for CUDA tensors."""
    if size() == 1:
        return
    import atexit

    import torch
    import torch.distributed as dist

    if not dist.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(local_rank())
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, timeout=timedelta(minutes=timeout_minutes))
    if not _own_group:
        _own_group.append(dist.new_group(backend="gloo", timeout=timedelta(minutes=timeout_minutes)))
        atexit.register(_leave)


def _leave() -> None:
    """A gloo thread that frees a tensor while Python exits aborts the process.

    Threads end only with their group's last reference, and modules of torch keep references to the default
    group. So `gather`, which every job ends with, has a group that nobody else holds.
    """
    import torch.distributed as dist

    _own_group.clear()
    if dist.is_initialized():
        dist.destroy_process_group()


def gather(value: T) -> list[T]:
    """Every rank's `value`, in rank order, on every rank."""
    if size() == 1:
        return [value]
    import torch.distributed as dist

    join()
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value, _own_group[0])
    return values


def barrier() -> None:
    gather(None)


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0, as if it were the only one. Every rank gets its result or its `UserError`."""
    result: Any = None
    if rank() == 0:
        token = _alone.set(True)
        try:
            result = work()
        except UserError as error:
            result = error
        finally:
            _alone.reset(token)
    result = gather(result)[0]
    if isinstance(result, UserError):
        raise result
    return result
