"""Which device runs a model, and in what precision."""

from contextlib import AbstractContextManager

import torch

from embedsmith import distributed
from embedsmith.errors import UserError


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


def compute_dtype(device: torch.device) -> torch.dtype:
    """bf16 on a GPU that has it in hardware, else fp32. Never fp16, which overflows in some models."""
    fast = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
    return torch.bfloat16 if fast else torch.float32


def autocast(device: torch.device, enabled: bool = True) -> AbstractContextManager[object]:
    return torch.autocast(device.type, torch.bfloat16, enabled and compute_dtype(device) == torch.bfloat16)


def pack_budget(device: torch.device, width: int) -> int:
    """Tokens in one forward pass: few enough for a CPU's cache, enough to fill a GPU."""
    return 1664 if device.type == "cpu" else min(65536, max(4096, 2**25 // width))
