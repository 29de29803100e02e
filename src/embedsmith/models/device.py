"""Which device runs a model, in what precision, and within how much memory."""

import gc
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from embedsmith import distributed
from embedsmith.errors import UserError

log = logging.getLogger(__name__)

T = TypeVar("T")


class OutOfMemory(UserError):
    def __init__(self, message: str = "The GPU ran out of memory. Free some, or set device=cpu.") -> None:
        super().__init__(message)


def pick_device(name: str | torch.device | None = None) -> torch.device:
    if name in (None, "cuda") and torch.cuda.is_available():
        return torch.device("cuda", distributed.local_rank())
    try:
        device = torch.device(name or "cpu")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"The device '{name}' cannot be used ({reason}). Set device=cpu.") from None
    return device


def has_bf16(device: torch.device) -> bool:
    """In hardware, as from NVIDIA's Ampere on. These GPUs also have torch's flash attention."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def compute_dtype(device: torch.device) -> torch.dtype:
    """Never fp16, which overflows in some models."""
    return torch.bfloat16 if has_bf16(device) else torch.float32


def autocast(device: torch.device, enabled: bool = True) -> AbstractContextManager[object]:
    """A pass reads each weight once, so a cache of their bf16 copies would only take memory."""
    return torch.autocast(device.type, torch.bfloat16, enabled and has_bf16(device), cache_enabled=False)


def to_device(values: Tensor | np.ndarray, device: torch.device) -> Tensor:
    """Through pinned memory, since any other copy makes the host wait until the GPU is idle."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def free_memory(device: torch.device) -> float:
    """The bytes that this process can still allocate on a GPU."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return min(allowed, free + torch.cuda.memory_reserved(device)) - torch.cuda.memory_allocated(device)


def within_memory(work: Callable[[int], T], size: int, least: int) -> T:
    """`work(size)`, with the size halved each time that the GPU runs out of memory, down to `least`."""
    while True:
        try:
            return work(size)
        except (torch.OutOfMemoryError, OutOfMemory):
            if size <= least:
                raise OutOfMemory from None
        size = max(least, size // 2)
        log.warning("Out of GPU memory; going on with half as much at once (%d).", size)
        gc.collect()  # only here, outside the handler, does no traceback hold the failed attempt's tensors


def pack_budget(device: torch.device, width: int) -> int:
    """Tokens in one forward pass: few enough for a CPU's cache, enough to fill a GPU."""
    return 1664 if device.type == "cpu" else min(65536, max(4096, 2**25 // width))
